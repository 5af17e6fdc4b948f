"""Figures of a step under `refrain.capture`. Some come from counters that are private to the package."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import refrain
import torch
from refrain._engines import engine_for

from harness import Row


def call_until_replayed(step: refrain.Step[..., Any], call: Callable[[], object]) -> None:
    """The first call makes the optimizer's state, so a training step is recorded twice."""
    for _ in range(10):
        recordings = step._recordings
        call()
        if step._recordings == recordings:
            return refrain.sync()
    raise RuntimeError("each call records the step again")


def steady_state(step: refrain.Step[..., Any], call: Callable[[], object], calls: int = 5) -> Row:
    """The counts of the plan, graph launches a call, and on a GPU the memory of PyTorch and Refrain together."""
    device = step._last_graph().device
    engine = engine_for(device)
    refrain.sync()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before, _ = engine.counters()
    for _ in range(calls):
        call()
    refrain.sync()
    after, own_bytes = engine.counters()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "plan.json")
        step.dump(path)
        nodes = json.loads(path.read_text(encoding="utf-8"))["nodes"]
    row: Row = {"launches": len(nodes), "pytorch_nodes": sum("PyTorch's" in node["title"] for node in nodes)}
    row |= {"graph_launches": (after - before) / calls, "recordings": step._recordings}
    if device.type == "cuda":
        row["peak_mib"] = (torch.cuda.max_memory_allocated() + own_bytes) >> 20
    return row
