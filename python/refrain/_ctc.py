"""The CTC loss, for lengths that differ from call to call. PyTorch's kernels would read them on the host.

A *state* is a position in a target that has a blank around each label.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.functional import pad

from ._decompositions import decomposes, require
from ._loops import Loop
from ._recorder import active


@decomposes("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss")
def _use_library(*_: Any) -> bool:
    return False


class _Lattice:
    def __init__(self, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int) -> None:
        steps, batch, classes = log_probs.shape
        device = log_probs.device
        frames, lengths = (
            torch.as_tensor(x).to(device, torch.int64).flatten() for x in (input_lengths, target_lengths)
        )
        if len(frames) != batch or len(lengths) != batch or not 0 <= blank < classes:
            raise RuntimeError("ctc_loss takes one length of each kind for each sample, and a blank among the classes")
        require((frames >= 0) & (frames <= steps), "an input length of ctc_loss is out of range")
        targets = targets.to(device, torch.int64)
        used = lengths.sum() if targets.dim() == 1 else lengths
        require((lengths >= 0) & (used <= targets.shape[-1]), "a target length of ctc_loss is out of range")
        # A target that is longer than the input has no path.
        positions = torch.arange(min(targets.shape[-1], steps), device=device)
        is_label = positions < lengths[:, None]
        if targets.dim() == 1:
            targets = targets[torch.where(is_label, (lengths.cumsum(0) - lengths)[:, None] + positions, 0)]
        labels = torch.where(is_label, targets[:, : len(positions)], blank)
        self.classes = pad(torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1), (0, 1), value=blank)
        states = torch.arange(self.classes.shape[1], device=device)
        self.may_skip = (states >= 2) & (self.classes != self.classes.roll(2, 1))
        self.is_final = (states == 2 * lengths[:, None]) | (states == 2 * lengths[:, None] - 1)
        self.is_running = torch.arange(steps, device=device)[:, None, None] < frames[:, None]
        self.emissions = log_probs.gather(2, self.classes.expand(steps, -1, -1))
        self.start = _where(states == 0, torch.zeros_like(self.emissions[0]))

    def over_time(self, first: Tensor, reverse: bool) -> Loop:
        recorder = active()
        assert recorder is not None, "only a recording decomposes ops"
        return Loop(recorder, len(self.emissions), [first], [self.emissions, self.is_running], reverse)


def _where(is_possible: Tensor, log_chances: Tensor) -> Tensor:
    return torch.where(is_possible, log_chances, -torch.inf)


def _shifted(log_chances: Tensor, states: int) -> Tensor:
    size = log_chances.shape[1]
    return pad(log_chances, (2, 2), value=-torch.inf)[:, 2 - states : 2 - states + size]


@decomposes("_ctc_loss")
def _forward(
    _: OpOverload, log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int = 0, *__: Any
) -> tuple[Tensor, Tensor]:
    lattice = _Lattice(log_probs, targets, frames, lengths, blank)
    loop = lattice.over_time(lattice.start, reverse=False)
    [alpha], [emission, is_running] = loop.carries, loop.row
    arrivals = alpha.logaddexp(_shifted(alpha, 1)).logaddexp(_where(lattice.may_skip, _shifted(alpha, 2)))
    alpha = torch.where(is_running, arrivals + emission, alpha)
    [last], [alphas], _totals = loop.end([alpha], [alpha])
    return -_where(lattice.is_final, last).logsumexp(1), alphas.transpose(0, 1)


@decomposes("_ctc_loss_backward")
def _backward(
    _: OpOverload,
    gradient: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    frames: Any,
    lengths: Any,
    losses: Tensor,
    alphas: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """As in PyTorch, this is the gradient of the logits, which `log_softmax` passes on unchanged."""
    lattice = _Lattice(log_probs, targets, frames, lengths, blank)
    # The chance of what follows a step, without that step's own emission.
    loop = lattice.over_time(_where(lattice.is_final, torch.zeros_like(lattice.start)), reverse=True)
    [beta], [emission, is_running] = loop.carries, loop.row
    later = beta + emission
    departures = later.logaddexp(_shifted(later, -1)).logaddexp(_shifted(_where(lattice.may_skip, later), -2))
    [betas] = loop.end([torch.where(is_running, departures, beta)], [beta])[1]
    shares = (alphas.transpose(0, 1) + betas + losses[:, None]).exp()
    by_class = torch.zeros_like(log_probs).scatter_add(2, lattice.classes.expand_as(shares), shares)
    is_impossible = (losses == torch.inf)[:, None]
    result = torch.where(
        is_impossible, 0 if zero_infinity else torch.nan, (log_probs.exp() - by_class) * gradient[:, None]
    )
    return torch.where(lattice.is_running, result, 0)
