"""Whether Refrain's result of one op is PyTorch's, up to rounding."""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from ._places import allows_tf32
from ._program import DTYPES
from ._signatures import Signature, call_by_names, signature_of
from ._tape import HOST, Place

# How far a result may be from PyTorch's, relative to its norm.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 4e-3
_PRODUCTS = re.compile("mm|mv|conv|attention")
# Among equal values, any index is right.
_WITH_TIES = frozenset("sort topk max min median nanmedian kthvalue mode".split())


def distance(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference. Equal infinities do not count, and neither do two NaNs."""
    found, expected = found.to(HOST).double(), expected.to(HOST).double()
    is_equal = (found == expected) | (found.isnan() & expected.isnan())
    return float((found - expected).masked_fill(is_equal, 0).nan_to_num(math.inf, math.inf, math.inf).norm())


def norm(tensor: Tensor) -> float:
    return float(tensor.to(HOST).double().nan_to_num(0, 0, 0).norm())


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout is torch.strided and x.numel() > 0]


def is_random(op: Signature, given: dict[str, Any]) -> bool:
    return op.is_random and not any(given.get(name) == 0 for name in ("dropout", "dropout_p"))


def written_names(op: Signature, given: dict[str, Any]) -> tuple[str, ...]:
    """The schema of a batch norm does not say that it updates its statistics."""
    return ("running_mean", "running_var") if op.name.endswith("batch_norm") and given.get("training") else op.written


def comparable(op: Signature, given: dict[str, Any], place: Place, result: Any) -> tuple[Any, list[Tensor]]:
    """The key of an op, and its results without those that only a particular kernel needs for its gradient."""
    results = tensors_in(result)
    results = results if place.is_backward or op.name in _WITH_TIES or is_random(op, given) else results[:1]
    results += tensors_in([given[name] for name in written_names(op, given) if name not in op.returns])
    if "empty" in op.name or "resize" in op.name or any(x.dtype not in DTYPES or x.is_meta for x in results):
        results = []
    shapes = [(x.dtype, x.shape) for x in results] + [x.shape for x in tensors_in(given) if x.dim() > 0]
    # The weights of a recurrent layer on a GPU lie in one storage.
    weights = [x for x in tensors_in(given) if isinstance(x if x._base is None else x._base, torch.nn.Parameter)]
    return (place.file, place.line, op.name, *shapes, *filter(None, map(Tensor.storage_offset, weights))), results


def tolerance_of(op: Signature, tensors: list[Tensor], line_has_tf32: bool) -> float:
    """A convolution or a recurrent layer may use TF32, and yet be strict matmuls in the plain run."""
    is_product = _PRODUCTS.search(op.name) and any(x.is_cuda for x in tensors)
    is_tf32 = is_product and (line_has_tf32 or allows_tf32(op.name))
    return max([_TF32_TOLERANCE if is_tf32 else 0.0, *(TOLERANCES.get(x.dtype, 0.0) for x in tensors)])


def error_of(
    func: Any, given: dict[str, Any], place: Place, results: list[Tensor], values: list[Tensor], tolerance: float
) -> float:
    """The relative error of the first of `values` that rounding does not explain, or 0."""
    op = signature_of(func)
    generator = torch.Generator().manual_seed(0)

    def moved(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.layout is not torch.strided:
            return x.clone()
        noise = torch.randn(x.shape, dtype=torch.float64, generator=generator, device=HOST)
        return torch.empty_like(x).copy_(x * (1 + tolerance * noise).to(x.device))

    def again(change: Callable[[Tensor], Tensor], number: int) -> Tensor:
        operands = tree_map_only(Tensor, change, given)
        other = comparable(op, operands, place, call_by_names(func, operands))[1][number]
        return other.where(other.isfinite(), results[number])

    def is_explained(number: int, error: float, allowed: float) -> bool:
        # Some of PyTorch's kernels sum in 16 bits, and not every op takes a wider type.
        with contextlib.suppress(RuntimeError):
            if distance(values[number], again(_widened, number)) <= allowed:
                return True
        # Where terms cancel, a result moves far when its operands move by the tolerance.
        return any(error <= allowed + distance(again(moved, number), results[number]) for _ in range(4))

    for number in range(0 if tolerance == math.inf else 1 if op.name in _WITH_TIES else len(results)):
        error, size = distance(values[number], results[number]), norm(results[number])
        if error > tolerance * size and not is_explained(number, error, tolerance * size):
            return error / (size or 1.0)
    return 0.0


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x.clone()


def has_contents(storage: UntypedStorage, contents: UntypedStorage) -> bool:
    now, then = (torch.empty(0, dtype=torch.uint8, device=x.device).set_(x).to(HOST) for x in (storage, contents))
    return torch.equal(now, then)
