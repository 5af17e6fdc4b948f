"""Ops as other ops, where PyTorch has no decomposition. Each gives its results in any shape of the right size."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _signbit(x: Tensor) -> Tensor:
    """A NaN counts as positive. Its sign differs between devices."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


def _ignoring_nan(extreme: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: extreme(torch.where(x.isnan(), y, x), torch.where(y.isnan(), x, y))


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    dtype = torch.promote_types(torch.result_type(x, y), torch.float32)
    x, y = x.to(dtype).abs(), y.to(dtype).abs()
    large = x.maximum(y)
    ratio = torch.where(large == 0, 0, x.minimum(y) / large)
    return torch.where(x.isinf() | y.isinf(), math.inf, large * (1 + ratio * ratio).sqrt())


def _shrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where((x >= -limit) & (x <= limit), 0, gradient)


def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, positions = torch.atleast_1d(x).sort(dim=dim, stable=True)
    return values.select(dim, k - 1), positions.select(dim, k - 1)


def _median(skips_nan: bool) -> Callable[..., Any]:
    def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if x.numel() == 0:
            return x.new_zeros(()).double() / 0 if x.is_floating_point() else x.new_zeros(())
        x, axis = (x.flatten(), 0) if dim is None or x.dim() == 0 else (x, dim)
        values, positions = x.sort(dim=axis, stable=True)
        # A sort puts NaN last.
        count = (x == x).sum(axis, keepdim=True)
        middle = (count - 1).clamp_min(0) // 2
        chosen = middle if skips_nan else torch.where(count == x.shape[axis], middle, count)
        return values.gather(axis, chosen), positions.gather(axis, chosen)

    return median


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Tensor:
    """Each operand lacks the axes that its list names, and the result those of the fourth list."""
    rank = a.dim() + len(settings[0])
    axes = [sorted(set(range(rank)) - {axis % rank for axis in absent}) for absent in settings[:4]]
    kept = [axis for axis in axes[3] if any(axis in each for each in axes[:3])]
    shared = sorted({*axes[0], *axes[1]} & {*axes[2], *kept})
    result: Tensor = torch.einsum(torch.einsum(a, axes[0], b, axes[1], shared), shared, c, axes[2], kept)
    return result


def _first_true(mask: Tensor, count: int) -> Tensor:
    """The first `count` row-major positions at which `mask` is true, and then its number of elements."""
    return torch.searchsorted(mask.flatten().cumsum(0), torch.arange(count, device=mask.device), right=True)


def _masked_scatter_backward(gradient: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    if gradient.numel() == 0:
        return gradient.new_zeros(sizes)
    positions = _first_true(mask.expand_as(gradient), math.prod(sizes))
    return torch.where(positions < gradient.numel(), gradient.flatten()[positions.clamp_max(gradient.numel() - 1)], 0)


def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if x.numel() == 0:
        return x.new_full((size, x.dim()), fill_value, dtype=torch.int64)
    positions = _first_true(x != 0, size)
    indices = [positions // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.dim())]
    return torch.where(positions[:, None] < x.numel(), torch.stack(indices, 1), fill_value)


def _as_strided_scatter(x: Tensor, values: Tensor, shape: list[int], strides: list[int], offset: int | None) -> Tensor:
    count = x.untyped_storage().nbytes() // x.element_size()
    memory = x.as_strided((count,), (1,), 0).clone()
    memory.as_strided(shape, strides, x.storage_offset() if offset is None else offset).copy_(values)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


OPS: dict[str, Callable[..., Any]] = {
    "signbit": _signbit,
    "prims.signbit": _signbit,
    "fmax": _ignoring_nan(torch.maximum),
    "fmin": _ignoring_nan(torch.minimum),
    "hypot": _hypot,
    "softshrink_backward": _shrink_backward,
    "hardshrink_backward": _shrink_backward,
    "kthvalue": _kthvalue,
    "median": _median(skips_nan=False),
    "nanmedian": _median(skips_nan=True),
    "addbmm": lambda x, a, b, **factors: torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors),
    "_trilinear": _trilinear,
    "put": lambda x, index, values, adds: x.flatten().index_put((index.flatten(),), values.flatten(), adds),
    "masked_scatter_backward": _masked_scatter_backward,
    "nonzero_static": _nonzero_static,
    "as_strided_scatter": _as_strided_scatter,
}
