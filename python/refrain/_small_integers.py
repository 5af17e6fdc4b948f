"""The integer types that the graph lacks. It holds them as bytes, and computes on them in a wider type."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ._tape import Call, View, temporary

WIDER = {torch.int8: torch.int32, torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
_ON_BYTES = ("fallback", "from_bytes", "to_bytes")


def widened(calls: Sequence[Call]) -> list[Call]:
    """The same calls, with a conversion before each such operand and after each such result."""
    return [part for call in calls for part in (_converted(call) if _needs_conversions(call) else (call,))]


def _needs_conversions(call: Call) -> bool:
    return any(view and view.dtype in WIDER for view in (*call.operands(), *call.results)) and call.op not in _ON_BYTES


def _converted(call: Call) -> Iterator[Call]:
    def conversion(op: str, source: View, target: View, dtype: torch.dtype) -> Call:
        return Call(op, {"self": source, "size": dtype.itemsize, "is_signed": dtype.is_signed}, [target], call.place)

    def wide(value: Any) -> Any:
        if type(value) is View and value.dtype in WIDER:
            return temporary(WIDER[value.dtype], value.shape, value.buffer.device)
        return list(map(wide, value)) if type(value) is list else value

    args = {name: wide(value) for name, value in call.args.items()}
    inner = dataclasses.replace(call, args=args, results=wide(list(call.results)))
    for narrow, stand_in in zip(call.operands(), inner.operands(), strict=True):
        if narrow is not stand_in:
            yield conversion("from_bytes", narrow, stand_in, narrow.dtype)
    yield inner
    for result, computed in zip(call.results, inner.results, strict=True):
        if result is not None and computed is not None and result is not computed:
            yield conversion("to_bytes", computed, result, result.dtype)
