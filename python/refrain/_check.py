"""Compares one call of a step with the plain function, op by op and then by all that the call leaves behind."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from ._arrays import Array
from ._labels import forward_op_of, op_label
from ._memory import storage_id
from ._numbers import Live
from ._observers import Differs, PlainObserver, RecordingObserver
from ._program import DTYPES
from ._recorder import Recorder, active
from ._recording import Recording, _without_fused_kernels
from ._rounding import TOLERANCES, distance, has_contents, norm
from ._tape import HOST, View
from ._trees import ARRAY_TYPES, MAX_DEPTH, is_container, is_input, is_value, mapped, split
from ._trial import Trial, taken_back
from ._whole_ops import recurrence_as_recorded

# Refrain computes the values to compare in launches of about this many bytes of results.
_LAUNCH_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class Verdict:
    """It is true if nothing differs. Printing it says what does, and where."""

    __module__ = "refrain"

    # The number of ops whose results have been compared.
    compared: int
    # The first op that differs, or else a result or a tensor of the user's. `None` if nothing differs.
    op: str | None = None
    file: str = ""
    line: int = 0
    module: str = ""
    # The norm of the difference, relative to that of PyTorch's value.
    error: float = 0.0
    note: str = ""

    def __bool__(self) -> bool:
        return self.op is None

    def __str__(self) -> str:
        if self.op is None:
            return f"the step agrees with PyTorch in {self.compared} ops, and in all that it leaves behind"
        where = f" in {self.module!r}" if self.module else ""
        return f"{self.file}:{self.line}: {self.op}{where} differs from PyTorch by {self.error:.3g}{self.note}"


class _ObservedFunction:
    __wrapped__: Callable[..., Any]
    observer: RecordingObserver

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        assert recorder is not None, "only a recording calls it"
        recorder.writes_out_scans = True
        with recorder.paused():
            self.observer = RecordingObserver(recorder)
        with self.observer:
            return self.__wrapped__(*args, **kwargs)


def check(trial: Trial, step_type: type) -> Verdict:
    function = _ObservedFunction(trial.function)

    def compare(recording: Recording) -> Verdict:
        recorder = recording.recorder
        with taken_back(recording):
            outcome = _recorded_outcome(recording, function.observer)
        plain = PlainObserver(function.observer)
        # A kernel may write these without a word to the dispatcher.
        for buffer in recorder.tape.buffers.values():
            if buffer.memory is not None:
                plain.save(buffer.memory)
        try:
            with contextlib.suppress(Differs), _plain_surroundings(recording, step_type), plain:
                result = trial.function(*_own_containers(trial.args), **_own_containers(trial.kwargs))
            if not plain.differences:
                return _compare_outcomes(recording, outcome, result, plain)
            difference = plain.differences[0]
            place = difference.op.place
            name = f"gradient of {forward_op_of(place.node)}" if place.node else op_label(difference.op.name)
            note = "" if difference.is_certain else "; the cause may be an op just before it, which has no counterpart"
            return Verdict(plain.compared, name, place.file, place.line, place.module, difference.error, note)
        finally:
            plain.put_back()

    return dataclasses.replace(trial, function=function).examine(compare)


def _own_containers(value: Any) -> Any:
    """What the function does to these, or to the `.grad` of a tensor in them, does not reach the caller."""
    if is_input(value):
        return value.detach().requires_grad_(value.requires_grad)
    return mapped(value, lambda _, item: _own_containers(item)) if is_container(value) else value


def _outcome(recording: Recording, result: Any) -> dict[Any, Any]:
    """The leaves of the result by their names, and the user's tensors and their gradients by identity."""

    def leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if type(value) is Array:
            yield name, value._tensor
        elif type(value) is numpy.ndarray and value.dtype in ARRAY_TYPES:
            yield name, torch.from_numpy(value.copy())
        elif is_container(value) and depth < MAX_DEPTH:
            for part in split(value):
                for key, item in part.items():
                    yield from leaves(f"{name}.{key if is_value(key) else 'item'}", item, depth + 1)
        else:
            yield name, value

    outcome: dict[Any, Any] = dict(leaves("result", result, 0))
    for snapshot in recording.tensors.snapshots:
        tensor = snapshot.tensor
        name = recording.world.name(tensor)
        outcome[name, id(tensor)] = tensor
        outcome[f"{name}.grad", id(tensor)] = tensor.grad if tensor.is_leaf else None
    return outcome


def _recorded_outcome(recording: Recording, observer: RecordingObserver) -> dict[Any, Any]:
    """Has Refrain compute the result of each op, and the outcome. That omits tensors which the step only reads."""
    recorder = recording.recorder
    outcome = _outcome(recording, recording.result)
    views = {}
    for key, value in list(outcome.items()):
        if isinstance(value, Live):
            views[key] = value.view
        elif isinstance(value, Tensor):
            is_dense = value.layout is torch.strided and value.numel() > 0 and not value.is_meta
            view = recorder.tape.view_of(value) if is_dense and value.dtype in DTYPES else None
            if view is None or (view.buffer.memory is not None and view.buffer.writes == 0):
                outcome[key] = Tensor
            else:
                views[key] = observer.snapshot(view)
    ops = list(observer.all())
    values = _evaluate(recorder, [*views.values(), *(view for op in ops for view in op.results)])
    for op in ops:
        op.values = [values[view] for view in op.results]
    return outcome | {key: values[view] for key, view in views.items()}


def _evaluate(recorder: Recorder, views: list[View]) -> dict[View, Tensor]:
    groups: list[list[View]] = []
    size = _LAUNCH_BYTES
    for view in dict.fromkeys(views):
        if size >= _LAUNCH_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(view)
        size += view.buffer.size
    return {view: value for group in groups for view, value in zip(group, recorder.evaluate(group), strict=True)}


def _compare_outcomes(recording: Recording, recorded: dict[Any, Any], result: Any, plain: PlainObserver) -> Verdict:
    outcome = _outcome(recording, result)
    for key in recorded | outcome:
        found, expected = recorded.get(key, Ellipsis), outcome.get(key, Ellipsis)
        error, tolerance = _difference(found, expected, plain)
        if error > tolerance:
            origin = recording.recorder.places.origin
            name = key if isinstance(key, str) else key[0]
            return Verdict(plain.compared, f"`{name}`", origin.file, origin.line, "", error, " after the call")
    return Verdict(plain.compared)


def _difference(found: Any, expected: Any, plain: PlainObserver) -> tuple[float, float]:
    """A relative error and its tolerance. `found` is the class `Tensor` if Refrain has computed nothing for it."""
    if found is Tensor and isinstance(expected, Tensor):
        is_real = expected.layout is torch.strided and expected.dtype in DTYPES
        saved = plain.saved.get(storage_id(expected)) if is_real else None
        return 0.0 if saved is None or has_contents(*saved) else math.inf, 0.0
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor | int | float):
        is_same = found == expected if is_value(found) and is_value(expected) else found.__class__ is type(expected)
        return 0.0 if is_same or (found != found and expected != expected) else math.inf, 0.0
    if isinstance(expected, Tensor):
        drift, expected = plain.drift.get(storage_id(expected), 0.0), expected.detach()
    else:
        drift, expected = plain.drift.get(float, 0.0), torch.tensor(expected, dtype=found.dtype, device=HOST)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return math.inf, 0.0
    return distance(found, expected) / (norm(expected) or 1.0), max(drift, TOLERANCES.get(found.dtype, 0.0))


@contextlib.contextmanager
def _plain_surroundings(recording: Recording, step_type: Any) -> Iterator[None]:
    """PyTorch takes its ops one by one, as in the recording, and the steps that the function calls run plainly too."""
    for value, _ in recording.world.objects.values():
        for group in value.param_groups if isinstance(value, torch.optim.Optimizer) else ():
            if group.get("foreach", False) is not False:
                group["foreach"] = False
    captured = step_type.__call__
    thread = threading.get_ident()

    def call(step: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return step.__wrapped__(*args, **kwargs) if is_ours else captured(step, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_without_fused_kernels())
        stack.enter_context(recurrence_as_recorded())
        stack.callback(torch.clear_autocast_cache)
        stack.callback(setattr, step_type, "__call__", captured)
        step_type.__call__ = call
        yield
