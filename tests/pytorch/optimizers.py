"""Records six steps of RMSprop, Adagrad, Lion and Muon in float64, for tests/api/optimizers.rs.

`start/P` holds parameter P, and `gradients/P` its gradient at each step. `CASE/NAME` holds the parameters and the
optimizer's state at the end, under Refrain's names.

    pip install torch safetensors numpy packaging
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Adagrad, Muon, Optimizer, RMSprop

STEPS = 6
SHAPES = {"wide": (4, 9), "twin": (4, 9), "tall": (9, 4), "square": (5, 5), "row": (1, 3)}


class Lion(Optimizer):
    """Algorithm 2 of Chen et al., "Symbolic Discovery of Optimization Algorithms". PyTorch has no Lion."""

    def __init__(
        self, params: list[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: None = None) -> None:
        (group,) = self.param_groups
        first, second = group["betas"]
        for param in group["params"]:
            average = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
            param -= group["lr"] * (param.grad.lerp(average, first).sign() + group["weight_decay"] * param)
            average.lerp_(param.grad, 1 - second)


CASES: dict[str, Callable[[list[Tensor]], Optimizer]] = {
    "rmsprop": RMSprop,
    "rmsprop centered": partial(RMSprop, alpha=0.8, eps=1e-2, weight_decay=0.3, momentum=0.7, centered=True),
    "adagrad": Adagrad,
    "adagrad decaying": partial(Adagrad, lr_decay=0.2, weight_decay=0.3, initial_accumulator_value=0.5, eps=1e-2),
    "lion": partial(Lion, lr=0.01),
    "lion decaying": partial(Lion, lr=0.01, betas=(0.6, 0.8), weight_decay=0.3),
    "muon bf16": partial(Muon, lr=0.01),
    "muon": partial(Muon, lr=0.01),
    "muon changed": partial(
        Muon,
        lr=0.01,
        weight_decay=0,
        momentum=0.6,
        nesterov=False,
        ns_coefficients=(2.0, -1.5, 0.5),
        eps=1.0,
        ns_steps=3,
        adjust_lr_fn="match_rms_adamw",
    ),
}


def main() -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, shape in SHAPES.items():
        tensors[f"start/{name}"] = torch.randn(shape)
        tensors[f"gradients/{name}"] = torch.randn(STEPS, *shape)
    for case, make in CASES.items():
        params = {name: tensors[f"start/{name}"].double() for name in SHAPES}
        optimizer = make(list(params.values()))
        # Muon rounds to bfloat16, which would hide small errors. Only one case lets it.
        with nullcontext() if "bf16" in case else patch.object(Tensor, "bfloat16", Tensor.clone):
            for step in range(STEPS):
                for name, param in params.items():
                    param.grad = tensors[f"gradients/{name}"][step].double()
                optimizer.step()
        for name, param in params.items():
            tensors[f"{case}/{name}"] = param
            for part, state in optimizer.state[param].items():
                tensors[f"{case}/{case.split()[0]}.{name}.{part}"] = state
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
