"""What a graph's guards watch, kept so that a failed guard can be explained and learned from."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ._native import Guards
from ._numbers import Live
from ._slots import Slot
from ._tensors import Snapshot
from ._trees import MAX_DEPTH, is_container, is_input, is_number, is_value, split
from ._world import World


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if is_container(value) and depth < MAX_DEPTH:
        for part in split(value):
            for item in part.values():
                yield from _leaves(item, depth + 1)
    else:
        yield value


def is_data(value: Any) -> bool:
    """Whether it could be an argument with nothing but numbers, tensors and plain values, and is not plain all through."""
    varies = False
    for count, leaf in enumerate(_leaves(value)):
        if isinstance(leaf, Live) or is_number(leaf) or is_input(leaf):
            varies = True
        elif not is_value(leaf) or count > MAX_DEPTH**2:
            return False
    return varies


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
        for state in world.opaque:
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

    def learn(self, changed_once: dict[Any, Any]) -> None:
        """Makes slots live whose numbers have changed. A tensor becomes an input only when it is replaced again."""
        for slot in self.changed_slots():
            now = slot.get()
            if is_data(slot.old) and is_data(now):
                has_tensors = any(isinstance(leaf, Tensor) for leaf in _leaves(now))
                if not has_tensors or changed_once.setdefault(slot.identity, id(now)) != id(now):
                    self.world.live[slot.identity] = slot.owner

    def describe(self) -> str | None:
        world = self.world
        paths = [slot.path for slot in self.changed_slots()]
        paths += [container.path for container in world.containers if container.has_other_keys()]
        paths += [state.path for state in world.opaque if state.is_guarded and not state.is_unchanged()]
        if paths:
            return f"`{world.text(paths[0])}` keeps changing"
        moved = next((snapshot.tensor for snapshot in self.snapshots if snapshot.has_moved()), None)
        return None if moved is None else f"`{world.name(moved)}` keeps getting new memory"
