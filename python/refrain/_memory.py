"""Storages with no memory, and all that Refrain knows about the layout of PyTorch's C++ objects.

A guard compares the bytes of a tensor's `TensorImpl`, since asking PyTorch for the same facts takes ten times as long.
The positions are found on a sample tensor at import, which fails if they are not as expected.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from . import _native

_C: Any = torch._C
_WORD = 8
# Both objects start with a pointer to their virtual functions, and their reference counts. A Python object has as many
# words in front of its pointer to the `TensorImpl`.
_COUNTS = 1
_FIRST_FIELD = 2
# A `StorageImpl` goes on with four words of `DataPtr`, its size and its flags.
_MEMORY_FIELDS = range(_FIRST_FIELD, 8)
_UNKNOWN_LAYOUT = f"this version of Refrain does not know the tensors of PyTorch {torch.__version__}"
NO_MEMORY = "this tensor has no memory, since refrain.capture is recording it; use PyTorch's ops to read it"


def _words(address: int, count: int) -> Any:
    return (ctypes.c_uint64 * count).from_address(address)


def _calibrate() -> tuple[int, int]:
    """The number of words of a `TensorImpl` to compare, and the position of a storage's allocator."""
    sample = torch.empty(3, 5, device="cpu")
    storage = sample.untyped_storage()
    tensor_words = _words(sample._cdata, 32)
    storage_words = _words(storage._cdata, 10)
    keys = _C._dispatch_keys(sample).raw_repr()
    last = next((position for position in range(32) if tensor_words[position] == keys), None)
    found = (tensor_words[_FIRST_FIELD], storage_words[_FIRST_FIELD], storage_words[6])
    if last is None or found != (storage._cdata, storage.data_ptr(), storage.nbytes()):
        raise ImportError(_UNKNOWN_LAYOUT)
    return last + 1 - _FIRST_FIELD, 8 if storage_words[8] else 9


def _changed_word(address: int, count: int, change: Callable[[], object]) -> int:
    """The offset in bytes of the first word that `change` writes."""
    before = list(_words(address, count))
    change()
    return next(_WORD * position for position, word in enumerate(_words(address, count)) if word != before[position])


def _calibrate_fields() -> tuple[int, dict[str, int], dict[str, int]]:
    """Offsets: of the `AutogradMeta` in a `TensorImpl`, of some fields in that, and of others in the Python object."""
    sample = torch.empty(1, device="cpu")
    meta = _changed_word(sample._cdata, _FIRST_FIELD + _TENSOR_WORDS, sample.requires_grad_)

    def offsets(address: int, count: int, **values: Any) -> dict[str, int]:
        return {name: _changed_word(address, count, partial(setattr, sample, name, values[name])) for name in values}

    in_object = offsets(id(sample), 5, _backward_hooks={}, _post_accumulate_grad_hooks={})
    in_meta = offsets(_words(sample._cdata + meta, 1)[0], 20, grad=torch.empty(1, device="cpu"), requires_grad=False)
    return meta, in_meta, in_object


class Positions(NamedTuple):
    """The fields of `Positions` in `python/src/leaves.rs`."""

    implementation: int
    autograd_meta: int
    rank: int
    element_type: int
    dispatch_keys: int


def _calibrate_positions() -> Positions:
    sample = torch.empty(3, 7, device="cpu")
    keys = _FIRST_FIELD + _TENSOR_WORDS - 1
    words = list(_words(sample._cdata, keys))
    rank = next(position for position in range(keys) if words[position : position + 3] == [2, 3, 7])
    torch._C._increment_version([sample])
    version = ctypes.c_uint32.from_address(version_address(sample)).value
    # Five sizes and five strides follow the rank, and then the offset and the number of elements.
    found = (_words(id(sample), 3)[_FIRST_FIELD], words[rank + 6 : rank + 8], words[rank + 12], version)
    if found != (sample._cdata, [7, 1], 21, 1):
        raise ImportError(_UNKNOWN_LAYOUT)
    return Positions(_FIRST_FIELD, _AUTOGRAD_META // _WORD, rank, rank + 13, keys)


def guard_layout(guards: _native.Guards, tensor: Tensor) -> None:
    """Guards a tensor's memory, type, sizes and strides. The caller keeps the tensor and its storage alive."""
    _guard_identity(guards, tensor)
    guards.add_words(tensor._cdata + _FIRST_FIELD * _WORD, _TENSOR_WORDS, 1)
    guards.add_words(storage_id(tensor) + _FIRST_FIELD * _WORD, 1, 2)


def _guard_identity(guards: _native.Guards, tensor: Tensor) -> None:
    """`torch.utils.swap_tensors` gives a Python object another `TensorImpl`, and the old one may then be freed."""
    guards.add_words(id(tensor) + _FIRST_FIELD * _WORD, 1, 0)


def guard_field(guards: _native.Guards, tensor: Tensor, name: str) -> bool:
    """Guards an attribute of a tensor as it is now, if it is one whose place is known. The caller keeps both alive."""
    if name in _OBJECT_FIELDS:
        guards.add_words(id(tensor) + _OBJECT_FIELDS[name], 1, 0)
    elif name in _META_FIELDS:
        _guard_identity(guards, tensor)
        guards.add_words(tensor._cdata + _AUTOGRAD_META, 1, 1)
        if meta := _words(tensor._cdata + _AUTOGRAD_META, 1)[0]:
            guards.add_words(meta + _META_FIELDS[name], 1, 2)
    return name in _OBJECT_FIELDS or name in _META_FIELDS


def guard_references(guards: _native.Guards, tensor: Tensor) -> None:
    """Guards the number of references to a tensor from C++, and to its storage. It needs `guard_layout` too."""
    guards.add_words(tensor._cdata + _COUNTS * _WORD, 1, 1)
    guards.add_words(storage_id(tensor) + _COUNTS * _WORD, 1, 2)


def version_address(tensor: Tensor) -> int:
    """The address of the counter behind `tensor._version`. `guard_layout` guards that it stays."""
    return int(_words(tensor._cdata + _VERSION_COUNTER * _WORD, 1)[0] + _FIRST_FIELD * _WORD)


def storage_id(tensor: Tensor) -> int:
    return int(_C._storage_address(tensor))


def storage_users(storage: UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata))


def swap_memory(a: UntypedStorage, b: UntypedStorage) -> None:
    """Exchanges the memory of two storages of one size, under all tensors that use them."""
    left = _words(a._cdata, 10)
    right = _words(b._cdata, 10)
    for position in (*_MEMORY_FIELDS, _ALLOCATOR):
        left[position], right[position] = right[position], left[position]


def storage_at(address: int, size: int, device: torch.device) -> UntypedStorage:
    """A storage that does not own its memory."""
    storage: UntypedStorage = _C._construct_storage_from_data_pointer(address, device, size)
    return storage


def tensor_on(
    storage: UntypedStorage, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0
) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def placeholder(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], device: torch.device) -> Tensor:
    """An ordinary tensor, but with no memory: PyTorch can take views of it and differentiate it, and nothing else."""
    storage = storage_at(0, span(shape, strides) * dtype.itemsize, device)
    tensor = tensor_on(storage, dtype, shape, strides)
    if storage.nbytes():
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, NO_MEMORY)
    return tensor


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def memory_shape(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The sizes of a view in the order of memory, if it has each element of its span once."""
    expected = 1
    sizes = []
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return None
        expected *= size
        sizes.append(size)
    return tuple(shape) if tuple(strides) == row_major(shape) else tuple(reversed(sizes))


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """A tensor's strides if it has no gaps or repeats, and otherwise those of its contiguous copy."""
    strides = tensor.stride()
    return strides if memory_shape(tensor.shape, strides) is not None else row_major(tensor.shape)


with torch.inference_mode(False):
    _TENSOR_WORDS, _ALLOCATOR = _calibrate()
    _AUTOGRAD_META, _META_FIELDS, _OBJECT_FIELDS = _calibrate_fields()
    # The pointer to the `ExtraMeta` lies between the two.
    _VERSION_COUNTER = _AUTOGRAD_META // _WORD + 2
    POSITIONS = _calibrate_positions()
