"""Feeds one compiled program with the values of a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._memory import dense_strides
from ._program import Program, Region

Undo = list[tuple[Any, ...]]


class Launcher:
    """`leaves` are the tensors and numbers of a call, which the program's buffers refer to by position."""

    def __init__(self, program: Program, leaves: Sequence[Any]) -> None:
        self.executable = program.compile()
        self.gpu = program.device.index
        self.numbers = [region.buffer.leaf or 0 for region in program.scalars if region.buffer.is_number]
        self.inputs = [_source(region) for region in program.inputs]
        self.written_inputs = [number for number, region in enumerate(program.inputs) if region.is_written]
        tensors = [(leaf, leaves[leaf]) for leaf, _ in self.inputs if leaf is not None]
        self.with_gaps = [leaf for leaf, tensor in tensors if dense_strides(tensor) != tensor.stride()]
        lazy = [region.buffer.leaf for region in program.inputs if region.kind == "non_blocking_input"]
        self.read_later = [leaf for leaf in lazy if leaf is not None]

    def addresses(self, leaves: Sequence[Any]) -> list[int]:
        return [address if leaf is None else leaves[leaf].data_ptr() for leaf, address in self.inputs]

    def launch(self, leaves: list[Any], outputs: list[int], undo: Undo) -> list[Any] | None:
        """See `Executable.launch`."""
        if self.with_gaps:
            leaves = leaves.copy()
            for leaf in self.with_gaps:
                leaves[leaf] = leaves[leaf].detach().contiguous()
        inputs = self.addresses(leaves)
        if self.written_inputs:
            outputs = outputs + [inputs[number] for number in self.written_inputs]
        stream = 0 if self.gpu is None else torch._C._cuda_getCurrentRawStream(self.gpu)
        keep = [leaves[leaf] for leaf in self.read_later]
        return self.executable.launch([leaves[leaf] for leaf in self.numbers], inputs, outputs, stream, undo, keep)

    def peek(self, leaves: list[Any], outputs: Sequence[Tensor]) -> None:
        """Launches a program that does not commit, and has neither assumptions nor results that are numbers."""
        for interrupt in self.launch(leaves, [output.data_ptr() for output in outputs], []) or ():
            raise interrupt


def _source(region: Region) -> tuple[int | None, int]:
    return region.buffer.leaf if region.buffer.memory is None else None, region.start
