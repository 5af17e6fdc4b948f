"""One engine for each device, shared by all steps."""

import atexit
import os
import threading
from pathlib import Path

import torch

from . import _native

# A recording changes PyTorch's global settings, and launches share an engine's memory.
LOCK = threading.RLock()

_engines: dict[torch.device, _native.Engine] = {}


def engine_for(device: torch.device) -> _native.Engine:
    if device not in _engines:
        if device.type == "cuda":
            _native.prefer_libraries_in(_nvidia_directories())
        _engines[device] = _native.Engine(str(device))
    return _engines[device]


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


_inherited: list[_native.Engine] = []
atexit.register(sync)
os.register_at_fork(after_in_child=_forget_parent)
