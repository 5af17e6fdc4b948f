"""The user's own tensors during a recording: what the function does to them, other than write their elements."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ._gradients import GradientMemory, Use
from ._memory import dense_strides, guard_layout, storage_id, storage_users, tensor_on
from ._native import Guards
from ._recorder import Recorder
from ._signatures import Shape
from ._tape import View


class Snapshot(NamedTuple):
    tensor: Tensor
    storage: UntypedStorage
    address: int
    shape: Shape
    offset: int
    requires_grad: bool

    def has_moved(self) -> bool:
        tensor = self.tensor
        if storage_id(tensor) != self.storage._cdata or self.storage.data_ptr() != self.address:
            return True
        return (Shape.of(tensor), tensor.storage_offset()) != (self.shape, self.offset)

    def put_back(self) -> None:
        self.tensor.data = tensor_on(self.storage, *self.shape, self.offset)


class UserTensors:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tape = recorder.tape
        self.snapshots: list[Snapshot] = []
        # A parameter's gradient before the call: its memory, or else the tensor itself, or `None`.
        self.gradients: dict[int, Any] = {}
        self.rebound: list[Tensor] = []
        self.storages: set[int] = set()

    def knows_storage_of(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self.storages

    def add(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or not torch._C._has_storage(tensor) or self.tape.is_placeholder(tensor):
            return
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return
        storage = tensor.untyped_storage()
        self.storages.add(storage._cdata)
        offset = int(tensor.storage_offset())
        self.snapshots.append(
            Snapshot(tensor, storage, storage.data_ptr(), Shape.of(tensor), offset, tensor.requires_grad)
        )
        if tensor.is_leaf:
            memory = self.gradients[id(tensor)] = GradientMemory.holding(tensor) or tensor.grad
            if isinstance(memory, GradientMemory):
                self._view_of(memory)

    def restore(self) -> None:
        for snapshot in self.snapshots:
            if storage_id(snapshot.tensor) != snapshot.storage._cdata or Shape.of(snapshot.tensor) != snapshot.shape:
                snapshot.put_back()
            if id(snapshot.tensor) in self.gradients:
                self._restore_gradient(snapshot.tensor)
                snapshot.tensor.requires_grad_(snapshot.requires_grad)
            elif snapshot.tensor.requires_grad and not snapshot.requires_grad:
                snapshot.tensor.detach_()
            if snapshot.tensor.grad_fn is not None and not snapshot.requires_grad and not snapshot.tensor._is_view():
                snapshot.tensor.detach_()

    def _restore_gradient(self, parameter: Tensor) -> None:
        before = self.gradients[id(parameter)]
        gradient = before.tensor if isinstance(before, GradientMemory) else before
        # Even `None` would give the tensor autograd's metadata, and so fail the guards of other graphs.
        if parameter.grad is not gradient:
            parameter.grad = gradient

    def finish(self, guards: Guards, name_of: Any) -> list[Use]:
        """Turns new gradients and new `.data` into writes to fixed memory, and takes them off the tensors."""
        uses = []
        for snapshot in self.snapshots:
            tensor = snapshot.tensor
            if snapshot.has_moved():
                self._rebound(snapshot, name_of(tensor))
            if tensor.grad_fn is not None and not snapshot.requires_grad and not tensor._is_view():
                # It has been written in place with a value that needs a gradient, as in `total += loss`.
                tensor.detach_()
            elif tensor.requires_grad != snapshot.requires_grad and not isinstance(tensor, torch.nn.Parameter):
                self.recorder.single_use = self.recorder.single_use or f"it sets `requires_grad` of `{name_of(tensor)}`"
            if id(tensor) in self.gradients and (use := self._gradient(snapshot, guards, name_of(tensor))):
                uses.append(use)
        return uses

    def guard(self, guards: Guards) -> None:
        for snapshot in self.snapshots:
            guard_layout(guards, snapshot.tensor)
        for tensor in self.rebound:
            guards.add_call(storage_users, (tensor.untyped_storage(),), storage_users(tensor.untyped_storage()))

    def _rebound(self, snapshot: Snapshot, name: str) -> None:
        """`p.data = new`. If nothing else uses the old memory, nobody can tell that from a copy."""
        tensor = snapshot.tensor
        is_alike = (tensor.dtype, tensor.shape, tensor.device) == (*snapshot.shape[:2], snapshot.storage.device)
        if is_alike and self.tape.is_placeholder(tensor) and storage_users(snapshot.storage) == 1:
            new = self.tape.view_of(tensor)
            snapshot.put_back()
            self.recorder.emit("copy", {"src": new}, [self.tape.view_of(tensor)])
            self.rebound.append(tensor)
        else:
            self.recorder.single_use = self.recorder.single_use or f"it gives `{name}` other memory or another shape"

    def _gradient(self, snapshot: Snapshot, guards: Guards, name: str) -> Use | None:
        parameter = snapshot.tensor
        before = self.gradients[id(parameter)]
        now = parameter.grad
        memory = before if isinstance(before, GradientMemory) else None
        if memory is not None:
            self._view_of(memory).buffer.name = f"{name}.grad"
        if before is None and now is None:
            is_trained = snapshot.requires_grad or isinstance(parameter, torch.nn.Parameter)
            return Use(parameter, None, False, False, False) if is_trained else None
        if memory is not None and (now is None or now is memory.tensor):
            self._restore_gradient(parameter)
            return Use(parameter, memory, True, now is not None, False)
        if now is before:
            guards.add_attribute(parameter, "grad", before)
            self.add(self.gradients[id(parameter)])
            return None
        if now is None or not self.tape.is_placeholder(now) or (before is not None and memory is None):
            self.recorder.single_use = self.recorder.single_use or f"it sets `{name}.grad` to other memory"
            return None
        new = self.tape.view_of(now)
        shape = Shape(now.dtype, tuple(now.shape), dense_strides(parameter))
        memory = memory or GradientMemory.of(parameter, shape, now.device)
        kept = self._view_of(memory)
        kept.buffer.name = f"{name}.grad"
        self.recorder.emit("copy", {"src": new}, [kept])
        self._restore_gradient(parameter)
        return Use(parameter, memory, before is not None, True, True)

    def _view_of(self, memory: GradientMemory) -> View:
        self.storages.add(storage_id(memory.tensor))
        view = self.tape.view_of(memory.tensor)
        view.buffer.owner = memory
        return view
