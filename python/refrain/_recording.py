"""Runs a function once on placeholders. Nothing is computed, and `restore` takes back what its Python has changed."""

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from . import _conversions, _indexing, _numbers, _optimizers, _triton, _whole_ops
from ._arguments import Arguments, Lessons
from ._dispatch import Dispatcher
from ._errors import CaptureError, is_library_file
from ._graph import take_back
from ._memory import NO_MEMORY
from ._patching import Patch, patched
from ._places import Places
from ._random import RandomStreams
from ._recorder import Recorder
from ._tape import Tape
from ._tensors import UserTensors
from ._world import World


class Recording:
    def __init__(self, function: Callable[..., Any], lessons: Lessons, by_reference: set[str]) -> None:
        self.function = function
        self.lessons = lessons
        places = Places(getattr(inspect.unwrap(function), "__code__", None))
        self.recorder = recorder = Recorder(Tape(fixed=lessons.fixed_lines), places)
        recorder.random = RandomStreams(recorder)
        recorder.on_conversion = functools.partial(_conversions.restart_with_stand_ins, lessons.shadowed)
        self.arguments = Arguments(recorder, lessons, by_reference)
        self.world = self.arguments.world = World(lessons.live_slots, self.arguments.for_slot)
        self.tensors = UserTensors(recorder)
        self.world.on_tensor = self.tensors.add
        places.name_of = self.world.name
        recorder.tape.on_new_storage = self._met
        self.result: Any = None

    def _met(self, tensor: torch.Tensor) -> None:
        """An op has been given a tensor that no name has led to."""
        if not self.tensors.knows_storage_of(tensor):
            self.world.visit(tensor, (None, "tensor"))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recorder = self.recorder
        _numbers.alive.clear()
        self.world.add_globals_of_pytorch()
        self.world.visit(self.function, (None, "self"))
        names = argument_names(self.function, len(args))
        stand_ins = [self.arguments.stand_in(arg, (None, name)) for arg, name in zip(args, names, strict=True)]
        keywords = {name: self.arguments.stand_in(arg, (None, name)) for name, arg in kwargs.items()}
        try:
            with self._surroundings():
                self.result = self.function(*stand_ins, **keywords)
        except Exception as error:
            if NO_MEMORY in str(error):
                raise CaptureError(f"code outside PyTorch's dispatcher reads a tensor; {_CUSTOM_OP_ADVICE}") from error
            if not recorder.refused:
                raise
        if recorder.refused:
            raise CaptureError("these ops cannot be captured:\n" + "\n".join(recorder.refused.values()))

    def restore(self) -> None:
        self.recorder.is_finished = True
        self.result = None
        self.world.restore()
        self.tensors.restore()
        take_back(self.recorder.undo)
        self.recorder.random.restore()

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        recorder = self.recorder
        with contextlib.ExitStack() as stack:
            # Autocast keeps its casts of weights until its outermost block ends.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(_without_fused_kernels())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_whole_ops.taken_whole())
            stack.enter_context(patched(self._patches()))
            stack.enter_context(self._shadowed())
            stack.enter_context(recorder.activated())
            stack.enter_context(Dispatcher(recorder, recorder.random))
            recorder.places.is_running = True
            stack.callback(setattr, recorder.places, "is_running", False)
            profiler = sys.getprofile()
            stack.callback(sys.setprofile, profiler if callable(profiler) else None)
            sys.setprofile(self._on_event)
            yield

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        recorder = self.recorder
        if recorder.is_paused:
            return
        if event == "call":
            if not self.world.has_entered(frame.f_code) and frame.f_globals.get("__package__") != __package__:
                with recorder.paused():
                    self.world.enter(frame)
        elif event == "c_call":
            owner = getattr(arg, "__self__", None)
            if owner is time and arg.__name__ != "sleep" and not is_library_file(frame.f_code.co_filename):
                recorder.use_once("reads the clock")
            elif type(owner) is torch.Generator and arg.__name__ in ("manual_seed", "seed"):
                recorder.random.note_seeding()

    @contextlib.contextmanager
    def _shadowed(self) -> Iterator[None]:
        """The world takes its snapshots of these globals first, so that it guards the real ones."""
        with contextlib.ExitStack() as stack:
            for namespace, stand_ins in self.lessons.shadowed.values():
                for name, stand_in in stand_ins.items():
                    slot = self.world.global_slot(namespace, name)
                    stack.callback(slot.set, slot.old)
                    slot.set(stand_in)
            yield

    def _patches(self) -> Iterator[Patch]:
        yield from _conversions.patches()
        yield from _indexing.patches()
        yield from _optimizers.patches(self.world)
        yield from _triton.patches()
        yield torch.nn.Module, "_call_impl", _call_module
        yield torch.utils.checkpoint._recomputation_hook, "__enter__", _recompute
        yield torch.utils.checkpoint, "detach_variable", _recompute
        for owner in (torch.cuda, torch.cuda.random):
            yield owner, "set_rng_state", _really


_CUSTOM_OP_ADVICE = "register its kernel with `torch.library.custom_op`, or call it outside the function"


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [names[position] if position < len(names) else f"args.{position}" for position in range(count)]


@contextlib.contextmanager
def _without_fused_kernels() -> Iterator[None]:
    """With these on, PyTorch would pick a library's kernel before the op gets to the dispatch mode."""
    switches = [
        (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    ]
    with contextlib.ExitStack() as stack:
        for get, put in switches:
            stack.callback(put, get())
            put(False)
        yield


def _call_module(recorder: Recorder, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    recorder.places.modules.append(module)
    try:
        return original(module, *args, **kwargs)
    finally:
        recorder.places.modules.pop()


def _recompute(recorder: Recorder, original: Any, *args: Any) -> Any:
    recorder.places.begin_recomputation()
    return original(*args)


def _really(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    with recorder.paused():
        return original(*args, **kwargs)
