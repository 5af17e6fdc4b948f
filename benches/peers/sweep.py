#!/usr/bin/env python3
"""Times single layers of random sizes, forward and backward, in Refrain and in eager PyTorch.

On a GPU the peer runs in a CUDA graph, with the same layouts. So this finds cliffs; it does not rank speed.
A case that seems slow runs twice more on both sides in turn, and the run with the median ratio counts.
It prints one JSON line a case, and then a summary with the worst cases on standard error.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

Case = tuple[str, str, list[int]]

LAYERS = [
    *["linear"] * 5,
    *["conv"] * 4,
    *"bmm attention scatter sum softmax cumsum sort".split(),
    *"topk scatter-max embedding layer-norm max-pool resize transpose concat".split(),
]
PRECISIONS = {
    "attention": ["bf16"],
    "linear": ["strict", "tf32", "bf16"],
    "bmm": ["tf32", "bf16"],
    "conv": ["tf32", "bf16"],
    **dict.fromkeys(("layer-norm", "transpose", "concat"), ["strict", "bf16"]),
}
# As in benches/sweep.rs.
ROUND_SECONDS = 0.01
MOST_REPLAYS = 200
# What a case may take beyond a multiple of the peer's time.
ALLOWANCE_US = 10
REPEATS = 2


def size(low: int, high: int) -> int:
    """Spread evenly over the logarithm, and most often a multiple of 8."""
    n: int = round(low * (high / low) ** random.random())
    return (n + 7) // 8 * 8 if n > 8 and random.random() < 0.7 else n


def draw(layer: str) -> tuple[list[int], int]:
    """Sizes, and the elements of the largest tensor."""
    match layer:
        case "linear":
            rows, inputs, outputs = sizes = [size(16, 1 << 18), size(2, 8192), size(1, 8192)]
            return sizes, max(rows * inputs, rows * outputs, inputs * outputs)
        case "bmm":
            batch, m, k, n = sizes = [size(2, 4096), size(2, 1024), size(2, 1024), size(2, 1024)]
            return sizes, batch * max(m * k, k * n, m * n)
        case "conv":
            batch, channels, side, outputs = size(4, 256), size(3, 512), size(7, 128), size(8, 512)
            groups = random.choice([1, 1, channels])
            outputs = outputs if groups == 1 else channels
            sizes = [batch, channels, side, outputs, random.choice([1, 3, 3, 5, 7]), random.choice([1, 1, 2]), groups]
            return sizes, batch * max(channels, outputs) * side**2
        case "attention":
            batch, heads, length = size(1, 512), size(1, 16), size(8, 4096)
            width = random.choice([16, 32, 64, 80, 128, 256])
            return [batch, heads, length, width], batch * heads * length * max(width, length // 16)
        case "scatter" | "scatter-max" | "embedding":
            rows, indices, width = sizes = [size(2, 1 << 18), size(256, 1 << 20), size(1, 1024)]
            return sizes, max(rows, indices) * width
        case "max-pool" | "resize":
            batch, channels, side = sizes = [size(1, 256), size(1, 512), size(4, 256)]
            return sizes, batch * channels * (2 * side if layer == "resize" else side) ** 2
        case "layer-norm":
            sizes = [size(1, 1 << 18), size(2, 1 << 15)]
        case "transpose":
            sizes = [size(1, 4096), size(2, 8192), size(2, 8192)]
        case _:
            sizes = [size(1, 1 << 16), size(2, 1 << 20), random.choice([1, 1, size(2, 4096)])]
    return sizes, math.prod(sizes)


def draw_case(layer: str, device: str) -> Case:
    """Most CPUs have no fast 16-bit matmul and no TF32, and would take long over the largest tensors."""
    precision = random.choice(PRECISIONS.get(layer, ["strict"])) if device == "cuda" else "strict"
    while True:
        sizes, elements = draw(layer)
        if 1 << 14 <= elements <= 1 << (25 if device == "cuda" else 21):
            return layer, precision, sizes


def peer(layer: str, sizes: list[int], device: str) -> tuple[list[tuple[int, ...]], Callable[..., Tensor]]:
    """The shapes of the operands, and the layer."""
    match layer, sizes:
        case "linear", [rows, inputs, outputs]:
            return [(rows, inputs), (outputs, inputs)], F.linear
        case "bmm", [batch, m, k, n]:
            return [(batch, m, k), (batch, k, n)], torch.bmm
        case "conv", [batch, channels, side, outputs, taps, stride, groups]:
            shapes: list[tuple[int, ...]] = [(batch, channels, side, side), (outputs, channels // groups, taps, taps)]
            return shapes, lambda x, w: F.conv2d(x, w, None, stride, taps // 2, 1, groups)
        case "attention", _:
            return [tuple(sizes)] * 3, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)
        case "scatter" | "scatter-max" | "embedding", [rows, count, width]:
            index = torch.arange(count, device=device) * 7919 % rows
            if layer == "embedding":
                return [(rows, width)], lambda table: F.embedding(index, table)
            if layer == "scatter":
                return [(count, width)], lambda x: x.new_zeros(rows, width).index_add(0, index, x)
            each = index[:, None].expand(count, width)
            return [each.shape], lambda x: x.new_zeros(rows, width).scatter_reduce(
                0, each, x, "amax", include_self=False
            )
        case "layer-norm", [rows, width]:
            return [(rows, width), (width,)], lambda x, gain: F.layer_norm(x, (width,), gain)
        case "max-pool", [batch, channels, side]:
            return [(batch, channels, side, side)], lambda x: F.max_pool2d(x, 3, 2, 1)
        case "resize", [batch, channels, side]:
            return [(batch, channels, side, side)], lambda x: F.interpolate(x, 2 * side, mode="bilinear")
        case "concat", _:
            return [tuple(sizes)] * 2, lambda a, b: torch.cat([a, b], 1).tanh()
    others: dict[str, Callable[[Tensor], Tensor]] = {
        "transpose": lambda x: x.transpose(1, 2).contiguous().tanh(),
        "sum": lambda x: x.sum(1),
        "softmax": lambda x: x.softmax(1),
        "cumsum": lambda x: x.cumsum(1),
        "sort": lambda x: x.sort(1)[0],
        "topk": lambda x: x.topk(math.isqrt(sizes[1]), 1)[0],
    }
    return [tuple(sizes)], others[layer]


def peer_microseconds(case: Case, device: str) -> float:
    layer, precision, sizes = case
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    shapes, forward = peer(layer, sizes, device)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    operands = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    with torch.no_grad():
        above = torch.randn_like(forward(*operands))

    def step() -> None:
        gradients = torch.autograd.grad(forward(*operands), operands, above)
        # PyTorch leaves a sum's gradient as a broadcast view. Refrain stores it, which takes a CPU longer than the sum.
        if device == "cpu" and layer == "sum":
            gradients[0].contiguous()

    replay = step
    if device == "cuda":
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            step()
        replay = graph.replay

    def seconds(count: int) -> float:
        begin = time.perf_counter()
        for _ in range(count):
            replay()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - begin) / count

    count = min(max(int(ROUND_SECONDS / seconds(1)), 1), MOST_REPLAYS)
    return 1e6 * min(seconds(count) for _ in range(3))


def line_of(case: Case) -> str:
    layer, precision, sizes = case
    return " ".join([layer, precision, *map(str, sizes)])


def measure(cases: list[Case], command: list[str], device: str) -> dict[str, tuple[float, float]]:
    """Refrain's and the peer's microseconds for each case."""
    lines = list(map(line_of, cases))
    environment = os.environ | {"REFRAIN_DEVICE": device}
    results = subprocess.check_output(command, input="\n".join(lines), text=True, env=environment).splitlines()
    times = {}
    for line, case, ours in zip(lines, cases, map(json.loads, results), strict=True):
        if isinstance(ours, str):
            sys.exit(f"Refrain has failed on `{line}`: {ours}")
        times[line] = ours, round(peer_microseconds(case, device), 1)
    return times


def is_over(factor: float, ours: float, theirs: float) -> bool:
    return ours > factor * theirs + ALLOWANCE_US


def summary(times: dict[str, tuple[float, float]]) -> str:
    def over(factor: float) -> list[str]:
        return [case for case, (ours, theirs) in times.items() if is_over(factor, ours, theirs)]

    speedup = statistics.geometric_mean(theirs / ours for ours, theirs in times.values())
    lines = [f"{len(times)} cases, {speedup:.2f} times as fast as the peer in the geometric mean"]
    lines += [f"{len(over(factor))} take over {factor} times its time plus {ALLOWANCE_US} us" for factor in (1.3, 2)]
    worst = sorted(over(1.3), key=lambda case: times[case][1] / times[case][0])
    return "\n".join(lines + [f"{times[case][0]:10.1f} {times[case][1]:10.1f}  {case}" for case in worst])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=160)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layer", action="append", choices=sorted(set(LAYERS)), help="repeatable; by default all")
    parser.add_argument("--binary", help="a build of benches/sweep.rs; by default cargo makes one")
    args = parser.parse_args()
    if args.count < 1:
        parser.error("--count has to be 1 or more")

    random.seed(args.seed)
    layers = args.layer or LAYERS
    cases = [draw_case(layers[number % len(layers)], args.device) for number in range(args.count)]
    manifest = str(Path(__file__).resolve().parents[2] / "Cargo.toml")
    command = [args.binary] if args.binary else ["cargo", "bench", "--manifest-path", manifest, "--bench", "sweep"]
    runs = {line: [times] for line, times in measure(cases, command, args.device).items()}
    slow = [case for case in cases if is_over(1.3, *runs[line_of(case)][0])]
    for _ in range(REPEATS if slow else 0):
        for line, times in measure(slow, command, args.device).items():
            runs[line].append(times)
    medians = {}
    for line, pairs in runs.items():
        ours, theirs = medians[line] = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
        print(json.dumps({"case": line, "refrain_us": ours, "torch_us": theirs}))
    print(summary(medians), file=sys.stderr)


if __name__ == "__main__":
    main()
