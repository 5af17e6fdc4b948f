"""The fused recurrent cells that PyTorch calls on a GPU, as for an LSTM under `torch.func`."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ._decompositions import decomposes


def _biased(gates: Tensor, bias: Tensor | None, count: int) -> tuple[Tensor, ...]:
    return (gates if bias is None else gates + bias).chunk(count, 1)


@decomposes("_thnn_fused_lstm_cell")
def _lstm_cell(
    _: OpOverload, given: Tensor, own: Tensor, memory: Tensor, given_bias: Any = None, own_bias: Any = None
) -> Any:
    """The last result holds the gates, for the backward op."""
    sums = [a + b for a, b in zip(_biased(given, given_bias, 4), _biased(own, own_bias, 4), strict=True)]
    gates = admit, forget, new, output = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    memory = forget * memory + admit * new
    return output * memory.tanh(), memory, torch.cat(gates, 1)


@decomposes("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    _: OpOverload, of_hidden: Any, of_memory: Any, before: Tensor, after: Tensor, gates: Tensor, has_bias: bool
) -> Any:
    admit, forget, new, output = gates.chunk(4, 1)
    of_hidden, of_memory = (torch.zeros_like(after) if each is None else each for each in (of_hidden, of_memory))
    of_memory = of_memory + of_hidden * output * (1 - after.tanh().square())
    parts = [
        of_memory * new * admit * (1 - admit),
        of_memory * before * forget * (1 - forget),
        of_memory * admit * (1 - new.square()),
        of_hidden * after.tanh() * output * (1 - output),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_memory * forget, of_gates.sum(0) if has_bias else None


@decomposes("_thnn_fused_gru_cell")
def _gru_cell(
    _: OpOverload, given: Tensor, own: Tensor, hidden: Tensor, given_bias: Any = None, own_bias: Any = None
) -> Any:
    """The last result holds what the backward op needs."""
    a, b = _biased(given, given_bias, 3), _biased(own, own_bias, 3)
    reset, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    new = (a[2] + reset * b[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, b[2]], 1)


@decomposes("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(_: OpOverload, gradient: Tensor, saved: Tensor, has_bias: bool) -> Any:
    reset, keep, new, hidden, own_new = saved.chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new.square())
    shared = [of_new * own_new * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)]
    of_gates = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return *of_gates, gradient * keep, *(each.sum(0) if has_bias else None for each in of_gates)
