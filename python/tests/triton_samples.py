"""Triton finds a kernel's names among the globals of its module."""

import triton
import triton.language as tl


@triton.jit
def scale_and_shift(source, result, count, BLOCK: tl.constexpr):
    positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + positions, 2 * tl.load(source + positions, positions < count) + 1, positions < count)
