"""Records einsum, scans, norms, special functions, activations and losses, for tests/api/mathematics.rs."""

from functools import partial

import torch
import torch.nn.functional as F
from recording import Case, record
from torch import randn

torch.manual_seed(0)
x = randn(3, 4, 5)
y = randn(4, 5)
# Lanes with no zero, with one and with two. They are long enough for a GPU to give each a block.
factors = 1 + 0.1 * randn(3, 300)
factors[1, 40] = factors[2, 0] = factors[2, 280] = 0
masked = 3 * randn(2, 300)
masked[0, 100:200] = -torch.inf
masked[1] += torch.arange(300.0).floor_divide(100) * 50
kinks = torch.tensor([-7, -3, -2.5, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2.5, 3, 6, 7])
unit = torch.tensor([-0.999, -0.7, -1e-4, 0, 1e-20, 0.3, 0.5, 0.9, 0.99999])
gamma = torch.tensor([-20.25, -3.5, -1.25, -0.125, 0.01, 0.5, 1, 1.4616, 2, 7.5, 30, 1e4])
probabilities = randn(4, 5).softmax(1)


def digamma(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's own derivative is right to nine digits only, so this one is the Hurwitz zeta function."""
    point = x.detach()
    return point.digamma() + torch.special.zeta(2, point) * (x - point)


EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 2), (2, 3, 5, 2)],
    "ij,jk": [(3, 4), (4, 2)],
    "bA,Ac": [(3, 4), (4, 2)],
    "ii": [(4, 4)],
    "iji->ji": [(3, 2, 3)],
    "i,j->ji": [(3,), (4,)],
    "bi,bi->b": [(3, 4), (3, 4)],
    "...ij, ...jk -> k...i": [(2, 1, 3, 4), (3, 4, 2)],
    "a...b,b->": [(2, 3, 4), (4,)],
    "ij,ij->i": [(3, 1), (1, 4)],
    "bn,anm,bm->ba": [(2, 5), (3, 5, 4), (2, 4)],
    ",ij->j": [(), (2, 3)],
    "ab,cd,bc,de,ef,fg,gh,hi,ij,ja->": [(2, 2)] * 10,
}

cases: dict[str, Case] = {
    **{equation: (partial(torch.einsum, equation), *map(randn, shapes)) for equation, shapes in EQUATIONS.items()},
    "prod": (lambda x: x.prod(1), x),
    "prod long": (lambda x: x.prod(1), factors),
    "prod all": (lambda x: x.prod(), y.round()),
    "prod of integers": (lambda x: x.prod(0, keepdim=True), (3 * y).long()),
    "cumprod": (lambda x: x.cumprod(1), x),
    "cumprod long": (lambda x: x.cumprod(1), factors),
    "cumprod of integers": (lambda x: x.cumprod(1), (3 * y).long()),
    "cummax": (lambda x: x.cummax(1)[0], x.round()),
    "cummax positions": (lambda x: x.cummax(1)[1], masked.round().index_fill(1, torch.tensor([270, 290]), torch.nan)),
    "cummin": (lambda x: x.cummin(-1)[0], x),
    "cummin positions": (lambda x: x.cummin(0)[1], (3 * y).long()),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), x),
    "logcumsumexp long": (lambda x: x.logcumsumexp(1), masked),
    "logaddexp": (torch.logaddexp, 30 * x.round(), 30 * y.round()),
    "lerp": (torch.lerp, x, y, randn(5)),
    "xlogy": (torch.xlogy, x.round(), y.abs()),
    **{
        f"norm {p}": (partial(torch.linalg.vector_norm, ord=p, dim=(0, 2)), x)
        for p in (-torch.inf, -1.5, 0, 1, 3, torch.inf)
    },
    "norm 2": (partial(torch.linalg.vector_norm, dim=1, keepdim=True), y * torch.tensor([[1], [0], [1], [1]])),
    "linspace": (lambda x: torch.linspace(-1, 2.5, 8, dtype=x.dtype), y),
    "lgamma": (torch.lgamma, gamma),
    "digamma": (digamma, gamma),
    "erfinv": (torch.erfinv, unit),
    "erfc": (torch.erfc, kinks),
    "asinh": (torch.asinh, gamma),
    "acosh": (torch.acosh, gamma[7:]),
    "atanh": (torch.atanh, unit),
    **{name: (getattr(F, name), kinks) for name in "selu relu6 hardswish softsign tanhshrink".split()},
    # The gradient of F.hardsigmoid has a sixth in float32.
    "hardsigmoid": (lambda x: F.relu6(x + 3) / 6, kinks),
    "celu": (lambda x: F.celu(x, 0.75), kinks),
    "hardtanh": (lambda x: F.hardtanh(x, -1, 2.5), kinks),
    "hardshrink": (F.hardshrink, kinks),
    "softshrink": (F.softshrink, kinks),
    "threshold": (lambda x: F.threshold(x, 0.5, -2), kinks),
    "prelu": (F.prelu, x, randn(4)),
    "glu": (lambda x: F.glu(x, 1), x),
    "huber_loss": (lambda x, t: F.huber_loss(x, t, delta=0.7), y, randn(4, 5)),
    "smooth_l1_loss": (lambda x, t: F.smooth_l1_loss(x, t, beta=0.7), y, randn(4, 5)),
    "kl_div": (lambda x, t: F.kl_div(x, t, reduction="none").mean(), y, probabilities),
    "kl_div_batchmean": (lambda x, t: F.kl_div(x, t, reduction="batchmean"), y, probabilities),
    "nll_loss": (F.nll_loss, y, torch.tensor([4, -100, 0, 2])),
}

record(__file__, cases)
