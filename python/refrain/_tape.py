"""What a recording has seen: storages, views of them, and calls of ops on those views."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ._errors import Restart, refusal
from ._memory import placeholder, row_major, storage_id

HOST = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Buffer:
    """One storage. It is the user's if it has `memory`, comes with each call if it has a `leaf`, or is temporary."""

    device: torch.device
    size: int
    memory: UntypedStorage | None = None
    # What keeps that memory alive, if the storage may lose it.
    owner: object = None
    leaf: int | None = None
    # A leaf that is a Python number.
    is_number: bool = False
    # Ops get it in place of a Python number, so it decides no type.
    stands_for_number: bool = False
    name: str = ""
    is_parameter: bool = False
    writes: int = 0
    # No input, state or random number has gone into it.
    is_constant: bool = False
    # Its present value, if it has one element and the host knows that.
    hint: Tensor | None = None
    # Only copies that the user has marked `non_blocking` have read it.
    is_non_blocking: bool = True
    placeholder: StorageWeakRef | None = None
    # It is a copy that stands in for a view: of this buffer, after this many writes, taken on these lines.
    imitates: "tuple[Buffer, int, frozenset[Any]] | None" = None


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Place(NamedTuple):
    """The fields of `SourcePlace` in `src/aten/program.rs`."""

    file: str
    line: int
    module: str
    is_backward: bool
    round: int
    tf32: bool
    # In the backward pass, the name of autograd's node. Only `_labels.py` reads it.
    node: str = ""


@dataclass(slots=True)
class Call:
    op: str
    # By their names in the op's schema. A tensor or a live number is a `View`.
    args: dict[str, Any]
    results: Sequence[View | None]
    place: Place

    def operands(self) -> Iterator[View]:
        for value in self.args.values():
            if type(value) is View:
                yield value
            elif type(value) is list:
                yield from (item for item in value if type(item) is View)


@dataclass
class Tape:
    buffers: dict[int, Buffer] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    on_new_storage: Callable[[Tensor], None] = field(default=lambda _: None)
    # Lines whose live indices have to be fixed.
    fixed: set[Any] = field(default_factory=set)

    def new_tensor(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None, device: torch.device
    ) -> Tensor:
        tensor = placeholder(dtype, shape, row_major(shape) if strides is None else strides, device)
        storage = tensor.untyped_storage()
        # The weak reference also keeps any other storage from getting this address.
        buffer = Buffer(device, storage.nbytes(), placeholder=StorageWeakRef(storage), is_constant=True)
        self.buffers[storage._cdata] = buffer
        return tensor

    def view_of(self, tensor: Tensor) -> View:
        if tensor.layout is not torch.strided:
            raise layout_refusal(tensor)
        buffer = self.buffers.get(storage_id(tensor)) or self._adopt(tensor)
        return View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def is_placeholder(self, tensor: Tensor) -> bool:
        buffer = self.buffers.get(storage_id(tensor)) if tensor.layout is torch.strided else None
        return buffer is not None and buffer.memory is None

    def _adopt(self, tensor: Tensor) -> Buffer:
        if tensor.device.type not in ("cpu", "cuda"):
            raise refusal(f"a tensor is on {tensor.device}, and Refrain runs on the CPU and on CUDA")
        storage = tensor.untyped_storage()
        buffer = self.buffers[storage._cdata] = Buffer(tensor.device, storage.nbytes(), memory=storage)
        if tensor.device == HOST and buffer.size == tensor.element_size() and not tensor.requires_grad:
            buffer.hint = torch.empty(0, dtype=tensor.dtype, device=HOST).set_(storage).reshape(()).clone()
        self.on_new_storage(tensor)
        return buffer

    def append(self, call: Call) -> None:
        is_constant = True
        for operand in call.operands():
            buffer = operand.buffer
            is_constant &= buffer.is_constant
            buffer.is_non_blocking &= call.args.get("non_blocking", False)
            if buffer.imitates is not None and buffer.imitates[0].writes != buffer.imitates[1]:
                self._give_up_imitation(buffer.imitates[2])
        for result in call.results:
            if result is not None:
                buffer = result.buffer
                if buffer.imitates is not None:
                    self._give_up_imitation(buffer.imitates[2])
                buffer.writes += 1
                buffer.is_constant &= is_constant
                buffer.hint = None
        self.calls.append(call)

    def _give_up_imitation(self, lines: frozenset[Any]) -> None:
        if lines <= self.fixed:
            raise refusal("a view with another type, or the tensor under it, is written in place; clone the view")
        self.fixed |= lines
        raise Restart

    def calls_for(self, views: Sequence[View], kept: Sequence[Call] = ()) -> list[Call]:
        """The calls so far that the present values of `views` depend on, and the `kept` ones with what those need."""
        needed = {view.buffer for view in views}
        kept_ids = set(map(id, kept))
        calls = []
        for call in reversed(self.calls):
            if id(call) in kept_ids or any(result is not None and result.buffer in needed for result in call.results):
                needed.update(operand.buffer for operand in call.operands())
                calls.append(call)
        return calls[::-1]


def layout_refusal(tensor: Tensor) -> Exception:
    advice = "keep its indices and values as dense tensors, and use `index_add`"
    use = "only as a matrix that multiplies a dense one, and needs no gradient"
    return refusal(f"a tensor of layout {tensor.layout} can be captured {use}; {advice}")


def temporary(dtype: torch.dtype, shape: Sequence[int] = (), device: torch.device = HOST) -> View:
    """A new buffer that no tensor stands for."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return View(Buffer(device, size, is_constant=True), dtype, 0, tuple(shape), row_major(shape))
