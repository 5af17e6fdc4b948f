"""Records what PyTorch computes for each op, and for its gradients, at the edges of each float type.

tests/api/edges.rs compares Refrain with the file that this writes beside itself. For each type, `TYPE/KIND` holds the
operands of one kind of op. `TYPE/OP` holds the op's flattened result and then its gradients, as PyTorch computes them
in that type, and `TYPE/OP/exact` the same computed in float64, if that differs.

Where Refrain differs on purpose, as docs/ops.md lists, `deliberate` puts Refrain's value in their place.
Where PyTorch is inexact in float64, `corrected` puts the true one.

    pip install torch safetensors numpy packaging && python tests/pytorch/edges.py
"""

import math
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

Op = Callable[..., Tensor]

INF = math.inf
NAN = math.nan
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


def methods(names: str) -> dict[str, Op]:
    return {name: getattr(Tensor, name) for name in names.split()}


def each(loss: Op) -> Op:
    """The loss of each element, which Refrain computes in at least float32."""

    def apply(x: Tensor, target: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        return loss(x.to(wide), target.to(wide), reduction="none").to(x.dtype)

    return apply


def cross_entropy(x: Tensor) -> Tensor:
    labels = torch.arange(len(x)) % x.size(1)
    return F.cross_entropy(x.to(torch.promote_types(x.dtype, torch.float32)), labels, reduction="none").to(x.dtype)


OPS: dict[str, dict[str, Op]] = {
    "unary": {
        **methods("neg abs sign floor ceil round trunc square reciprocal sqrt rsqrt exp expm1 log log1p log2 log10"),
        **methods("sin cos tan asin acos atan sinh cosh tanh erf sigmoid relu isnan isinf isfinite"),
        "leaky_relu": lambda x: F.leaky_relu(x, 0.1),
        "elu": lambda x: F.elu(x, 1.5),
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "silu": F.silu,
        "softplus": lambda x: F.softplus(x, threshold=40),
        "logsigmoid": F.logsigmoid,
        "mish": F.mish,
        "clamp": lambda x: x.clamp(-1, 0.5),
        "pow 0": lambda x: x**0,
        "pow 3": lambda x: x**3,
        "pow -2": lambda x: x**-2,
        "pow 2.5": lambda x: x**2.5,
        "times 0.1": lambda x: x * 0.1,
        "floor_divide 3": lambda x: x.div(3, rounding_mode="floor"),
        "remainder 3": lambda x: x % 3,
        "to f16": lambda x: x.float().half().to(x.dtype),
        "to bf16": lambda x: x.float().bfloat16().to(x.dtype),
    },
    "binary": {
        **methods("add sub mul div remainder pow atan2 maximum minimum clamp_min clamp_max eq lt le"),
        "floor_divide": lambda a, b: a.div(b, rounding_mode="floor"),
    },
    "rows": {
        "sum": lambda x: x.sum(1),
        "mean": lambda x: x.mean(1),
        "amax": lambda x: x.amax(1),
        "amin": lambda x: x.amin(1),
        "argmax": lambda x: x.argmax(1),
        "argmin": lambda x: x.argmin(1),
        "var": lambda x: x.var(1),
        "std": lambda x: x.std(1),
        "logsumexp": lambda x: x.logsumexp(1),
        "cumsum": lambda x: x.cumsum(1),
        "sort": lambda x: x.sort(dim=1, stable=True)[0],
        "softmax": lambda x: x.softmax(1),
        "log_softmax": lambda x: x.log_softmax(1),
        "cross_entropy": cross_entropy,
        "layer_norm": lambda x: F.layer_norm(x, [4], eps=1e-5),
        "rms_norm": lambda x: F.rms_norm(x, [4], eps=1e-5),
        "max_pool": lambda x: F.max_pool1d(x, 2),
        "avg_pool": lambda x: F.avg_pool1d(x, 2),
    },
    "logits": {
        "mse_loss": each(F.mse_loss),
        "l1_loss": each(F.l1_loss),
        "binary_cross_entropy_with_logits": each(F.binary_cross_entropy_with_logits),
    },
    "probabilities": {"binary_cross_entropy": each(F.binary_cross_entropy)},
}


def operands(dtype: torch.dtype) -> dict[str, Tensor]:
    """For each kind of op, its operands along the first axis."""
    info = torch.finfo(dtype)
    least = info.tiny * info.eps
    below_one = 1 - info.eps / 2
    magnitudes = [0, least, info.tiny, 1e-3, 0.5, below_one, 1, 1.5, 2.5, 8, 30, 620, 1000, info.max, INF]
    few = [0, -0.0, least, 1, -1, 3, -0.7, 620, info.max, -info.max, INF, -INF, NAN]
    rows = [
        [0, -0.0, 0, -0.0],
        [0.7, 0.7, 0.7, 0.7],
        [2, -1, 2, -1],
        [0.3, -1.7, 2.9, 0.1],
        [least, 0, -least, 3 * least],
        [1000, 1000, 1000, 1000 * (1 + info.eps)],
        [0, 95, -95, 1],
        [info.max**0.45 * x for x in (1, 0.5, -1, 0.6)],
        [-INF, 1, 2, -INF],
        [-INF, -INF, -INF, -INF],
        [1, INF, 2, 3],
        [INF, -INF, 0, INF],
        [1, NAN, 3, 2],
    ]

    def tensor(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float64).to(dtype)

    def pairs(left: list[float], right: list[float]) -> Tensor:
        return torch.cartesian_prod(tensor(left), tensor(right)).T

    return {
        "unary": tensor([[*magnitudes, *(-float(x) for x in magnitudes), NAN]]),
        "binary": pairs(few, few),
        "rows": tensor([rows]),
        "logits": pairs([0, least, 1, -30, 95, info.max, INF, -INF, NAN], [0, 0.25, 1]),
        "probabilities": pairs([0, least, 1e-3, 0.25, below_one, 1], [0, 0.25, 1]),
    }


def weights_for(result: Tensor) -> Tensor:
    return (torch.arange(result.numel()) % 3 + 1.5).to(result.dtype).view_as(result)


def results(op: Op, given: Tensor) -> list[Tensor]:
    """The result, and each operand's gradient of its sum with the weights 1.5, 2.5, 3.5, 1.5 and so on."""
    leaves = [x.clone().requires_grad_() for x in given]
    result = op(*leaves)
    if not result.requires_grad:
        return [result.to(given.dtype)]
    return [result.detach(), *torch.autograd.grad(result, leaves, weights_for(result))]


def corrected(name: str, op: Op, given: Tensor) -> list[Tensor]:
    """The results in float64, with the true value where PyTorch's vector code or its formula misses it."""
    found = results(op, given)
    x = given[0]
    if name == "sqrt":
        found[0] = torch.tensor([math.sqrt(a) if a >= 0 else NAN for a in x.tolist()], dtype=x.dtype)
    elif name == "remainder":
        for i, (a, b) in enumerate(given.T.tolist()):
            if found[0][i].isnan() and math.isfinite(a) and abs(b) > 0:
                found[0][i] = a % b or math.fmod(a, b)
    elif name == "atan2":
        for i, (a, b, weight) in enumerate(torch.cat([given, weights_for(x)[None]]).T.tolist()):
            if math.isfinite(a) and math.isfinite(b) and (a or b) and not 1e-150 < math.hypot(a, b) < 1e150:
                factor = Decimal(weight) / (Decimal(a) ** 2 + Decimal(b) ** 2)
                found[1][i] = float(factor * Decimal(b))
                found[2][i] = float(factor * Decimal(-a))
    elif name in ("var", "std", "layer_norm", "logsumexp"):
        # None of these depends on an offset, but for the result of logsumexp.
        is_offset = x[:, 0] == 1000
        for part, centred in list(zip(found, results(op, given - 1000)))[name == "logsumexp" :]:
            part[is_offset] = centred[is_offset]
    return found


def deliberate(name: str, given: Tensor, found: list[Tensor]) -> None:
    """Changes the results in `found` that Refrain gives differently on purpose."""
    x = given[0]
    other = given[-1]
    result = found[0]
    weights = weights_for(result)
    if name == "relu":
        result[x == 0] = 0
    elif name == "elu":
        found[1][x.isnan()] = NAN
    elif name == "clamp":
        found[1][x.isnan()] = weights[x.isnan()]
    elif name in ("clamp_min", "clamp_max"):
        for gradient, is_result in zip(found[1:], (x.isnan() & ~other.isnan(), other.isnan())):
            gradient[is_result] = weights[is_result]
    elif name == "atan2":
        for gradient in found[1:]:
            gradient[given.isinf().any(0) & ~given.isnan().any(0)] = 0
    elif name == "var":
        found[1][x.isinf().any(1)] = NAN
    elif name == "std":
        vanishes = x.to(torch.promote_types(x.dtype, torch.float32)).square().sum(1) == 0
        result[vanishes] = 0
        found[1][vanishes] = 0
    elif name in ("softmax", "log_softmax", "cross_entropy"):
        (row,) = (x == -INF).all(1).nonzero()[0].tolist()
        result[row] = {"softmax": 0, "log_softmax": -INF, "cross_entropy": INF}[name]
        found[1][row] = weights[row] if name == "log_softmax" else 0
        if name == "cross_entropy":
            found[1][row, row % x.size(1)] = -weights[row]
    elif name == "binary_cross_entropy_with_logits":
        result[(x == -INF) & (other > 0)] = INF
    elif name == "binary_cross_entropy":
        p = x.double()
        is_clamped = p.logit().abs() > 100
        found[2][is_clamped] = (weights * 100 * (0.5 - p).sign()).to(result.dtype)[is_clamped]
        if x.dtype == torch.float16:
            is_small = p * (1 - p) < 2**-14
            found[1][is_small] = (weights * (p - other) * 2**14).to(result.dtype)[is_small]


def main() -> None:
    tensors = {}
    for prefix, dtype in TYPES.items():
        for kind, given in operands(dtype).items():
            tensors[f"{prefix}/{kind}"] = given.contiguous()
            for name, op in OPS[kind].items():
                in_double = corrected(name, op, given.double())
                in_type = in_double if dtype == torch.float64 else results(op, given)
                deliberate(name, given, in_double)
                deliberate(name, given, in_type)
                own = torch.cat([part.flatten() for part in in_type])
                exact = torch.cat([part.flatten() for part in in_double]).float()
                tensors[f"{prefix}/{name}"] = own
                if not exact.allclose(own.float(), rtol=0, atol=0, equal_nan=True):
                    tensors[f"{prefix}/{name}/exact"] = exact
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
