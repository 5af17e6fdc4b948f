"""`refrain.scan`. Its body is recorded once, and so is the backward pass of one trip, which PyTorch's autograd makes.

What autograd saves in the body leaves the loop as stacks, whose rows the backward loop hands back to it.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ._captures import Captures, Edges, edges_of
from ._errors import refusal
from ._loops import Loop
from ._recorder import Recorder, active

Flat = list[Tensor]
# From the carries and a row of each tensor, to the next carries and the results.
FlatBody = Callable[[Flat, Flat], tuple[Flat, Flat]]


def scan(body: Callable[[Any, Any], tuple[Any, Any]], first: Any, rows: Any, *, reverse: bool = False) -> Any:
    """A loop over the first axis of `rows`, as JAX's `scan`. It returns the last carry and the stacked results.

    `body(carry, row)` returns the next carry and a result. Each is a tensor, `None`, or tuples, lists and dicts of
    those. In a captured function `body` is called once, whatever the length. Anywhere else this is a plain loop.
    """
    firsts, carry_form = _Form.of(first, "the first carry")
    stacks, row_form = _Form.of(rows, "the rows")
    lengths = {x.shape[:1] for x in stacks}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [list(x.shape) for x in stacks]
        raise ValueError(f"scan needs rows with the same first size, of 1 or more, and got the shapes {shapes}")
    forms: list[_Form] = []

    def flat_body(carries: Flat, row: Flat) -> tuple[Flat, Flat]:
        types = [(x.dtype, list(x.shape)) for x in carries]
        # The body may change these in place.
        returned = body(carry_form.filled([x.clone() for x in carries]), row_form.filled([x.clone() for x in row]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("the body of a scan has to return a pair: the next carry, and a result or None")
        following, form = _Form.of(returned[0], "the next carry")
        found = [(x.dtype, list(x.shape)) for x in following]
        if form != carry_form or found != types:
            raise TypeError(f"the carry of a scan has to keep its nesting and its types {types}, and became {found}")
        results, form = _Form.of(returned[1], "a result")
        forms[:] = [form]
        return following, results

    recorder = active()
    if recorder is None or recorder.writes_out_scans or torch._C._are_functorch_transforms_active():
        last, results = _plainly(flat_body, firsts, stacks, reverse)
    else:
        last, results = _record(recorder, flat_body, firsts, stacks, reverse)
    return carry_form.filled(last), forms[0].filled(results)


@dataclass
class _Form:
    """A nest of tensors, without them."""

    spec: Any
    is_tensor: list[bool]

    @staticmethod
    def of(nest: Any, what: str) -> "tuple[Flat, _Form]":
        leaves, spec = tree_flatten(nest)
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"in a scan, {what} may hold only tensors and None")
        return [leaf for leaf in leaves if leaf is not None], _Form(spec, [leaf is not None for leaf in leaves])

    def filled(self, tensors: Flat) -> Any:
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if is_tensor else None for is_tensor in self.is_tensor], self.spec)


def _plainly(body: FlatBody, carries: Flat, rows: Flat, reverse: bool) -> tuple[Flat, Flat]:
    step = -1 if reverse else 1
    results = []
    for row in list(zip(*(x.unbind() for x in rows), strict=True))[::step]:
        carries, own = body(carries, list(row))
        results.append(own)
    return carries, [torch.stack(each) for each in zip(*results[::step], strict=True)]


@dataclass(eq=False)
class _Saved:
    """What autograd has saved. In the backward loop, it gets another `tensor`."""

    tensor: Tensor
    version: int
    is_stacked: bool = False


@dataclass
class _Trip:
    """The autograd graph of one trip."""

    trips: int
    reverse: bool
    # The carries, the row and the aliases; the next carries and the results.
    inputs: Flat = field(default_factory=list)
    input_edges: Edges = field(default_factory=list)
    output_edges: Edges = field(default_factory=list)
    # For each output, the inputs that its gradient reaches and that lead on to something which needs one.
    sources: list[set[int]] = field(default_factory=list)
    carry_count: int = 0
    row_count: int = 0
    saved: list[_Saved] = field(default_factory=list)


def _save(all_saved: list[_Saved], x: Tensor) -> _Saved:
    """Autograd's graph keeps this hook, so it must not refer to that graph."""
    all_saved.append(_Saved(x.detach(), x._version))
    return all_saved[-1]


def _load(saved: _Saved) -> Tensor:
    if saved.version < 0:
        raise RuntimeError("the body of a scan changes a tensor in place that its gradient needs")
    return saved.tensor


def _record(recorder: Recorder, body: FlatBody, first: Flat, rows: Flat, reverse: bool) -> tuple[Flat, Flat]:
    trip = _Trip(len(rows[0]), reverse, carry_count=len(first), row_count=len(rows))
    loop = Loop(recorder, trip.trips, first, rows, reverse)
    trains = torch.is_grad_enabled()
    wanted = [x.is_floating_point() for x in first] + [x.requires_grad for x in rows]
    trip.inputs = [x.requires_grad_(trains and own) for x, own in zip(loop.carries + loop.row, wanted, strict=True)]
    captures = Captures(recorder, trip.inputs)
    with contextlib.ExitStack() as stack:
        # Autocast must not reuse a weight's cast across the edge of the body.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        if trains:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(functools.partial(_save, trip.saved), _load))
            stack.enter_context(captures.watching())
        following, results = captures.swapped(body(loop.carries, loop.row))
    trip.inputs += captures.aliases.values()
    outside = [*first, *rows, *captures.originals]
    if trains:
        trip.input_edges, trip.output_edges = edges_of(trip.inputs), edges_of(following + results)
        trip.sources = _trained_sources(captures.sources(trip.input_edges, trip.output_edges), outside, len(first))
    if not any(trip.sources):
        return loop.end(following, results)[:2]

    varying = loop.varying()
    for saved in trip.saved:
        saved.is_stacked = recorder.tape.view_of(saved.tensor).buffer in varying
        saved.version = saved.version if saved.version == saved.tensor._version else -1
    last, stacks, _ = loop.end(following, results + [saved.tensor for saved in trip.saved if saved.is_stacked])
    of_saved = iter(stacks[len(results) :])
    kept = [next(of_saved) if saved.is_stacked else saved.tensor for saved in trip.saved]
    outputs = list(_Scan.apply(trip, (last + stacks[: len(results)], kept), *outside))
    return outputs[: len(last)], outputs[len(last) :]


def _trained_sources(sources: list[set[int]], outside: Flat, carry_count: int) -> list[set[int]]:
    """Leaves out the carries that follow from nothing that needs a gradient, in any number of trips."""
    trained = {number for number, x in enumerate(outside) if x.requires_grad}
    while further := {number for number in range(carry_count) if sources[number] & trained} - trained:
        trained |= further
    return [own & trained for own in sources]


class _Scan(torch.autograd.Function):
    """Ties a recorded loop into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, recorded: tuple[Flat, Flat], *_: Tensor) -> Any:
        outputs, kept = recorded
        ctx.trip = trip
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, own in zip(outputs, trip.sources, strict=True) if not own))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        recorder = active()
        if recorder is None:
            raise RuntimeError("this tensor comes from a captured function, which has to call `backward` itself")
        if torch.is_grad_enabled():
            raise refusal("`refrain.scan` has no second derivative; write that loop in Python")
        if all(x is None for x in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *_backward(recorder, ctx.trip, ctx.saved_tensors, gradients)


def _backward(recorder: Recorder, trip: _Trip, kept: Flat, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """The gradient for each of the trip's inputs, over all trips."""
    count = trip.carry_count
    given = {number for number, x in enumerate(gradients) if x is not None}
    # A carry that the loss does not depend on gets no gradient. Zeros could turn into NaN.
    reached: set[int] = set()
    while further := {x for number in given | reached & {*range(count)} for x in trip.sources[number]} - reached:
        reached |= further
    carried = sorted(number for number in given | reached if number < count)
    seeded = {number: x for number, x in enumerate(gradients) if number >= count and x is not None}
    first = [_or_zeros(gradients[number], trip.inputs[number]) for number in carried]
    stacks = [x for x, saved in zip(kept, trip.saved, strict=True) if saved.is_stacked]
    loop = Loop(recorder, trip.trips, first, [*seeded.values(), *stacks], not trip.reverse)

    of_saved = iter(loop.row[len(seeded) :])
    for x, saved in zip(kept, trip.saved, strict=True):
        saved.tensor = next(of_saved) if saved.is_stacked else x
    pairs = zip([*carried, *seeded], loop.carries + loop.row, strict=False)
    seeds: list[Any] = [(trip.output_edges[number], seed) for number, seed in pairs if trip.sources[number]]
    wanted = sorted(reached)
    own = torch.autograd.grad(
        [output for output, _ in seeds],
        [edge for number in wanted if (edge := trip.input_edges[number])],
        [seed for _, seed in seeds],
        retain_graph=True,
        allow_unused=True,
    )
    found = {number: x for number, x in zip(wanted, own, strict=True) if x is not None}
    stacked = {number: x for number, x in found.items() if count <= number < count + trip.row_count}
    summed = {number: x for number, x in found.items() if number >= count + trip.row_count}
    following = [_or_zeros(found.get(number), trip.inputs[number]) for number in carried]
    last, all_rows, totals = loop.end(following, list(stacked.values()), list(summed.values()))
    by_input = dict(zip([*carried, *stacked, *summed], last + all_rows + totals, strict=True))
    return [by_input[number] if number in found else None for number in range(len(trip.inputs))]


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device) if gradient is None else gradient
