"""Nested arguments and results: their leaves, their part of the cache's key, and copies with other leaves."""

import collections
import dataclasses
import enum
import numbers
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._errors import CaptureError

MAX_DEPTH = 64

_VALUES = (str, bytes, bool, complex, range, frozenset, enum.Enum, torch.dtype, torch.device, torch.Size, int)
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
    return value is None or isinstance(value, _VALUES) or isinstance(value, float)


def is_number(value: object) -> bool:
    if isinstance(value, bool | enum.Enum):
        return False
    return isinstance(value, numbers.Real) and (
        not isinstance(value, numbers.Integral) or -(2**63) <= int(value) < 2**63
    )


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
    return isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(value)


def split(value: Any) -> Parts:
    """The items and the attributes of an object."""
    items = (
        dict(enumerate(value))
        if isinstance(value, tuple | list)
        else dict(dict.items(value))
        if isinstance(value, dict)
        else {}
    )
    if isinstance(value, collections.OrderedDict):
        items = dict(collections.OrderedDict.items(value))
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    return items, attributes


def join(kind: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """The reverse of `split`. No code of the class runs."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items.values()) if hasattr(kind, "_fields") else kind(tuple(items.values()))
    return refill(kind.__new__(kind), items, attributes)


def refill(value: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if isinstance(value, list):
        list.__setitem__(value, slice(None), list(items.values()))
    elif isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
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
    """Adds the tensors, the numbers and the mutable containers of `value` to `leaves`, and returns its key."""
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
    if kind is tuple:
        return tuple([flatten(item, leaves, depth + 1) for item in value])
    if is_number(value):
        return flatten(plain_number(value), leaves)
    if is_container(value):
        if not isinstance(value, tuple):
            leaves.append(value)
        return kind, *[(key, flatten(item, leaves, depth + 1)) for part in split(value) for key, item in part.items()]
    return (kind, value) if is_value(value) else Same(value)


def plain_number(value: Any) -> float:
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def mapped(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy of a container, with `change(key, item)` for each item and attribute."""
    items, attributes = ({key: change(key, item) for key, item in part.items()} for part in split(value))
    return join(type(value), items, attributes)
