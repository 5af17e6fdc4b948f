"""`.grad`. A plain step gives each parameter a new tensor, and a graph needs fixed addresses.

So each parameter keeps one piece of memory for its gradients, and the tensors on it change: a gradient from elsewhere
moves onto it, and one that the user still holds moves off before it would be overwritten.
"""

import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._launcher import Undo
from ._memory import guard_field, guard_layout, guard_references, memory_shape, storage_users, swap_memory, tensor_on
from ._native import Guards
from ._signatures import Shape


class GradientMemory:
    _by_parameter: "weakref.WeakValueDictionary[int, GradientMemory]" = weakref.WeakValueDictionary()
    # It is replaced whenever any `tensor` is.
    epoch = object()

    def __init__(self, parameter: Tensor, tensor: Tensor) -> None:
        self.parameter = parameter
        self._replace(tensor)

    @classmethod
    def of(cls, parameter: Tensor, shape: Shape, device: torch.device) -> "GradientMemory":
        memory = cls._by_parameter.get(id(parameter))
        if memory is None or memory.shape != shape or memory.storage.device != device:
            with torch.inference_mode(False):
                tensor = torch.empty_strided(shape.shape, shape.strides, dtype=shape.dtype, device=device)
            memory = cls._by_parameter[id(parameter)] = cls(parameter, tensor)
        return memory

    @classmethod
    def holding(cls, parameter: Tensor) -> "GradientMemory | None":
        """The parameter's memory, with its present gradient on it, unless that one cannot move."""
        gradient = parameter.grad
        if gradient is None or not _can_move(gradient):
            return None
        memory = cls.of(parameter, Shape.of(gradient), gradient.device)
        return memory if memory.adopt() else None

    def adopt(self) -> bool:
        """Moves `parameter.grad` onto this memory, if it can."""
        self._recover()
        gradient = self.parameter.grad
        if gradient is self.tensor:
            return True
        if gradient is None or not _can_move(gradient) or Shape.of(gradient) != Shape.of(self.tensor):
            return False
        if gradient.data_ptr() != self.tensor.data_ptr():
            self.release()
            self.tensor.untyped_storage().copy_(gradient.untyped_storage())
            swap_memory(self.tensor.untyped_storage(), gradient.untyped_storage())
        self._replace(gradient)
        return True

    def release(self) -> None:
        """Moves `tensor` off this memory if anything but `parameter.grad` refers to it, and puts a new one there."""
        self._recover()
        is_attached = self.parameter.grad is self.tensor
        if is_attached:
            self.parameter.grad = None
        if self._references() != _UNSHARED:
            storage = self.tensor.untyped_storage().clone()
            swap_memory(storage, self.tensor.untyped_storage())
            with torch.inference_mode(False):
                self._replace(tensor_on(storage, *Shape.of(self.tensor)))
        if is_attached:
            self.parameter.grad = self.tensor

    def _recover(self) -> None:
        if self.tensor.untyped_storage() is not self.storage or Shape.of(self.tensor) != self.shape:
            with torch.inference_mode(False):
                self._replace(tensor_on(self.storage, *self.shape))

    def _replace(self, tensor: Tensor) -> None:
        self.tensor = tensor
        # If the user gives `tensor` other memory, as by `p.grad.data = ..`, this keeps ours.
        self.storage = tensor.untyped_storage()
        self.shape = Shape.of(tensor)
        GradientMemory.epoch = object()

    def _references(self) -> tuple[int, ...]:
        owners = self.tensor._use_count()  # type: ignore[attr-defined]
        return sys.getrefcount(self.tensor), owners, storage_users(self.tensor.untyped_storage())


_UNSHARED = GradientMemory(torch.empty(0), torch.empty(1, device="cpu"))._references()


def _can_move(gradient: Tensor) -> bool:
    if type(gradient) is not Tensor or gradient.layout is not torch.strided or gradient.requires_grad:
        return False
    storage = gradient.untyped_storage()
    is_whole = storage.nbytes() == gradient.nbytes > 0 and memory_shape(gradient.shape, gradient.stride()) is not None
    return is_whole and storage.resizable() and not (gradient.is_cpu and storage.is_shared())


class Use(NamedTuple):
    """What a recording expects of one parameter's gradient, and what it does to that."""

    parameter: Tensor
    memory: GradientMemory | None
    was_present: bool
    is_present: bool
    is_replaced: bool


class Gradients:
    def __init__(self, uses: Sequence[Use]) -> None:
        self.uses = uses
        self.changing = [use for use in uses if use.was_present != use.is_present]
        self.unchanged = Guards()
        self.epoch: object = None

    def prepare(self) -> bool:
        """Says whether the gradients are as the recording expects, and makes their memory ready for a launch."""
        if self.epoch is GradientMemory.epoch and self.unchanged.hold():
            return True
        self.epoch = None
        self.unchanged = Guards()
        if any((use.parameter.grad is not None) != use.was_present for use in self.uses):
            return False
        for use in self.uses:
            if use.memory is not None and use.was_present and not use.memory.adopt():
                return False
            if use.memory is not None and use.is_replaced:
                use.memory.release()
        # These guards hold no reference to a gradient, which would count as the user's.
        for use in self.uses:
            if use.memory is not None and use.is_replaced:
                guard_references(self.unchanged, use.memory.tensor)
            guard_field(self.unchanged, use.parameter, "grad")
            if use.memory is not None:
                guard_layout(self.unchanged, use.memory.tensor)
        # Python's own counts are read last, when no variable here refers to a gradient.
        for use in self.uses:
            if use.memory is not None and use.is_replaced:
                self.unchanged.add_words(id(use.memory.tensor), 1, 0)
        self.epoch = GradientMemory.epoch
        return True

    def update(self, undo: Undo) -> None:
        undo.append((self._set, False))
        self._set(True)

    def _set(self, is_after: bool) -> None:
        for use in self.changing:
            use.parameter.grad = use.memory.tensor if use.memory and use.is_present == is_after else None
