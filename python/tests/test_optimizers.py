"""Every dense optimizer of `torch.optim` but LBFGS, with hyperparameters that change at each step."""

import pytest
import torch
from support import DEVICE, recordings, run_both
from torch import nn, optim

DENSE = [
    name
    for name, kind in vars(optim).items()
    if isinstance(kind, type)
    and issubclass(kind, optim.Optimizer)
    and name not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")
]
VARIANTS = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5, "fused": True}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "foreach": True}),
    ("AdamW", {"fused": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("ASGD", {"t0": 3}),
]


class Lion(optim.Optimizer):
    """A user's own, which also replaces its state in place of writing to it."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            fast, slow = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(average=torch.zeros_like(p), steps=0)
                state["steps"] += 1
                p.add_(
                    (fast * state["average"] + (1 - fast) * p.grad).tanh(), alpha=-group["lr"] / state["steps"] ** 0.5
                )
                state["average"] = slow * state["average"] + (1 - slow) * p.grad


def training(make_optimizer, make_scheduler, bias=True):
    """In float64, where a wrong hyperparameter cannot hide in rounding."""

    def loop(decorator):
        model = nn.Sequential(nn.Linear(6, 8, bias), nn.Tanh(), nn.Linear(8, 3, bias)).to(DEVICE, torch.float64)
        optimizer = make_optimizer(model.parameters())
        scheduler = make_scheduler(optimizer)

        @decorator
        def step(x, y):
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        losses = []
        for _ in range(9):
            losses.append(
                step(torch.randn(16, 6).to(DEVICE, torch.float64), torch.randn(16, 3).to(DEVICE, torch.float64))
            )
            scheduler.step()
        assert not hasattr(step, "dump") or recordings(step) <= 3
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    return loop


def decay(optimizer):
    return optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in DENSE] + VARIANTS, ids=str)
def test_an_optimizer_matches_with_a_decaying_rate(name, options):
    run_both(training(lambda parameters: getattr(optim, name)(parameters, lr=0.01, **options), decay))


def test_muon_matches_within_its_bfloat16():
    run_both(training(lambda parameters: optim.Muon(parameters, lr=0.01), decay, bias=False), rtol=2**-7, atol=2**-10)


def test_a_users_own_optimizer_is_live_too():
    run_both(training(lambda parameters: Lion(parameters, 0.01), decay))


@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD, optim.RMSprop], ids=lambda kind: kind.__name__)
def test_one_cycle_changes_the_rate_and_the_momentum(make):
    run_both(training(make, lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=12)))


@pytest.mark.parametrize("foreach", [False, True])
def test_nesterov_leaves_the_gradients_as_pytorch_does(foreach):
    def loop(decorator):
        model = nn.Linear(3, 2).to(DEVICE)
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=foreach)

        @decorator
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        for number in range(12):
            optimizer.param_groups[0].update(lr=0.01 / (1 + number), momentum=0.9 - number / 100)
            step(torch.randn(4, 3, device=DEVICE))
        return [(each, each.grad) for each in model.parameters()]

    run_both(loop)
