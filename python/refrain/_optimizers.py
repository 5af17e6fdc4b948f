"""Optimizers and schedulers during a recording."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from ._arguments import Arguments
from ._errors import Restart
from ._launcher import Undo
from ._numbers import Live
from ._patching import Patch
from ._recorder import Recorder
from ._trees import refill


def _one_by_one(single: Any, recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Refrain fuses the updates itself, so it takes each optimizer in its plainest form."""
    # For many tensors at once, SGD adds Nesterov's momentum to `.grad` itself.
    writes_gradients = kwargs.get("nesterov") and original.__name__ == "_multi_tensor_sgd"
    return (original if writes_gradients else single)(*args, **kwargs)


def _scaled_step(recorder: Recorder, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the fused kernels unscale and skip by themselves."""
    if not vars(optimizer).get("_step_supports_amp_scaling"):
        return original(scaler, optimizer, *args, **kwargs)
    optimizer._step_supports_amp_scaling = False
    try:
        return original(scaler, optimizer, *args, **kwargs)
    finally:
        optimizer._step_supports_amp_scaling = True


def _state_of(scheduler: Any) -> list[dict[str, Any]]:
    inner = [state for each in getattr(scheduler, "_schedulers", ()) for state in _state_of(each)]
    return [vars(scheduler), *scheduler.optimizer.param_groups, *inner]


def _step_on_host(scheduler: LRScheduler, leaves: list[Any], undo: Undo) -> bool:
    undo.extend((refill, state, state.copy(), {}) for state in _state_of(scheduler))
    scheduler.step()
    return True


def _scheduler_step(
    arguments: Arguments, recorder: Recorder, original: Any, scheduler: Any, *args: Any, **kwargs: Any
) -> Any:
    """A scheduler's `step()` is plain Python on plain numbers, so it really runs in every call, before the launch.

    The hyperparameters are read both before and after it, so each op gets the value that it would have seen.
    """
    world = arguments.world
    name = f"{world.name(scheduler)}.step"
    states = _state_of(scheduler)
    ids = set(map(id, states))
    slots = [slot for container in world.containers if id(container.owner) in ids for slot in container.slots]
    has_tensors = any(isinstance(group["lr"], Tensor) for group in scheduler.optimizer.param_groups)
    is_changed = any(slot.differs_from(slot.given) for slot in slots)
    if args or kwargs or has_tensors or is_changed or not recorder.may_use_decoy(name):
        return original(scheduler, *args, **kwargs)
    with recorder.paused():
        for slot in slots:
            slot.set(slot.old)
            recorder.undo.append((setattr, slot, "old", slot.old))
        reader = functools.partial(_step_on_host, scheduler)
        calls = len(recorder.tape.calls)
        reader(recorder.leaves, recorder.undo)
        recorder.readers.append(reader)
        if len(recorder.tape.calls) > calls or any(isinstance(slot.get(), Live) for slot in slots):
            # The schedule reads a live number, which has no value yet when a replay steps it.
            recorder.lessons.needed.add(name)
            raise Restart
        newly_live = [slot for slot in slots if slot.is_used and not slot.is_live and slot.differs_from(slot.old)]
        for slot in slots:
            slot.old = slot.given = slot.get()
        if newly_live:
            routes = {slot.route for slot in newly_live}
            if routes <= recorder.lessons.live_slots:
                recorder.lessons.needed.add(name)
            recorder.lessons.live_slots |= routes
            raise Restart
        for slot in slots:
            if slot.is_live:
                slot.give(arguments.live_slot(slot))
    return None


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def patches(arguments: Arguments) -> Iterator[Patch]:
    for name, module in list(sys.modules.items()):
        algorithm = name.removeprefix("torch.optim.")
        single = vars(module).get(f"_single_tensor_{algorithm}") if algorithm != name else None
        for variant in (f"_multi_tensor_{algorithm}", f"_fused_{algorithm}") if single else ():
            if variant in vars(module):
                yield module, variant, functools.partial(_one_by_one, single)
    yield GradScaler, "step", _scaled_step
    for kind in _subclasses(LRScheduler):
        if "step" in vars(kind) and kind.__module__.startswith("torch."):
            yield kind, "step", functools.partial(_scheduler_step, arguments)
