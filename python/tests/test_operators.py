"""PyTorch's own samples of its operators, forward and backward, captured and plainly.

By default each op runs a seeded choice of its samples. `REFRAIN_SAMPLES=all` runs all of them, in more types and forms,
and `REFRAIN_SAMPLES=8` runs 8 in each. `REFRAIN_SHARD=3/16` takes every 16th op, from the one numbered 3 on.
"""

import collections
import os
import re

import pytest
import torch
from operator_samples import Variant, check
from support import DEVICE
from torch.testing._internal import common_methods_invocations as database

from refrain import _native
from refrain._signatures import signature_of

SAMPLES = os.environ.get("REFRAIN_SAMPLES")
SHARD, SHARDS = map(int, os.environ.get("REFRAIN_SHARD", "0/1").split("/"))
OTHER_TYPES = "float64 bfloat16 float16 int32 int16 int8 uint8 bool".split()

# The most samples of one op in each variant.
VARIANTS = {Variant(torch.float32): 6, Variant(torch.int64): 2}
if SAMPLES:
    others = [Variant(getattr(torch, name)) for name in OTHER_TYPES]
    others += [Variant(torch.float32, form) for form in ("strided", "live", "in_place", "out", "twice", "reference")]
    VARIANTS = dict.fromkeys([*VARIANTS, *others], None if SAMPLES == "all" else int(SAMPLES))

FOREACH = [op for name, ops in vars(database).items() if re.fullmatch("foreach_.*_db", name) for op in ops]
# The jiterator compiles CUDA source text, outside PyTorch's dispatcher.
OPS = [op for op in database.op_db + FOREACH if not op.name.startswith("jiterator")][SHARD::SHARDS]
# Differences that come from how PyTorch behaves while it is traced.
KNOWN = {
    "masked.prod-float16": "its gradient of a product takes running products, which overflow",
    "linalg.matrix_rank-float32-out": "it does not write to `out`",
    "linalg.matrix_rank.hermitian-float32-out": "it does not write to `out`",
    "_foreach_pow-bool": "its rule for shapes gives `mask ** True` the type int64, and its kernel bool",
}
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
    outcomes = check(op, variant, VARIANTS[variant], tmp_path / "plan.txt")
    if not outcomes:
        pytest.skip("plain PyTorch runs none of the samples")
    tally[op.full_name].update(KINDS[2 if kernels is None else bool(kernels)] for kernels in outcomes)


def test_core_aten_is_lowered():
    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    overloads = [getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in names if "::" not in op]
    core = [signature_of(func) for func in overloads if torch.Tag.core in func.tags]
    assert len(core) > 150
    # A view is only the strides of its readers, and a composite op is split by PyTorch before it is recorded.
    missing = {op.name for op in core if not (op.is_view or op.is_composite)} - set(_native.lowered_ops())
    computes_nothing = {"empty", "empty_strided", "resize", "_local_scalar_dense"}
    on_complex_numbers = {"_fft_r2c", "_fft_c2r"}
    assert missing == computes_nothing | on_complex_numbers | {"nonzero"}
