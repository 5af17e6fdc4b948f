"""Products with a sparse matrix, such as a graph's adjacency, as a gather and a sum over its entries.

A sparse tensor only holds dense ones, its indices and its values, and those are what a recording sees.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ._memory import storage_id
from ._recorder import Recorder
from ._tape import layout_refusal

aten = torch.ops.aten

_ACCESSORS = {
    torch.sparse_coo: (aten._indices, aten._values),
    torch.sparse_csr: (aten.crow_indices, aten.col_indices, aten.values),
    torch.sparse_csc: (aten.ccol_indices, aten.row_indices, aten.values),
}
# These read no element.
_STRUCTURAL = frozenset(
    """_indices _values indices values crow_indices col_indices ccol_indices row_indices _nnz sparse_dim dense_dim _dimI
    _dimV is_coalesced detach _sparse_coo_tensor_with_dims_and_tensors""".split()
)


def is_involved(name: str, args: tuple[Any, ...]) -> bool:
    if name not in _STRUCTURAL and name not in _OPS:
        return False
    return name.startswith("_sparse_coo") or any(isinstance(x, Tensor) and x.layout in _ACCESSORS for x in args)


def dispatch(recorder: Recorder, name: str, func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    sparse = [x for x in args if isinstance(x, Tensor) and x.layout in _ACCESSORS]
    with recorder.paused():
        for x in sparse:
            _guard(recorder, x)
        if name in _STRUCTURAL:
            return func(*args, **kwargs)
    is_matrix = (x.dim() == 2 and x.dense_dim() == 0 for x in sparse)
    result = _OPS[name](*args, **kwargs) if not func._schema.is_mutable and all(is_matrix) else NotImplemented
    if result is NotImplemented:
        raise layout_refusal(sparse[0])
    return result


def _parts(x: Tensor) -> list[Tensor]:
    return [accessor(x) for accessor in _ACCESSORS[x.layout]]


def _guard(recorder: Recorder, x: Tensor) -> None:
    """An op in place may give the user's sparse tensor other indices and values."""

    def state() -> Any:
        parts = _parts(x.detach())
        return x.shape, [(storage_id(part), part.data_ptr(), part.shape, part.stride()) for part in parts]

    if ("sparse", id(x)) not in recorder.known and not any(map(recorder.tape.is_placeholder, _parts(x))):
        recorded = recorder.known["sparse", id(x)] = state()
        recorder.readers.append(lambda *_: bool(state() == recorded))


def _entries(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the column and the value of each entry."""
    *indices, values = _parts(x)
    if x.layout is torch.sparse_coo:
        return indices[0][0], indices[0][1], values
    starts, inner = (index.long() for index in indices)
    outer = torch.searchsorted(starts, torch.arange(len(values), device=x.device), right=True) - 1
    return (outer, inner, values) if x.layout is torch.sparse_csr else (inner, outer, values)


def _from_entries(rows: Tensor, columns: Tensor, values: Tensor, shape: Any) -> Tensor:
    indices = torch.stack([rows, columns]).to(values.device)
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    matrix: Tensor = aten._sparse_coo_tensor_with_dims_and_tensors(2, 0, shape, indices, values, **options)
    return matrix


def _transposed(x: Tensor, first: int = 0, second: int = 1) -> Tensor:
    rows, columns, values = _entries(x)
    return _from_entries(columns, rows, values, x.shape[::-1]) if (first - second) % 2 else x.detach()


def _converted(x: Tensor, *, dtype: Any = None, device: Any = None, layout: Any = None, **_: Any) -> Any:
    rows, columns, values = _entries(x)
    if layout not in (None, x.layout):
        return NotImplemented
    return _from_entries(rows, columns, values.to(device, dtype, copy=True), x.shape)


def _dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    rows, columns, values = _entries(x)
    return values.new_zeros(x.shape).index_put((rows, columns), values, accumulate=True)


def _product(left: Tensor, right: Tensor) -> Any:
    if right.layout is not torch.strided:
        return _product(right.t(), left.t()).t().contiguous() if left.layout is torch.strided else NotImplemented
    if left.shape[1] != len(right) or left.dtype != right.dtype:
        operands = f"{left.dtype} {list(left.shape)} and {right.dtype} {list(right.shape)}"
        raise RuntimeError(f"{operands} cannot be multiplied")
    rows, columns, values = _entries(left)
    terms = right.index_select(0, columns) * values.reshape(-1, *(1,) * (right.dim() - 1))
    return terms.new_zeros(left.shape[:1] + right.shape[1:]).index_add(0, rows, terms)


def _added_product(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _product(left, right) if x.layout is torch.strided else NotImplemented
    if product is NotImplemented:
        return product
    return product * alpha if beta == 0 else product * alpha + x * beta


_OPS: dict[str, Callable[..., Any]] = {
    "t": _transposed,
    "transpose": _transposed,
    "_to_copy": _converted,
    "_to_dense": _dense,
    "mm": _product,
    "mv": _product,
    "addmm": _added_product,
    "_sparse_addmm": _added_product,
}
