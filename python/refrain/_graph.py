"""A finished recording, and its replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._gradients import Gradients
from ._launcher import Undo
from ._templates import Template, Values
from ._trees import Same

# A call's result if the graph does not hold for it.
MISS: Any = object()


def take_back(undo: Undo) -> None:
    while undo:
        function, *args = undo.pop()
        function(*args)


@dataclass(eq=False)
class Graph:
    guards: _native.Guards
    # Leaves that have to be equal to these values, or tensors at these addresses.
    fixed: list[tuple[int, Any]]
    readers: list[Callable[[list[Any], Undo], bool]]
    gradients: Gradients
    launcher: _native.Launcher
    number_count: int
    # What the function does to Python's objects.
    effects: list[Callable[[Values, Undo], None]]
    result: Template
    program: _native.Program
    device: torch.device

    def replay(self, arguments: list[Any]) -> Any:
        if not self.guards.hold():
            return MISS
        leaves = arguments.copy()
        undo: Undo = []
        try:
            for read in self.readers:
                if not read(leaves, undo):
                    return MISS
            for leaf, expected in self.fixed:
                if leaves[leaf] is not expected and not _is_same(leaves[leaf], expected):
                    return MISS
            result = self.launch(leaves, undo) if self.gradients.prepare() else MISS
            if result is not MISS:
                undo = []
            return result
        except Interrupted as interrupted:
            undo = []
            raise interrupted.args[0] from None
        finally:
            take_back(undo)

    def launch(self, leaves: list[Any], undo: Undo) -> Any:
        """Afterwards `undo` belongs to the engine, unless this raises or gives `MISS`."""
        launched = self.launcher.launch(leaves, undo)
        if launched is None:
            return MISS
        tensors, numbers = launched
        values = Values(leaves, tensors, numbers)
        if self.gradients.changing:
            self.gradients.update(undo)
        for effect in self.effects:
            effect(values, undo)
        if len(numbers) > self.number_count:
            raise Interrupted(numbers[-1])
        return self.result(values)


class Interrupted(BaseException):
    """A signal's exception, after a launch that has been completed."""


def _is_same(found: Any, expected: Any) -> bool:
    if isinstance(expected, Tensor):
        return bool(found.data_ptr() == expected.data_ptr())
    if type(expected) is Same:
        return found is expected.value
    return found == expected if type(expected) in (list, tuple) else _native.Guards.same(found, expected)
