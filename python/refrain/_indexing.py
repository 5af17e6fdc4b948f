"""Indexing by a mask, or by a live int. PyTorch would turn either into sizes and offsets, which a graph fixes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._decompositions import put_under_mask
from ._errors import refusal, user_line
from ._numbers import Live, LiveInt
from ._patching import Patch
from ._recorder import Recorder
from ._selection import SHAPE_ADVICE, Selection


def _leading_mask(recorder: Recorder, x: Tensor, parts: tuple[Any, ...]) -> Tensor | None:
    """The mask of `x[mask]` or `x[mask, ...]`, unless it is the same in every call."""
    mask = parts[0] if parts else None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != x.shape[: mask.dim()] or not x.numel():
        return None
    if any(isinstance(part, Tensor | list) for part in parts[1:]) or torch._C._are_functorch_transforms_active():
        return None
    with recorder.paused():
        return None if recorder.tape.view_of(mask).buffer.is_constant else mask


def _is_live(part: Any) -> bool:
    return type(part) is LiveInt or (type(part) is slice and type(part.start) is LiveInt and part.step is None)


def _live_positions(recorder: Recorder, x: Tensor, parts: tuple[Any, ...]) -> tuple[int, Tensor, bool] | None:
    """For an index with one live part among slices: its axis, its positions, and whether it is a slice."""
    found = [position for position, part in enumerate(parts) if _is_live(part)]
    others = [part for part in parts if not _is_live(part)]
    if len(found) != 1 or not all(type(part) is slice or part is Ellipsis for part in others):
        return None
    part = parts[found[0]]
    start = part.start if type(part) is slice else part
    if start.recorder.is_finished or user_line() in recorder.tape.fixed:
        return None
    axis = found[0] + (x.dim() - len(parts) if any(each is Ellipsis for each in parts[: found[0]]) else 0)
    size = x.shape[axis]
    if type(part) is not slice:
        if not -size <= start < size:
            return None
        return axis, (start % size).tensor(device=x.device).reshape(1), False
    if part.stop is None or not 0 <= start < part.stop <= size:
        return None
    positions = torch.arange((part.stop - start).fixed(), device=x.device) + start
    return axis, positions, True


def _plain(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_plain, index))
    if type(index) is slice:
        return slice(_plain(index.start), _plain(index.stop), _plain(index.step))
    if type(index) is list:
        return list(map(_plain, index))
    return index.fixed() if isinstance(index, Live) else index


def _getitem(recorder: Recorder, original: Any, x: Tensor, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    mask = _leading_mask(recorder, x, parts)
    if mask is not None:
        rows = x.reshape(-1, *x.shape[mask.dim() :])
        others = (slice(None), *parts[1:])
        return Selection(rows[others], mask.flatten().to(x.device))
    found = _live_positions(recorder, x, parts)
    if found is None:
        return original(x, _plain(index))
    axis, positions, is_slice = found
    copy = original(x, tuple(slice(None) if _is_live(part) else _plain(part) for part in parts)).index_select(
        axis, positions
    )
    recorder.as_imitation(copy, x)
    return copy if is_slice else copy.squeeze(axis)


def _setitem(recorder: Recorder, original: Any, x: Tensor, index: Any, value: Any) -> None:
    parts = index if type(index) is tuple else (index,)
    if isinstance(value, Live):
        value = value.fixed() if value.recorder.is_finished else value.tensor(x.dtype, x.device)
    if isinstance(value, Selection):
        mask = _leading_mask(recorder, x, parts)
        if mask is None:
            raise refusal(f"`x[mask]` has a shape that depends on values, and is assigned to a slice; {SHAPE_ADVICE}")
        value.expect_mask(mask.flatten().to(value.mask.device))
        target = original.__objclass__.__getitem__(x, (slice(None),) * mask.dim() + parts[1:])
        ones = (1,) * (target.dim() - mask.dim() - value.rows.dim() + 1)
        rows = value.rows.reshape(mask.shape + ones + value.rows.shape[1:]).to(x.device, x.dtype)
        target.copy_(
            torch.where(mask.to(x.device).reshape(mask.shape + (1,) * (target.dim() - mask.dim())), rows, target)
        )
        return
    if (
        isinstance(value, Tensor)
        and value.requires_grad
        and len(parts) == 1
        and _leading_mask(recorder, x, parts) is not None
    ):
        # Autograd has to see the masked form, since its own gradient of the values would be `gradient[mask]`.
        put_under_mask(torch.ops.aten.index_put_.default, x, list(parts), value)
        return
    found = _live_positions(recorder, x, parts)
    if found is None:
        # Later versions of PyTorch look at the memory of a value with no axes.
        original(x, _plain(index), value[None] if isinstance(value, Tensor) and value.dim() == 0 else value)
        return
    axis, positions, is_slice = found
    target = x[tuple(slice(None) if _is_live(part) else part for part in parts)]
    shape = [*target.shape[:axis], *([len(positions)] if is_slice else []), *target.shape[axis + 1 :]]
    values = torch.as_tensor(value, dtype=x.dtype, device=x.device).expand(shape)
    target.index_copy_(axis, positions, values if is_slice else values.unsqueeze(axis))


def _masked_select(recorder: Recorder, original: Any, input: Tensor, mask: Tensor, **out: Any) -> Any:
    if out or not isinstance(input, Tensor) or not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return original(input, mask, **out)
    x, mask = torch.broadcast_tensors(input, mask)
    return x.flatten()[mask.flatten()]


def _tensor_split(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would read a tensor of positions straight from its memory."""
    if len(args) > 1 and isinstance(args[1], Tensor):
        args = (args[0], _plain(args[1].tolist()), *args[2:])
    return original(*args, **kwargs)


def patches() -> Iterator[Patch]:
    yield Tensor, "__getitem__", _getitem
    yield Tensor, "__setitem__", _setitem
    for owner in (torch, Tensor):
        yield owner, "masked_select", _masked_select
        yield owner, "tensor_split", _tensor_split
