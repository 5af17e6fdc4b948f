"""What a graph's guards watch, kept so that a failed guard can be explained and learned from."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._arrays import Array
from ._decoys import Decoy, can_be_log
from ._lessons import Lessons
from ._native import Guards
from ._numbers import Live
from ._slots import Slot
from ._states import is_large_array
from ._tensors import Snapshot
from ._trees import (
    MAX_DEPTH,
    data_classes,
    is_array,
    is_container,
    is_input,
    is_number,
    is_plain_object,
    is_value,
    split,
)
from ._world import World

_MOST_PARTS = 4096


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """A value and all that it holds. An item whose key is an object, as in an optimizer's state, gives `object()`."""
    yield value
    if not issubclass(type(value), Decoy) and (is_container(value) or is_plain_object(value)):
        for part in split(value):
            for key, item in part.items():
                yield from _parts(item, depth + 1) if is_value(key) and depth < MAX_DEPTH else [object()]


class Data:
    """It is data if it holds tensors or numbers, and beside them nothing but plain values."""

    def __init__(self, value: Any) -> None:
        parts = list(itertools.islice(_parts(value), _MOST_PARTS))
        tensors = [part for part in parts if is_input(part) or is_array(part) or type(part) is Array]
        others = [part for part in parts if is_value(part) or is_container(part) or is_plain_object(part)]
        self.has_tensors = bool(tensors)
        self.classes = {type(part) for part in others if is_plain_object(part)}
        varies = self.has_tensors or any(isinstance(part, Live) or is_number(part) for part in others)
        self.is_data = varies and len(tensors) + len(others) == len(parts) < _MOST_PARTS


def learn_live(slot: Slot, lessons: Lessons) -> bool:
    """Makes a slot live if data has replaced its data."""
    old, new = Data(slot.old), Data(slot.get())
    if old.is_data and new.is_data:
        data_classes.update(old.classes & new.classes)
        lessons.live_slots.add(slot.route)
    return old.is_data and new.is_data


def learn_from_contents(world: World, lessons: Lessons, changed: list[Any]) -> None:
    """These objects have changed in place. A list may be a log, and an array may be an input."""
    ids = {id(each) for each in changed if can_be_log(each) or (is_array(each) and not is_large_array(each))}
    for slot in world.slots() if ids else ():
        if id(slot.old) in ids:
            (lessons.logs if can_be_log(slot.old) else lessons.live_slots).add(slot.route)


def learn_from_filling(world: World, lessons: Lessons, filled: list[Any]) -> None:
    """These were empty. A dict that is so again and again is scratch space, unlike a cache or an optimizer's state."""
    ids = {id(each) for each in filled if isinstance(each, dict) and all(map(is_value, each))}
    routes = {slot.route for slot in world.slots() if id(slot.old) in ids and None not in slot.route} if ids else set()
    lessons.live_slots |= routes & lessons.filled
    lessons.filled |= routes


class Watched:
    def __init__(self, world: World, snapshots: list[Snapshot]) -> None:
        self.world = world
        self.snapshots = snapshots

    def guard(self, guards: Guards) -> None:
        world = self.world
        for container in world.containers:
            container.guard(guards)
        for slot in world.single_slots.values():
            if not slot.is_live:
                slot.guard(guards)
        for state in world.states:
            state.guard(guards)

    def drop_unguarded(self) -> None:
        for slot in self.world.slots():
            if slot.is_live or not slot.is_used:
                slot.old = None

    def has_lost_memory(self) -> bool:
        """Whether a tensor has moved. Its old memory would otherwise stay allocated for the graph's sake."""
        return any(snapshot.has_moved() for snapshot in self.snapshots)

    def changed_slots(self) -> list[Slot]:
        return [
            slot for slot in self.world.slots() if slot.is_used and not slot.is_live and slot.differs_from(slot.old)
        ]

    def replaced_state(self) -> set[tuple[Any, int]]:
        """The slots whose tensors, modules or tables have been replaced, each with the id of the old one."""
        slots = [slot for slot in self.changed_slots() if isinstance(slot.old, Tensor | torch.nn.Module | dict)]
        return {(slot.identity, id(slot.old)) for slot in slots}

    def _changed_in_place(self) -> list[Any]:
        changed: list[Any] = [container for container in self.world.containers if container.has_other_keys()]
        return changed + [state for state in self.world.states if state.is_guarded and not state.is_unchanged()]

    def learn(self, lessons: Lessons, changed_once: dict[Any, int]) -> None:
        """Makes slots live whose numbers have changed. A tensor becomes an input only when it is replaced again."""
        for slot in self.changed_slots():
            now = slot.get()
            if not Data(now).has_tensors or changed_once.setdefault(slot.identity, id(now)) != id(now):
                learn_live(slot, lessons)
        learn_from_contents(self.world, lessons, [each.owner for each in self._changed_in_place()])

    def describe(self) -> str | None:
        world = self.world
        paths = [each.path for each in (*self.changed_slots(), *self._changed_in_place())]
        if paths:
            return f"`{world.text(paths[0])}` keeps changing"
        moved = next((snapshot.tensor for snapshot in self.snapshots if snapshot.has_moved()), None)
        return None if moved is None else f"`{world.name(moved)}` keeps getting new memory"
