"""`DistributedDataParallel` inside a step. Its reducer is left idle, and the graph has the collectives instead."""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ._collectives import collective, expect_all_ranks
from ._errors import Restart, refusal
from ._memory import NO_MEMORY
from ._patching import Patch
from ._program import DTYPES
from ._recorder import Recorder
from ._tape import Call

_C: Any = torch._C
_BROADCAST_BYTES = 25 << 20


# The modules whose reducers have been reset since a recording last got through a backward pass.
_were_reset: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _pre_forward(recorder: Recorder, original: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    expect_all_ranks(ddp.process_group)
    unsupported = {
        "a communication hook": ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"),
        "`static_graph`, which a step has no need of": ddp.static_graph,
        "`join`": ddp._join_config.enable,
        "`mixed_precision`": ddp.mixed_precision,
        "`delay_all_reduce_named_params`": ddp._delay_all_reduce_params,
        "a buffer hook": hasattr(ddp, "buffer_hook"),
    }
    for what in (what for what, is_used in unsupported.items() if is_used):
        raise refusal(f"`DistributedDataParallel` cannot be captured with {what}")
    if ddp not in recorder.data_parallel:
        recorder.data_parallel[ddp] = False
        recorder.readers.append(lambda *_: not ddp._comm_hooks)
    if ddp.will_sync_module_buffers():
        _broadcast_buffers(recorder, ddp)
    if not ddp.device_ids:
        return args, kwargs
    device = torch.device(ddp.device_type, ddp.device_ids[0])
    return tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))


def _broadcast_buffers(recorder: Recorder, ddp: Any) -> None:
    buffers = [x.detach() for name, x in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore]
    reals = [torch.view_as_real(x) if x.is_complex() else x for x in buffers]
    sent = [x if x.dtype in DTYPES else x.to(torch.float32 if x.is_floating_point() else torch.int64) for x in reals]
    for _, bucket in _buckets(dict(enumerate(sent)), ddp.broadcast_bucket_size):
        collective(recorder, "broadcast", bucket, bucket, root=0)
    for own, wide in zip(reals, sent, strict=True):
        if own is not wide:
            own.data.copy_(wide)


def _post_forward(recorder: Recorder, original: Any, ddp: Any, result: Any) -> Any:
    ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
    recorder.data_parallel[ddp] |= ddp.require_forward_param_sync
    return result


def _run_backward(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    """After the outermost backward pass, it averages the gradients of each module that the pass has reached."""
    if _C._current_graph_task_id() >= 0:
        return original(*args, **kwargs)
    calls = recorder.tape.calls
    first_call = len(calls)
    with _idle_reducers(recorder, first_call):
        result = original(*args, **kwargs)
    written = {view.buffer for call in calls[first_call:] for view in filter(None, call.results)}
    for ddp in [ddp for ddp, is_pending in recorder.data_parallel.items() if is_pending]:
        named = [(name, x) for name, x in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
        # In this order they usually become ready, and all ranks agree on it.
        gradients = {name: x.grad for name, x in reversed(named) if x.requires_grad and x.grad is not None}
        with recorder.paused():
            is_reached = any(recorder.tape.view_of(x).buffer in written for x in gradients.values())
        if is_reached:
            recorder.data_parallel[ddp] = False
            for names, bucket in _buckets(gradients, ddp.bucket_bytes_cap):
                collective(recorder, "all_reduce", bucket, bucket, names, how="mean")
                _hoist_collective(calls)
    return result


@contextlib.contextmanager
def _idle_reducers(recorder: Recorder, first_call: int) -> Iterator[None]:
    """A reducer's own hooks run in every backward pass. This takes back what they do."""
    try:
        yield
    except RuntimeError as error:
        # After a plain forward pass with no backward pass, they try to reduce.
        armed = [ddp for ddp in recorder.data_parallel if ddp not in _were_reset]
        if NO_MEMORY not in str(error) or not armed:
            raise
        with recorder.paused():
            for ddp in armed:
                ddp.reducer._reset_state()
        _were_reset.update(armed)
        raise Restart from error
    _were_reset.difference_update(recorder.data_parallel)
    # With `find_unused_parameters` they mark each parameter in a tensor of int32s, which only a plain step clears.
    sizes = {ddp.reducer._get_local_used_map().nbytes for ddp in recorder.data_parallel if ddp.find_unused_parameters}

    def is_mark(call: Call) -> bool:
        marks = (x and x.dtype == torch.int32 and x.buffer.size in sizes for x in call.results)
        return call.place.node.endswith("AccumulateGrad") and any(marks)

    calls = recorder.tape.calls
    calls[first_call:] = [call for call in calls[first_call:] if not is_mark(call)]


def _hoist_collective(calls: list[Call]) -> None:
    """Moves the last call, if it is a collective, to where its operands are ready, so that it overlaps later ops."""
    if not calls or calls[-1].op != "collective":
        return
    moved = calls.pop()
    buffers = {view.buffer for view in (*moved.operands(), *moved.results) if view}
    position = len(calls)
    depth = 0
    for number, call in reversed(list(enumerate(calls))):
        if call.op == "collective" or any(
            view and view.buffer in buffers for view in (*call.operands(), *call.results)
        ):
            break
        depth += (call.op == "loop_end") - (call.op == "loop")
        position = position if depth else number
    calls.insert(position, moved)


def _share_updates(recorder: Recorder, original: Any, optimizer: Any) -> None:
    """Each rank of a `ZeroRedundancyOptimizer` broadcasts the weights that it has updated, here in buckets."""
    expect_all_ranks(optimizer.process_group)
    for rank, groups in enumerate(optimizer._partition_parameters()):
        updated = [x.data for group in groups for x in group["params"] if x.requires_grad]
        for _, bucket in _buckets(dict(enumerate(updated)), _BROADCAST_BYTES):
            collective(recorder, "broadcast", bucket, bucket, root=rank)


def _buckets(tensors: dict[Any, Tensor], limit: int) -> Iterator[tuple[list[Any], Sequence[Tensor]]]:
    """Tensors of one type, until they pass `limit` bytes, with their keys."""
    for dtype in dict.fromkeys(x.dtype for x in tensors.values()):
        keys: list[Any] = []
        size = 0
        own = [key for key, x in tensors.items() if x.dtype == dtype]
        for key in own:
            keys.append(key)
            size += tensors[key].nbytes
            if size >= limit or key == own[-1]:
                yield keys, [_in_memory_order(tensors[key]) for key in keys]
                keys, size = [], 0


def _in_memory_order(x: Tensor) -> Tensor:
    return x.detach().permute(sorted(range(x.dim()), key=lambda axis: -x.stride()[axis]))


def patches() -> Iterator[Patch]:
    if dist.is_available() and dist.is_initialized():
        yield DistributedDataParallel, "_pre_forward", _pre_forward
        yield DistributedDataParallel, "_post_forward", _post_forward
        yield torch.autograd, "_engine_run_backward", _run_backward
        if sharded := getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None):
            yield sharded, "_sync_params", _share_updates
