"""`DistributedDataParallel` inside a step. Its reducer is left idle, and the graph has the collectives instead."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ._collectives import collective, expect_all_ranks
from ._errors import refusal
from ._patching import Patch
from ._recorder import Recorder
from ._tape import Call

_C: Any = torch._C


def _forward(recorder: Recorder, original: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    expect_all_ranks(ddp.process_group)
    unsupported = {
        "a communication hook": ddp._comm_hooks,
        "`join`": ddp._join_config.enable,
        "`mixed_precision`": ddp.mixed_precision,
        "`delay_all_reduce_named_params`": ddp._delay_all_reduce_params,
        "a buffer hook": hasattr(ddp, "buffer_hook"),
    }
    for what in (what for what, is_used in unsupported.items() if is_used):
        raise refusal(f"`DistributedDataParallel` cannot be captured with {what}")
    if ddp.will_sync_module_buffers():
        buffers = [x for name, x in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore]
        for _, bucket in _buckets(dict(enumerate(buffers)), ddp.broadcast_bucket_size):
            collective(recorder, "broadcast", bucket, bucket, root=0)
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
    result = ddp.module(*args, **kwargs)
    ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
    if ddp.require_forward_param_sync and ddp not in recorder.unreduced:
        recorder.unreduced.append(ddp)
    return result


def _backward(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> None:
    """After the outermost backward pass, it averages the gradients of each module that the pass has reached."""
    if not recorder.unreduced or _C._current_graph_task_id() >= 0:
        original(*args, **kwargs)
        return
    first_call = len(recorder.tape.calls)
    original(*args, **kwargs)
    written = {view.buffer for call in recorder.tape.calls[first_call:] for view in filter(None, call.results)}
    for ddp in recorder.unreduced.copy():
        named = [(name, x) for name, x in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
        # In this order they usually become ready, and all ranks agree on it.
        gradients = {name: x.grad for name, x in reversed(named) if x.requires_grad and x.grad is not None}
        with recorder.paused():
            is_reached = any(recorder.tape.view_of(x).buffer in written for x in gradients.values())
        if is_reached:
            recorder.unreduced.remove(ddp)
            for names, bucket in _buckets(gradients, ddp.bucket_bytes_cap):
                collective(recorder, "all_reduce", bucket, bucket, names, how="mean")
                _hoist_collective(recorder.tape.calls)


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
        yield DistributedDataParallel, "forward", _forward
        yield torch.autograd, "backward", _backward
