"""Records PyTorch's results and gradients for a table of ops, in float64. tests/api/recorded.rs reads such a file.

For each case, `NAME/operandN` holds an operand, `NAME/result` the result, and `NAME/gradientN` the gradient of each
float operand. The differentiated number is the sum of the flattened result times cos(0), cos(1), and so on.

    pip install torch safetensors numpy packaging
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

# The op, and then its operands. Float operands are float32, so that both of Refrain's runs get the same numbers.
Case = tuple[Callable[..., Tensor], *tuple[Tensor, ...]]


def record(script: str, cases: dict[str, Case]) -> None:
    """Writes the cases beside `script`, under its name."""
    tensors = {}
    for name, (op, *operands) in cases.items():
        leaves = [x.double().requires_grad_() if x.is_floating_point() else x for x in operands]
        result = op(*leaves)
        tensors[f"{name}/result"] = result.detach()
        weights = torch.arange(result.numel(), dtype=torch.float64).cos().view(result.shape)
        for number, (operand, leaf) in enumerate(zip(operands, leaves)):
            tensors[f"{name}/operand{number}"] = operand
            if leaf.requires_grad and result.requires_grad:
                (gradient,) = torch.autograd.grad(result, leaf, weights, retain_graph=True, materialize_grads=True)
                tensors[f"{name}/gradient{number}"] = gradient
    copies = {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    save_file(copies, Path(script).with_suffix(".safetensors"))
