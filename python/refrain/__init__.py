"""Replays an unmodified PyTorch training step as one CUDA graph. The manual's page is docs/python.md."""

from ._check import Verdict
from ._engines import sync
from ._errors import CaptureError, LaunchError, RecordingWarning
from ._scan import scan
from ._step import Step, capture, require_finite

__all__ = [
    "CaptureError",
    "LaunchError",
    "RecordingWarning",
    "Step",
    "Verdict",
    "capture",
    "require_finite",
    "scan",
    "sync",
]
