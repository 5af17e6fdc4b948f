"""The dispatch mode that records ATen ops, and gives placeholders as their results.

An op goes the first of these ways that it can: Refrain lowers it; it is decomposed into other ops; PyTorch's own kernel
becomes a node of the graph. A view only changes sizes and strides, so PyTorch takes it as always.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from . import _cells, _complex, _ctc, _decompositions, _fallback, _native, _sparse, _whole_ops  # noqa: F401
from ._errors import refusal
from ._memory import dense_strides, row_major, span
from ._numbers import Live, Node
from ._places import allows_tf32
from ._program import DTYPES
from ._random import RandomStreams
from ._recorder import Recorder
from ._selection import SHAPE_ADVICE
from ._signatures import Shape, Signature, call_by_names, result_shapes, signature_of
from ._small_integers import WIDER
from ._tape import HOST, View

_LOWERED = frozenset(_native.lowered_ops())
_UNINITIALISED = frozenset("empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split())
_PRODUCTS = frozenset("mm bmm mv addmm addmv baddbmm _grouped_mm convolution _convolution convolution_backward".split())
# Their numbers decide a shape, or the form of the lowering.
_NEED_FIXED_NUMBERS = frozenset("arange linalg_vector_norm var std var_mean std_mean histc".split())
# On bytes, PyTorch's kernels round and clamp after each axis, in a fixed point of their own.
_SMOOTH_RESIZES = frozenset(
    "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa".split()
)
# A larger tensor of literals is copied in at each call, so that its values do not make a program of their own.
_MOST_INLINE_ELEMENTS = 64


class Dispatcher(TorchDispatchMode):
    def __init__(self, recorder: Recorder, random: RandomStreams) -> None:
        super().__init__()
        self.recorder = recorder
        self.tape = recorder.tape
        self.random = random
        self.decomposing: list[OpOverload] = []
        self.special: dict[str, Callable[..., Any]] = {
            "_local_scalar_dense": lambda x: recorder.decide(self.tape.view_of(x)),
            "lift_fresh": self.constant,
            "lift_fresh_copy": self.constant,
            "resize": self._resize,
            "resize_as": lambda x, other, **_: self._resize(x, other.shape),
            "is_pinned": lambda *_: False,
            "is_same_size": lambda x, other: x.shape == other.shape,
            "record_stream": lambda *_: None,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        recorder = self.recorder
        was_paused, recorder.is_paused = recorder.is_paused, True
        try:
            return self._dispatch(func, signature_of(func), args, kwargs or {})
        finally:
            recorder.is_paused = was_paused

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Records the ops that the handler of an op calls."""
        self.recorder.is_paused = False
        try:
            with self:
                yield
        finally:
            self.recorder.is_paused = True

    def _dispatch(self, func: OpOverload, op: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.name
        if name in self.special:
            return self.special[name](*args, **kwargs)
        if name in _whole_ops.OPS and func not in self.decomposing:
            return self._expand(func, _whole_ops.OPS[name], (func, *args), kwargs)
        if op.is_composite:
            with self.resumed():
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _sparse.is_involved(name, args):
            return self._expand(func, _sparse.dispatch, (self.recorder, name, func, *args), kwargs)
        if op.is_view:
            self.recorder.places.note_view()
            return self._view(func, args, kwargs)
        if name.startswith("profiler."):
            self.recorder.places.note_range(name, args)
            return func(*args, **kwargs)
        own = _decompositions.own(name)
        if own is not None and func not in self.decomposing:
            result = self._expand(func, own, (func, *args), kwargs)
            if result is not NotImplemented:
                return result

        given = op.bind(args, kwargs)
        is_lowered = name in _LOWERED or name in _UNINITIALISED
        keeps_numbers = is_lowered and name not in _NEED_FIXED_NUMBERS
        named = {key: self._encoded(value, keeps_numbers or not is_lowered) for key, value in given.items()}
        operands = [view for value in named.values() for view in _views(value)]
        device = _result_device(named, operands)
        if device.type == "meta":
            return func(*args, **kwargs)
        if op.has_dynamic_shape and not (is_lowered and not any(map(_is_mask, _views(named.get("indices"))))):
            return self._dynamic_shape(func, op, given, named, device)

        if "philox_seed" in named and named.get("dropout_p"):
            # The kernel reads that seed on the host, so it cannot even run on stand-ins.
            raise refusal(f"{func} {_fallback.DRAWS}")

        shapes = result_shapes(func, named, device)
        if not op.returns:
            self._fitted([given[key] for key in op.outs], shapes)
            shapes = []
        results = [
            self._result(given, argument, shape, device) for argument, shape in zip(op.returns, shapes, strict=True)
        ]
        targets = _fallback.flat_tensors(results) + _fallback.flat_tensors(
            [given[key] for key in op.written if key not in op.returns]
        )
        written = [None if tensor is None else self.tape.view_of(tensor) for tensor in targets]
        if name in _UNINITIALISED or (written and not any(view and 0 not in view.shape for view in written)):
            pass
        elif _complex.can_compute(name, targets):
            self._expand(func, _complex.compute, (name, *targets), given)
        elif any(view and view.dtype not in DTYPES and view.dtype not in WIDER for view in (*operands, *written)):
            self._fall_back(func, op, given, written, device)
        elif name in _SMOOTH_RESIZES and operands[0].dtype == torch.uint8:
            self._fall_back(func, op, given, written, device)
        elif is_lowered:
            self._lower(func, op, named, written, device)
        elif not self._decompose(func, op, given, targets):
            self._fall_back(func, op, given, written, device)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _encoded(self, value: Any, keeps_numbers: bool = False) -> Any:
        """An argument as a `Call` holds it."""
        if isinstance(value, Tensor):
            if value.is_neg() or value._is_zerotensor():
                with self.resumed():
                    value = torch.zeros_like(value) if value._is_zerotensor() else -torch._neg_view(value)
            return self.tape.view_of(value)
        if isinstance(value, list | tuple):
            return [self._encoded(item, keeps_numbers) for item in value]
        if isinstance(value, torch.SymFloat) and isinstance(value.node, Node):
            value = value.node.number
        if isinstance(value, Live):
            if value.recorder.is_finished or not keeps_numbers:
                return value.fixed()
            value.view.buffer.stands_for_number = True
            return value.view
        return value

    def _result(self, given: dict[str, Any], argument: str | None, shape: Any, device: torch.device) -> Any:
        if argument is not None:
            if argument == "self" and type(shape) is Shape and given["self"].shape != shape.shape:
                raise refusal(f"an op in place would grow its tensor to {list(shape.shape)}; use its plain form")
            return self._fitted(given[argument], shape)
        if type(shape) is list:
            return [self._result(given, None, item, device) for item in shape]
        return self.tape.new_tensor(*shape, device) if type(shape) is Shape else shape

    def _fitted(self, written: Any, shape: Any) -> Any:
        """Resizes a tensor that an op writes, or a list of them."""
        if type(shape) is list:
            return [self._fitted(*pair) for pair in zip(written, shape, strict=True)]
        return self._resize(written, shape.shape) if type(shape) is Shape and written.shape != shape.shape else written

    def _lower(
        self, func: OpOverload, op: Signature, named: dict[str, Any], written: list[View | None], device: torch.device
    ) -> None:
        args = {key: value for key, value in named.items() if value is not None and key not in op.outs}
        if op.ignores_self or (op.name == "bernoulli" and "p" in args):
            args.pop("self", None)
        if op.name.endswith("batch_norm") and named["training"]:
            written = written + [named[key] for key in ("running_mean", "running_var") if key in args]
        if op.is_random:
            args |= self.random.next_op(device, named.get("generator"))
        hint = None if op.is_random or device != HOST else self._hint(func, named, written)
        tf32 = op.name in _PRODUCTS and device != HOST and allows_tf32(op.name)
        self.recorder.emit(op.name, args, written, tf32)
        if hint is not None and written[0] is not None:
            written[0].buffer.hint = hint

    def _hint(self, func: OpOverload, named: dict[str, Any], written: list[View | None]) -> Tensor | None:
        """The result of an op on single numbers that the host knows."""
        if len(written) != 1 or written[0] is None or written[0].buffer.size != written[0].dtype.itemsize:
            return None
        if any(view.buffer.hint is None for value in named.values() for view in _views(value)):
            return None

        def known(value: Any) -> Any:
            if type(value) is View and value.buffer.hint is not None:
                return value.buffer.hint.expand(value.shape).clone()
            return [known(item) for item in value] if type(value) is list else value

        hint: Tensor = call_by_names(func, {key: known(value) for key, value in named.items()})
        return hint.reshape(())

    def _expand(self, func: OpOverload, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.decomposing.append(func)
        try:
            with self.resumed():
                return function(
                    *map(_with_live_numbers, args), **{key: _with_live_numbers(kwargs[key]) for key in kwargs}
                )
        finally:
            self.decomposing.pop()

    def _decompose(self, func: OpOverload, op: Signature, given: dict[str, Any], targets: list[Tensor | None]) -> bool:
        """Records the op as other ops, if PyTorch knows how, and copies their results to `targets`."""
        function = None if func in self.decomposing else _decompositions.general(func)
        if function is None:
            return False
        arguments = func._schema.arguments
        args = [given[arg.name] for arg in arguments if not arg.kwarg_only]
        kwargs = {arg.name: given[arg.name] for arg in arguments if arg.kwarg_only and arg.name not in op.outs}
        result = self._expand(
            func, function, args, {key: kwargs[key] for key in kwargs if kwargs[key] != op.defaults[key]}
        )
        if result is NotImplemented:
            return False
        for target, value in zip(targets, _fallback.flat_tensors([result]), strict=False):
            if target is not None and value is not None and target is not value and target.numel() > 0:
                self.recorder.emit("copy", {"src": self._encoded(value)}, [self.tape.view_of(target)])
        return True

    def _fall_back(
        self, func: OpOverload, op: Signature, given: dict[str, Any], written: list[View | None], device: torch.device
    ) -> None:
        named = {key: self._encoded(value) for key, value in given.items()}
        conjugated = {key for key, value in given.items() if isinstance(value, Tensor) and value.is_conj()}
        _fallback.record_op(self.recorder, func, op, named, conjugated, written, device)

    def _view(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        source = self.tape.view_of(args[0])
        if func is torch.ops.aten.as_strided.default and len(args) > 3 and source.buffer.leaf is not None:
            if self.recorder.leaves[source.buffer.leaf].storage_offset():
                name = source.buffer.name
                raise refusal(f"`as_strided` counts from the start of the storage of `{name}`; pass `{name}.clone()`")
        if func is not torch.ops.aten.view.dtype or args[1] == source.dtype:
            return func(*args, **kwargs)
        # The graph's values have one type each, so the same bits in another type are a copy.
        with self.resumed():
            copy = torch.view_copy(args[0], args[1])
        self.tape.view_of(copy).buffer.imitates = (source.buffer, source.buffer.writes, frozenset())
        return copy

    def _resize(self, tensor: Tensor, shape: Any, memory_format: Any = None) -> Tensor:
        view = self.tape.view_of(tensor)
        strides = row_major(shape)
        if (view.offset + span(shape, strides)) * view.dtype.itemsize <= view.buffer.size:
            return tensor.as_strided_(shape, strides)
        if view.buffer.memory is not None or view.buffer.leaf is not None:
            raise refusal("a tensor from outside the function grows; give it its final size before the first call")
        grown = self.tape.new_tensor(view.dtype, shape, strides, tensor.device)
        kept = (view.buffer.size // view.dtype.itemsize - view.offset,)
        if kept[0] > 0:
            start = self.tape.view_of(grown)._replace(shape=kept, strides=(1,))
            self.recorder.emit("copy", {"src": view._replace(shape=kept, strides=(1,))}, [start])
        tensor.data = grown
        return tensor

    def constant(self, tensor: Tensor) -> Tensor:
        """A placeholder for a tensor that PyTorch has just made from Python's values."""
        # A tensor from NumPy shares the array's memory, which makes it the user's state.
        if self.tape.is_placeholder(tensor) or not tensor.untyped_storage().resizable():
            return tensor
        result = self.tape.new_tensor(tensor.dtype, tensor.shape, dense_strides(tensor), tensor.device)
        view = self.tape.view_of(result)
        if tensor.numel() > _MOST_INLINE_ELEMENTS or tensor.dtype not in DTYPES:
            self.recorder.readers.append(lambda leaves, _: leaves.append(tensor) is None)  # type: ignore[func-returns-value]
            source = self.recorder.add_input(tensor, dense_strides(tensor), "constant")
            self.tape.view_of(source).buffer.is_constant = True
            self.recorder.emit("copy", {"src": self.tape.view_of(source)}, [view])
        elif tensor.numel() > 0:
            self.recorder.emit("constant", {"values": tensor.flatten().tolist()}, [view])
            view.buffer.hint = tensor.reshape(()) if tensor.numel() == 1 and tensor.device == HOST else None
        return result

    def _dynamic_shape(
        self, func: OpOverload, op: Signature, given: dict[str, Any], named: dict[str, Any], device: torch.device
    ) -> Any:
        """An op whose shapes depend on values. It can be captured only if those are the same in every call."""
        if op.name == "index":
            masks = [view for view in _views(named["indices"]) if _is_mask(view)]
            if all(mask.buffer.is_constant for mask in masks):
                with self.resumed():
                    positions = map(_decompositions.positions_of, given["indices"])
                    return func(given["self"], [axis for index in positions for axis in index])
        operands = [view for value in named.values() for view in _views(value)]
        if op.name == "index" or op.outs or not all(view.buffer.is_constant for view in operands):
            self.recorder.refuse(str(func), f"gives a shape that depends on values; {SHAPE_ADVICE}")
            # Any shape lets the recording go on, to find what else cannot be captured.
            results = [self._result(given, None, shape, device) for shape in result_shapes(func, named, device)]
            return results[0] if len(results) == 1 else tuple(results)
        values = dict(zip(operands, self.recorder.evaluate(operands), strict=True))
        result = call_by_names(
            func, {key: values[value] if type(value) is View else value for key, value in named.items()}
        )
        if isinstance(result, Tensor):
            return self.constant(result.to(device))
        return tuple(self.constant(part.to(device)) for part in result)


def _views(value: Any) -> list[View]:
    if type(value) is View:
        return [value]
    return [item for item in value if type(item) is View] if type(value) is list else []


def _is_mask(view: View) -> bool:
    return view.dtype in (torch.bool, torch.uint8)


def _with_live_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_live_numbers(item) for item in value]
    return value.node.number if isinstance(value, torch.SymFloat) and isinstance(value.node, Node) else value


def _result_device(named: dict[str, Any], operands: list[View]) -> torch.device:
    device: torch.device | None = named.get("device")
    if device is None:
        return next((view.buffer.device for view in operands if view.buffer.device != HOST), HOST)
    if device.type not in ("cpu", "cuda", "meta"):
        raise refusal(f"a tensor goes to {device}, and Refrain runs on the CPU and on CUDA")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return HOST if device.type == "cpu" else device
