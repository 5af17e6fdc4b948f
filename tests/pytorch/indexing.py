"""Records scatters, indexing by several tensors, and rearrangements. tests/api/indexing.rs has the same cases."""

import torch
from recording import Case, record
from torch import Tensor

torch.manual_seed(0)
x = torch.randn(4, 5, 3)
values = torch.randn(4, 7, 3)
repeated = torch.randint(4, (4, 7, 3))
distinct = torch.rand(4, 5, 3).argsort(1)[:, :3]
edges = torch.randint(4, (7,))
rows = torch.tensor([[3], [0], [-3]])
columns = torch.tensor([-1, 0, 2, 1])
ordered = torch.tensor([[-1.0, 0, 0, 2, 2, 2, 5], [1, 2, 3, 4, 5, 6, 7]])
sought = torch.tensor([[-2.0, -1, 0, 1, 2, 5, 6, torch.nan], [0, 1, 3.5, 7, 8, torch.inf, -torch.inf, 4]])


def along_edges(indices: Tensor) -> Tensor:
    return indices.view(1, 7, 1).expand(4, 7, 3)


cases: dict[str, Case] = {
    "scatter": (lambda x, i, v: x.scatter(1, i, v[:, :3]), x, distinct, values),
    "scatter cropped": (lambda x, i, v: x.scatter(-2, i[:3, :, :2], v[:3, :3, :2]), x, distinct, values),
    "scatter number": (lambda x, i: x.scatter(1, i, 2.5), x, repeated),
    "scatter repeated": (lambda x, i, v: x.scatter(1, i, v).detach(), x, repeated, values),
    "max ties": (lambda x, i, v: x.scatter_reduce(1, i, v, "amax"), x.round(), repeated, values.round()),
    "mean of integers": (
        lambda x, i, v: x.scatter_reduce(1, i, v, "mean"),
        (9 * x).long(),
        repeated,
        (9 * values).long(),
    ),
    "min of integers": (
        lambda x, i, v: x.scatter_reduce(1, i, v, "amin"),
        (9 * x).long(),
        repeated,
        (9 * values).long(),
    ),
    "index": (lambda x, a, b: x[a, b], x, rows, columns),
    "index all": (lambda x, a, b: x[a, b, a % 3], x, rows, columns),
    "index_put": (lambda x, a, b, v: x.index_put((a, b), v), x, rows, columns, torch.randn(4, 3)),
    "index_put number": (lambda x, a: x.index_put((a,), x.new_tensor(-1)), x, edges),
    "index_put repeated": (lambda x, a, v: x.index_put((a,), v).detach(), x, edges, torch.randn(7, 5, 3)),
    "index_put accumulate": (lambda x, a, v: x.index_put((a, a), v, True), x, edges, values[0]),
    "roll": (lambda x: x.roll((2, -7, 3), (0, 1, 2)), x),
    "repeat": (lambda x: x.repeat(2, 1, 2, 3), x[:2, :2]),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 1), x),
    "unfold overlapping": (lambda x: x.unfold(1, 4, 2), values),
    "unfold sliding": (lambda x: x.unfold(1, 5, 1), values),
    "unfold apart": (lambda x: x.unfold(-2, 2, 3), values),
    "diagonal": (lambda x: x.diagonal(0, 0, 1), x),
    "diagonal above": (lambda x: x.diagonal(2, 2, 1), x),
    "diagonal below": (lambda x: x.diagonal(-3, 1, 0), x),
    "diagonal outside": (lambda x: x.diagonal(9, 0, 1), x),
    "searchsorted": (torch.searchsorted, ordered, sought),
    "searchsorted right": (lambda x, v: torch.searchsorted(x[0], v, right=True), ordered, sought),
}
for by in ("sum", "mean", "amax", "amin"):
    for own in (True, False):
        name = f"{by} {'with' if own else 'without'} self"
        cases[name] = (
            lambda x, i, v, by=by, own=own: x.scatter_reduce(1, i, v, by, include_self=own),
            x,
            repeated,
            values,
        )
        cases[f"{name}, by a list"] = (
            lambda x, i, v, op=cases[name][0]: op(x, along_edges(i), v),
            x,
            edges,
            values,
        )

record(__file__, cases)
