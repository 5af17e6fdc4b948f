"""Runs the samples of one of PyTorch's `OpInfo`s plainly and captured, and compares results and gradients."""

import contextlib
import functools
import math
import random
import re
import warnings
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from support import DEVICE
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import refrain

pytest.importorskip("expecttest", reason="PyTorch's operator samples need the package expecttest")
# The import would forbid all other tests to set the flags of `torch.backends`.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_methods_invocations as database

# The only reasons for which a sample may be refused. On a GPU, PyTorch gives some number for an integer divided by 0.
REFUSALS = re.compile(
    "depends on values|of layout torch.sparse|start of the storage|would grow|cannot run inside a CUDA graph"
    + "|the integer divisor at .* is zero|_attention_(forward|backward).default draws random" * (DEVICE.type == "cuda")
)
# On a GPU, each step is a compilation, so many samples share one.
SAMPLES_OF_A_STEP = 24
# The types and shapes of their later results differ between devices. Only the gradients read them.
SAVING_STATISTICS = {"native_layer_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"}
SAVING_STATISTICS |= {"torch.ops.aten._efficient_attention_forward", "torch.ops.aten._flash_attention_forward"}
# Which of equal elements they pick is unspecified, and so are their positions and gradients.
SORTING = {"kthvalue", "topk", "sort", "msort", "median", "nanmedian"}
# In C++, the integer of a NaN or an infinity is undefined.
TO_INTEGERS = {"long", "int", "short", "char", "byte"}


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    # "tensors": they are the step's arguments. "live": so are the sample's numbers.
    # "strided": the tensors have gaps, and are the user's own memory. "in_place": the op's in-place form.
    # "out": its `out=` form, on tensors that have to grow.
    # "twice": the gradients of the gradients too. "reference": more samples, with extreme values and mixed types.
    form: str = "tensors"

    def __str__(self):
        return str(self.dtype).removeprefix("torch.") + ("" if self.form == "tensors" else f"-{self.form}")


def is_differentiable(x):
    return isinstance(x, Tensor) and x.requires_grad and x.layout == torch.strided


def copied(tree, convert=lambda x: x):
    """Tensors with the same layout in new memory, since an op may write to them or read around them."""

    def copy(x):
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            return convert(x.detach().clone()).requires_grad_(x.requires_grad)
        memory = convert(x.new_empty(0).set_(x.untyped_storage().clone()))
        return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)

    return tree_map_only(Tensor, copy, tree)


def widened(x):
    return x.double() if x.is_floating_point() else x.cdouble() if x.is_complex() else x


def run(op, form, arguments, seeds):
    x, args, kwargs = arguments
    if form == "in_place":
        x = tree_map_only(Tensor, torch.clone, x)
        op.inplace_variant(x, *args, **kwargs)
        results = x
    elif form == "out":
        results = tree_map_only(Tensor, lambda like: like.new_empty(0), op(x, *args, **kwargs))
        op(x, *args, **kwargs, out=results)
    elif op.op is getattr(torch._C._VariableFunctions, op.name, None):
        # As users call it, since a recording replaces a few of these functions.
        results = getattr(torch, op.name, op)(x, *args, **kwargs)
    else:
        results = op(x, *args, **kwargs)
    results = results[0] if op.name in SAVING_STATISTICS else results
    inputs = [x for x in tree_leaves(arguments) if is_differentiable(x)]
    outputs = [x for x in tree_leaves(results) if is_differentiable(x)]
    if not seeds or not inputs:
        return tree_leaves(results), ()
    gradients = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, create_graph=form == "twice")
    if form == "twice":
        penalty = sum(x.abs().square().sum() for x in (*gradients, *inputs) if x is not None)
        gradients += torch.autograd.grad(penalty, inputs)
    return tree_leaves(results), gradients


def random_state():
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE.type == "cuda" else [])])


class Case:
    """One sample, with what plain PyTorch makes of it. It raises if PyTorch does."""

    def __init__(self, op, variant, sample):
        self.run = functools.partial(run, op, variant.form)
        self.variant = variant
        self.sample = sample.noncontiguous() if variant.form == "strided" else sample
        self.arguments = (self.sample.input, self.sample.args, self.sample.kwargs)
        self.seeds = None
        before = random_state()
        results, _ = self.run(copied(self.arguments), None)
        # How many of the results and gradients have values that PyTorch specifies.
        self.specified = math.inf
        if "empty" in op.name or not torch.equal(random_state(), before):
            self.specified = 0
        elif op.name in TO_INTEGERS and not sample.input.isfinite().all():
            self.specified = 0
        elif (
            op.name in SORTING and not sample.kwargs.get("stable") and len(sample.input.unique()) < sample.input.numel()
        ):
            self.specified = 1
        seeds = [torch.randn_like(x) for x in tree_leaves(results) if is_differentiable(x)]
        with contextlib.suppress(RuntimeError):
            self.run(copied(self.arguments), seeds)
            self.seeds = seeds
        self.expected = self.run(copied(self.arguments), self.seeds)

    def compare(self, found):
        found, expected = (tree_leaves(each) for each in (found, self.expected))
        assert len(found) == len(expected), f"{len(found)} results and gradients, not {len(expected)}"
        for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            try:
                self.compare_one(number, ours, theirs)
            except AssertionError as error:
                raise AssertionError(f"result or gradient {number}: {error}") from None

    def compare_one(self, number, ours, theirs):
        if not isinstance(theirs, Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours}, not {theirs}"
            return
        kinds = [(x.dtype, x.shape, x.device) for x in (ours, theirs)]
        assert kinds[0] == kinds[1], f"{kinds[0]}, not {kinds[1]}"
        if number >= self.specified:
            return
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError:
            if not self.is_as_exact(number, ours, theirs):
                raise

    def is_as_exact(self, number, ours, theirs):
        """Whether both differ from the result in `float64` by rounding alone.

        Refrain's largest error may be four times PyTorch's, or 16 roundings of the largest element.
        """
        if not (theirs.is_floating_point() or theirs.is_complex()):
            return False
        try:
            exact = tree_leaves(self.run(*copied((self.arguments, self.seeds), widened)))[number].detach()
        except RuntimeError:
            exact = widened(theirs)
        is_finite = theirs.isfinite() & exact.isfinite()
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan()) | (ours == exact.to(ours.dtype))
        if not (is_finite | is_same).all() or not is_finite.any():
            return bool(is_same.all())
        error, their_error, size = (x[is_finite].abs().max() for x in (ours - exact, theirs - exact, exact))
        rounding = max(
            torch.finfo(x).eps for x in (theirs.dtype, self.variant.dtype) if x.is_floating_point or x.is_complex
        )
        return bool(error <= max(4 * their_error, 16 * rounding * size))


def cases_of(op, variant, most):
    """A seeded choice among the samples that plain PyTorch runs."""
    torch.manual_seed(0)
    needs_grad = op.supports_autograd and variant.dtype in op.supported_backward_dtypes(DEVICE.type)
    generate = op.reference_inputs if variant.form == "reference" else op.sample_inputs
    # The gradient at a NaN differs even between PyTorch's scalar and vectorized loops.
    needs_grad = needs_grad and variant.form not in ("out", "reference")
    samples = []
    # One generator of PyTorch's fails part of the way.
    with contextlib.suppress(TypeError):
        samples.extend(generate(DEVICE.type, variant.dtype, requires_grad=needs_grad))
    random.Random(f"{op.full_name} {variant}").shuffle(samples)
    cases = []
    for sample in samples:
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            cases.append(Case(op, variant, sample))
        if len(cases) == most:
            break
    return cases


def captured(cases, form, plan):
    """The results of all cases from one step, and the ops that its plan has as PyTorch's kernels."""
    leaves, structure = tree_flatten(copied([(case.arguments, case.seeds) for case in cases]))
    kinds = {"live": (Tensor, float, int), "strided": ()}.get(form, Tensor)
    passed = {position: x for position, x in enumerate(leaves) if isinstance(x, kinds)}
    reached = [None if position in passed else x for position, x in enumerate(leaves)]
    runs = [case.run for case in cases]

    @refrain.capture
    def step(given):
        inside = tree_unflatten([given.get(position, x) for position, x in enumerate(reached)], structure)
        return tree_map_only(Tensor, Tensor.detach, [run(*each) for run, each in zip(runs, inside, strict=True)])

    found = step(passed)
    step.dump(plan)
    return found, set(re.findall(r"PyTorch's ([\w.]+)", plan.read_text()))


def outcomes(cases, form, plan):
    """For each case: PyTorch's kernels in its step, or `None` if it is refused. It raises for a wrong one."""
    try:
        found, kernels = captured(cases, form, plan)
        for case, results in zip(cases, found, strict=True):
            case.compare(results)
        return [kernels] * len(cases)
    except Exception as error:
        if len(cases) == 1:
            if isinstance(error, refrain.CaptureError | refrain.LaunchError) and REFUSALS.search(str(error)):
                return [None]
            raise AssertionError(f"{type(error).__name__}: {error}\n{cases[0].sample.summary()}") from error
        half = len(cases) // 2
        halves = outcomes(cases[:half], form, plan) + outcomes(cases[half:], form, plan)
        if None not in halves:
            raise
        return halves


def check(op, variant, most, plan):
    # The samples of random ops would seed each call, and so hide that they are random.
    unseeded = mock.patch.object(database, "wrapper_set_seed", lambda f, *args, **kw: f(*args, **kw))
    with unseeded, warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        cases = cases_of(op, variant, most)
        packs = (cases[start : start + SAMPLES_OF_A_STEP] for start in range(0, len(cases), SAMPLES_OF_A_STEP))
        return [outcome for pack in packs for outcome in outcomes(pack, variant.form, plan)]
