"""NumPy arrays that go into a graph or come out of it.

The function gets a decoy with a placeholder behind it. That is enough to reshape, convert and scale the array, to make
a tensor of it, and to return it. NumPy's other work needs the real array, and so a recording for each call.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from ._decoys import Decoy
from ._errors import user_frame
from ._numbers import Live
from ._patching import Patch
from ._recorder import Recorder
from ._tape import HOST
from ._trees import ARRAY_TYPES

_NUMPY_TYPES = {theirs: ours for ours, theirs in ARRAY_TYPES.items()}


class Array(Decoy):
    _told = frozenset(["shape", "dtype", "ndim", "size", "len"])
    _tensor: Tensor

    def __init__(self, recorder: Recorder, tensor: Tensor, name: str) -> None:
        # An array with this shape and type, and no elements of its own.
        super().__init__(recorder, numpy.broadcast_to(numpy.zeros((), _NUMPY_TYPES[tensor.dtype]), tensor.shape), name)
        vars(self)["_tensor"] = tensor

    def _used(self, name: str) -> Any:
        if name not in self._told:
            self._give_up()
        return self._real

    def _like(self, tensor: Tensor) -> "Array":
        return Array(self._recorder, tensor, self._name)

    def _converted(self, dtype: Any) -> Tensor:
        if numpy.dtype(dtype) not in ARRAY_TYPES:
            self._give_up()
        return self._tensor.to(ARRAY_TYPES[numpy.dtype(dtype)], copy=True)

    def astype(self, dtype: Any) -> "Array":
        return self._like(self._converted(dtype))

    def copy(self) -> "Array":
        return self._like(self._tensor.clone(memory_format=torch.contiguous_format))

    def flatten(self) -> "Array":
        return self.copy().reshape(-1)

    def reshape(self, *shape: Any) -> "Array":
        return self._like(self._tensor.reshape(self._real.reshape(*shape).shape))

    def squeeze(self, axis: Any = None) -> "Array":
        return self.reshape(self._real.squeeze(axis).shape)

    def transpose(self, *axes: Any) -> "Array":
        return self._like(self._tensor.permute(*axes or [list(reversed(range(self.ndim)))]))

    T = property(transpose)

    def item(self) -> Any:
        return self._tensor.item()

    def tolist(self) -> Any:
        return self._tensor.tolist()

    def __iter__(self) -> Iterator[Any]:
        # Any other reader, such as `torch.Tensor(array)`, would go on to ask for each element's value.
        if "extend" not in user_frame().f_code.co_names:
            self._give_up()
        return iter(self.tolist() if self.ndim == 1 else map(self._like, self._tensor.unbind()))

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        is_forward = (type(part) is slice and (part.step or 1) > 0 for part in parts)
        is_basic = (type(part) is int or part is None or part is Ellipsis for part in parts)
        if not all(map(operator.or_, is_forward, is_basic)):
            self._give_up()
        part = self._tensor[index]
        return self._like(part) if part.dim() > 0 else part.item()

    def _arithmetic(self, function: Callable[[Any, Any], Any], other: Any) -> "Array":
        if type(other) is not Array and type(other) not in (int, float) and not isinstance(other, Live):
            self._give_up()
        sample = numpy.ones(1, other.dtype) if type(other) is Array else other.__class__(1)
        dtype = function(numpy.ones(1, self.dtype), sample).dtype
        return self._like(function(self._converted(dtype), other._converted(dtype) if type(other) is Array else other))


def _operator(function: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Array]:
    return lambda self, other: self._arithmetic(function, other)


for _name in ("add", "sub", "mul", "truediv"):
    _function = getattr(operator, _name)
    setattr(Array, f"__{_name}__", _operator(_function))
    setattr(Array, f"__r{_name}__", _operator(functools.partial(lambda f, right, left: f(left, right), _function)))


def can_be_array(tensor: Tensor) -> bool:
    return tensor.dtype in _NUMPY_TYPES and tensor.layout is torch.strided


def _from_numpy(recorder: Recorder, original: Any, array: Any) -> Any:
    return array._tensor.detach() if type(array) is Array else original(array)


def _as_tensor(recorder: Recorder, original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    return original(data._tensor.detach() if type(data) is Array else data, *args, **kwargs)


def _tensor(recorder: Recorder, original: Any, data: Any, **kwargs: Any) -> Any:
    if type(data) is not Array:
        return original(data, **kwargs)
    with recorder.paused():
        like = original(numpy.zeros(0, data.dtype), **kwargs)
    return data._tensor.to(like.device, like.dtype, copy=True).requires_grad_(like.requires_grad)


def _with_tensors(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_tensors, index))
    return index._tensor if type(index) is Array else index


def _indexed(recorder: Recorder, original: Any, x: Tensor, index: Any, *value: Any) -> Any:
    return original(x, _with_tensors(index), *value)


class _Constructor:
    """Stands in for `torch.FloatTensor` and the like, once the function has an `Array`."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Array:
            return args[0]._tensor.detach().to(HOST, self.kind.dtype)
        return self.kind(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.kind)


def _type(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*(arg.kind if type(arg) is _Constructor else arg for arg in args), **kwargs)


def constructors() -> dict[str, Any]:
    return {name: _Constructor(getattr(torch, name)) for name in ("FloatTensor", "LongTensor", "BoolTensor")}


def patches() -> Iterator[Patch]:
    yield torch, "from_numpy", _from_numpy
    yield torch, "as_tensor", _as_tensor
    yield torch, "tensor", _tensor
    yield Tensor, "type", _type
    yield Tensor, "__getitem__", _indexed
    yield Tensor, "__setitem__", _indexed
