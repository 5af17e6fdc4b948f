"""The user's line and module for each op. A backward op gets those of its forward op."""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from ._errors import user_frame
from ._tape import Place

_C: Any = torch._C


class Places:
    def __init__(self, code: CodeType | None) -> None:
        file, line = ("<function>", 1) if code is None else (code.co_filename, code.co_firstlineno)
        self.origin = Place(file, line, "", False, 0, False)
        self.modules: list[torch.nn.Module] = []
        # The names of the `record_function` blocks around the present op. They name what no module does.
        self.ranges: list[str] = []
        self.name_of: Callable[[object], str] = lambda _: ""
        self.is_running = False
        self.has_run_backward = False
        self._forward: dict[int, Place] = {}
        self._rounds = 0
        self._recomputing: object = None

    def begin_recomputation(self) -> None:
        """`checkpoint` is about to run a block again, inside the present node of the backward pass."""
        self._rounds += 1
        self._recomputing = _C._current_autograd_node()

    def forget_nodes(self) -> None:
        self._recomputing = None

    def note_view(self) -> None:
        """A view is no op of the tape, but its gradient may be."""
        if torch.is_grad_enabled():
            self.here()

    def note_range(self, op: str, args: tuple[Any, ...]) -> None:
        if "enter" in op:
            # An optimizer's is called `Optimizer.step#AdamW.step`.
            self.ranges.append(args[0].rpartition("#")[2].removesuffix(".step"))
        elif "exit" in op:
            del self.ranges[-1:]

    def here(self, tf32: bool = False) -> Place:
        if not self.is_running:
            return self.origin
        node = _C._current_autograd_node()
        is_recomputed = node is not None and node is self._recomputing and torch.is_grad_enabled()
        is_backward = node is not None and not is_recomputed
        self.has_run_backward |= is_backward
        place = self._forward.get(node._sequence_nr()) if is_backward else None
        if place is None:
            frame = user_frame()
            module = self.name_of(self.modules[-1]) if self.modules else ".".join(self.ranges)
            place = Place(frame.f_code.co_filename, frame.f_lineno or 0, module, False, 0, False)
        # Autograd has made the op's node just before the op runs.
        self._forward.setdefault(_C._autograd._get_sequence_nr() - 1, place)
        name = node.name() if is_backward else ""
        return Place(*place[:3], is_backward, self._rounds if is_recomputed else 0, tf32, name)


def precision_family(op: str) -> str:
    """Which of PyTorch's settings for TF32 this op obeys."""
    return "conv" if "convolution" in op else "rnn" if op == "recurrent" else "matmul"


def allows_tf32(op: str) -> bool:
    """What PyTorch's settings say for this op on a GPU."""
    return bool(_C._get_fp32_precision_getter("cuda", precision_family(op)) == "tf32")
