"""Says which values of a call go to which ports of a compiled program."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._memory import dense_strides, version_address
from ._program import Program, Region
from ._signatures import Shape

_C: Any = torch._C
Undo = list[tuple[Any, ...]]


class Ports:
    """`leaves` are the tensors and numbers of a call, which the program's buffers refer to by position.

    Each of `outputs` makes the tensor for one result. Autograd has to learn that the `written` tensors have changed.
    """

    def __init__(
        self,
        program: Program,
        leaves: Sequence[Any],
        outputs: Iterable[Callable[[], Tensor]],
        written: Iterable[Tensor] = (),
    ) -> None:
        gpu = program.device.index
        self.executable = program.compile()
        self.stream = None if gpu is None else functools.partial(_C._cuda_getCurrentRawStream, gpu)
        self.numbers = [region.buffer.leaf or 0 for region in program.scalars if region.buffer.is_number]
        # A leaf, or else a fixed address.
        self.inputs = [_source(region) for region in program.inputs]
        self.written_inputs = [number for number, region in enumerate(program.inputs) if region.is_written]
        tensors = [(leaf, leaves[leaf]) for leaf, _ in self.inputs if leaf is not None]
        # Leaves that are made contiguous first, and those that the device reads after the call has returned.
        self.with_gaps = [leaf for leaf, tensor in tensors if dense_strides(tensor) != tensor.stride()]
        lazy = [region.buffer.leaf for region in program.inputs if region.kind == "non_blocking_input"]
        self.read_later = [leaf for leaf in lazy if leaf is not None]
        self.outputs = list(outputs)
        self.versions = [version_address(tensor) for tensor in written if not tensor.is_inference()]


def allocator(layout: Shape, device: torch.device) -> Callable[[], Tensor]:
    """Inductor's own function skips PyTorch's dispatcher and takes half the time, but knows only the current GPU."""
    dtype, shape, strides = layout
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return functools.partial(_C._dynamo.guards._empty_strided_cuda, tuple(shape), tuple(strides), dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def peek(program: Program, leaves: list[Any], outputs: Iterable[Callable[[], Tensor]]) -> list[Tensor]:
    """Launches a program that does not commit, and has neither assumptions nor results that are numbers."""
    launched = _native.Launcher(Ports(program, leaves, outputs)).launch(leaves, [])
    assert launched is not None
    tensors, interrupts = launched
    for interrupt in interrupts:
        raise interrupt
    return tensors


def _source(region: Region) -> tuple[int | None, int]:
    return region.buffer.leaf if region.buffer.memory is None else None, region.start
