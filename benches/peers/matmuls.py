#!/usr/bin/env python3
"""GPT-2's matmuls in bf16 with no epilogue, under `refrain.capture` and by `torch.mm`, as lines of JSON.

The times are those of the kernels, by PyTorch's profiler: the median of launches that the two sides take in turn.
`is_own` says whether the cost model took Refrain's persistent GEMM, and not cuBLASLt.
"""

import json
import statistics
from collections.abc import Callable, Iterator

import refrain
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

TOKENS = 8192
# The inputs and outputs of each linear layer.
LAYERS = ((768, 2304), (768, 768), (768, 3072), (3072, 768), (768, 50304))
ROUNDS = 3
LAUNCHES = 20


def operands() -> Iterator[tuple[str, Tensor, Tensor]]:
    for inputs, outputs in LAYERS:
        shapes = ((TOKENS, inputs), (outputs, inputs), (TOKENS, outputs))
        x, weight, above = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        yield from (("forward", x, weight.T), ("input gradient", above, weight), ("weight gradient", above.T, x))


def longest_kernel(launch: Callable[[], object]) -> tuple[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for _ in range(LAUNCHES):
            launch()
        torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    for event in recording.events():
        if not event.name.startswith("Mem"):
            times.setdefault(event.name, []).append(event.device_time)
    return max(((name, statistics.median(own)) for name, own in times.items()), key=lambda kernel: kernel[1])


def measure(part: str, a: Tensor, b: Tensor) -> None:
    def corner() -> Tensor:
        return torch.mm(a, b)[:1, :8].clone()

    decorated = refrain.capture(corner)
    for _ in range(3):
        decorated()
    rounds = [(longest_kernel(decorated), longest_kernel(corner)) for _ in range(ROUNDS)]
    own, peer = (round(statistics.median(time for _, time in side), 1) for side in zip(*rounds, strict=True))
    case = f"{part} {a.shape[0]} x {a.shape[1]} x {b.shape[1]}"
    print(json.dumps({"case": case, "is_own": "persistent" in rounds[0][0][0], "refrain_us": own, "torch_us": peer}))


if __name__ == "__main__":
    for case in operands():
        measure(*case)
