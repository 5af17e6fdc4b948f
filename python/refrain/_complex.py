"""The ops on complex numbers that rotary embeddings use, as ops on their real and imaginary parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_Parts = tuple[Any, Any]


def _parts(x: Any) -> _Parts:
    if not isinstance(x, Tensor):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    if not x.is_complex():
        return x, 0
    real, imaginary = torch.view_as_real(x.conj() if x.is_conj() else x).unbind(-1)
    return real, -imaginary if x.is_conj() else imaginary


def _product(left: Any, right: Any) -> _Parts:
    (a, b), (c, d) = _parts(left), _parts(right)
    return a * c - b * d, a * d + b * c


def _sum(self: Any, other: Any, alpha: Any, **_: Any) -> _Parts:
    (a, b), (c, d) = _parts(self), _parts(other) if alpha == 1 else _product(other, alpha)
    return a + c, b + d


_OPS: dict[str, Callable[..., _Parts]] = {
    "clone": lambda self, **_: _parts(self),
    "_to_copy": lambda self, **_: _parts(self),
    "copy": lambda src, **_: _parts(src),
    "_conj_physical": lambda self, **_: _parts(self.conj()),
    "complex": lambda real, imag, **_: (real, imag),
    "polar": lambda abs, angle, **_: (abs * angle.cos(), abs * angle.sin()),
    "mul": lambda self, other, **_: _product(self, other),
    "add": _sum,
}


def can_compute(name: str, targets: list[Tensor | None]) -> bool:
    return name in _OPS and all(x is not None and x.dtype in (torch.complex64, torch.complex128) for x in targets)


def compute(name: str, target: Tensor, /, **given: Any) -> None:
    pairs = torch.view_as_real(target.conj() if target.is_conj() else target)
    real, imaginary = (pairs.new_empty(target.shape) for _ in range(2))
    for part, value in zip((real, imaginary), _OPS[name](**given), strict=True):
        part.copy_(value) if isinstance(value, Tensor) else part.fill_(value)
    pairs.copy_(torch.stack([real, -imaginary if target.is_conj() else imaginary], -1))
