"""From tensors to Python numbers and back, and the functions of `math`, such that the numbers stay live."""

import copy
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy
import torch
from torch import Tensor

from ._arrays import Array, can_be_array
from ._bytecode import facts_of
from ._decoys import Decoy
from ._errors import Restart, is_library_file, user_line
from ._lessons import Real
from ._memory import storage_id
from ._numbers import FUNCTIONS, Live, as_float, compute, extreme, live, truncated
from ._patching import Patch, while_recording
from ._recorder import Recorder, active
from ._slots import ABSENT
from ._tape import HOST, View, temporary
from ._world import World

# A longer `tolist` gives plain numbers.
_MOST_LIVE_ITEMS = 256


def _item(recorder: Recorder, view: View, find: Callable[[], Any] | None = None) -> Any:
    buffer = view.buffer
    if Real.of(float if view.dtype.is_floating_point else int) in recorder.real:
        return recorder.decide(view)
    if view.dtype == torch.bool or view.dtype.is_complex or (buffer.is_constant and buffer.hint is None):
        if find is None or view.dtype.is_complex:
            return recorder.decide(view)
        recorder.assume(view, find())
        return find()
    number = temporary(torch.float64 if view.dtype.is_floating_point else torch.int64)
    recorder.emit("clone", {"self": view}, [number])
    if buffer.hint is None:
        return live(recorder, number, find)
    with recorder.paused():
        hint = buffer.hint.item()
    # An optimizer counts steps for each parameter. While the counts are equal, one chain of arithmetic serves them all.
    key = ("item", repr(hint), sys._getframe(3).f_code, recorder.places.here())
    first = recorder.known.get(key)
    if first is None or first[0] is buffer or hint != hint:
        recorder.known[key] = (buffer, live(recorder, number, hint, is_on_host=True))
        return recorder.known[key][1]
    is_same = temporary(torch.bool)
    recorder.emit("eq", {"self": number, "other": first[1].view}, [is_same])
    recorder.emit("assume", {"self": is_same})
    return first[1]


def item(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
    if tensor.numel() != 1 or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return original(tensor)
    with recorder.paused():
        view = recorder.tape.view_of(tensor)
    return _item(recorder, view)


def _values(recorder: Recorder, tensor: Tensor, reason: str) -> Tensor:
    with recorder.paused():
        view = recorder.tape.view_of(tensor)
    if not view.buffer.is_constant or view.buffer.hint is not None:
        recorder.use_once(reason)
    return recorder.evaluate([view])[0]


def _plainly(name: str, reason: str) -> Callable[..., Any]:
    def method(recorder: Recorder, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        values = _values(recorder, tensor, reason)
        with recorder.paused():
            return getattr(values, name)(*args, **kwargs)

    return method


def _numpy(recorder: Recorder, original: Any, tensor: Tensor, **kwargs: Any) -> Any:
    if kwargs.get("force"):
        tensor = tensor.detach().cpu()
    if tensor.requires_grad or not tensor.is_cpu:
        return original(tensor)
    name = f"the array of {user_line()}"
    with recorder.paused():
        varies = not recorder.tape.view_of(tensor).buffer.is_constant
    if varies and can_be_array(tensor) and recorder.may_use_decoy(name):
        return Array(recorder, tensor, name)
    array = _plainly("numpy", "reads a tensor with NumPy")(recorder, original, tensor, **kwargs)
    # It is a copy, so a write would not reach the tensor.
    array.flags.writeable = False
    return array


def _as_array(recorder: Recorder, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """NumPy's own code calls this, and needs a real array."""
    return numpy.array(_plainly("numpy", "reads a tensor with NumPy")(recorder, original, tensor), *args)


def _tolist(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
    if tensor.numel() > _MOST_LIVE_ITEMS:
        return _plainly("tolist", "reads a large tensor with `tolist`")(recorder, original, tensor)
    with recorder.paused():
        whole = recorder.tape.view_of(tensor)
        kept = temporary(whole.dtype, whole.shape)
        recorder.emit("clone", {"self": whole}, [kept])

    @functools.cache
    def values() -> list[Any]:
        [found] = recorder.evaluate([kept])
        with recorder.paused():
            return found.flatten().tolist()

    def nested(offset: int, axis: int) -> Any:
        if axis == len(kept.shape):
            return _item(recorder, View(kept.buffer, kept.dtype, offset, (), ()), lambda: values()[offset])
        return [nested(offset + position * kept.strides[axis], axis + 1) for position in range(kept.shape[axis])]

    return nested(0, 0)


def _converted(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
    recorder.on_conversion(sys._getframe(2))
    return original(tensor)


def _has_recorded(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_has_recorded, data))
    return isinstance(data, Tensor) or (isinstance(data, Live) and not data.recorder.is_finished)


def _sample(data: Any) -> Any:
    """`data` with plain numbers of the same types."""
    if isinstance(data, list | tuple):
        return [_sample(part) for part in data]
    if isinstance(data, Tensor):
        return torch.zeros((), dtype=data.dtype, device=HOST)
    return (data.numpy_type or data.kind)(0) if isinstance(data, Live) else data


def _tensor(recorder: Recorder, original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(data, Tensor) or not _has_recorded(data):
        return original(data, *args, **kwargs)
    with recorder.paused():
        like = original(_sample(data), *args, **kwargs)

    def built(part: Any) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([built(each) for each in part])
        if isinstance(part, Tensor):
            return part.detach().reshape(()).to(like.device, like.dtype)
        if isinstance(part, Live):
            return part.tensor(like.dtype, like.device)
        return torch.full((), part, dtype=like.dtype, device=like.device)

    return built(data).requires_grad_(like.requires_grad)


def _new_tensor(recorder: Recorder, original: Any, like: Tensor, data: Any, **kwargs: Any) -> Any:
    if isinstance(data, Tensor) or not (_has_recorded(data) or type(data) is Array):
        return original(like, data, **kwargs)
    given = {key: value for key, value in kwargs.items() if value is not None}
    return torch.tensor(data, **{"dtype": like.dtype, "device": like.device, **given})


def _data_ptr(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
    """Libraries compare addresses and check their alignment. No memory lies at one with these high bits."""
    if not recorder.tape.is_placeholder(tensor):
        return original(tensor)
    return (1 << 62) + (storage_id(tensor) % (1 << 40) << 20) + int(tensor.storage_offset()) * tensor.element_size()


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _math(name: str) -> Callable[..., Any]:
    def function(recorder: Recorder, original: Any, *args: Any) -> Any:
        x, *others = (as_float(_number(arg)) for arg in args)
        if not any(isinstance(arg, Live) for arg in (x, *others)):
            return original(*args)
        if name == "pow":
            return x ** others[0]
        if name == "isfinite":
            return abs(x) < math.inf
        op = "abs" if name == "fabs" else name
        result = compute(op, original, bool if name.startswith("is") else float, self=x)
        return result / math.log(others[0]) if others else result

    return function


class _Conversion(type):
    """Stands in for `float` or `int` among a module's globals."""

    builtin: type

    def __call__(cls, x: Any = 0, *args: Any) -> Any:
        x = _number(x) if active() is not None else x
        if not isinstance(x, Live):
            return cls.builtin(x, *args)
        return as_float(x) if cls.builtin is float else truncated(x)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.builtin)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin

    def __hash__(cls) -> int:
        return hash(cls.builtin)


def _extreme(recorder: Recorder, builtin: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or kwargs or not all(isinstance(arg, int | float) for arg in args):
        return builtin(*args, **kwargs)
    return functools.reduce(functools.partial(extreme, builtin), args)


_STAND_INS: dict[str, Any] = {
    **{
        kind.__name__: _Conversion(kind.__name__, (kind,), {"builtin": kind, "dtype": numpy.dtype(kind)})
        for kind in (float, int)
    },
    **{builtin.__name__: while_recording(builtin, _extreme) for builtin in (max, min)},
}


class _Type(type):
    """Stands in for `type` among a module's globals."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_stand_in = len(args) == 1 and issubclass(type(args[0]), Live | Decoy)
        return args[0].__class__ if is_stand_in else type(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)


_TYPE = _Type("type", (type,), {"__class_getitem__": classmethod(types.GenericAlias)})


def _exact(frame: FrameType) -> str:
    return f"the types of {frame.f_globals.get('__name__')}"


def enter(recorder: Recorder, world: World, frame: FrameType) -> None:
    """Code that compares types with `float` or `int` needs the real ones, and has to take a live number for one."""
    if is_library_file(frame.f_code.co_filename) or not facts_of(frame.f_code).compares_number_types:
        return
    recorder.lessons.needed.add(_exact(frame))
    _, names = recorder.lessons.shadowed.get(id(frame.f_globals), (None, {}))
    if [names.pop(name) for name in ("float", "int") if name in names]:
        raise Restart
    slot = world.global_slot(frame.f_globals, "type")
    if slot.get() is ABSENT:
        slot.give(_TYPE)


def restart_with_stand_ins(recorder: Recorder, frame: FrameType) -> None:
    """Notes the globals that the next attempt has to replace for `frame`, if there are new ones."""
    names = _STAND_INS.keys() & frame.f_code.co_names
    names -= {"float", "int"} if _exact(frame) in recorder.lessons.needed else set()
    wanted = {name: _STAND_INS[name] for name in names if name not in frame.f_globals}
    if wanted and Real.OBJECTS not in recorder.real:
        recorder.lessons.shadowed.setdefault(id(frame.f_globals), (frame.f_globals, {}))[1].update(wanted)
        raise Restart


def _deep_copy(recorder: Recorder, original: Any, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """PyTorch's own would copy the storage."""
    if not tensor.is_leaf or type(tensor) is not Tensor:
        return original(tensor, memo)  # type: ignore[no-any-return]
    new = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    new.grad = copy.deepcopy(tensor.grad, memo)
    vars(new).update(copy.deepcopy(vars(tensor), memo))
    return new


def _with_live_index(recorder: Recorder, original: Any, x: Tensor, index: Any, *value: Any) -> Any:
    """PyTorch takes the value of an integer tensor with no axes, as if it were an int."""

    def is_scalar(part: Any) -> bool:
        is_integer = type(part) is Tensor and part.dtype in (torch.int64, torch.int32)
        return is_integer and part.dim() == 0 and not torch._C._functorch.is_functorch_wrapped_tensor(part)

    def converted(part: Any) -> Any:
        if type(part) is slice:
            return slice(converted(part.start), converted(part.stop), converted(part.step))
        return part.item() if is_scalar(part) else part

    # In a loop it may differ between trips, and so has no one value.
    if recorder.open_loops and is_scalar(index) and user_line() not in recorder.tape.fixed:
        copy = original(x, index[None], *value)
        return None if value else recorder.as_imitation(copy, x)[0]
    return original(x, tuple(map(converted, index)) if type(index) is tuple else converted(index), *value)


def _with_live_factor(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch takes the value of a tensor that is given as a factor, as an optimizer's rate may be."""
    for name in ("alpha", "value"):
        if type(kwargs.get(name)) is Tensor and kwargs[name].dim() == 0 and not kwargs[name].requires_grad:
            kwargs[name] = kwargs[name].item()
    return original(*args, **kwargs)


def _is_tensor_like(recorder: Recorder, original: Any, value: Any) -> bool:
    return not isinstance(value, Live) and original(value)


def patches() -> Iterator[Patch]:
    yield Tensor, "item", item
    yield Tensor, "tolist", _tolist
    yield Tensor, "numpy", _numpy
    yield Tensor, "__array__", _as_array
    yield Tensor, "new_tensor", _new_tensor
    yield Tensor, "__deepcopy__", _deep_copy
    yield Tensor, "__getitem__", _with_live_index
    yield Tensor, "__setitem__", _with_live_index
    for name in ("add", "sub", "addcmul", "addcdiv"):
        for owner, form in ((torch, name), (Tensor, name), (Tensor, f"{name}_")):
            yield owner, form, _with_live_factor
    yield torch.distributions.utils, "is_tensor_like", _is_tensor_like
    yield Tensor, "data_ptr", _data_ptr
    yield Tensor, "__repr__", _plainly("__repr__", "prints a tensor")
    yield Tensor, "__float__", _converted
    yield Tensor, "__int__", _converted
    yield torch, "tensor", _tensor
    yield torch, "as_tensor", _tensor
    for name in (*FUNCTIONS, "pow", "fabs", "isfinite"):
        yield math, name, _math(name)
