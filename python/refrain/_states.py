"""Objects whose state can only be taken and put back as a whole: sets, NumPy arrays, random generators and the like."""

import array
import builtins
import collections
import contextvars
import functools
import gc
import pickle
import random
import types
from collections.abc import Callable
from typing import Any

import numpy

from ._native import Guards
from ._slots import ABSENT, Path

# To compare a larger array in each call would take milliseconds.
_MOST_COMPARED_BYTES = 1 << 24


class State:
    is_guarded = True

    def __init__(self, owner: Any, path: Path, take: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.owner = owner
        self.path = path
        self.take = take
        self.put = put
        self.old = take()

    def is_unchanged(self) -> bool:
        now = self.take()
        if isinstance(now, list):
            return len(now) == len(self.old) and all(map(Guards.same, now, self.old))
        return bool(now == self.old)

    def guard(self, guards: Guards) -> None:
        # Each of PyTorch's modules has an empty set.
        if isinstance(self.owner, set | collections.deque) and not self.old:
            # The length is a deque's first field, and a set's second.
            guards.add_field(self.owner, object.__basicsize__ + (8 if isinstance(self.owner, set) else 0))
        elif self.is_guarded:
            guards.add_call(self.is_unchanged, (), True)


class GeneratorState(State):
    """`get` and `set` are the quick forms of `take` and `put`, for a state that need not be compared."""

    is_guarded = False

    def __init__(self, generator: Any, path: Path) -> None:
        self.get: Callable[[], Any]
        self.set: Callable[[Any], object]
        if isinstance(generator, random.Random):
            self.get, self.set = generator.getstate, generator.setstate
        elif isinstance(generator, numpy.random.RandomState):
            self.get, self.set = functools.partial(generator.get_state, legacy=False), generator.set_state
        else:
            self.get = functools.partial(getattr, generator.bit_generator, "state")
            self.set = functools.partial(setattr, generator.bit_generator, "state")
        get, put = self.get, self.set
        super().__init__(generator, path, lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)))

    def return_to(self, state: Any) -> None:
        self.set(state)
        self.old = self.take()


class Names(State):
    """The names that a class or a module defines. Their values have slots of their own."""

    def __init__(self, owner: Any, path: Path) -> None:
        super().__init__(owner, path, functools.partial(_names_of, owner), functools.partial(_drop_other_names, owner))

    def guard(self, guards: Guards) -> None:
        # `vars` of a class gives only a proxy of its dict. A dict's first field is its length.
        [names] = gc.get_referents(vars(self.owner)) if isinstance(self.owner, type) else [vars(self.owner)]
        guards.add_field(names, object.__basicsize__)


def _names_of(owner: Any) -> list[str]:
    """It omits builtins, which a recording shadows for a while, and modules, which an import adds only once."""
    return [
        name
        for name, value in list(vars(owner).items())
        if not issubclass(type(value), types.ModuleType) and (isinstance(owner, type) or name not in vars(builtins))
    ]


def _drop_other_names(owner: Any, names: list[str]) -> None:
    for name in set(_names_of(owner)).difference(names):
        delattr(owner, name)


def is_generator(value: object) -> bool:
    is_seeded = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return is_seeded or isinstance(value, numpy.random.RandomState | numpy.random.Generator)


def is_large_array(value: object) -> bool:
    return isinstance(value, numpy.ndarray) and value.nbytes > _MOST_COMPARED_BYTES


def state_of(value: Any, path: Path) -> State | None:
    if isinstance(value, numpy.ndarray) and (value.flags.writeable or not is_large_array(value)):
        return State(value, path, lambda: (value.shape, value.tobytes()), functools.partial(_refill_array, value))
    if isinstance(value, set | collections.deque | bytearray | array.array):
        return State(value, path, functools.partial(list, value), functools.partial(refill_collection, value))
    if isinstance(value, contextvars.ContextVar):
        return State(value, path, lambda: [value.get(ABSENT)], lambda old: old[0] is ABSENT or value.set(old[0]))
    return GeneratorState(value, path) if is_generator(value) else None


def refill_collection(collection: Any, items: list[Any]) -> None:
    if isinstance(collection, array.array):
        del collection[:]
    else:
        collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _refill_array(target: Any, state: tuple[Any, bytes]) -> None:
    target[...] = numpy.frombuffer(state[1], target.dtype).reshape(state[0])
