#!/usr/bin/env python3
"""The cases of benches/layers.rs in PyTorch on a GPU. It prints one JSON line a case and mode."""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_steps import capture_by_hand

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]


def attention(batch: int, length: int, attend: Attend) -> Callable[[], object]:
    packed = torch.randn(batch, length, 3 * 768, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    above = torch.randn(batch, length, 12, 64, dtype=torch.bfloat16, device="cuda")

    def step() -> object:
        q, k, v = (part.unflatten(2, (12, 64)).transpose(1, 2) for part in packed.chunk(3, dim=2))
        return torch.autograd.grad(attend(q, k, v).transpose(1, 2), packed, above)

    return step


def flex(length: int, sees: Callable[..., torch.Tensor]) -> Attend:
    tiles = create_block_mask(sees, None, None, length, length, device="cuda")
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=tiles)


def window(length: int) -> Attend:
    return flex(length, lambda batch, head, query, key: (key <= query) & (query - key < length // 8))


def padding(length: int) -> Attend:
    return flex(length, lambda batch, head, query, key: key < length // 2)


def embedding(indices: int, rows: int) -> Callable[[], object]:
    above = torch.randn(indices, 768, device="cuda")
    backward = torch.ops.aten.embedding_dense_backward
    return lambda: backward(above, torch.randint(rows, (indices,), device="cuda"), rows, -1, False)


def measure(case: str, mode: str, step: Callable[[], object]) -> None:
    def seconds_per_step(count: int) -> float:
        begin = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - begin) / count

    torch.cuda.reset_peak_memory_stats()
    seconds_per_step(3)
    count = max(1, int(0.1 / seconds_per_step(3)))
    median = statistics.median(seconds_per_step(count) for _ in range(5))
    peak = torch.cuda.max_memory_allocated() >> 20
    print(json.dumps({"case": case, "mode": mode, "step_us": round(1e6 * median, 1), "peak_mib": peak}))


def main() -> None:
    backends = {"torch-flash": SDPBackend.FLASH_ATTENTION, "torch-cudnn": SDPBackend.CUDNN_ATTENTION}
    causal = partial(F.scaled_dot_product_attention, is_causal=True)
    for batch, length in ((8, 1024), (1, 8192), (1, 16384)):
        for mode, backend in backends.items():
            with sdpa_kernel(backend):
                measure(f"attention {batch} x {length}", mode, attention(batch, length, causal))
    for mask, longest in ((window, (1, 8192)), (padding, (8, 1024))):
        for batch, length in ((64, 128), (32, 256), longest):
            # A compiled function's call takes the host longer than these kernels take the GPU.
            step = capture_by_hand(attention(batch, length, mask(length)))
            measure(f"{mask.__name__} {batch} x {length}", "torch-flex", step)
    for indices, rows in ((65536, 8), (8192, 50304)):
        measure(f"embedding {indices} x {rows}", "torch", embedding(indices, rows))


if __name__ == "__main__":
    main()
