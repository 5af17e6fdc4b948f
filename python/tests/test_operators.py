"""PyTorch's own samples of its operators, forward and backward, captured and plainly.

By default each op runs a seeded choice of its samples. `REFRAIN_SAMPLES=all` runs all of them, in more types and forms,
and `REFRAIN_SAMPLES=8` runs 8 in each. `REFRAIN_SHARD=3/16` takes every 16th op, from the one numbered 3 on.
"""

import collections
import functools
import os
import re

import pytest
import torch
from operator_samples import Variant, check, database
from support import DEVICE

import refrain
from refrain import _native
from refrain._signatures import signature_of

SAMPLES = os.environ.get("REFRAIN_SAMPLES")
SHARD, SHARDS = map(int, os.environ.get("REFRAIN_SHARD", "0/1").split("/"))
OTHER_TYPES = "float64 bfloat16 float16 int32 int16 int8 uint8 bool".split()

# The most samples of one op in each variant.
VARIANTS = {Variant(torch.float32): 4, Variant(torch.int64): 2}
if SAMPLES:
    others = [Variant(getattr(torch, name)) for name in OTHER_TYPES]
    others += [Variant(torch.float32, form) for form in ("strided", "live", "in_place", "out", "twice", "reference")]
    VARIANTS = dict.fromkeys([*VARIANTS, *others], None if SAMPLES == "all" else int(SAMPLES))

FOREACH = [
    op for kind in "unary binary pointwise reduce other".split() for op in getattr(database, f"foreach_{kind}_op_db")
]
# The jiterator compiles CUDA source text, outside PyTorch's dispatcher.
OPS = [op for op in database.op_db + FOREACH if not op.name.startswith("jiterator")][SHARD::SHARDS]
# Differences that come from how PyTorch behaves while it is traced.
KNOWN = {
    "masked.prod-float16": "its gradient of a product takes another formula, which stays finite where this overflows",
    "linalg.matrix_rank-float32-out": "it does not write to `out`",
    "linalg.matrix_rank.hermitian-float32-out": "it does not write to `out`",
    "_foreach_pow-bool": "its rule for shapes gives `mask ** True` the type int64, and its kernel bool",
}
# Mistakes that PyTorch's rules for shapes let pass. They have a harmless meaning here: no samples, or a conversion.
LENIENT = re.compile("cannot sample n_sample <= 0|but got scalar type .* for second argument|implemented for .Bool")
KINDS = ("lowered", "with PyTorch's kernels", "refused")


def applies(op, variant):
    needs = {"in_place": op.inplace_variant, "out": op.supports_out, "reference": op.reference_inputs_func}
    has_form = op.supports_gradgrad if variant.form == "twice" else needs.get(variant.form, True)
    return has_form and op.supports_dtype(variant.dtype, DEVICE.type)


def case(op, variant):
    name = f"{op.full_name}-{variant}"
    return pytest.param(op, variant, id=name, marks=[pytest.mark.xfail(reason=KNOWN[name])] if name in KNOWN else [])


@pytest.fixture(scope="module")
def tally(pytestconfig):
    """For each op, how many of its samples are of each kind."""
    counts = collections.defaultdict(collections.Counter)
    yield counts
    samples = sum(counts.values(), collections.Counter())
    ops = collections.Counter(max(each, key=KINDS.index) for each in counts.values())
    with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        for title, total in (("samples that pass", samples), ("their ops, by the worst sample", ops)):
            print(f"\n{title}: {total.total()}; " + ", ".join(f"{total[kind]} {kind}" for kind in KINDS), end="")
        print()


@pytest.mark.parametrize(("op", "variant"), [case(op, each) for op in OPS for each in VARIANTS if applies(op, each)])
def test_samples_match_plain_pytorch(op, variant, tally, tmp_path):
    # A sample of a `_foreach_` op holds some twenty tensors.
    outcomes = check(
        op, variant, 1 if op.name.startswith("_foreach_") and not SAMPLES else VARIANTS[variant], tmp_path / "plan.txt"
    )
    if not outcomes:
        pytest.skip("plain PyTorch runs none of the samples")
    tally[op.full_name].update(KINDS[2 if kernels is None else bool(kernels)] for kernels in outcomes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name)
def test_bad_arguments_raise_an_error_and_no_panic(op):
    """On the CPU, since some of these would end in a device-side assert. A panic is no `Exception`."""
    for bad in op.error_inputs("cpu"):
        call = functools.partial(op.op, bad.sample_input.input, *bad.sample_input.args, **bad.sample_input.kwargs)
        # Refrain does not mind an `out` that overlaps itself or an operand, or has another type.
        if "out" not in call.keywords and not LENIENT.search(str(bad.error_regex)) and raises(call):
            assert raises(refrain.capture(call)), bad.error_regex


def raises(function):
    try:
        function()
    except Exception:
        return True
    return False


def test_core_aten_is_lowered():
    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    overloads = [getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in names if "::" not in op]
    core = [signature_of(func) for func in overloads if torch.Tag.core in func.tags]
    assert len(core) > 150
    # A view is only the strides of its readers, and a composite op is split by PyTorch before it is recorded.
    missing = {op.name for op in core if not (op.is_view or op.is_composite)} - set(_native.lowered_ops())
    computes_nothing = {"empty", "empty_strided", "resize", "_local_scalar_dense"}
    on_complex_numbers = {"_fft_r2c", "_fft_c2r"}
    assert missing <= computes_nothing | on_complex_numbers | {"nonzero"}
