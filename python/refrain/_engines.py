"""One engine for each device, shared by all steps. Collectives replace it by one that knows the ranks."""

import atexit
import os
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import _native

# A recording changes PyTorch's global settings, and launches share an engine's memory.
LOCK = threading.RLock()

_engines: dict[torch.device, _native.Engine] = {}
# The process group that each of those has joined.
_groups: dict[torch.device, Any] = {}


def engine_for(device: torch.device) -> _native.Engine:
    if device not in _engines:
        if device.type == "cuda":
            _native.prefer_libraries_in(_nvidia_directories())
        _engines[device] = _native.Engine(str(device))
    return _engines[device]


def engine_with_ranks(device: torch.device) -> _native.Engine:
    """The engine for PyTorch's default process group. On GPUs, the first call waits for all ranks."""
    group: Any = dist.group.WORLD
    if _groups.get(device) is not group:
        sync()
        rank, count = dist.get_rank(), dist.get_world_size()
        timeout = group._get_backend(device).options._timeout.total_seconds()
        if device.type == "cuda":
            _native.prefer_libraries_in(_nvidia_directories())
            _engines[device] = _native.Engine.among_gpus(str(device), rank, count, timeout, _shared_id(rank))
        else:
            _engines[device] = _native.Engine.among_cpus(rank, count, timeout, _all_gather)
        _groups[device] = group
    return _engines[device]


def guard_engine(guards: _native.Guards, device: torch.device) -> None:
    """A failed launch stops only the later ones of its own engine, so no graph may stay with one that is replaced."""
    guards.add_item(_engines, device, _engines[device], None)


def _shared_id(rank: int) -> bytes:
    """NCCL's unique id, through PyTorch's store. That may outlive a process group, so each meeting has a number."""
    store = dist.distributed_c10d._get_default_store()
    key = f"refrain/id/{(store.add('refrain/arrivals', 1) - 1) // dist.get_world_size()}"
    if rank == 0:
        store.set(key, _native.Engine.new_id())  # type: ignore[arg-type]
    return store.get(key)


def _all_gather(own: bytes) -> bytes:
    gathered = bytearray(dist.get_world_size() * len(own))
    parts = torch.frombuffer(gathered, dtype=torch.uint8).chunk(dist.get_world_size())
    dist.all_gather(list(parts), torch.frombuffer(bytearray(own), dtype=torch.uint8))
    return bytes(gathered)


def _nvidia_directories() -> list[Path]:
    """Where PyTorch's wheel keeps NVRTC, cuBLASLt and cuDNN."""
    package = Path(torch.__file__).parent
    return [*sorted(package.parent.glob("nvidia/*/lib")), package / "lib"]


def sync() -> None:
    """Waits for all launches, and raises the `LaunchError` of one that has failed."""
    with LOCK:
        for engine in _engines.values():
            engine.sync()


def _forget_parent() -> None:
    """A forked child has neither the parent's threads nor its GPU."""
    _inherited.extend(_engines.values())
    _engines.clear()
    _groups.clear()


_inherited: list[_native.Engine] = []
atexit.register(sync)
os.register_at_fork(after_in_child=_forget_parent)
