"""`x[mask]`, whose length depends on values, as all rows of `x` with the mask beside them.

That is enough for what works row by row, and then ends in a sum, a mean, a loss or an assignment.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from ._decompositions import require
from ._errors import CaptureError, refusal, user_line

SHAPE_ADVICE = (
    "keep the full shape and mask it, as in `torch.where(mask, x, 0).sum() / mask.sum()` for `x[mask].mean()`, "
    "or `x.masked_fill(~mask, -torch.inf).max()` for `x[mask].max()`"
)
_ELEMENTWISE = frozenset(
    """add sub mul div truediv pow neg abs exp log log1p expm1 sqrt rsqrt square sigmoid tanh relu gelu silu softplus
    logsigmoid log_sigmoid sin cos clamp clip clamp_min clamp_max maximum minimum eq ne lt le gt ge and or invert where
    float double half bfloat16 long int bool to type_as detach clone contiguous cpu cuda""".split()
)
# Their first argument after the tensor is an axis.
_ALONG_AN_AXIS = frozenset("sum mean softmax log_softmax logsumexp argmax argmin amax amin unsqueeze squeeze".split())
_LOSSES = frozenset(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits cross_entropy nll_loss""".split()
)


class Selection:
    """`rows[mask]`. No gradient reaches the other rows, not even a NaN."""

    def __init__(self, rows: Tensor, mask: Tensor) -> None:
        self.mask = mask
        self.line = user_line()
        self.rows = torch.where(self._along(rows), rows, rows.detach()) if rows.requires_grad else rows

    def _along(self, rows: Tensor) -> Tensor:
        return self.mask.reshape(-1, *(1,) * (rows.dim() - 1))

    def filled(self, value: float) -> Tensor:
        return self.rows.masked_fill(~self._along(self.rows), value)

    def expect_mask(self, mask: Tensor) -> None:
        if mask.shape != self.mask.shape:
            _refuse("an op on selections from tensors of two lengths")
        require(mask == self.mask, f"two masks select different rows; {SHAPE_ADVICE}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(getattr(func, "__name__", str(func)), func, list(args), kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "ndim", "dim", "requires_grad", "is_floating_point"):
            return getattr(self.rows, name)
        if name == "numel":
            return lambda: (self.mask.sum() * self.rows[0].numel()).item()
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)):
            _refuse(f"`{name}`")
        return lambda *args, **kwargs: _apply(name, getattr(Tensor, name), [self, *args], kwargs)

    def __getitem__(self, index: Any) -> "Selection":
        if not isinstance(index, tuple) or not (
            index[0] is Ellipsis and self.rows.dim() > 1 or index[0] == slice(None)
        ):
            _refuse("indexing")
        return Selection(self.rows[index], self.mask)

    def __len__(self) -> NoReturn:
        _refuse("`len`")


def _refuse(use: str) -> NoReturn:
    raise refusal(f"`x[mask]` has a shape that depends on values, and feeds {use}; {SHAPE_ADVICE}")


def escape(selection: Selection) -> NoReturn:
    use = "feeds a result or the function's state"
    raise CaptureError(f"{selection.line}: `x[mask]` has a shape that depends on values, and {use}; {SHAPE_ADVICE}")


def _apply(name: str, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    bare = name.strip("_")
    bare = bare[1:] if name.startswith("__") and bare[0] == "r" and bare[1:] in _ELEMENTWISE else bare
    selections = [arg for arg in args if isinstance(arg, Selection)]
    if not selections or (name.endswith("_") and not name.endswith("__")):
        _refuse(f"`{name}`")
    first = selections[0]
    for other in selections[1:]:
        first.expect_mask(other.mask)
    rank = first.rows.dim()
    axes = kwargs.get("dim", args[1] if len(args) > 1 and bare in _ALONG_AN_AXIS else None)
    axes = (
        None
        if axes is None
        else [axis % (rank + (bare == "unsqueeze")) for axis in (axes if isinstance(axes, list | tuple) else [axes])]
    )

    if bare in ("sum", "mean") and (not axes or 0 in axes):
        total = torch.sum(first.filled(0), *args[1:], **kwargs)
        return total if bare == "sum" else total / (first.mask.sum() * (first.rows[0].numel() // total.numel()))
    if bare in _LOSSES and len(selections) == 2 == len(args):
        return _loss(bare, first, selections[1], kwargs)
    if bare in _ALONG_AN_AXIS and axes and 0 not in axes:
        return Selection(func(first.rows, *args[1:], **kwargs), first.mask)
    if bare == "linear" and rank > 1 and first is args[0]:
        return Selection(func(first.filled(0), *args[1:], **kwargs), first.mask)
    if bare not in _ELEMENTWISE or any(other.rows.dim() != rank for other in selections):
        _refuse(f"`{name}`")

    def operand(arg: Any) -> Any:
        if isinstance(arg, Selection):
            return arg.rows
        if not isinstance(arg, Tensor) or bare in ("to", "type_as"):
            return arg
        if arg.dim() > rank or (arg.dim() == rank and len(arg) != 1):
            _refuse(f"`{name}` with a tensor of a fixed length")
        return (
            Selection(arg.expand(torch.broadcast_shapes(arg.shape, first.rows.shape)), first.mask).rows
            if arg.requires_grad
            else arg
        )

    rows = func(*map(operand, args), **kwargs)
    return Selection(rows, first.mask.to(rows.device))


def _loss(name: str, x: Selection, target: Selection, options: dict[str, Any]) -> Any:
    func = getattr(functional, name)
    if name in ("cross_entropy", "nll_loss") and not target.rows.is_floating_point():
        loss = func(x.filled(0), target.filled(options.get("ignore_index", -100)), **options)
        return Selection(loss, x.mask) if options.get("reduction") == "none" else loss
    losses = Selection(func(x.filled(0), target.filled(0), **(options | {"reduction": "none"})), x.mask)
    reduction = options.get("reduction", "mean")
    return losses if reduction == "none" else getattr(losses, reduction)()


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _apply(name, getattr(Tensor, name), list(args), {})


for _name in "add sub mul truediv pow and or radd rsub rmul rtruediv rpow neg abs invert eq ne lt le gt ge".split():
    setattr(Selection, f"__{_name}__", _operator(f"__{_name}__"))
