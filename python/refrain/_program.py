"""Turns calls into the JSON of `src/aten/program.rs`, and compiles that for the user's memory."""

import hashlib
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import _native
from ._engines import engine_for, engine_with_ranks
from ._errors import CaptureError
from ._labels import label_of
from ._memory import memory_shape, span
from ._small_integers import widened
from ._tape import HOST, Buffer, Call, Place, View

DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "bool",
}
_ALIGNMENT = 16

# Equal programs on the same memory share one compilation.
_executables: "weakref.WeakValueDictionary[Any, _native.Executable]" = weakref.WeakValueDictionary()


def stored_type(dtype: torch.dtype) -> torch.dtype:
    """The type that Refrain holds `dtype` in. Several such elements may make one, which only PyTorch can use."""
    return dtype if dtype in DTYPES else dtype.to_real() if dtype.to_real() in DTYPES else torch.uint8


def _stored(view: View) -> View:
    dtype = stored_type(view.dtype)
    parts = view.dtype.itemsize // dtype.itemsize
    if parts == 1:
        return view._replace(dtype=dtype)
    strides = (*(stride * parts for stride in view.strides), 1)
    return View(view.buffer, dtype, view.offset * parts, (*view.shape, parts), strides)


@dataclass(eq=False)
class Region:
    """One buffer of the program: a whole placeholder, or the user's memory that some views overlap in."""

    buffer: Buffer
    dtype: torch.dtype
    start: int
    end: int
    shape: tuple[int, ...] | None = None
    is_written: bool = False
    kind: str = "temporary"

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass
class Program:
    """`results` are views with a destination each. One that is a tensor gets the view's elements in row-major order."""

    calls: Sequence[Call]
    results: Sequence[tuple[str, View, str]]
    origin: Place
    commits: bool = True
    regions: list[Region] = field(init=False)

    def __post_init__(self) -> None:
        self.calls = widened(self.calls)
        views = dict.fromkeys(view for call in self.calls for view in (*call.operands(), *call.results) if view)
        views.update(dict.fromkeys(view for _, view, _ in self.results))
        self.device = _device_of({view.buffer.device for view in views})
        self._numbers = {view: number for number, view in enumerate(views)}
        self._located = _locate(list(views), self.device)
        self.regions = list(dict.fromkeys(region for region, _ in self._located))
        for call in self.calls if self.commits else ():
            for view in filter(None, call.results):
                self._located[self._numbers[view]][0].is_written = True
        for region in self.regions:
            region.kind = self._kind_of(region)
        self.variables = [region for region in self.regions if region.kind in ("param", "state")]
        self.scalars = [region for region in self.regions if region.kind == "scalar"]
        self.inputs = [region for region in self.regions if region.kind.endswith("input")]
        # These follow `results` among the outputs.
        self.written_inputs = [region for region in self.inputs if region.is_written]
        self.kernels = list(dict.fromkeys(call.args["number"] for call in self.calls if call.op == "fallback"))
        self.collectives = [call for call in self.calls if call.op == "collective"]
        self.text = self._encode()

    def _kind_of(self, region: Region) -> str:
        buffer = region.buffer
        if region.size == 0 or (buffer.memory is None and buffer.leaf is None):
            return "temporary"
        if buffer.is_number:
            return "scalar"
        is_single = region.size == region.dtype.itemsize and not buffer.is_parameter
        if buffer.memory is not None and buffer.device == HOST and is_single:
            return "scalar"
        if buffer.device != self.device:
            return "non_blocking_input" if buffer.is_non_blocking and not region.is_written else "host_input"
        return "input" if buffer.memory is None else "param" if buffer.is_parameter else "state"

    def _encode(self) -> str:
        numbers = {region: number for number, region in enumerate(self.regions)}
        views = [
            {"buffer": numbers[region], "offset": view.offset, "shape": view.shape, "strides": view.strides}
            for region, view in self._located
        ]
        names = _Names()
        buffers = []
        results: list[Any] = [
            (names.unique(name), self._numbers[view], self._destination(view.buffer, destination))
            for name, view, destination in self.results
        ]
        scalars = {region: number for number, region in enumerate(self.scalars)}
        for region in self.regions:
            count = region.size // region.dtype.itemsize
            shape = () if region.kind == "scalar" else (count,) if region.shape is None else region.shape
            name = "" if region.kind == "temporary" else names.unique(region.buffer.name or "tensor")
            buffers.append({"kind": region.kind, "name": name, "dtype": DTYPES[region.dtype], "shape": shape})
            if region.is_written and (region in scalars or region.kind.endswith("input")):
                views.append({"buffer": numbers[region], "offset": 0, "shape": [count], "strides": [1]})
                to = {"scalar": scalars[region]} if region in scalars else self._destination(region.buffer, "in_place")
                results.append((names.unique(f"new.{name}"), len(views) - 1, to))
        places = {self.origin: 0}
        calls = [
            {
                "op": call.op,
                "label": label_of(call),
                "args": {name: self._argument(value) for name, value in call.args.items()},
                "results": [view and self._numbers[view] for view in call.results],
                "place": places.setdefault(call.place, len(places)),
            }
            for call in self.calls
        ]
        parts = {"buffers": buffers, "views": views, "calls": calls, "results": results, "commits": self.commits}
        ranks = {"ranks": self.collectives[0].args["ranks"] if self.collectives else 1, "signature": self._signature()}
        return json.dumps({**parts, **ranks, "places": [place._asdict() for place in places]})

    def _signature(self) -> int:
        """A hash of all that the ranks have to agree on."""
        text = repr([call.args["signature"] for call in self.collectives])
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")

    def _destination(self, buffer: Buffer, wanted: str) -> str:
        return "host" if wanted != "number" and buffer.device != self.device else wanted

    def _argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is View:
            return {"view": self._numbers[value]}
        if kind is list:
            return [self._argument(item) for item in value]
        if value is None or kind is bool or kind is str or (kind is int and -(2**63) <= value < 2**63):
            return value
        if isinstance(value, float | int):
            return {"float": repr(float(value))}
        # The types and shapes of the results say all that a device, a type or a layout would.
        return self.kernels.index(value) if value in self.kernels else None

    def native(self) -> _native.Program:
        return _native.Program(self.text, self.kernels)

    def compile(self) -> _native.Executable:
        variables = tuple((region.start, region.size, region.is_written) for region in self.variables)
        scalars = tuple(0 if region.buffer.is_number else region.start for region in self.scalars)
        engine = engine_with_ranks(self.device) if self.collectives else engine_for(self.device)
        key = (self.text, variables, scalars, id(engine), *map(id, self.kernels))
        executable = _executables.get(key)
        if executable is None:
            owner = [
                *(buffer.owner or buffer.memory for buffer in {view.buffer for view in self._numbers}),
                *self.kernels,
            ]
            sizes = [(region.size, region.is_written) for region in self.inputs]
            executable = _executables[key] = _native.Executable(engine, self.native(), variables, scalars, sizes, owner)
        return executable


class _Names:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def unique(self, wanted: str) -> str:
        name = "".join(char if char.isprintable() else "_" for char in wanted[-200:]).replace("refrain.", "refrain_")
        count = self.counts[name] = self.counts.get(name, 0) + 1
        return name if count == 1 else self.unique(f"{name}_{count}")


def _device_of(devices: set[torch.device]) -> torch.device:
    gpus = sorted(devices - {HOST}, key=str)
    if len(gpus) > 1:
        raise CaptureError(f"the function uses {gpus[0]} and {gpus[1]}, and a step runs on one GPU")
    return gpus[0] if gpus else HOST


def _locate(views: list[View], device: torch.device) -> list[tuple[Region, View]]:
    """The region of each view, and the view in the type and from the start of that region."""
    stored = [_stored(view) for view in views]
    firsts = []
    whole: dict[Buffer, Region] = {}
    regions: dict[int, Region] = {}
    extents = []
    for number, view in enumerate(stored):
        buffer = view.buffer
        size = span(view.shape, view.strides) * view.dtype.itemsize
        first = (0 if buffer.memory is None else buffer.memory.data_ptr()) + view.offset * view.dtype.itemsize
        firsts.append(first)
        if size == 0:
            regions[number] = Region(buffer, view.dtype, first, first)
        elif buffer.memory is None:
            regions[number] = whole.get(buffer) or whole.setdefault(buffer, Region(buffer, view.dtype, 0, buffer.size))
        else:
            start = first - first % _ALIGNMENT if buffer.device == device != HOST else first
            extents.append((buffer.device.type, start, first + size, number))

    last = None
    for _, start, end, number in sorted(extents):
        view = stored[number]
        if last is None or last.buffer.device != view.buffer.device or last.end <= start:
            last = Region(view.buffer, view.dtype, start, end)
        last.end = max(last.end, end)
        regions[number] = last

    located = []
    for number, view in enumerate(stored):
        region = regions[number]
        if region.dtype != view.dtype:
            names = f"{region.buffer.name or 'a tensor'} is used both as {region.dtype} and as {view.dtype}"
            raise CaptureError(f"the memory of {names}; give each type a tensor of its own")
        if region.shape is None and span(view.shape, view.strides) * view.dtype.itemsize == region.size:
            region.shape = memory_shape(view.shape, view.strides) if region.size else (0,)
        located.append((region, view._replace(offset=(firsts[number] - region.start) // view.dtype.itemsize)))
    return located
