"""What a call does to Python's objects after its launch. Each effect notes how to take it back if the launch fails."""

import collections
import itertools
from typing import Any

from torch import UntypedStorage

from . import _numbers
from ._launcher import Undo
from ._memory import swap_memory
from ._slots import Slot
from ._states import refill_collection
from ._templates import Template, Values, built
from ._trees import is_container, refill, split


def append(leaf: int, template: Template, values: Values, undo: Undo) -> None:
    log = values.leaves[leaf]
    if type(log) is not list and len(log) == log.maxlen:
        undo.append((log.extendleft, list(itertools.islice(log, 1))))
    item = template(values)
    log.append(item)
    undo.append((_take_out, log, item))


def put(leaf: int, template: Template, values: Values, undo: Undo) -> None:
    values.leaves[leaf].put(template(values))


def _take_out(log: Any, item: Any) -> None:
    """The user may have changed the list since."""
    for position in reversed(range(len(log))):
        if log[position] is item:
            del log[position]
            return


def set_slot(slot: Slot, template: Template, values: Values, undo: Undo) -> None:
    undo.append((slot.set, slot.get()))
    slot.set(template(values))


def set_attribute(leaf: int, name: str, template: Template, values: Values, undo: Undo) -> None:
    undo.append((setattr, values.leaves[leaf], name, getattr(values.leaves[leaf], name, None)))
    setattr(values.leaves[leaf], name, template(values))


def refill_argument(leaf: int, parts: list[dict[Any, Template]], values: Values, undo: Undo) -> None:
    undo.append((refill, values.leaves[leaf], *split(values.leaves[leaf])))
    refill(values.leaves[leaf], *(built(part, values) for part in parts))


def fill(storage: UntypedStorage, output: int, values: Values, undo: Undo) -> None:
    swap_memory(storage, values.tensors[output].untyped_storage())


def resolve(number: _numbers.Live, template: Template, values: Values, undo: Undo) -> None:
    number.settle(template(values))


def make_plain(roots: list[Any], values: Values, undo: Undo) -> None:
    """Replaces live numbers by their values, in the containers that the function has left changed."""
    seen = set()

    def plain(value: Any) -> Any:
        if isinstance(value, _numbers.Live):
            return value.hint
        if type(value) is tuple:
            parts = tuple(map(plain, value))
            return value if all(new is old for new, old in zip(parts, value, strict=True)) else parts
        if id(value) in seen:
            return value
        seen.add(id(value))
        if isinstance(value, set | collections.deque):
            refill_collection(value, list(map(plain, value)))
        elif isinstance(value, dict | list) or (is_container(value) and not isinstance(value, tuple)):
            before = split(value)
            items, attributes = ({plain(key): plain(item) for key, item in part.items()} for part in before)
            pairs = [pair for part in before for pair in part.items()]
            if any(plain(each) is not each for pair in pairs for each in pair):
                refill(value, items, attributes)
        return value

    plain(roots)
