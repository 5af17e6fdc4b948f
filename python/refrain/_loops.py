"""A loop on the tape, with no gradient: `loop`, the calls of a trip, `loop_end`. `src/aten/loops.rs` lowers it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._errors import refusal
from ._recorder import Recorder
from ._tape import Buffer, View, temporary


class Loop:
    """Making one starts it. The ops that follow are its body, and get `carries` and `row`."""

    def __init__(
        self, recorder: Recorder, trips: int, first: Sequence[Tensor], rows: Sequence[Tensor], reverse: bool = False
    ) -> None:
        self.recorder = recorder
        self.trips = trips
        recorder.open_loops += 1
        tape = recorder.tape
        self._token = temporary(torch.bool)
        with recorder.paused():
            self.carries = [self._like(x) for x in first]
            self.row = [self._like(x, x.shape[1:]) for x in rows]
            args = {"first": self._views(first), "rows": self._views(rows), "trips": trips, "reverse": reverse}
            self._older = set(tape.buffers.values())
            entering = [self._token, *self._views([*self.carries, *self.row])]
            self._start = len(tape.calls)
            recorder.emit("loop", args, entering)
        for view in entering:
            view.buffer.is_constant = False
            self._older.discard(view.buffer)

    def _like(self, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return self.recorder.tape.new_tensor(x.dtype, x.shape if shape is None else shape, None, x.device)

    def _views(self, tensors: Sequence[Tensor]) -> list[View]:
        return list(map(self.recorder.tape.view_of, tensors))

    def varying(self) -> set[Buffer]:
        """The buffers whose present contents differ from trip to trip."""
        varying: set[Buffer] = set()
        for call in self.recorder.tape.calls[self._start :]:
            if call.op == "loop" or "generator" in call.args or any(x.buffer in varying for x in call.operands()):
                varying.update(result.buffer for result in call.results if result is not None)
        return varying

    def end(
        self, carries: Sequence[Tensor], stacked: Sequence[Tensor], summed: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """From the next carries and one trip's results, the last carries, the stacks and the totals."""
        recorder = self.recorder
        recorder.open_loops -= 1
        for call in recorder.tape.calls[self._start :]:
            if any(x and (x.buffer in self._older or x.buffer.memory is not None) for x in call.results):
                where = f"{call.place.file}:{call.place.line}"
                raise refusal(f"at {where}, the body of a scan changes a tensor from outside; make it a carry")
        with recorder.paused():
            last, totals = ([self._like(x) for x in each] for each in (self.carries, summed))
            stacks = [self._like(x, (self.trips, *x.shape)) for x in stacked]
            args = {"next": self._views(carries), "stacked": self._views(stacked), "summed": self._views(summed)}
            recorder.emit("loop_end", args | {"token": self._token}, self._views([*last, *stacks, *totals]))
        return last, stacks, totals
