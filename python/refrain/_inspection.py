"""Dumps and profiles of a step."""

import html
import os
from pathlib import Path

import torch
from torch import Tensor

from ._assembly import Assembly
from ._engines import engine_for
from ._graph import Graph
from ._memory import dense_strides, storage_at, tensor_on
from ._program import Program, Region
from ._recording import Recording
from ._trial import Trial

_EXTENSIONS = (".html", ".txt", ".json", ".dot")


def _extension(path: str | os.PathLike[str]) -> str:
    extension = Path(path).suffix.lower()
    if extension not in _EXTENSIONS:
        raise ValueError(f"{os.fspath(path)!r} has to end in one of {', '.join(_EXTENSIONS)}")
    return extension


def dump(graph: Graph, path: str | os.PathLike[str], title: str) -> None:
    Path(path).write_text(graph.program.dump(engine_for(graph.device), _extension(path), title), encoding="utf-8")


def inline_viewer(graph: Graph, title: str) -> str:
    page = html.escape(graph.program.dump(engine_for(graph.device), ".html", title))
    return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0"></iframe>'


def profile(trial: Trial, path: str | os.PathLike[str], title: str) -> None:
    extension = _extension(path)

    def timed(recording: Recording) -> str:
        _, whole, _ = Assembly(recording).assemble()
        # The copy keeps to the branches of this call, wherever its training leads.
        program = Program([call for call in whole.calls if call.op != "assume"], whole.results, whole.origin)
        leaves = recording.recorder.leaves

        def values(region: Region) -> Tensor:
            address = region.start
            if region.buffer.memory is None and region.buffer.leaf is not None:
                tensor = leaves[region.buffer.leaf].detach()
                tensor = tensor if tensor.stride() == dense_strides(tensor) else tensor.contiguous()
                address = tensor.data_ptr()
            memory = storage_at(address, region.size, region.buffer.device)
            return tensor_on(memory, torch.uint8, [region.size], [1]).to("cpu", copy=True)

        def number(region: Region) -> float:
            is_passed = region.buffer.is_number and region.buffer.leaf is not None
            return leaves[region.buffer.leaf or 0] if is_passed else values(region).view(region.dtype).item()

        variables, inputs = (
            [values(region).numpy().tobytes() for region in regions] for regions in (program.variables, program.inputs)
        )
        scalars = [number(region) for region in program.scalars]
        return program.native().profile(engine_for(program.device), extension, title, variables, inputs, scalars)

    Path(path).write_text(trial.examine(timed), encoding="utf-8")
