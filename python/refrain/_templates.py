"""How a later call builds the function's result, and the new values that the function stores in Python's objects."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from . import _selection
from ._arrays import Array
from ._errors import CaptureError
from ._memory import dense_strides, row_major
from ._numbers import Live
from ._recorder import Recorder
from ._signatures import Shape
from ._slots import ABSENT
from ._tape import View
from ._trees import MAX_DEPTH, is_container, is_plain_object, is_value, join, split
from ._world import World


@dataclasses.dataclass(slots=True)
class Values:
    leaves: list[Any]
    tensors: list[Tensor]
    numbers: list[Any]


Template = Callable[[Values], Any]


class Unknown(Exception):
    """A value is an object that the function may have made, and that Refrain cannot make again."""


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, results: list[Tensor]) -> Tensor:
        return results[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise CaptureError("no gradient flows back into a captured function; call `backward` inside it")


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


@dataclasses.dataclass(slots=True)
class _Wanted:
    view: View
    name: str
    strides: tuple[int, ...]
    # Its position among the tensors of a call.
    number: int = -1

    def is_whole(self) -> bool:
        view = self.view
        return view.strides == self.strides and math.prod(view.shape) * view.dtype.itemsize == view.buffer.size


def _add_view(whole: int, layout: tuple[Any, ...], values: Values, undo: Any) -> None:
    values.tensors.append(values.tensors[whole].as_strided(*layout))


class Templates:
    """It collects the results that the program has to give. `leaves` maps the id of each stand-in to its leaf."""

    def __init__(self, recorder: Recorder, world: World, leaves: dict[int, int]) -> None:
        self.recorder = recorder
        self.world = world
        self.leaves = leaves
        self.tensors: list[tuple[str, View, Shape, torch.device]] = []
        self.numbers: list[tuple[str, View]] = []
        self._wanted: list[_Wanted] = []
        self._open: set[int] = set()
        self.known: dict[int, tuple[Any, Template]] = {}

    def of(self, value: Any, name: str, is_stored: bool, depth: int = 0) -> Template:
        """With `is_stored`, it raises `Unknown` for an object that it would otherwise give again as it is."""
        if id(value) in self.leaves:
            leaf = self.leaves[id(value)]
            return lambda values: values.leaves[leaf]
        if id(value) not in self.known:
            if id(value) in self._open or depth > MAX_DEPTH:
                return self._unknown(value, f"`{name}` contains itself, or is nested too deeply", is_stored)
            self._open.add(id(value))
            try:
                self.known[id(value)] = value, self._new(value, name, is_stored, depth)
            finally:
                self._open.remove(id(value))
        return self.known[id(value)][1]

    def _new(self, value: Any, name: str, is_stored: bool, depth: int) -> Template:
        if type(value) is _selection.Selection:
            _selection.escape(value)
        if type(value) is Array:
            tensor = self.of(value._tensor.detach(), name, is_stored=False)
            return lambda values: tensor(values).numpy()
        if isinstance(value, Live):
            if value.recorder is not self.recorder:
                return _constant(value.hint)
            number = len(self.numbers)
            self.numbers.append((name, value.view))
            return lambda values: values.numbers[number]
        if is_value(value) or value is ABSENT or id(value) in self.world.objects:
            return _constant(value)
        if isinstance(value, Tensor):
            return self._tensor(value, name, is_stored)
        if type(value) is numpy.ndarray and not value.dtype.hasobject and not is_stored:
            fixed = value.copy()
            return lambda _: fixed.copy()
        if isinstance(value, type | types.ModuleType):
            return _constant(value)
        if not is_container(value) and not is_plain_object(value) and not self._holds_recorded(value, set()):
            reason = f"`{name}` is a new {type(value).__name__}; make that outside the function"
            return self._unknown(value, reason, is_stored)
        kind = type(value)
        items, attributes = self.parts(value, name, is_stored, depth)
        if kind is tuple:
            return lambda values: tuple([item(values) for item in items.values()])
        return lambda values: join(kind, built(items, values), built(attributes, values))

    def _unknown(self, value: Any, reason: str, is_stored: bool) -> Template:
        if is_stored:
            raise Unknown
        self.recorder.single_use = self.recorder.single_use or reason
        return _constant(value)

    def parts(self, value: Any, name: str, is_stored: bool, depth: int = 0) -> list[dict[Any, Template]]:
        return [
            {
                key: self.of(item, f"{name}.{key if is_value(key) else 'item'}", is_stored, depth + 1)
                for key, item in part.items()
            }
            for part in split(value)
        ]

    def _holds_recorded(self, value: Any, seen: set[int]) -> bool:
        if isinstance(value, Live | Tensor):
            return isinstance(value, Live) or self.recorder.tape.is_placeholder(value)
        is_code = isinstance(value, type | types.ModuleType | types.FunctionType)
        if is_code or id(value) in seen or id(value) in self.world.objects or len(seen) > MAX_DEPTH**2:
            return False
        seen.add(id(value))
        return any(self._holds_recorded(item, seen) for part in split(value) for item in part.values())

    def _tensor(self, tensor: Tensor, name: str, is_stored: bool) -> Template:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise CaptureError(f"`{name}` is a {type(tensor).__name__}, which a graph cannot give; give a plain tensor")
        view = self.recorder.tape.view_of(tensor)
        if is_stored and view.buffer.memory is not None and view.buffer.owner is None:
            return _constant(tensor)
        wanted = _Wanted(view, name, dense_strides(tensor))
        self._wanted.append(wanted)
        finishes: list[Callable[[Tensor], Tensor]] = []
        if tensor.is_conj() or tensor.is_neg():
            finishes.append(torch.conj if tensor.is_conj() else torch.neg)
        if type(tensor) is not Tensor:
            finishes.append(functools.partial(Tensor.as_subclass, cls=type(tensor)))
        if tensor.requires_grad and tensor.is_leaf:
            finishes.append(Tensor.requires_grad_)
        elif tensor.requires_grad and not self.recorder.places.has_run_backward:
            finishes.append(lambda x: _NoBackward.apply(_ANCHOR, [x]))
        if not finishes:
            return lambda values: values.tensors[wanted.number]

        def finished(values: Values) -> Tensor:
            result = values.tensors[wanted.number]
            for finish in finishes:
                result = finish(result)
            return result

        return finished

    def finish(self) -> list[Callable[[Values, Any], None]]:
        """Makes an output of each tensor, unless it is a view of another. Returns the effects that take those views."""
        wholes = {(each.view.buffer, each.view.dtype): each for each in reversed(self._wanted) if each.is_whole()}
        views = []
        for each in self._wanted:
            whole = wholes.get((each.view.buffer, each.view.dtype), each)
            if whole is each:
                each.number = self.add_output(each.view, each.name, each.strides)
            else:
                views.append((each, whole))
        for number, (each, _) in enumerate(views, len(self.tensors)):
            each.number = number
        effects: list[Callable[[Values, Any], None]] = [
            functools.partial(_add_view, whole.number, (each.view.shape, each.view.strides, each.view.offset))
            for each, whole in views
        ]
        # The templates live on, and must not keep the recording's buffers.
        for each in self._wanted:
            del each.view
        return effects

    def add_output(self, view: View, name: str, strides: tuple[int, ...]) -> int:
        """The program gives the elements in the order of the new tensor's memory."""
        order = (
            sorted(range(len(strides)), key=lambda axis: -strides[axis])
            if strides != row_major(view.shape)
            else range(len(strides))
        )
        ordered = view._replace(
            shape=tuple(view.shape[axis] for axis in order), strides=tuple(view.strides[axis] for axis in order)
        )
        self.tensors.append((name, ordered, Shape(view.dtype, view.shape, strides), view.buffer.device))
        return len(self.tensors) - 1


def built(templates: dict[Any, Template], values: Values) -> dict[Any, Any]:
    return {key: template(values) for key, template in templates.items()}


def _constant(value: Any) -> Template:
    return lambda _: value
