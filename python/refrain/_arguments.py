"""Stand-ins for what may differ in each call: the arguments, and the values of the live slots."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ._arrays import Array
from ._decoys import Decoy, Labels, Log, Source, can_be_log
from ._draws import Generator
from ._errors import refusal
from ._launcher import Undo
from ._lessons import Real
from ._memory import dense_strides
from ._numbers import live
from ._recorder import Recorder
from ._slots import Path, Slot
from ._states import is_generator, is_large_array, refill_collection
from ._trees import (
    FLATTENER,
    Parts,
    Same,
    flatten,
    is_array,
    is_container,
    is_input,
    is_labels,
    is_number,
    is_value,
    mapped,
    plain_number,
    refill,
    split,
    tensor_of,
)
from ._world import World, is_source

_NUMPY_ADVICE = "do NumPy's part outside the function, or use a tensor"


class SlotReader(functools.partial[bool]):
    """Reads live slots for a later call, and says whether their values have the recorded types and shapes."""


class Copy(NamedTuple):
    """The function gets a copy of each container, with stand-ins in it. The parts are those before the call."""

    leaf: int
    name: str
    copy: Any
    parts: Parts
    real_parts: Parts


class Arguments:
    """It adds leaves in the order of `flatten`. What has its name in `by_reference` is treated as the user's state."""

    world: World

    def __init__(self, recorder: Recorder, by_reference: set[str]) -> None:
        self.recorder = recorder
        self.lessons = recorder.lessons
        self.by_reference = by_reference
        # Leaves that the recording holds for only as they are.
        self.fixed: list[tuple[int, Any]] = []
        self.tensors: list[tuple[int, Tensor, str]] = []
        self._positions: dict[int, int] = {}
        self.containers: list[Copy] = []
        # The decoys that stand for leaves.
        self.decoys: list[tuple[int, Decoy]] = []
        self.has_arrays = False
        # How to put back the containers that the world does not know, since the function has got stand-ins for them.
        self.restorers: list[Callable[[], object]] = []

    def for_slot(self, slot: Slot, has_hyperparameters: bool) -> Any:
        """What the function finds in a slot. If that is not the real value, a reader takes the place of the guard."""
        value, lessons = slot.old, self.lessons
        may_be_live = has_hyperparameters or (bool(lessons.live_slots) and slot.route in lessons.live_slots)
        if may_be_live and _can_vary(value):
            return self.live_slot(slot)
        if is_value(value) or isinstance(value, Tensor | torch.nn.Module | dict):
            return value
        decoy = self._decoy(slot)
        if decoy is None:
            return value
        slot.is_live = True
        self.decoys.append((len(self.recorder.leaves), decoy))
        self.recorder.leaves.append(value)
        self.recorder.readers.append(functools.partial(_read_object, slot.reader(), type(value), _identity(decoy)))
        return decoy

    def live_slot(self, slot: Slot) -> Any:
        readers = self.recorder.readers
        reader = readers[-1] if readers and isinstance(readers[-1], SlotReader) else SlotReader(FLATTENER.read, [], [])
        getters, keys = reader.args
        if not getters:
            readers.append(reader)
        getters.append(slot.reader())
        keys.append(flatten(slot.old, [], 1))
        slot.is_live = True
        return self.stand_in(slot.old, slot.path, ints_are_live=True)

    def _decoy(self, slot: Slot) -> Decoy | None:
        value, recorder = slot.old, self.recorder
        if is_source(value):
            return Source(recorder, value, self.world.text(slot.path))
        is_log = can_be_log(value) and bool(self.lessons.logs) and slot.route in self.lessons.logs
        if not (is_log or is_large_array(value) or is_generator(value)):
            return None
        name = self.world.text(slot.path)
        if not self.recorder.may_use_decoy(name) or name in self.by_reference:
            return None
        if is_generator(value):
            self.world.add(value, slot.path)
            return Generator(self, value, name)
        if is_log:
            self.restorers.append(functools.partial(refill_collection, value, list(value)))
            return Log(recorder, value, name, self.by_reference)
        return Decoy(recorder, value, name)

    def stand_in(self, value: Any, path: Path, ints_are_live: bool = False, is_drawn: bool = False) -> Any:
        if is_number(value):
            return self._number(value, self.world.text(path), ints_are_live or is_drawn)
        if is_input(value):
            return self._tensor(value, path)
        if is_array(value):
            return self._array(value, path, is_drawn)
        if is_labels(value):
            return self._labels(value, path)
        if is_container(value):
            return self._container(value, path, ints_are_live or is_drawn)
        self.world.add(value, path)
        return value

    def _has_changed(self, name: str, value: Any) -> bool:
        if self.lessons.ints.setdefault(name, value) != value:
            self.lessons.ints[name] = None
        return self.lessons.ints[name] is None

    def _fix(self, leaf: Any, expected: Any) -> None:
        self.fixed.append((len(self.recorder.leaves), expected))
        self.recorder.leaves.append(leaf)

    def _number(self, value: Any, name: str, ints_are_live: bool) -> Any:
        number = plain_number(value)
        is_live = isinstance(number, float) or ints_are_live or self._has_changed(name, number)
        if not is_live or Real.of(type(number)) in self.recorder.real:
            self._fix(number, number)
            return value
        stand_in = live(self.recorder, self.recorder.add_number(number, name), number, is_on_host=True)
        stand_in.source = f"`{name}`"
        stand_in.numpy_type = type(value) if isinstance(value, numpy.number) else None
        return stand_in

    def _tensor(self, tensor: Tensor, path: Path) -> Tensor:
        name = self.world.text(path)
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise refusal(f"`{name}` comes from a transform of `torch.func`; put the transform inside the function")
        is_marked = bool(vars(tensor) or tensor._backward_hooks)
        if name in self.by_reference or is_marked or tensor.device.type not in ("cpu", "cuda"):
            self._fix(tensor, Same(tensor) if is_marked or tensor.requires_grad else tensor)
            self.world.add(tensor, path)
            return tensor
        leaves = self.recorder.leaves
        if id(tensor) in self._positions:
            # A tensor that is passed twice has one stand-in, and so one gradient.
            leaf, stand_in, _ = self.tensors[self._positions[id(tensor)]]
            self.recorder.readers.append(functools.partial(_are_one, leaf, len(leaves)))
            leaves.append(tensor)
            return stand_in
        self._positions[id(tensor)] = len(self.tensors)
        with torch.inference_mode(tensor.is_inference()):
            stand_in = self.recorder.add_input(tensor, dense_strides(tensor), name)
            stand_in = stand_in if type(tensor) is Tensor else stand_in.as_subclass(type(tensor))
            stand_in.requires_grad_(tensor.requires_grad)
        self.tensors.append((len(self.recorder.leaves) - 1, stand_in, name))
        return stand_in

    def _array(self, array: Any, path: Path, is_drawn: bool) -> Any:
        name = self.world.text(path)
        with self.recorder.paused():
            tensor = tensor_of(array)
            if self.recorder.may_use_decoy(name) and name not in self.by_reference:
                self.has_arrays = True
                return Array(self.recorder, self._tensor(tensor, path), name)
        self.recorder.leaves.append(tensor)
        self.recorder.single_use = self.recorder.single_use or f"NumPy computes on `{name}`; {_NUMPY_ADVICE}"
        if not is_drawn:
            self.world.add(array, path)
        return array

    def _labels(self, labels: Any, path: Path) -> Any:
        name = self.world.text(path)
        if not self.recorder.may_use_decoy(name):
            self._fix(labels, labels[:])
            self.world.add(labels, path)
            return labels
        self.decoys.append((len(self.recorder.leaves), Labels(self.recorder, labels, name)))
        self.recorder.leaves.append(labels)
        return self.decoys[-1][1]

    def _container(self, value: Any, path: Path, ints_are_live: bool) -> Any:
        leaves = self.recorder.leaves
        leaf, name = len(leaves), self.world.text(path)
        if name in self.by_reference and not isinstance(value, tuple):
            self.fixed.append((leaf, Same(value)))
            flatten(value, leaves, 1)
            self.world.add(value, path)
            return value
        if not isinstance(value, tuple):
            leaves.append(value)
        if isinstance(value, list | tuple) and all(type(item) is int for item in value):
            ints_are_live |= self._has_changed(name, tuple(value))
        self.world.add(type(value), None)
        copy = mapped(value, lambda key, item: self.stand_in(item, (path, key), ints_are_live))
        if not isinstance(value, tuple):
            self.containers.append(Copy(leaf, name, copy, split(copy), split(value)))
            self.restorers.append(functools.partial(refill, value, *split(value)))
        return copy


def _are_one(first: int, second: int, leaves: list[Any], undo: Undo) -> bool:
    return leaves[first] is leaves[second]


def _can_vary(value: Any) -> bool:
    return is_number(value) or is_input(value) or is_array(value) or is_container(value)


def _identity(decoy: Decoy) -> Any:
    """A generator's draws are bound to the one object."""
    return decoy._real if type(decoy) is Generator else None


def _read_object(get: Callable[[], Any], kind: type, only: Any, leaves: list[Any], undo: Undo) -> bool:
    leaves.append(get())
    return type(leaves[-1]) is kind and (only is None or leaves[-1] is only)
