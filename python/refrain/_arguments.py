"""Stand-ins for what may differ in each call: the arguments, and the values of the live slots."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._launcher import Undo
from ._memory import dense_strides
from ._numbers import live
from ._recorder import Recorder
from ._slots import Path, Slot
from ._trees import Parts, flatten, is_container, is_input, is_number, mapped, plain_number, split
from ._world import World


@dataclass
class Lessons:
    """What earlier recordings of a function have shown."""

    # Slots whose values change between calls, by identity, with their owners.
    live_slots: dict[Any, Any] = field(default_factory=dict)
    # The first value of each argument that is an int, or `None` once it has changed.
    ints: dict[str, int | None] = field(default_factory=dict)
    # Lines whose indices have to be fixed, since they take views that are written.
    fixed_lines: set[Any] = field(default_factory=set)
    # For the id of a module's globals: those, and the stand-ins for `float` and the like.
    shadowed: dict[int, tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=dict)


class SlotReader:
    """Reads live slots for a later call, and says whether their values have the recorded types and shapes."""

    def __init__(self) -> None:
        self.getters: list[Callable[[], Any]] = []
        self.keys: list[Any] = []

    def __call__(self, leaves: list[Any], undo: Undo) -> bool:
        return [flatten(get(), leaves) for get in self.getters] == self.keys


class Arguments:
    """It adds leaves in the order of `flatten`. A tensor whose name is in `by_reference` is treated as the user's state."""

    world: World

    def __init__(self, recorder: Recorder, lessons: Lessons, by_reference: set[str]) -> None:
        self.recorder = recorder
        self.lessons = lessons
        self.by_reference = by_reference
        # Leaves that the recording holds for only as they are.
        self.fixed: list[tuple[int, Any]] = []
        self.tensors: list[tuple[int, Tensor, str]] = []
        self.containers: list[tuple[int, Any, Parts]] = []

    def for_slot(self, slot: Slot) -> Any:
        readers = self.recorder.readers
        reader = readers[-1] if readers and isinstance(readers[-1], SlotReader) else SlotReader()
        if not reader.getters:
            readers.append(reader)
        reader.getters.append(slot.reader())
        reader.keys.append(flatten(slot.old, []))
        return self.stand_in(slot.old, slot.path, ints_are_live=True)

    def stand_in(self, value: Any, path: Path, ints_are_live: bool = False) -> Any:
        leaves = self.recorder.leaves
        if is_number(value):
            return self._number(plain_number(value), self.world.text(path), ints_are_live)
        if is_input(value):
            return self._tensor(value, path)
        if not is_container(value):
            self.world.visit(value, path)
            return value
        leaf = len(leaves)
        if not isinstance(value, tuple):
            leaves.append(value)
        copy = mapped(value, lambda key, item: self.stand_in(item, (path, key), ints_are_live))
        if not isinstance(value, tuple):
            self.containers.append((leaf, copy, split(copy)))
        return copy

    def _number(self, value: float, name: str, ints_are_live: bool) -> Any:
        if isinstance(value, int) and not ints_are_live:
            if self.lessons.ints.setdefault(name, value) == value:
                self._fix(value)
                return value
            self.lessons.ints[name] = None
        return live(self.recorder, self.recorder.add_number(value, name), value, is_on_host=True)

    def _fix(self, value: Any) -> None:
        self.fixed.append((len(self.recorder.leaves), value))
        self.recorder.leaves.append(value)

    def _tensor(self, tensor: Tensor, path: Path) -> Tensor:
        name = self.world.text(path)
        if name in self.by_reference or tensor.device.type not in ("cpu", "cuda"):
            self._fix(tensor)
            self.world.visit(tensor, path)
            return tensor
        with torch.inference_mode(tensor.is_inference()):
            stand_in = self.recorder.add_input(tensor, dense_strides(tensor), name)
            stand_in = stand_in if type(tensor) is Tensor else stand_in.as_subclass(type(tensor))
            stand_in.requires_grad_(tensor.requires_grad)
        self.tensors.append((len(self.recorder.leaves) - 1, stand_in, name))
        return stand_in
