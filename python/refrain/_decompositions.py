"""Ops as other ops. Refrain's own come first, where PyTorch's would be slow, missing, or depend on values."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import _rare_ops
from ._recorder import active
from ._signatures import ONLY_BY_KERNEL, signature_of

aten = torch.ops.aten

_OWN: dict[str, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function gets the op and its arguments. It may return `NotImplemented`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OWN.update(dict.fromkeys(names, function))
        return function

    return register


def own(name: str) -> Callable[..., Any] | None:
    return _OWN.get(name) or (_foreach if name.startswith("_foreach_") else None)


@functools.cache
def general(func: OpOverload) -> Callable[..., Any] | None:
    """A function that gives the op's results. For an in-place or `out=` form, it gives those of the plain one."""
    from torch._decomp import decomposition_table

    op = signature_of(func)
    if op.name in ONLY_BY_KERNEL:
        return None
    if op.name in _rare_ops.OPS and not op.written:
        return _rare_ops.OPS[op.name]
    if op.name.startswith("prims."):
        return getattr(func, "impl_aten", None) or getattr(func, "prim_impl", None)
    if not op.written:
        return decomposition_table.get(func)
    names = [arg.name for arg in func._schema.arguments if arg.name not in op.outs]
    plain = getattr(aten, op.name, None) if op.written in (("self",), op.outs) else None
    if plain is not None and any(_takes(getattr(plain, overload), names) for overload in plain.overloads()):
        return plain  # type: ignore[no-any-return]
    return None if op.outs else decomposition_table.get(func)


def _takes(func: OpOverload, names: list[str]) -> bool:
    return not signature_of(func).written and list(signature_of(func).defaults)[: len(names)] == names


def require(condition: Tensor, message: str) -> None:
    recorder = active()
    assert recorder is not None, "only a recording decomposes ops"
    condition = condition.all()
    with recorder.paused():
        recorder.emit("require", {"self": recorder.tape.view_of(condition), "message": message})


def _foreach(func: OpOverload, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    name = func._schema.name.removeprefix("aten::_foreach_")
    op = signature_of(func)
    given = op.bind((tensors, *args), kwargs)
    if op.outs or not isinstance(tensors, list):
        return NotImplemented
    if name == "norm":
        return [torch.linalg.vector_norm(x, given["ord"], dtype=given["dtype"]) for x in tensors]
    # For tensors, these two take a number too.
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    if not hasattr(Tensor, name):
        return NotImplemented
    if isinstance(given.get("scalars"), Tensor):
        given["scalars"] = given["scalars"].tolist()
    results = []
    for position, x in enumerate(tensors):
        operands = {
            key: value[position] if isinstance(value, list) else value for key, value in given.items() if key != "self"
        }
        options: dict[str, Any] = {key: operands.pop(key) for key in ("alpha", "memory_format") if key in operands}
        if name.startswith("addc"):
            options["value"] = operands.popitem()[1]
        results.append(getattr(x, name)(*operands.values(), **options))
    return None if op.written else results


@decomposes("_amp_foreach_non_finite_check_and_unscale")
def _unscale(_: OpOverload, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    # The largest magnitude is NaN or infinite if any element is.
    norms = [torch.linalg.vector_norm(x, torch.inf).float() for x in gradients if x.numel()]
    found_inf.masked_fill_(~torch.stack(norms).isfinite().all(), 1.0)
    for gradient in gradients:
        gradient.mul_(inverse_scale.reshape(()))


@decomposes("_amp_update_scale")
def _update_scale(
    _: OpOverload, scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_overflowed = found_inf.reshape(()) != 0
    grows = ~has_overflowed & (streak + 1 == interval)
    grown = torch.where(grows & (scale * growth).isfinite(), scale * growth, scale)
    streak.copy_(torch.where(has_overflowed | grows, 0, streak + 1))
    return scale.copy_(torch.where(has_overflowed, scale * backoff, grown))


@decomposes("_assert_async")
def _assert(_: OpOverload, condition: Tensor, message: str = "torch._assert_async has failed") -> None:
    require(condition, message)


@decomposes("_linalg_check_errors")
def _check_info(_: OpOverload, info: Tensor, api_name: str, *, is_matrix: bool) -> None:
    require(info == 0, f"{api_name} has failed on its input")


@decomposes("equal")
def _equal(_: OpOverload, x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape and bool((x == other).all())


@decomposes("allclose")
def _allclose(_: OpOverload, x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(x, other, *args, **kwargs).all())


@decomposes("_pin_memory")
def _pin(_: OpOverload, x: Tensor, device: Any = None) -> Tensor:
    return x.clone()


@decomposes("repeat_interleave")
def _repeat_interleave(_: OpOverload, repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    require((repeats.sum() == output_size) & (repeats >= 0).all(), "the repeats do not add up to `output_size`")
    positions = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), positions, right=True).to(repeats.dtype)


@decomposes("bincount")
def _bincount(_: OpOverload, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """With a `minlength`, that is the length. A value past it fails the launch."""
    if minlength == 0:
        return NotImplemented
    require(x < minlength, "the length of `bincount` depends on values; give it a `minlength` above the largest")
    ones = torch.ones_like(x, dtype=torch.int64)
    counts = ones if weights is None else weights if weights.dtype == torch.float32 else weights.double()
    return counts.new_zeros(minlength).index_add(0, x.long(), counts)


@decomposes("index_fill")
def _index_fill(func: OpOverload, x: Tensor, dim: int, index: Tensor, value: Any, **out: Tensor) -> Any:
    """Its indices may count from the end, unlike those of `index_copy`, which PyTorch's decomposition calls."""
    if out or x.dim() == 0:
        return NotImplemented
    index = torch.where(index < 0, index + x.shape[dim], index).flatten()
    value = value.to(x.device, x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    values = value.expand([len(index) if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)])
    return (x.index_copy_ if signature_of(func).written else x.index_copy)(dim, index, values)


def positions_of(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A mask as one index for each of its axes."""
    return index.nonzero().unbind(1) if index is not None and index.dtype in (torch.bool, torch.uint8) else (index,)


@decomposes("index_put", "_index_put_impl", "_unsafe_index_put")
def put_under_mask(
    func: OpOverload, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    """`x[mask] = values`, without the positions of the mask, whose number depends on its values."""
    masks = [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if not masks:
        return NotImplemented
    if sum(index is not None for index in indices) > 1:
        positions = [part for each in indices for part in positions_of(each)]
        return func(x, positions, values, accumulate)
    first = next(axis for axis, index in enumerate(indices) if index is not None)
    mask = masks[0].bool().to(x.device)
    trailing = x.dim() - first - mask.dim()
    values = values.to(x.device, x.dtype)
    values = values.reshape((1,) * (first + 1 + trailing - values.dim()) + values.shape)
    if values.shape[first] == 1:
        spread = values.unflatten(first, (1,) * mask.dim()) if mask.dim() else values.squeeze(first)
    else:
        require(mask.sum() == values.shape[first], "the mask selects another number of elements than there are values")
        rows = (mask.flatten().cumsum(0) - 1).clamp(0, values.shape[first] - 1)
        spread = values.index_select(first, rows).unflatten(first, mask.shape)
    result = torch.where(mask.reshape(mask.shape + (1,) * trailing), x + spread if accumulate else spread, x)
    return x.copy_(result) if signature_of(func).written else result


@decomposes("random")
def _random(func: OpOverload, x: Tensor, *args: Any, generator: torch.Generator | None = None) -> Tensor:
    low, high = ((0, None), (0, *args), args)[len(args)]
    if high is None and x.is_floating_point():
        high = int(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, 2**63 - 1)
    drawn = torch.randint(low, high, x.shape, generator=generator, device=x.device)
    return x.copy_(drawn) if signature_of(func).written else drawn.to(x.dtype)


@decomposes("masked_select")
def _masked_select(_: OpOverload, x: Tensor, mask: Tensor, **out: Tensor) -> Any:
    """Indexing can be captured if the mask is the same in every call."""
    x, mask = torch.broadcast_tensors(x, mask)
    return NotImplemented if out or mask.dtype != torch.bool else aten.index(x.flatten(), [mask.flatten()])
