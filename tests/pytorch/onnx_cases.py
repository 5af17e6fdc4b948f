"""Writes random cases of every ONNX operator that Refrain has, with onnxruntime's results, for `tests/oracles`.

    pip install onnx onnxruntime
    python tests/pytorch/onnx_cases.py FOLDER [--seed N] [--each N]
    REFRAIN_ORACLES=FOLDER cargo test --test oracles onnx

Most numbers are quarters, so that sums are exact in any order. A case that onnxruntime refuses is left out.
"""

import argparse
import io
import random
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

# The inputs, of which `None` is left out, the attributes, and the number of outputs.
Case = tuple[list[Any], dict[str, Any], int]
MAKERS: dict[str, Callable[[], Case]] = {}
FLOAT = TensorProto.FLOAT
FLOATS = [np.float32, np.float32, np.float64]
NUMBERS = [np.float32, np.float64, np.int32, np.int64]
INTEGERS = [np.uint8, np.int32, np.int64]
pick = random.choice
between = random.randint


def maker(names: str) -> Callable[[Callable[[], Case]], Callable[[], Case]]:
    return lambda make: MAKERS.update(dict.fromkeys(names.split(), make)) or make


def sizes(least: int = 0, most: int = 4, may_be_empty: bool = False) -> list[int]:
    return [0 if may_be_empty and random.random() < 0.05 else between(1, 5) for _ in range(between(least, most))]


def values(shape: list[int], dtype: Any = np.float32, low: int = -12, high: int = 12) -> np.ndarray:
    whole = np.random.randint(low, high + 1, shape)
    return np.asarray(whole / 4 if np.issubdtype(dtype, np.floating) else whole % 2 if dtype is bool else whole, dtype)


def ints(listed: Any) -> np.ndarray:
    return np.array(listed, np.int64)


def narrowed(shape: list[int]) -> list[int]:
    return [pick([size, size, 1]) for size in shape[between(0, len(shape)) :]]


def axis(rank: int) -> int:
    return between(-rank, rank - 1)


def axes(rank: int, least: int = 0) -> list[int]:
    return [own - pick([0, rank]) for own in random.sample(range(rank), between(least, rank))]


def maybe(value: Any) -> Any:
    return pick([value, None])


def special(x: np.ndarray) -> np.ndarray:
    return np.where(np.random.rand(*x.shape) < 0.2, np.random.choice([np.nan, np.inf, -np.inf], x.shape), x).astype(
        x.dtype
    )


def pair(dtype: Any) -> list[np.ndarray]:
    shape = sizes(may_be_empty=True)
    return random.sample([values(shape, dtype), values(narrowed(shape), dtype)], 2)


def simple(names: str, inputs: Callable[[], list[Any]], **attributes: Callable[[], Any]) -> None:
    maker(names)(lambda: (inputs(), {name: maybe(make()) for name, make in attributes.items()}, 1))


def flag() -> int:
    return between(0, 1)


def anything(types: list[Any] = FLOATS) -> list[np.ndarray]:
    return [values(sizes(may_be_empty=True), pick(types))]


simple("Ceil Floor Round Exp Log Sqrt Reciprocal Sin Cos Erf Tanh Sigmoid Softplus HardSwish", anything)
simple("Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Mish Softsign", anything)
simple("Selu", anything, alpha=random.random, gamma=random.random)
simple("Shrink", lambda: anything(NUMBERS), bias=lambda: 2.0, lambd=lambda: 1.5)
simple("Hardmax", lambda: [values(sizes(2))], axis=lambda: axis(2))
simple("LpNormalization", lambda: [values(sizes(2)) + 0.125], axis=lambda: axis(2), p=lambda: between(1, 2))
simple("EyeLike", lambda: [values(sizes(2, 2), pick(NUMBERS))], k=lambda: between(-6, 6), dtype=lambda: pick([1, 7]))
simple("Abs Neg Sign Relu Identity Size", lambda: anything(NUMBERS))
simple("LeakyRelu Elu Celu ThresholdedRelu", anything, alpha=random.random)
simple("HardSigmoid", anything, alpha=random.random, beta=random.random)
simple("Gelu", anything, approximate=lambda: pick(["none", "tanh"]))
simple("Not", lambda: anything([bool]))
simple("IsNaN", lambda: [special(*anything())])
simple("IsInf", lambda: [special(*anything())], detect_negative=flag, detect_positive=flag)
simple("Shape", anything, start=lambda: between(-5, 5), end=lambda: between(-5, 5))
simple(
    "Add Sub Mul Equal Less LessOrEqual Greater GreaterOrEqual", lambda: pair(pick([*NUMBERS, np.uint8, np.float16]))
)
simple("BitwiseAnd BitwiseOr BitwiseXor", lambda: pair(pick(INTEGERS)))
simple("BitwiseNot", lambda: anything(INTEGERS))
simple("And Or Xor", lambda: pair(bool))
simple("Max Min Sum Mean", lambda: (pair(pick(NUMBERS)) * 2)[: between(1, 3)])
simple("CastLike", lambda: [*anything([*NUMBERS, bool]), *anything([*NUMBERS, bool, np.float16])])
simple("Dropout", lambda: [*anything(), maybe(np.float32(0.5)), maybe(np.False_)])
simple("GlobalAveragePool GlobalMaxPool", lambda: [values(sizes(3, 5))])


@maker("Div Mod")
def division() -> Case:
    a, b = pair(pick(NUMBERS))
    return [a, np.where(b == 0, 3, b).astype(b.dtype)], {"fmod": maybe(1)}, 1


@maker("Pow")
def power() -> Case:
    shape = sizes()
    return [values(shape, pick(NUMBERS), 0, 9), values(narrowed(shape), pick(NUMBERS), 0, 6)], {}, 1


@maker("Where")
def where() -> Case:
    a, b = pair(pick(NUMBERS))
    return [values(narrowed(list(np.broadcast_shapes(a.shape, b.shape))), bool), a, b], {}, 1


@maker("Clip")
def clip() -> Case:
    (x,) = anything(NUMBERS)
    return [x, maybe(values([], x.dtype)), maybe(values([], x.dtype))], {}, 1


@maker("Cast")
def cast() -> Case:
    types = [
        TensorProto.FLOAT,
        TensorProto.DOUBLE,
        TensorProto.FLOAT16,
        TensorProto.INT32,
        TensorProto.INT64,
        TensorProto.BOOL,
    ]
    return anything([*NUMBERS, bool, np.uint8, np.float16]), {"to": pick(types)}, 1


@maker("Softmax LogSoftmax Flatten")
def along_an_axis() -> Case:
    shape = sizes(1)
    return [values(shape, pick(FLOATS))], {"axis": maybe(axis(len(shape)))}, 1


@maker("ArgMax ArgMin")
def extreme_place() -> Case:
    shape = sizes(1)
    return (
        [values(shape, pick(NUMBERS), -2, 2)],
        {"axis": maybe(axis(len(shape))), "keepdims": maybe(0), "select_last_index": maybe(1)},
        1,
    )


@maker("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
@maker("ReduceSumSquare")
def reduction() -> Case:
    shape = sizes(0, 3)
    x = values(shape, pick(FLOATS), -5, 5)
    listed = axes(len(shape))
    if flag():
        return [x], {"axes": listed or None, "keepdims": maybe(0)}, 1
    return [x, maybe(ints(listed))], {"keepdims": maybe(0), "noop_with_empty_axes": maybe(1)}, 1


@maker("CumSum")
def cumulative_sum() -> Case:
    shape = sizes(1)
    return (
        [values(shape, pick(NUMBERS)), pick([np.int32, np.int64])(axis(len(shape)))],
        {"exclusive": maybe(1), "reverse": maybe(1)},
        1,
    )


@maker("Reshape")
def reshape() -> Case:
    shape = sizes(1, 4, True)
    target = random.sample(shape, len(shape))
    target = [0 if own == before and flag() else own for own, before in zip(target, shape, strict=True)]
    target[between(0, len(shape) - 1) :] = pick([[-1], [-1, 1]])
    return [values(shape), ints(pick([target, shape[::-1]]))], {"allowzero": maybe(1)}, 1


@maker("Squeeze")
def squeeze() -> Case:
    shape = [pick([1, size]) for size in sizes()]
    return [values(shape), maybe(ints([own for own in axes(len(shape)) if shape[own] == 1] or [0]))], {}, 1


@maker("Unsqueeze")
def unsqueeze() -> Case:
    rank = between(1, 5)
    listed = axes(rank, 1)
    return [values(sizes(rank - len(listed), rank - len(listed))), ints(listed)], {}, 1


@maker("Transpose")
def transpose() -> Case:
    shape = sizes(1, 5, True)
    return [values(shape)], {"perm": maybe(random.sample(range(len(shape)), len(shape)))}, 1


@maker("Expand")
def expand() -> Case:
    a, b = pair(pick(NUMBERS))
    return [a, ints(b.shape)], {}, 1


@maker("Tile")
def tile() -> Case:
    shape = sizes(1, 3)
    return [values(shape), ints([between(0, 3) for _ in shape])], {}, 1


@maker("Concat")
def concat() -> Case:
    shape = sizes(1)
    dtype = pick([*NUMBERS, bool])
    own = axis(len(shape))
    parts = [
        [between(0, 3) if place == own % len(shape) else size for place, size in enumerate(shape)]
        for _ in range(between(1, 4))
    ]
    return [values(part, dtype) for part in parts], {"axis": own}, 1


@maker("Split")
def split() -> Case:
    shape = sizes(1)
    parts = [between(0, 3) for _ in range(between(1, 3))]
    own = axis(len(shape))
    shape[own] = sum(parts)
    given = maybe(ints(parts))
    return (
        [values(shape), given],
        {"axis": own, "num_outputs": maybe(len(parts)) if given is None else None},
        len(parts),
    )


@maker("Slice")
def slicing() -> Case:
    shape = sizes(1)
    listed = axes(len(shape), 1)
    starts, ends = ([pick([between(-7, 7)] * 4 + [2**62, -(2**63)]) for _ in listed] for _ in range(2))
    return (
        [
            values(shape),
            ints(starts),
            ints(ends),
            maybe(ints(listed)),
            maybe(ints([pick([1, 2, 3, -1, -2]) for _ in listed])),
        ],
        {},
        1,
    )


@maker("Pad")
def pad() -> Case:
    shape = sizes(1, 3)
    mode = pick(["constant", "reflect", "edge", "wrap"])
    x = values(shape, pick(NUMBERS))
    listed = maybe(axes(len(shape), 1))
    padded = [shape[own] for own in listed or range(len(shape))] * 2
    pads = [between(-(size // 3) * (mode == "constant"), size - 1) for size in padded]
    return [x, ints(pads), maybe(values([], x.dtype)), listed and ints(listed)], {"mode": mode}, 1


@maker("Trilu")
def triangle() -> Case:
    return [values(sizes(2, 4, True), pick(NUMBERS)), maybe(np.int64(between(-6, 6)))], {"upper": maybe(0)}, 1


@maker("Range")
def arange() -> Case:
    dtype = pick(NUMBERS)
    return [values([], dtype), values([], dtype), values([], dtype, 1, 4) * dtype(pick([1, -1]))], {}, 1


@maker("Constant")
def constant() -> Case:
    tensor = numpy_helper.from_array(*anything([*NUMBERS, bool]))
    return (
        [],
        pick(
            [
                {"value": tensor},
                {"value_int": 3},
                {"value_float": 0.1},
                {"value_ints": [1, -2]},
                {"value_floats": [0.5]},
            ]
        ),
        1,
    )


@maker("ConstantOfShape")
def filled() -> Case:
    return [ints(sizes(may_be_empty=True))], {"value": maybe(numpy_helper.from_array(values([1], pick(NUMBERS))))}, 1


@maker("Gather")
def gather() -> Case:
    shape = sizes(1, 3)
    own = axis(len(shape))
    return (
        [values(shape, pick(NUMBERS)), values(sizes(0, 2, True), pick(NUMBERS[2:]), -shape[own], shape[own] - 1)],
        {"axis": own},
        1,
    )


@maker("GatherElements")
def gather_elements() -> Case:
    shape = sizes(1, 3)
    own = axis(len(shape))
    taken = [between(1, size) for size in shape]
    taken[own] = between(1, 7)
    return (
        [values(shape, pick(NUMBERS)), values(taken, pick(NUMBERS[2:]), -shape[own], shape[own] - 1)],
        {"axis": own},
        1,
    )


@maker("ScatterElements")
def scatter_elements() -> Case:
    (x, indices), attributes, _ = MAKERS["GatherElements"]()
    attributes["reduction"] = pick([None, "add", "mul", "max", "min"])
    return [x, indices, values(list(indices.shape), x.dtype, -5, 5)], attributes, 1


@maker("GatherND")
def gather_tuples() -> Case:
    shared = sizes(0, 2)
    indexed = sizes(1, 2)
    outer = sizes(0, 2)
    indices = np.stack([values(shared + outer, np.int64, -size, size - 1) for size in indexed], -1)
    return [values(shared + indexed + sizes(0, 1)), indices], {"batch_dims": len(shared)}, 1


@maker("MatMul")
def matmul() -> Case:
    batch = sizes(0, 2)
    (m, k, n) = sizes(3, 3)
    dtype = pick(NUMBERS)
    return [values(pick([[k]] + [narrowed(batch) + own] * 3), dtype) for own in ([m, k], [k, n])], {}, 1


@maker("Gemm")
def gemm() -> Case:
    (m, k, n) = sizes(3, 3)
    first = flag()
    second = flag()
    inputs = [
        values([k, m] if first else [m, k]),
        values([n, k] if second else [k, n]),
        maybe(values(narrowed([m, n]))),
    ]
    return inputs, {"transA": first, "transB": second, "alpha": maybe(0.5), "beta": maybe(pick([0.0, -2.0]))}, 1


def windows() -> tuple[list[int], dict[str, Any]]:
    kernel = [between(1, 3) for _ in range(between(1, 3))]
    attributes = {"kernel_shape": kernel, "strides": maybe([between(1, 3) for _ in kernel])}
    if random.random() < 0.3:
        # onnxruntime crops where a stride passes the kernel, and ONNX does not.
        attributes |= {
            "auto_pad": pick(["VALID", "SAME_UPPER", "SAME_LOWER"]),
            "strides": [between(1, extent) for extent in kernel],
        }
    else:
        attributes |= {
            "pads": maybe([between(0, extent - 1) for extent in kernel * 2]),
            "dilations": maybe([between(1, 2) for _ in kernel]),
        }
    return [between(5, 9) for _ in kernel], attributes


@maker("Conv")
def convolution() -> Case:
    (plane, attributes) = windows()
    (groups, inputs, outputs) = [between(1, 3) for _ in range(3)]
    x = values([between(1, 2), groups * inputs, *plane])
    weights = values([groups * outputs, inputs, *attributes["kernel_shape"]])
    return [x, weights, maybe(values([groups * outputs]))], attributes | {"group": groups}, 1


@maker("MaxPool")
def max_pool() -> Case:
    plane, attributes = windows()
    attributes |= {"ceil_mode": None if "auto_pad" in attributes else maybe(1), "storage_order": maybe(1)}
    return [values([*sizes(2, 2), *plane])], attributes, between(1, 2)


@maker("ConvTranspose")
def conv_transpose() -> Case:
    plane = sizes(1, 3)
    groups = between(1, 2)
    channels = groups * between(1, 2)
    kernel = [between(1, 4) for _ in plane]
    strides = [between(1, own) for own in kernel]
    placements: list[dict[str, Any]] = [
        {"pads": [between(0, 3) for _ in plane * 2], "output_padding": [between(0, own - 1) for own in strides]},
        {"auto_pad": pick(["SAME_UPPER", "SAME_LOWER", "VALID"])},
        {"output_shape": [size * stride + between(-2, 1) for size, stride in zip(plane, strides, strict=True)]},
    ]
    attributes = {"group": groups, "strides": strides, "dilations": maybe([between(1, 2) for _ in plane])}
    inputs = [values([between(1, 2), channels, *plane]), values([channels, 2, *kernel]), maybe(values([2 * groups]))]
    return inputs, attributes | pick(placements), 1


@maker("Resize")
def resize() -> Case:
    shape = [*sizes(2, 2), between(2, 9), between(2, 9)]
    mode = pick(["nearest", "linear", "cubic"])
    transformation = pick(["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"])
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": transformation}
    # These scales are exact, since onnxruntime's rounding otherwise decides ties.
    scales = np.float32([1, 1, *random.choices([0.5, 2, 4] if mode == "nearest" else [0.5, 0.7, 1.3, 2, 3], k=2)])
    if mode == "nearest":
        attributes["nearest_mode"] = pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": maybe(-0.5), "exclude_outside": maybe(1)}
    if transformation == "align_corners" or (mode != "nearest" and flag()):
        return [values(shape) + 9, None, None, ints([*shape[:2], pick([2, 3, 5]), pick([9, 17])])], attributes, 1
    return [values(shape) + 9, None, scales], attributes, 1


@maker("GridSample")
def grid_sample() -> Case:
    plane = [between(2, 5) for _ in range(between(2, 3))]
    points = np.random.uniform(-2, 2, [2, *sizes(len(plane), len(plane)), len(plane)])
    mode = pick(["linear", "nearest", "cubic"])
    # Next to zeros, a cubic's terms cancel.
    padding = pick(["border", "reflection", "zeros"][: 2 if mode == "cubic" else 3])
    inputs = [values([2, 2, *plane]) + 9, (np.round(points * 16) / 16 + 1 / 256).astype(np.float32)]
    return inputs, {"mode": mode, "padding_mode": padding, "align_corners": flag()}, 1


@maker("DepthToSpace SpaceToDepth")
def blocks() -> Case:
    block = between(1, 3)
    shape = [size * block**power for size, power in zip(sizes(4, 4), [0, 2, 1, 1], strict=True)]
    return [values(shape)], {"blocksize": block, "mode": pick([None, "DCR", "CRD"])}, 1


@maker("AveragePool")
def average_pool() -> Case:
    inputs, attributes, _ = MAKERS["MaxPool"]()
    return inputs, attributes | {"storage_order": None, "count_include_pad": maybe(1)}, 1


def offsets(shape: list[int]) -> np.ndarray:
    """Biases that keep a result away from 0, where ONNX's tolerance leaves no room for rounding."""
    return values(shape, np.float32, 160, 200)


@maker("BatchNormalization")
def batch_norm() -> Case:
    shape = sizes(2)
    training = flag()
    each = shape[1:2]
    inputs = [values(shape), values(each), offsets(each), offsets(each) / 8, values(each, np.float32, 4, 12)]
    return (
        inputs,
        {"epsilon": maybe(0.01), "momentum": maybe(0.75), "training_mode": training or None},
        1 + 2 * training,
    )


@maker("InstanceNormalization")
def instance_norm() -> Case:
    shape = sizes(3, 5)
    return [values(shape), values(shape[1:2]), offsets(shape[1:2])], {"epsilon": maybe(0.01)}, 1


@maker("GroupNormalization")
def group_norm() -> Case:
    inputs, attributes, _ = MAKERS["InstanceNormalization"]()
    return inputs, attributes | {"num_groups": between(1, len(inputs[1])), "epsilon": 0.01}, 1


@maker("LayerNormalization")
def layer_norm() -> Case:
    shape = sizes(1)
    own = axis(len(shape))
    return [values(shape) + 4, values(shape[own:]), offsets(shape[own:])], {"axis": own, "epsilon": 0.01}, between(1, 3)


@maker("RMSNormalization")
def rms_norm() -> Case:
    inputs, attributes, _ = MAKERS["LayerNormalization"]()
    return inputs[:2], attributes, 1


@maker("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss() -> Case:
    batch = between(1, 4)
    classes = between(2, 5)
    rest = sizes(0, 2)
    inputs = [
        values([batch, classes, *rest]),
        values([batch, *rest], np.int64, 0, classes - 1),
        maybe(values([classes], np.float32, 1, 8)),
    ]
    return (
        inputs,
        {"reduction": pick(["none", "sum", "mean"]), "ignore_index": maybe(1) if inputs[1].flat[0] != 1 else None},
        1,
    )


@maker("Attention")
def attention() -> Case:
    (batch, heads, groups) = sizes(3, 3)
    (queries, keys, key_width, value_width) = sizes(4, 4)
    past = pick([0, 0, 2])
    shapes = [[heads * groups, queries, key_width], [heads, keys, key_width], [heads, keys, value_width]]
    inputs = [values([batch, *shape], np.float32, 1, 8) for shape in shapes]
    attributes = {"scale": maybe(0.25), "softcap": maybe(2.0), "is_causal": maybe(1) if queries == keys else None}
    if flag():
        inputs = [x.transpose(0, 2, 1, 3).reshape(batch, x.shape[2], -1) for x in inputs]
        attributes |= {"q_num_heads": heads * groups, "kv_num_heads": heads}
    mask = values(pick([[], [batch, 1], [batch, heads * groups]]) + [queries, keys + past], pick([bool, np.float32]))
    mask[..., 0] = 1
    caches = [values([batch, heads, past, width], np.float32, 1, 8) for width in (key_width, value_width) if past]
    return [*inputs, maybe(mask), *caches], attributes, 1 + len(caches)


@maker("ScatterND")
def scatter_tuples() -> Case:
    shape = sizes(1)
    depth = between(1, len(shape))
    outer = sizes(0, 2, True)
    indices = np.stack([values(outer, np.int64, -size, size - 1) for size in shape[:depth]], -1)
    if flag():
        depth, first = 1, between(0, shape[0] - 1)
        indices = np.arange(first, between(first + 1, shape[0]))[:, None]
    x = values(shape, pick(NUMBERS))
    updates = values([*indices.shape[:-1], *shape[depth:]], x.dtype, -3, 3)
    return [x, indices, updates], {"reduction": pick([None, None, "add", "mul", "max", "min"])}, 1


@maker("TopK")
def top_k() -> Case:
    shape = sizes(1)
    own = axis(len(shape))
    return [values(shape, pick(NUMBERS), -3, 3), ints([between(0, shape[own])])], {"axis": own, "largest": maybe(0)}, 2


@maker("OneHot")
def one_hot() -> Case:
    shape = sizes(1, 3)
    inputs = [values(shape, pick(NUMBERS), -2, 2) * 4, np.int64(between(1, 9)), values([2], pick(NUMBERS))]
    return inputs, {"axis": maybe(axis(len(shape) + 1))}, 1


@maker("ReverseSequence")
def reverse_sequence() -> Case:
    shape = sizes(2)
    time = flag()
    lengths = values([shape[1 - time]], np.int64, 1, shape[time])
    return [values(shape, pick(NUMBERS)), lengths], {"time_axis": time, "batch_axis": 1 - time}, 1


@maker("LRN")
def local_response_norm() -> Case:
    return [values(sizes(4, 4))], {"size": pick([1, 3, 5]), "alpha": 0.5, "beta": 0.6, "bias": maybe(2.0)}, 1


@maker("Einsum")
def einsum() -> Case:
    size_of = dict(zip("abcD", sizes(4, 4), strict=True))
    terms = ["".join(random.choices(list(size_of), k=between(1, 3))) for _ in range(between(1, 3))]
    letters = sorted(set("".join(terms)))
    batch = sizes(0, 1)
    result = "".join(random.sample(letters, between(0, len(letters))))
    equation = ", ".join("..." * len(batch) + term for term in terms) + " -> " + "..." * len(batch) + result
    dtype = pick(NUMBERS)
    inputs = [values(batch + [size_of[letter] for letter in term], dtype, -4, 4) for term in terms]
    return inputs, {"equation": equation}, 1


@maker("RotaryEmbedding")
def rotary_embedding() -> Case:
    batch, heads, length, half = sizes(4, 4)
    rotated = between(1, half)
    is_packed = flag()
    x = values([batch, length, heads * 2 * half] if is_packed else [batch, heads, length, 2 * half])
    positions = maybe(values([batch, length], np.int64, 0, 6))
    tables = [values([batch, length, rotated] if positions is None else [7, rotated]) for _ in range(2)]
    attributes = {"interleaved": flag(), "num_heads": heads, "rotary_embedding_dim": 2 * rotated * (rotated < half)}
    return [x, *tables, positions], attributes, 1


@maker("Col2Im")
def col2im() -> Case:
    # With three axes and padding, onnxruntime disagrees with ONNX's reference evaluator.
    rank = 2
    block, dilations, strides = (values([rank], np.int64, 1, most) for most in (3, 2, 3))
    pads = values([2, rank], np.int64, 0, 2)
    image = values([rank], np.int64, 5, 7)
    blocks = (image + pads.sum(0) - dilations * (block - 1) - 1) // strides + 1
    attributes = {"dilations": dilations.tolist(), "strides": strides.tolist(), "pads": pads.flatten().tolist()}
    return [values([between(1, 2), between(1, 2) * block.prod(), blocks.prod()]), image, block], attributes, 1


@maker("DFT")
def fourier() -> Case:
    parts = between(1, 2)
    x = np.random.rand(*sizes(2, 3), parts)
    inputs = [x, maybe(np.int64(between(1, 9))), maybe(np.int64(between(1, x.ndim - 2)))]
    return inputs, pick([{"inverse": 1}, {"onesided": 2 - parts}]), 1


def recurrent(gates: int, states: int, activations: int, **attributes: Any) -> Case:
    """Numbers are positive, so that no result is near 0, where ONNX's tolerance leaves no room for rounding."""
    time, batch, inputs, width = sizes(4, 4)
    time += pick([0, 0, 64])
    direction = pick(["forward", "reverse", "bidirectional"])
    count = 1 + (direction == "bidirectional")

    def small(*shape: int) -> np.ndarray:
        return values(list(shape), np.float32, 1, 8) / 8

    weights = [small(count, gates * width, inputs), small(count, gates * width, width)]
    optional = [small(count, 2 * gates * width), values([batch], np.int32, 1, time)]
    optional += [small(count, batch, width) for _ in range(states)] + [small(count, 3 * width)] * (states - 1)
    attributes |= {"direction": direction, "hidden_size": width, "clip": maybe(0.5)}
    if flag():
        names = random.choices(["Sigmoid", "Tanh", "Softsign", "HardSigmoid", "ScaledTanh"], k=count * activations)
        # onnxruntime's RNN takes a setting for each activation, and not for each that has one.
        names = names[:1] * count if gates == 1 else names
        settings = [random.uniform(0.2, 0.8) for _ in names]
        attributes |= {"activations": names, "activation_alpha": settings, "activation_beta": settings[::-1]}
    return [small(time, batch, inputs), *weights, *map(maybe, optional)], attributes, between(1, 1 + states)


maker("RNN")(lambda: recurrent(1, 1, 1))
maker("GRU")(lambda: recurrent(3, 1, 2, linear_before_reset=maybe(1)))
maker("LSTM")(lambda: recurrent(4, 2, 3, input_forget=maybe(1)))


def subgraph(arguments: dict[str, int], nodes: str, outputs: str) -> Any:
    """From nodes such as `y = Add a b`, with `;` between them. They may use the inputs of the graph around."""
    lines = [line.split() for line in nodes.split(";")]
    return helper.make_graph(
        [helper.make_node(op, inputs, [name]) for name, _, op, *inputs in lines],
        "subgraph",
        [helper.make_tensor_value_info(name, kind, None if kind == FLOAT else []) for name, kind in arguments.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
    )


@maker("If")
def branch() -> Case:
    then = subgraph({}, "a = Not x0; b = And x0 x0", "a b")
    return [values([], bool)], {"then_branch": then, "else_branch": subgraph({}, "a = Or x0 x0; b = Not a", "a b")}, 2


@maker("Loop")
def loop() -> Case:
    shape = sizes(0, 2)
    arguments = {"i": TensorProto.INT64, "going": TensorProto.BOOL, "h": FLOAT, "n": TensorProto.INT64}
    stacks = flag()
    # With stacks, the number of trips must not depend on the values.
    condition = pick(["on = Identity going", "on = Less i x3", "on = Less m x0"][: 3 - stacks])
    nodes = f"f = CastLike i h; d = Sub f h; next = Add d x2; m = Add n i; {condition}"
    limit = np.int64(pick([between(stacks, 5), between(33, 41)]))
    inputs = [limit, np.bool_(stacks or random.random() < 0.8), values(shape), np.int64(between(0, 40))]
    return inputs, {"body": subgraph(arguments, nodes, "on next m" + " d" * stacks)}, 2 + stacks


@maker("Scan")
def scan() -> Case:
    shape = sizes(0, 2)
    length = pick([between(1, 5), between(33, 41)])
    places = [between(0, len(shape)) for _ in range(2)]
    rows = [values([*shape[:place], length, *shape[place:]]) for place in places]
    arguments = dict.fromkeys(["h", "a", "b"], FLOAT)
    nodes = pick(["p = Mul a b; next = Sub p h; q = Neg h", "p = Max a h; next = Add p b; q = Sub next x0"])
    attributes = {
        "body": subgraph(arguments, nodes, "next p q"),
        "num_scan_inputs": 2,
        "scan_input_axes": places,
        "scan_input_directions": maybe([flag(), flag()]),
        "scan_output_axes": maybe([axis(len(shape) + 1) for _ in range(2)]),
        "scan_output_directions": maybe([flag(), flag()]),
    }
    return [values(shape), *rows], attributes, 3


def files(operator: str) -> dict[str, bytes] | None:
    """The files of one case. Each input is fed or is an initializer, so that folding is tried too."""
    inputs, attributes, count = MAKERS[operator]()
    given = {f"x{place}": np.asarray(x) for place, x in enumerate(inputs) if x is not None}
    names = [f"x{place}" * (x is not None) for place, x in enumerate(inputs)]
    results = [f"y{place}" for place in range(count)]
    while names and not names[-1]:
        names.pop()
    fed = {name: x for name, x in given.items() if random.random() < 0.75}
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in fed],
    )
    opset = helper.make_opsetid("", pick([11, 13, 14, 17, 18, 19, 21, 22, 23, 23]))
    model = helper.make_model(graph, ir_version=10, opset_imports=[opset]).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        outputs = onnxruntime.InferenceSession(model, options, enable_fallback=0).run(None, fed)
    except Exception:
        return None
    tensors = {
        f"{kind}_{place}": x
        for kind, own in (("input", fed.values()), ("output", outputs))
        for place, x in enumerate(own)
    }
    data = {f"test_data_set_0/{name}.pb": numpy_helper.from_array(x).SerializeToString() for name, x in tensors.items()}
    return {"model.onnx": model} | data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=20)
    args = parser.parse_args()
    random.seed(args.seed)
    np.random.seed(args.seed)
    onnxruntime.set_default_logger_severity(4)
    (args.folder / "onnx").mkdir(parents=True, exist_ok=True)
    with tarfile.open(args.folder / "onnx" / "random.tar.gz", "w:gz") as archive:
        for operator in MAKERS:
            for number in range(args.each):
                case = next(filter(None, (files(operator) for _ in range(1000))), None)
                if not case:
                    raise SystemExit(f"onnxruntime takes no case of {operator}")
                for name, content in case.items():
                    entry = tarfile.TarInfo(f"random/test_{operator}_{number}/{name}")
                    entry.size = len(content)
                    archive.addfile(entry, io.BytesIO(content))
    print(f"{args.each} cases of each of {len(MAKERS)} operators")


if __name__ == "__main__":
    main()
