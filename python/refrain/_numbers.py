"""Live numbers: stand-ins for Python's floats and ints while a function is recorded.

Arithmetic on one is recorded, so each call computes it anew. A comparison gives the bool of this call, and records the
assumption that later calls give the same. One that outlives the recording acts as the number that it turned out to be.
"""

import dis
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ._decoys import Decoy
from ._lessons import Real
from ._recorder import Recorder
from ._tape import HOST, View, temporary

# The live numbers of the recording in progress that something still refers to.
alive: "weakref.WeakValueDictionary[int, Live]" = weakref.WeakValueDictionary()

_FINISHED: Any = types.SimpleNamespace(is_finished=True)

# Functions of PyTorch's in which a tensor with no axes may stand for a number.
_ELEMENTWISE = frozenset(
    """add sub subtract mul multiply div divide true_divide truediv floor_divide floordiv remainder mod fmod pow
    eq ne lt le gt ge where lerp masked_fill fill copysign xlogy""".split()
)
# The functions of one float that `math`, NumPy and PyTorch call by one name, as far as they have them.
FUNCTIONS = """sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh erf erfc lgamma isnan
isinf""".split()
_FULL = ("full", "full_like", "new_full")
# NumPy's functions of numbers that Python has too. The others get plain values.
_UFUNCS = {"absolute": "abs", "negative": "neg", "subtract": "sub", "multiply": "mul", "divide": "truediv"} | {
    "power": "pow",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "add": "add",
}


class Live:
    """`hint` is the value in this call, or a function that finds it, or `None` if only the device knows it."""

    kind: type
    # It hides the property of this name that `SymFloat` has in later versions of PyTorch.
    hint: Any = None
    # The name of the argument or slot that it comes from, and its type there if that is NumPy's.
    source = "a number"
    numpy_type: type | None = None

    def __init__(self, recorder: Recorder, view: View, hint: Any) -> None:
        self.recorder = recorder
        self.view = view
        self.hint = hint
        alive[id(self)] = self
        recorder.stand_ins |= Real.of(self.kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def value(self) -> Any:
        """The value in this call, with no assumption about later ones."""
        if callable(self.hint):
            self.hint = self.hint()
        elif self.hint is None:
            [tensor] = self.recorder.evaluate([self.view])
            with self.recorder.paused():
                self.hint = tensor.item()
        return self.hint

    def settle(self, value: Any) -> None:
        """Gives a number that has outlived its recording its value, and lets go of the recording."""
        self.hint = value
        self.recorder = _FINISHED

    def fixed(self) -> Any:
        """The value as a plain number. The recording holds only for that value."""
        value = self.value()
        recorder = self.recorder
        if not recorder.is_finished and ("fixed", self.view) not in recorder.known:
            recorder.known["fixed", self.view] = None
            if self.kind is int or _is_on_host(self):
                recorder.assume(self.view, value)
                recorder.note_decision(f"needs the plain value of {self.source}")
            else:
                recorder.use_once("needs a float of the step as a plain number")
        return value

    def tensor(self, dtype: torch.dtype | None = None, device: torch.device = HOST) -> Tensor:
        with self.recorder.paused():
            tensor = self.recorder.tape.new_tensor(dtype or self.view.dtype, (), (), device)
            view = self.recorder.tape.view_of(tensor)
            self.recorder.emit("clone", {"self": self.view}, [view])
            if _is_on_host(self) and device == HOST:
                view.buffer.hint = torch.tensor(self.hint, dtype=tensor.dtype, device=HOST)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name.startswith("sym_"):
            return func(*plain(args))
        tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.dtype != torch.bool]
        is_elementwise = name in _ELEMENTWISE or (name[:1] in "ri" and name[1:] in _ELEMENTWISE)
        fill = (kwargs or {}).get("fill_value", args[-1]) if name in _FULL else None
        if type(fill) is LiveInt and not fill.recorder.is_finished:
            given = args if "fill_value" in (kwargs or {}) else args[:-1]
            result = func(*given, **{**(kwargs or {}), "fill_value": 0})
            result.detach().fill_(fill.tensor())
            return result
        takes_floats = isinstance(fill, float)
        takes_floats |= name.startswith(("add", "clamp", "clip", "sub", "foreach")) and _is_float(tensors)

        def operand(arg: Any) -> Any:
            if not isinstance(arg, Live) or arg.recorder.is_finished or not is_elementwise:
                return tree_map(scalar, arg) if isinstance(arg, Live | list | tuple) else arg
            # A number never decides a result's type unless it is of a higher kind, and keeps all of its digits.
            dtype = torch.result_type(tensors[0], arg.kind(1)) if tensors else torch.tensor(arg.kind(1)).dtype
            is_weak = bool(tensors) and tensors[0].dim() > 0 and dtype == tensors[0].dtype
            return arg.tensor(None if is_weak else dtype)

        def scalar(arg: Any) -> Any:
            if not isinstance(arg, Live):
                return arg
            if arg.recorder.is_finished or (arg.kind is int and (not takes_floats or "full" in name)):
                return arg.fixed()
            return torch.SymFloat(Node(as_float(arg)))

        kwargs = {key: operand(arg) if key == "other" else tree_map(scalar, arg) for key, arg in (kwargs or {}).items()}
        return func(*map(operand, args), **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        numbers = [arg.item() if getattr(arg, "shape", None) == () else arg for arg in args]
        if method == "__call__" and not kwargs and all(isinstance(each, int | float) for each in numbers):
            if name in _UFUNCS:
                return getattr(operator, _UFUNCS[name])(*numbers)
            if name in ("maximum", "minimum"):
                return compute(name, lambda *both: ufunc(*both).item(), _kind_of(numbers), **_pair(numbers))
            if name in FUNCTIONS:
                kind = bool if name.startswith("is") else float
                return compute(name, lambda x: ufunc(x).item(), kind, self=as_float(numbers[0]))
        return getattr(ufunc, method)(*plain(args), **plain(kwargs))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is numpy.clip and len(args) == 3 and not kwargs and all(isinstance(each, int | float) for each in args):
            return numpy.minimum(numpy.maximum(args[0], args[1]), args[2])
        return func(*plain(args), **plain(kwargs))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return numpy.array(self.fixed(), dtype or self.numpy_type)

    def item(self) -> "Live":
        """As for NumPy's numbers."""
        return self

    def __bool__(self: Any) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        keep_live(sys._getframe(1), self.recorder)
        return int(truncated(self).fixed())

    def __float__(self) -> float:
        keep_live(sys._getframe(1), self.recorder)
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __format__(self, spec: str) -> str:
        if not self.recorder.is_finished:
            self.recorder.use_once("turns a number of the step into text")
        return format(self.value(), spec)

    def __repr__(self) -> str:
        return format(self, "")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.fixed(),)

    def __deepcopy__(self, memo: Any) -> "Live":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    def __pos__(self) -> "Live":
        return self

    def __neg__(self) -> Any:
        return compute("neg", operator.neg, self.kind, self=self)

    def __abs__(self) -> Any:
        return compute("abs", abs, self.kind, self=self)

    def __floor__(self) -> Any:
        return compute("floor", math.floor, int, self=self) if self.kind is float else self

    def __ceil__(self) -> Any:
        return compute("ceil", math.ceil, int, self=self) if self.kind is float else self

    def __trunc__(self) -> Any:
        return truncated(self)

    def __round__(self, digits: int | None = None) -> Any:
        if self.kind is int:
            return self if digits is None or digits >= 0 else round(self.fixed(), digits)
        if digits is None:
            return compute("round", round, int, self=self)
        return compute("round", round, float, self=self, decimals=digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


class LiveInt(Live):
    kind = int

    def __index__(self) -> int:
        return int(self.fixed())

    def __invert__(self) -> Any:
        return -self - 1

    def __lshift__(self, other: Any) -> Any:
        return self * 2**other

    def __rlshift__(self, other: Any) -> Any:
        return other * 2**self  # type: ignore[operator]

    def __rshift__(self, other: Any) -> Any:
        return self // 2**other

    def __rrshift__(self, other: Any) -> Any:
        return other // 2**self  # type: ignore[operator]


class LiveFloat(Live, torch.SymFloat):
    """PyTorch's C++ takes a `SymFloat` wherever it takes a `Scalar`, and hands it to the dispatch mode."""

    kind = float

    @property
    def node(self) -> "Node":
        return Node(self)

    def is_integer(self: Any) -> bool:
        return bool(self % 1 == 0)


class Node:
    """What PyTorch's C++ asks of the node of a `SymFloat`."""

    def __init__(self, number: Any) -> None:
        self.number = number

    def is_bool(self) -> bool:
        """A comparison has been decided, under an assumption."""
        return type(self.number) is bool

    def is_float(self) -> bool:
        return not self.is_bool()

    def is_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def guard_bool(self, *_: object) -> bool:
        return bool(self.number)

    is_nested_int = is_constant = is_int
    is_symbolic = has_hint
    bool_ = expect_true = guard_or_false = guard_or_true = guard_size_oblivious = statically_known_true = guard_bool

    def guard_float(self, *_: object) -> float:
        return float(self.number.fixed() if isinstance(self.number, Live) else self.number)

    def wrap_float(self, number: float) -> "Node":
        return Node(number)

    def clone(self) -> "Node":
        return self

    def str(self) -> str:
        return "a live number"

    def __getattr__(self, name: Any) -> Callable[..., "Node"]:
        function = getattr(operator, name.removeprefix("float_"))
        return lambda *others: Node(function(self.number, *(other.number for other in others)))


def plain(value: Any) -> Any:
    """A tree with the plain value of each live number."""
    return tree_map(lambda each: each.fixed() if isinstance(each, Live) else each, value)


def _kind_of(numbers: Any) -> type:
    return float if any(isinstance(each, float) for each in numbers) else int


def _pair(numbers: Any) -> dict[str, Any]:
    return dict(zip(("self", "other"), map(as_float, numbers) if _kind_of(numbers) is float else numbers, strict=True))


def extreme(builtin: Any, best: Any, other: Any) -> Any:
    """`max` or `min` of two numbers, with no branch. Like Python's, it gives the first if either is NaN."""
    pair = _pair([other, best])
    lives = [each for each in pair.values() if isinstance(each, Live) and not each.recorder.is_finished]
    if not lives:
        return builtin(plain([best, other]))
    recorder = lives[0].recorder
    recorded = {name: each.view if any(each is one for one in lives) else plain(each) for name, each in pair.items()}
    is_better, result = temporary(torch.bool), temporary(lives[0].view.dtype)
    recorder.emit("gt" if builtin is max else "lt", recorded, [is_better])
    recorder.emit("where", {"condition": is_better, **recorded}, [result])
    is_on_host = all(map(_is_on_host, lives))
    hint = builtin(getattr(each, "hint", each) for each in reversed(pair.values())) if is_on_host else None
    return live(recorder, result, hint, is_on_host)


def _is_float(tensors: list[Tensor]) -> bool:
    return bool(tensors) and tensors[0].is_floating_point()


def _is_on_host(number: Any) -> bool:
    """Whether a number comes from the arguments and host scalars alone."""
    return not isinstance(number, Live) or ("host", number.view) in number.recorder.known


def live(recorder: Recorder, view: View, hint: Any = None, is_on_host: bool = False) -> Live:
    if is_on_host:
        recorder.known["host", view] = None
    return (LiveFloat if view.dtype.is_floating_point else LiveInt)(recorder, view, hint)


def compute(op: str, function: Callable[..., Any], kind: type, /, **args: Any) -> Any:
    """Records an op on numbers. `function` is the same op in Python."""
    lives = [arg for arg in args.values() if isinstance(arg, Live) and not arg.recorder.is_finished]
    if not lives:
        return function(*(arg.hint if isinstance(arg, Live) else arg for arg in args.values()))
    args = {name: arg.hint if isinstance(arg, Live) and arg.recorder.is_finished else arg for name, arg in args.items()}
    recorder = lives[0].recorder
    recorded = {name: arg.view if isinstance(arg, Live) else arg for name, arg in args.items()}
    key = (op, kind, *(arg if type(arg) is View else repr(arg) for arg in recorded.values()))
    if key not in recorder.known:
        is_on_host = all(map(_is_on_host, lives))
        hint = function(*(getattr(arg, "hint", arg) for arg in args.values())) if is_on_host else None
        view = temporary({float: torch.float64, int: torch.int64, bool: torch.bool}[kind])
        recorder.emit(op, recorded, [view])
        if kind is bool:
            recorder.known[key] = recorder.decide(view) if hint is None else hint
            if hint is not None:
                recorder.assume(view, hint)
        else:
            recorder.known[key] = live(recorder, view, hint if hint is None else kind(hint), is_on_host)
            recorder.known[key].source = lives[0].source
    return recorder.known[key]


def as_float(number: Any) -> Any:
    return number if isinstance(number, float) else compute("clone", float, float, self=number)


def truncated(number: Any) -> Any:
    return number if isinstance(number, int) else compute("trunc", math.trunc, int, self=number)


def _is_inside_call(frame: Any, *names: str) -> bool:
    """Whether `frame` is calling a function, and mentions one of these."""
    code = frame.f_code
    return dis.opname[code.co_code[frame.f_lasti]] != "COMPARE_OP" and any(name in code.co_names for name in names)


def _binary(op: str, function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Live, Any], Any]:
    def method(self: Live, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        if issubclass(type(other), Decoy):
            return NotImplemented
        other = other.item() if hasattr(type(other), "dtype") and getattr(other, "shape", None) == () else other
        if not isinstance(other, int | float) or (type(other) is int and abs(other) >= 2**63):
            return function(other, self.fixed()) if is_reflected else function(self.fixed(), other)
        if op in ("lt", "gt") and _is_inside_call(sys._getframe(1), "min", "max"):
            keep_live(sys._getframe(1), self.recorder)
        pair: tuple[Any, Any] = (other, self) if is_reflected else (self, other)
        left, right = pair
        is_whole = _kind_of([left, right]) is int and op != "div" and (op != "pow" or right >= 0)
        if is_whole and op in ("mul", "pow") and _is_on_host(left) and _is_on_host(right):
            # Python's ints have no limit.
            if not abs(function(as_float(left), as_float(right))) < 2.0**62:
                return function(*plain([left, right]))
        if op in ("div", "floor_divide", "remainder") and _is_on_host(right) and right == 0:
            raise ZeroDivisionError("division by zero")
        kind = int if is_whole else float
        if op == "pow":
            return compute(op, function, kind, self=left, exponent=right)
        if kind is float:
            left, right = as_float(left), as_float(right)
        return compute(op, function, bool if op in _COMPARISONS else kind, self=left, other=right)

    return method


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide"}
for _name, _op in (_ARITHMETIC | {"mod": "remainder", "pow": "pow"}).items():
    setattr(Live, f"__{_name}__", _binary(_op, getattr(operator, _name), False))
    setattr(Live, f"__r{_name}__", _binary(_op, getattr(operator, _name), True))
for _name in ("and", "or", "xor"):
    for _prefix in ("", "r"):
        setattr(LiveInt, f"__{_prefix}{_name}__", _binary(f"bitwise_{_name}", getattr(operator, f"__{_name}__"), False))
for _name in _COMPARISONS:
    setattr(Live, f"__{_name}__", _binary(_name, getattr(operator, _name), False))


def keep_live(frame: Any, recorder: Recorder) -> None:
    """Python's `float` and `int` only give plain numbers. `_conversions.py` replaces them where need be."""
    if not recorder.is_finished and not recorder.is_paused:
        recorder.on_conversion(frame)
