"""Runs a function once on placeholders. Nothing is computed, and `restore` takes back what its Python has changed."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.jit._fuser import optimized_execution

from . import (
    _arrays,
    _collectives,
    _conversions,
    _data_parallel,
    _draws,
    _indexing,
    _numbers,
    _optimizers,
    _outside,
    _refusals,
    _triton,
    _whole_ops,
)
from ._arguments import Arguments
from ._dispatch import Dispatcher
from ._errors import CaptureError, Restart, line_of, refusals
from ._graph import take_back
from ._lessons import Lessons, Real
from ._memory import NO_MEMORY
from ._patching import Patch, patched, replaced
from ._places import Places
from ._random import RandomStreams
from ._recorder import Recorder
from ._tape import Tape
from ._tensors import UserTensors
from ._world import World

# A recording starts again when it learns how to treat a line or an argument, and when its own branch check fails.
MOST_ATTEMPTS = 32


class Recording:
    def __init__(self, function: Callable[..., Any], lessons: Lessons, by_reference: set[str]) -> None:
        self.function = function
        self.lessons = lessons
        places = Places(getattr(inspect.unwrap(function), "__code__", None))
        self.recorder = recorder = Recorder(Tape(fixed=lessons.fixed_lines), places, lessons)
        recorder.random = RandomStreams(recorder)
        recorder.on_conversion = functools.partial(_conversions.restart_with_stand_ins, recorder)
        self.arguments = Arguments(recorder, by_reference)
        self.world = self.arguments.world = World(self.arguments.for_slot)
        self.tensors = UserTensors(recorder)
        self.world.on_tensor = self.tensors.add
        places.name_of = self.world.name
        recorder.tape.on_new_storage = self._met
        self.settings = _outside.Settings()
        self.result: Any = None

    def _met(self, tensor: torch.Tensor) -> None:
        """An op has been given a tensor that no name has led to."""
        if not self.tensors.knows_storage_of(tensor):
            self.world.visit(tensor, (None, "tensor"))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recorder = self.recorder
        _numbers.alive.clear()
        vars(refusals).clear()
        self.lessons.real = Real.NOTHING
        try:
            self._call(args, kwargs)
        except Restart:
            self.lessons.real = recorder.real
            raise
        except Exception as error:
            if NO_MEMORY in str(error):
                raise CaptureError(f"{line_of(error)}: {_READS_MEMORY}") from error
            if isinstance(error, CaptureError):
                raise
            if not recorder.refused and not vars(refusals):
                self._try_with_real_values(error)
                raise
        if vars(refusals):
            raise CaptureError(refusals.first)
        if recorder.refused:
            raise CaptureError("these ops cannot be captured:\n" + "\n".join(recorder.refused.values()))
        if self.settings.have_changed():
            recorder.single_use = recorder.single_use or "it leaves a setting of PyTorch's changed, such as grad mode"

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with patched(self._patches()) as self.world.patched:
            names = argument_names(self.function, len(args))
            stand_ins = [self.arguments.stand_in(arg, (None, name)) for arg, name in zip(args, names, strict=True)]
            keywords = {name: self.arguments.stand_in(arg, (None, name)) for name, arg in kwargs.items()}
            self.world.add_globals_of_pytorch()
            self.world.visit(self.function, (None, getattr(self.function, "__name__", "self")))
            with self._surroundings():
                self.result = self.function(*stand_ins, **keywords)

    def _try_with_real_values(self, error: Exception) -> None:
        real = self.recorder.real.after_failure(self.recorder.stand_ins)
        if real is not None:
            reason = f"{type(error).__name__}: {str(error).partition(os.linesep)[0][:200]}"
            self.lessons.real = real
            self.lessons.last_failure = f"{line_of(error)} needs a plain value, which changes ({reason})"
            raise Restart from error

    def restore(self) -> None:
        self.recorder.is_finished = True
        self.result = None
        for restore in self.arguments.restorers:
            restore()
        self.world.restore()
        tape = self.recorder.tape
        self.world.clear_caches_that_hold(lambda each: isinstance(each, torch.Tensor) and tape.is_placeholder(each))
        self.tensors.restore()
        take_back(self.recorder.undo)
        self.recorder.random.restore()
        self.settings.restore_grad_mode()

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
            for name, constructor in _arrays.constructors().items() if self.arguments.has_arrays else ():
                stack.enter_context(replaced(torch, name, constructor))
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
                    _conversions.enter(recorder, self.world, frame)
                # Before 3.13, Python writes this snapshot back to the frame's cells. Reading it brings it up to date.
                _ = frame.f_locals
        elif event == "c_call" and arg.__name__ in _outside.WATCHED_NAMES:
            _outside.note_call(recorder, frame, arg)

    @contextlib.contextmanager
    def _shadowed(self) -> Iterator[None]:
        """The world takes its snapshots of these globals first, so that it guards the real ones."""
        with contextlib.ExitStack() as stack:
            for namespace, stand_ins in (
                self.lessons.shadowed.values() if Real.OBJECTS not in self.recorder.real else ()
            ):
                self.recorder.stand_ins |= Real.OBJECTS
                for name, stand_in in stand_ins.items():
                    slot = self.world.global_slot(namespace, name)
                    stack.callback(slot.set, slot.old)
                    slot.set(stand_in)
            yield

    def _patches(self) -> Iterator[Patch]:
        # A later patch of a function runs before an earlier one.
        yield from _indexing.patches()
        yield from _conversions.patches()
        yield from _arrays.patches()
        yield from _draws.patches(self.arguments)
        yield from _optimizers.patches(self.arguments)
        yield from _outside.patches(self.world)
        yield from _refusals.patches()
        yield from _triton.patches()
        yield from _collectives.patches()
        yield from _data_parallel.patches()
        # A module is imported only once, so what it makes has to be real, and must not be taken back.
        yield vars(importlib)["_bootstrap"], "_find_and_load", _really
        yield torch.nn.Module, "_call_impl", _call_module
        yield torch.utils.checkpoint._recomputation_hook, "__enter__", _recompute
        yield torch.utils.checkpoint, "detach_variable", _recompute
        for owner in (torch.cuda, torch.cuda.random):
            yield owner, "set_rng_state", _really
        for name in {"ScriptFunction", "ScriptMethod"} & vars(torch._C).keys():
            yield getattr(torch._C, name), "__call__", _op_by_op


_READS_MEMORY = (
    "code outside PyTorch's dispatcher reads a tensor; "
    "register its kernel with `torch.library.custom_op`, or call it outside the function"
)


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
    switches: list[tuple[Any, Any]] = [
        (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (torch._C._get_graph_executor_optimize, torch._C._set_graph_executor_optimize),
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


def _op_by_op(recorder: Recorder, original: Any, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
    """After a few calls TorchScript fuses kernels of its own, which would read the placeholders' memory."""
    with contextlib.ExitStack() as stack, optimized_execution(False):
        scripted._debug_flush_compilation_cache()
        stack.callback(scripted._debug_flush_compilation_cache)
        return original(scripted, *args, **kwargs)


def _recompute(recorder: Recorder, original: Any, *args: Any) -> Any:
    recorder.places.begin_recomputation()
    return original(*args)


def _really(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    with recorder.paused():
        return original(*args, **kwargs)
