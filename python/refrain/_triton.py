"""A user's Triton kernel as a node of the graph. Any of its tensors may be read and written."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from . import _fallback
from ._numbers import Live
from ._patching import Patch
from ._recorder import Recorder
from ._tape import View


def _run(recorder: Recorder, original: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
    given = dict(enumerate(args)) | kwargs
    with recorder.paused():
        views = {key: recorder.tape.view_of(value) for key, value in given.items() if isinstance(value, Tensor)}
        plain = {
            key: value.fixed() if isinstance(value, Live) else value for key, value in given.items() if key not in views
        }
        # The kernel does its own arithmetic on addresses, so it gets whole storages.
        whole = {
            view.buffer: View(view.buffer, view.dtype, 0, (view.buffer.size // view.dtype.itemsize,), (1,))
            for view in views.values()
        }
        storages = list(whole)
        layouts = {key: (storages.index(view.buffer), view[2:]) for key, view in views.items()}
        count = len(args)

        def compute(inputs: list[Tensor]) -> list[Tensor]:
            copies = [x.clone() for x in inputs]
            filled: dict[Any, Any] = dict(plain)
            for key, (number, (offset, shape, strides)) in layouts.items():
                filled[key] = copies[number].as_strided(shape, strides, offset)
            original(kernel, *(filled.pop(position) for position in range(count)), **filled)
            return copies

        name = f"Triton kernel {getattr(getattr(kernel, 'base_fn', kernel), '__name__', '')}"
        operands = list(whole.values())
        _fallback.record(recorder, name, object(), compute, operands, operands, operands[0].buffer.device)


def patches() -> Iterator[Patch]:
    if "triton" in sys.modules:
        runtime = sys.modules["triton"].runtime
        for kind in (runtime.JITFunction, runtime.Autotuner, runtime.Heuristics):
            yield kind, "run", _run
