"""Nested arguments and results: their leaves, their part of the cache's key, and copies with other leaves."""

import collections
import dataclasses
import enum
import numbers
import pathlib
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ._errors import CaptureError
from ._memory import POSITIONS
from ._native import Flattener

MAX_DEPTH = 64

ARRAY_TYPES = {
    numpy.dtype(name): getattr(torch, name)
    for name in "float64 float32 float16 int64 int32 int16 int8 uint8 bool".split()
}
# Classes of the user's whose objects have turned out to be mere holders of tensors and numbers, like dataclasses.
data_classes: "weakref.WeakSet[type]" = weakref.WeakSet()

_VALUES = (
    *(
        str,
        bytes,
        int,
        float,
        complex,
        range,
        frozenset,
        enum.Enum,
        pathlib.PurePath,
        types.NoneType,
        types.EllipsisType,
    ),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, numpy.number, numpy.bool_, numpy.dtype),
)
_CONTAINERS = (tuple, list, dict, collections.UserDict, types.SimpleNamespace)

Parts = tuple[dict[Any, Any], dict[str, Any]]


class Same:
    """A key that only the same object has."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


def is_value(value: object) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    return isinstance(value, _VALUES)


def is_number(value: object) -> bool:
    if isinstance(value, bool | enum.Enum):
        return False
    if isinstance(value, int | numpy.integer):
        return -(2**63) <= int(value) < 2**63
    return isinstance(value, float | numpy.floating)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array that a call copies in."""
    return type(value) is numpy.ndarray and value.dtype in ARRAY_TYPES


def tensor_of(array: Any) -> Tensor:
    """A tensor on the array's memory, if PyTorch can make one, and otherwise on a copy."""
    is_usual = array.flags.behaved and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_usual else array.copy())


def is_labels(value: Any) -> bool:
    """Whether it is a list of file names, texts or a tokenizer's encodings, which a step seldom reads."""
    if type(value) not in (list, tuple) or not value:
        return False
    kind = type(value[0])
    return (kind is str or kind.__module__ == "tokenizers") and all(type(item) is kind for item in value)


def is_plain_object(value: object) -> bool:
    """Whether it is of a user's class, and its `__dict__` is all there is to it."""
    kind: Any = type(value)
    if kind.__module__.partition(".")[0] in {"torch", "refrain", *sys.stdlib_module_names} or callable(value):
        return False
    has_more = any(hasattr(kind, name) for name in ("__slots__", "__del__", "__next__"))
    return kind.__new__ is object.__new__ and not has_more


def is_input(value: object) -> bool:
    """Whether it is a tensor that a call copies in. A parameter, or any tensor with a `.grad`, is the user's state."""
    if not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter) or value.layout is not torch.strided:
        return False
    is_plain = (
        type(value).__torch_dispatch__ is Tensor.__torch_dispatch__ and not value.is_conj() and not value.is_neg()
    )
    return is_plain and not (value.requires_grad and value.is_leaf and value.grad is not None)


def is_container(value: object) -> bool:
    if isinstance(value, torch.Size | torch.nn.Module | type):
        return False
    return isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(value) or type(value) in data_classes


def split(value: Any) -> Parts:
    """The items and the attributes of an object."""
    items: dict[Any, Any] = {}
    if isinstance(value, tuple | list):
        items = dict(enumerate(value))
    elif isinstance(value, dict):
        items = dict(_base_of(value).items(value))
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    return items, attributes


def _base_of(value: dict[Any, Any]) -> Any:
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict


def join(kind: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """The reverse of `split`. No code of the class runs."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items.values()) if hasattr(kind, "_fields") else kind(tuple(items.values()))
    return refill(kind.__new__(kind), items, attributes)


def refill(value: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if isinstance(value, list):
        list.__setitem__(value, slice(None), list(items.values()))
    elif isinstance(value, dict):
        base = _base_of(value)
        base.clear(value)
        for key, item in items.items():
            base.__setitem__(value, key, item)
    if hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update(attributes)
    else:
        for name, attribute in attributes.items():
            object.__setattr__(value, name, attribute)
    return value


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Any:
    """Adds the tensors, the numbers and the mutable containers of `value` to `leaves`, and returns its key.

    Only the tuple of a call's arguments has the depth 0.
    """
    kind = type(value)
    if kind is float or (kind is int and -(2**63) <= value < 2**63):
        leaves.append(value)
        return kind
    if (
        kind is Tensor and not value.requires_grad and value.layout is torch.strided and not value.is_conj()
    ) or is_input(value):
        leaves.append(value)
        return kind, value.dtype, value.shape, value.stride(), value.device, value.requires_grad
    if depth > MAX_DEPTH:
        raise CaptureError(f"an argument contains itself, or is nested more than {MAX_DEPTH} levels deep")
    if depth and is_labels(value):
        leaves.append(value)
        return kind, len(value)
    if kind is tuple:
        return tuple([flatten(item, leaves, depth + 1) for item in value])
    if kind is dict or kind is list:
        leaves.append(value)
        pairs = value.items() if kind is dict else enumerate(value)
        return kind, *[(key, flatten(item, leaves, depth + 1)) for key, item in pairs]
    if is_array(value):
        return kind, flatten(tensor_of(value), leaves)
    if is_number(value):
        leaves.append(plain_number(value))
        return kind
    if kind is slice:
        return kind, repr(value) if all(map(is_value, (value.start, value.stop, value.step))) else Same(value)
    if is_container(value):
        if not isinstance(value, tuple):
            leaves.append(value)
        return kind, *[(key, flatten(item, leaves, depth + 1)) for part in split(value) for key, item in part.items()]
    return (kind, value) if is_value(value) else Same(value)


FLATTENER = Flattener(flatten, Tensor, POSITIONS)


def plain_number(value: Any) -> float:
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def mapped(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy of a container, with `change(key, item)` for each item and attribute."""
    items, attributes = ({key: change(key, item) for key, item in part.items()} for part in split(value))
    return join(type(value), items, attributes)
