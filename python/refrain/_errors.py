"""The exceptions, and the user's line for their messages."""

import functools
import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType

import numpy
import torch

_PACKAGES = tuple(os.path.dirname(file) + os.sep for file in (numpy.__file__, torch.__file__, __file__))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
# Its `first` is the first refusal of this thread's recording, which counts even if the function catches it.
refusals = threading.local()


class CaptureError(RuntimeError):
    """The function cannot be recorded. Nothing has changed."""

    __module__ = "refrain"


class LaunchError(RuntimeError):
    """A launch has failed a check. It has changed nothing, and neither have the launches that were queued after it."""

    __module__ = "refrain"


class RecordingWarning(UserWarning):
    """A function is recorded again and again. Its results are right, but its calls are slow."""

    __module__ = "refrain"


class Restart(BaseException):
    """The recording has learned something that it needed earlier. Like an interrupt, it passes `except Exception`."""


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether a file belongs to PyTorch, NumPy, Refrain or Python. Other packages count as the user's code."""
    return file.startswith(_PACKAGES) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)


def is_own_file(file: str) -> bool:
    """Whether a file is of the user's own project, and not of an installed package."""
    return not is_library_file(file) and "-packages" not in file


def user_frame() -> FrameType:
    """The innermost frame of the user's code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_line() -> str:
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_of(error: BaseException) -> str:
    """The innermost line of the user's code that an exception has passed."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((f"{file}:{line}" for file, line in reversed(places) if not is_library_file(file)), user_line())


def refusal(reason: str) -> CaptureError:
    frames = [frame for frame, _ in traceback.walk_stack(user_frame())]
    own = next((each for each in frames if is_own_file(each.f_code.co_filename)), frames[0])
    caller = "" if own is frames[0] else f" (called from {own.f_code.co_filename}:{own.f_lineno})"
    error = CaptureError(f"{user_line()}{caller}: {reason}")
    vars(refusals).setdefault("first", error.args[0])
    return error
