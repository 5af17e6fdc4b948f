"""What the recorder needs to know of each of PyTorch's ops: its kind, its arguments, and the shapes of its results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from ._tape import HOST, View, layout_refusal

_VIEWS_WITHOUT_A_MARK = frozenset("_unsafe_view unsafe_split unsafe_split_with_sizes set".split())
# These read nothing of `self` but its type and shape.
_OVERWRITING = frozenset(
    "copy fill zero normal normal_functional log_normal uniform exponential geometric cauchy".split()
)
_DYNAMIC_WITHOUT_A_TAG = frozenset(["_unique"])
# PyTorch's decomposition, which is also its rule for shapes, differs from its kernel for some arguments.
ONLY_BY_KERNEL = frozenset(
    "multi_margin_loss multilabel_margin_loss_forward _scaled_dot_product_flash_attention_for_cpu".split()
)
_MOST_SHAPES = 1 << 14


@dataclass(frozen=True)
class Signature:
    # ATen's name without the overload and the `_` of an in-place op, or `namespace.name` for any other op.
    name: str
    defaults: dict[str, Any]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    # For each result, the argument that it is, if any.
    returns: tuple[str | None, ...]
    is_view: bool
    is_composite: bool
    is_random: bool
    has_dynamic_shape: bool
    ignores_self: bool

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs


@functools.cache
def signature_of(func: OpOverload) -> Signature:
    schema = func._schema
    namespace, name = schema.name.split("::")
    name = name.removesuffix("_") if not name.endswith("__") else name
    written = {
        arg.name: arg.alias_info.before_set for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write
    }

    def argument_for(result: Any) -> str | None:
        return next(
            (arg for arg, marks in written.items() if result.alias_info and marks == result.alias_info.before_set), None
        )

    def has_kernel(key: DispatchKey) -> bool:
        return bool(
            torch._C._dispatch_has_kernel(func.name())
            and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
        )

    return Signature(
        name=name if namespace == "aten" else f"{namespace}.{name}",
        defaults={arg.name: arg.default_value for arg in schema.arguments},
        written=tuple(written),
        outs=tuple(arg.name for arg in schema.arguments if arg.kwarg_only and arg.name in written),
        returns=tuple(map(argument_for, schema.returns)),
        is_view=namespace == "aten"
        and (func.is_view or torch.Tag.inplace_view in func.tags or name in _VIEWS_WITHOUT_A_MARK),
        is_composite=has_kernel(DispatchKey.CompositeImplicitAutograd)
        and not (has_kernel(DispatchKey.CPU) or has_kernel(DispatchKey.CUDA)),
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in func.tags or name in _DYNAMIC_WITHOUT_A_TAG,
        ignores_self=name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"),
    )


class Shape(NamedTuple):
    """A tensor without its values and its device."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Shape":
        return Shape(tensor.dtype, tuple(tensor.shape), tensor.stride())


def _abstract(value: Any) -> Any:
    kind = type(value)
    if kind is View:
        return 1.0 if value.buffer.stands_for_number else Shape(value.dtype, value.shape, value.strides)
    if kind is list:
        return tuple(map(_abstract, value))
    # An int, a float and a bool may be equal, and give different types.
    return None if kind is torch.Generator else (kind, value) if kind is int or kind is bool else value


def _concrete(value: Any, device: torch.device) -> Any:
    if type(value) is Shape:
        tensor = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=device)
        # An integer may be an index.
        return tensor if device.type == "meta" else torch.full_like(tensor, value.dtype.is_floating_point)
    if type(value) is tuple:
        return value[1] if value and isinstance(value[0], type) else [_concrete(item, device) for item in value]
    return device if type(value) is torch.device else value


def call_by_names(func: Any, named: dict[str, Any]) -> Any:
    arguments = func._schema.arguments
    args = [named[arg.name] for arg in arguments if not arg.kwarg_only]
    return func(*args, **{arg.name: named[arg.name] for arg in arguments if arg.kwarg_only})


def _shapes(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_shapes(item) for item in result]
    if isinstance(result, Tensor) and result.layout is not torch.strided:
        raise layout_refusal(result)
    return Shape.of(result) if isinstance(result, Tensor) else result


@functools.lru_cache(maxsize=_MOST_SHAPES)
def _infer(func: OpOverload, abstract: tuple[Any, ...], device: torch.device, default: torch.dtype) -> list[Any]:
    names = signature_of(func).defaults
    named = {name: _concrete(value, device) for name, value in zip(names, abstract, strict=True)}
    if "device" in named:
        named["device"] = device
    if "pin_memory" in named:
        named["pin_memory"] = None
    result = call_by_names(func, named)
    shapes: list[Any] = _shapes([result] if len(func._schema.returns) == 1 else result or [])
    return shapes if func._schema.returns else _shapes([named[name] for name in signature_of(func).outs])


_META = torch.device("meta")


def result_shapes(func: OpOverload, named: dict[str, Any], device: torch.device) -> list[Any]:
    """For each result: a `Shape`, a list of them, or a plain value. It raises PyTorch's error for bad arguments.

    For an op that returns nothing, they are those of its `out=` arguments.
    """
    abstract = tuple(map(_abstract, named.values()))
    try:
        return _infer(
            func, abstract, HOST if signature_of(func).name in ONLY_BY_KERNEL else _META, torch.get_default_dtype()
        )
    except Exception as error:
        # Without a rule for shapes, the op runs on stand-ins. So does one whose real kernel is more lenient.
        try:
            with torch.random.fork_rng([]):
                has_host_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CPU")
                return _infer(func, abstract, HOST if has_host_kernel else device, torch.get_default_dtype())
        except Exception as real_error:
            raise (real_error if isinstance(error, NotImplementedError) else error) from None
