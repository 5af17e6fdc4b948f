"""Snapshots of the places in Python's objects that a function may read or write, and the guards on them."""

import collections
import dataclasses
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._memory import guard_field
from ._native import Guards

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
# A guard accepts any value in its place.
_ANY = object()

# A parent and a key, which `World.name` turns into text when it is needed.
Path = tuple[Any, Any] | None
# The keys of a path, from the last to the first. It stays the same when an object on the way is replaced.
Route = tuple[str | int | None, ...]


class Slot:
    """An item of a dict or a list. `given` is what the function finds there: `old`, or a stand-in."""

    __slots__ = ("given", "is_live", "is_used", "key", "old", "owner", "path")

    def __init__(self, owner: Any, key: Any, path: Path) -> None:
        self.owner = owner
        self.key = key
        self.path = path
        self.old = self.given = self.get()
        self.is_used = self.is_live = False

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.owner), self.key if isinstance(self.key, str | int) else id(self.key)

    @property
    def route(self) -> Route:
        keys = []
        path = self.path
        while path is not None:
            path, key = path
            keys.append(key if type(key) is str or type(key) is int else None)
        return tuple(keys)

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return dict.get(self.owner, self.key, ABSENT)
        return self.owner[self.key] if self.key < len(self.owner) else ABSENT

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.owner.pop(self.key, None)
        elif isinstance(self.owner, dict) and self.key in self.owner:
            dict.__setitem__(self.owner, self.key, value)
        else:
            self.owner[self.key] = value

    def give(self, stand_in: Any) -> None:
        if stand_in is not self.given:
            self.given = stand_in
            self.set(stand_in)

    def reader(self) -> Callable[[], Any]:
        if isinstance(self.owner, dict):
            return functools.partial(dict.get, self.owner, self.key, ABSENT)
        return functools.partial(operator.getitem, self.owner, self.key)

    def guard(self, guards: Guards) -> None:
        guards.add_item(self.owner, self.key, self.old, ABSENT)

    def differs_from(self, value: Any) -> bool:
        now = self.get()
        return now is not value and not Guards.same(now, value)


class Attribute(Slot):
    """An attribute that lies in no dict of its own: of a class, a closure's cell, a tensor, or in `__slots__`."""

    __slots__ = ()

    def get(self) -> Any:
        try:
            return vars(self.owner)[self.key] if isinstance(self.owner, type) else getattr(self.owner, self.key)
        except (AttributeError, KeyError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        if value is ABSENT:
            delattr(self.owner, self.key)
        elif dataclasses.is_dataclass(type(self.owner)):
            # It may be frozen.
            object.__setattr__(self.owner, self.key, value)
        else:
            setattr(self.owner, self.key, value)

    def reader(self) -> Callable[[], Any]:
        return self.get

    def guard(self, guards: Guards) -> None:
        if isinstance(self.owner, type):
            # `vars` gives only a proxy of the dict.
            guards.add_item(gc.get_referents(vars(self.owner))[0], self.key, self.old, ABSENT)
        elif isinstance(self.owner, Tensor) and self.get() is self.old and guard_field(guards, self.owner, self.key):
            pass
        elif self.old is ABSENT:
            guards.add_call(self.get, (), ABSENT)
        elif isinstance(self.owner, types.CellType) and self.key == "cell_contents":
            # The pointer to the contents is a cell's only field.
            guards.add_cell(self.owner, object.__basicsize__, self.key, self.old)
        else:
            guards.add_attribute(self.owner, sys.intern(self.key), self.old)


class Container:
    """The keys of a dict or the length of a list, with a slot for each item."""

    __slots__ = ("order", "owner", "path", "slots")

    def __init__(self, owner: Any, path: Path) -> None:
        self.owner = owner
        self.path = path
        self.slots = [Slot(owner, key, (path, key)) for key in self._keys()]
        # `move_to_end` changes only the order that an `OrderedDict` keeps beside the dict's own.
        self.order = list(owner) if isinstance(owner, collections.OrderedDict) else None

    def _keys(self) -> Any:
        return dict.keys(self.owner) if isinstance(self.owner, dict) else range(len(self.owner))

    def has_other_keys(self) -> bool:
        keys = self._keys()
        if len(keys) != len(self.slots) or (self.order and not all(map(Guards.same, self.owner, self.order))):
            return True
        return isinstance(self.owner, dict) and not all(map(Guards.same, keys, (slot.key for slot in self.slots)))

    def restore(self) -> None:
        if isinstance(self.owner, list):
            self.owner[:] = [slot.old for slot in self.slots]
            return
        base: Any = dict if self.order is None else collections.OrderedDict
        old = {slot.key: slot.old for slot in self.slots}
        base.clear(self.owner)
        for key in old if self.order is None else self.order:
            base.__setitem__(self.owner, key, old[key])

    def guard(self, guards: Guards) -> None:
        values = [slot.old if slot.is_used and not slot.is_live else _ANY for slot in self.slots]
        if self.order and len(self.order) > 1:
            guards.add_call(tuple, (self.owner,), tuple(self.order))
        if isinstance(self.owner, dict):
            guards.add_dict(self.owner, [slot.key for slot in self.slots], values, _ANY)
        else:
            guards.add_list(self.owner, values, _ANY)
