"""One training step, run as Refrain's users would and as PyTorch's would. The batch stays on the device."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from catalog import ZOO
from harness import Row, time_steps, wait_for_turn
from torch_steps import capture_by_hand

LEARNING_RATE = 1e-4


def training_step(model: Callable[..., Tensor], optimizer: torch.optim.Optimizer, device: str) -> Callable[..., Tensor]:
    def train(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def moved(model: nn.Module, batch: tuple[Tensor, ...], device: str, channels_last: bool) -> list[Tensor]:
    """Moves the model to the device, and returns the batch there."""
    model.to(device).train()
    first, *others = (x.to(device) for x in batch)
    if channels_last and first.dim() == 4:
        model.to(memory_format=torch.channels_last)
        first = first.contiguous(memory_format=torch.channels_last)
    return [first, *others]


def decorated(name: str, model: nn.Module, batch: tuple[Tensor, ...], args: argparse.Namespace) -> Row:
    """The model as it comes, the default AdamW, and the decorator. It records with the machine to itself."""
    import refrain

    import captured

    wait_for_turn()
    started = time.perf_counter()
    inputs = moved(model, batch, args.device, args.channels_last)
    train = refrain.capture(training_step(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE), args.device))
    loss = torch.zeros(())

    def step(_: int = 0) -> None:
        nonlocal loss
        loss = train(*inputs)

    captured.call_until_replayed(train, step)
    row: Row = {"first_step_s": round(time.perf_counter() - started, 1)}
    row |= time_steps(step, lambda: loss.item()) | captured.steady_state(train, step)
    for pattern in args.dump:
        train.dump(pattern.replace("{}", name))
    for pattern in args.profile:
        train.profile(pattern.replace("{}", name), *inputs)
    return row


def peer(is_best: bool, model: nn.Module, batch: tuple[Tensor, ...], device: str) -> Row:
    """Channels last and fused AdamW. At its best, it is also compiled, and on a GPU captured whole."""
    cuda = device == "cuda"
    started = time.perf_counter()
    inputs = moved(model, batch, device, channels_last=True)
    rate = torch.tensor(LEARNING_RATE, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=cuda)
    train = training_step(torch.compile(model) if is_best else model, optimizer, device)
    last = torch.zeros((), device=device)

    def launch() -> None:
        last.copy_(train(*inputs))

    is_captured = is_best and cuda
    replay = capture_by_hand(launch) if is_captured else launch
    replay()
    last.item()
    row: Row = {"first_step_s": round(time.perf_counter() - started, 1)}
    if cuda and not is_captured:
        torch.cuda.reset_peak_memory_stats()
    wait_for_turn()
    row |= time_steps(lambda _: replay(), last.item)
    return row | ({"peak_mib": torch.cuda.max_memory_allocated() >> 20} if cuda else {})


def measure(name: str, side: str, args: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    model, batch = ZOO[name]()
    if side == "refrain":
        return decorated(name, model, batch, args)
    return peer(side == "torch-best", model, batch, args.device)
