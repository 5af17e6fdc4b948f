"""What a function may read beside Python's objects: settings, the environment, files, the clock and entropy."""

import dataclasses
import datetime
import functools
import io
import os
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ._errors import is_library_file
from ._native import Guards
from ._patching import Patch
from ._places import precision_family
from ._recorder import Recorder
from ._tape import Call
from ._world import World

_C: Any = torch._C
_Getter = tuple[Callable[..., Any], tuple[Any, ...]]
# The settings around a call that change which ops PyTorch calls, or how they round.
_SETTINGS: list[_Getter] = [
    (torch.is_grad_enabled, ()),
    (torch.is_inference_mode_enabled, ()),
    (torch.get_default_dtype, ()),
    (_C._is_any_autocast_enabled, ()),
    (_C._len_torch_function_stack, ()),
]
_AUTOCAST: list[_Getter] = [
    (get, (device,)) for get in (torch.is_autocast_enabled, torch.get_autocast_dtype) for device in ("cpu", "cuda")
]
_TF32: list[_Getter] = [(_C._get_fp32_precision_getter, ("cuda", family)) for family in ("matmul", "conv", "rnn")]

_CLOCKS = {name + unit for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")}
_READS = {"read", "readline", "readlines", "readinto"}
# The builtin functions that `note_call` has to hear of.
WATCHED_NAMES = frozenset({*_CLOCKS, *_READS, "now", "today", "open", "input", "urandom", "manual_seed", "seed"})


class Settings:
    """Their values before a call."""

    def __init__(self) -> None:
        self.values = {(get, args): get(*args) for get, args in _SETTINGS + _AUTOCAST + _TF32}

    def have_changed(self) -> bool:
        return self.values != Settings().values

    def restore_grad_mode(self) -> None:
        torch.set_grad_enabled(self.values[torch.is_grad_enabled, ()])

    def guard(self, guards: Guards, device: torch.device, calls: list[Call]) -> None:
        """A setting for TF32 is slow to read, so it is guarded only if one of the `calls` may obey it."""
        has_autocast = self.values[_C._is_any_autocast_enabled, ()]
        ops = {call.args["op"] if call.op == "recorded" else call.op for call in calls}
        families = {"matmul", *map(precision_family, ops)}
        tf32 = [(get, args) for get, args in _TF32 if args[1] in families or "fallback" in ops]
        for get, args in _SETTINGS + _AUTOCAST * has_autocast + tf32 * (device.type == "cuda"):
            guards.add_call(get, args, self.values[get, args])


def note_call(recorder: Recorder, frame: FrameType, function: Any) -> None:
    owner, name = getattr(function, "__self__", None), function.__name__
    if owner is time or (isinstance(owner, type) and issubclass(owner, datetime.date)):
        # Logging reads the clock for its own ends.
        if not is_library_file(frame.f_code.co_filename):
            recorder.use_once("reads the clock")
    elif function is open or function is input or (name in _READS and isinstance(owner, io.IOBase)):
        recorder.use_once("uses a file")
    elif function is os.urandom:
        recorder.use_once("draws from a generator that has no seed")
    elif type(owner) is torch.Generator:
        recorder.random.note_seeding()


def _variable(world: World, recorder: Recorder, original: Any, environment: Any, name: str) -> Any:
    with recorder.paused():
        world.global_slot(environment._data, environment.encodekey(name))
    return original(environment, name)


def _fields(world: World, recorder: Recorder, original: Any, owner: Any) -> Any:
    """`asdict` and `astuple` read the attributes that this names."""
    fields = original(owner)
    with recorder.paused():
        world.mention(*(field.name for field in fields))
    return fields


def patches(world: World) -> Iterator[Patch]:
    yield type(os.environ), "__getitem__", functools.partial(_variable, world)
    yield dataclasses, "fields", functools.partial(_fields, world)
