"""PyTorch's own kernels as nodes of the graph, for ops that Refrain lacks.

On the CPU the node calls back into Python. On a GPU the kernel is captured once, on memory of its own, and becomes a
child graph between copies in and out.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ._cuda_graphs import captured
from ._memory import memory_shape, row_major, storage_at, tensor_on
from ._program import DTYPES, stored_type
from ._recorder import Recorder
from ._signatures import Shape, Signature, call_by_names
from ._tape import HOST, View

DRAWS = "draws random numbers that Refrain lacks; draw them outside, as an argument"

_kernels: "weakref.WeakValueDictionary[Any, Kernel]" = weakref.WeakValueDictionary()


class Kernel:
    """`compute` gives the values of the outputs from the inputs. `PyTorchKernel` in `python/src` reads the fields."""

    def __init__(
        self, name: str, compute: Callable[[list[Tensor]], Sequence[Tensor]], inputs: list[Shape], outputs: list[Shape]
    ) -> None:
        self.op = name
        self.name = f"PyTorch's {name}"
        self.compute = compute
        self.input_shapes = inputs
        self.output_shapes = outputs
        self.inputs = [_port(shape) for shape in inputs if 0 not in shape.shape]
        # The last output says whether the kernel has run without an error.
        self.outputs = [*(_port(shape) for shape in outputs if 0 not in shape.shape), ("bool", 1)]
        self.captured: tuple[int, list[int]] | None = None
        self.device = HOST

    def run(self, addresses: list[int]) -> None:
        remaining = iter(addresses)

        def tensor(dtype: torch.dtype, shape: tuple[int, ...], _: Any = None) -> Tensor:
            size = math.prod(shape) * dtype.itemsize
            return tensor_on(storage_at(next(remaining) if size else 0, size, HOST), dtype, shape, row_major(shape))

        self._run([tensor(*shape) for shape in self.input_shapes], [tensor(*shape) for shape in self.output_shapes])
        tensor(torch.bool, ()).fill_(True)

    def _run(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with torch.no_grad():
            for output, value in zip(outputs, self.compute([x.to(self.device) for x in inputs]), strict=True):
                if value.shape != output.shape and output.numel() > 0:
                    raise RuntimeError(f"a result has the shape {list(value.shape)}, not {list(output.shape)}")
                if output.numel() > 0:
                    output.copy_(value)

    def capture(self, device: torch.device, examples: dict[int, Tensor]) -> None:
        """Raises if the kernel cannot be captured, as when it waits for the device.

        It first runs the kernel on zeros, and on the `examples` for the inputs with those numbers.
        """
        self.device = device
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            inputs = [torch.zeros(shape.shape, dtype=shape.dtype, device=device) for shape in self.input_shapes]
            outputs = [torch.zeros(shape.shape, dtype=shape.dtype, device=device) for shape in self.output_shapes]
            for number, example in examples.items():
                inputs[number].copy_(example)
            has_run = torch.ones(1, dtype=torch.bool, device=device)
            graph = captured(lambda: self._run(inputs, outputs), stream)
        self.memory = [x for x in (*inputs, *outputs, has_run) if x.numel() > 0]
        self.graph = graph
        self.captured = graph.raw_cuda_graph(), [x.data_ptr() for x in self.memory]


def _port(shape: Shape) -> tuple[str, int]:
    dtype = stored_type(shape.dtype)
    return DTYPES[dtype], math.prod(shape.shape) * shape.dtype.itemsize // dtype.itemsize


def _shape(view: View) -> Shape:
    return Shape(view.dtype, view.shape, row_major(view.shape))


def record(
    recorder: Recorder,
    name: str,
    identity: Any,
    compute: Callable[[list[Tensor]], Sequence[Tensor]],
    operands: list[View],
    results: list[View],
    device: torch.device,
) -> None:
    """Calls with an equal `identity` compute the same. Each gets its own kernel, since two may run side by side."""
    inputs = list(map(_shape, operands))
    outputs = list(map(_shape, results))
    key: tuple[Any, ...] = ("kernel", identity, *inputs, None, *outputs, device)
    recorder.known[key] = recorder.known.get(key, 0) + 1
    key += (recorder.known[key],)
    kernel = _kernels.get(key)
    if kernel is None:
        kernel = Kernel(name, compute, inputs, outputs)
        # A zero is no valid pivot, and a bad index would end the process's use of the GPU.
        indices = {number: view for number, view in enumerate(operands) if view.dtype in (torch.int32, torch.int64)}
        if indices and recorder.refused:
            # A refused op has left its results unwritten, and the recording is lost anyway.
            return
        values = recorder.evaluate(list(indices.values())) if indices and device != HOST else []
        try:
            if device != HOST:
                kernel.capture(device, dict(zip(indices, values, strict=True)))
        except RuntimeError as error:
            reason = str(error).splitlines()[0]
            return recorder.refuse(name, f"cannot run inside a CUDA graph ({reason}); call it outside the function")
        _kernels[key] = kernel
    args = {"number": kernel, "operands": [view for view in operands if 0 not in view.shape], "may_fail": True}
    recorder.emit("fallback", args, [view for view in results if 0 not in view.shape])


def record_op(
    recorder: Recorder,
    func: OpOverload,
    op: Signature,
    named: dict[str, Any],
    conjugated: set[str],
    written: list[View | None],
    device: torch.device,
) -> None:
    if op.is_random and named.get("dropout_p") != 0:
        return recorder.refuse(str(func), DRAWS)
    if op.name.startswith(("c10d", "_c10d")) or not any(written) or torch.Tag.data_dependent_output in func.tags:
        return recorder.refuse(str(func), "does more than compute tensors; call it outside the function")
    operands: list[View] = []

    def hollow(value: Any) -> Any:
        if type(value) is View:
            operands.append(value)
            return Tensor
        return [hollow(item) for item in value] if type(value) is list else value

    pattern = {key: hollow(value) for key, value in named.items()}
    strides = list(map(_like_strides, operands))
    is_wanted = [view is not None for view in written]

    def compute(inputs: list[Tensor]) -> list[Tensor]:
        remaining = zip(inputs, strides, strict=True)

        def filled(key: str, value: Any) -> Any:
            if value is Tensor:
                tensor = _in_layout(*next(remaining))
                tensor = tensor.conj() if key in conjugated else tensor
                return tensor.clone() if key in op.written else tensor
            return [filled(key, item) for item in value] if type(value) is list else value

        given = {key: filled(key, value) for key, value in pattern.items()}
        returned = call_by_names(func, given)
        results = flat_tensors([returned] if op.returns else [])
        results += flat_tensors([given[key] for key in op.written if key not in op.returns])
        return [result for result, wanted in zip(results, is_wanted, strict=True) if wanted and result is not None]

    identity = (func, repr(pattern), frozenset(conjugated), *strides)
    record(recorder, str(func), identity, compute, operands, [view for view in written if view is not None], device)


def _like_strides(view: View) -> tuple[int, ...]:
    """The view's strides, or others with small gaps if it has gaps or repeats.

    A kernel may insist on a layout. Some factorize the transpose if, and only if, their operand is contiguous.
    """
    is_dense = 0 in view.shape or memory_shape(view.shape, view.strides) is not None
    return view.strides if is_dense else tuple(2 * stride for stride in row_major(view.shape))


def _in_layout(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def flat_tensors(results: Any) -> list[Tensor | None]:
    """The results of an op that are tensors or absent, in order."""
    flat = (item for part in results for item in (flat_tensors(part) if isinstance(part, list | tuple) else [part]))
    return [item for item in flat if item is None or isinstance(item, Tensor)]
