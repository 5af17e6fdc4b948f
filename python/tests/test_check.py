"""`Step.check` finds a difference where there is one, finds none elsewhere, and changes nothing."""

import inspect
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, recordings
from torch import nn
from trainer import Trainer, assert_unchanged

import refrain
from refrain._recorder import active


def differently(recorded, plain):
    """Stands for a fault of Refrain's: the two runs compute with different values."""
    return plain if active() is None else recorded


def labels():
    return torch.tensor([0, 7, 2, 1], device=DEVICE)


class Sequence(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.memory = nn.LSTM(8, 8, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)

    def forward(self, x):
        return self.layer(self.layer(self.memory(x)[0])).mean(1)


def convolutional():
    # The norm makes the gradient of the first bias pure rounding error, which Adam then scales up.
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 8))


MODELS = {
    "convolutional": (convolutional, (4, 1, 6, 6)),
    "attention": (lambda: Sequence(0.0), (4, 3, 8)),
    "attention with dropout": (lambda: Sequence(0.2), (4, 3, 8)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_right_step_passes(name, autocast):
    torch.manual_seed(0)
    model, shape = MODELS[name]
    verdict = Trainer(model(), autocast).step.check(torch.randn(shape, device=DEVICE), labels())
    assert verdict, str(verdict)
    assert verdict.compared > 50
    assert f"agrees with PyTorch in {verdict.compared} ops" in str(verdict)


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_it_changes_nothing(earlier_steps):
    def check(trainer, args):
        verdict = trainer.step.check(*args)
        assert verdict, str(verdict)

    assert_unchanged(check, convolutional, lambda: (torch.randn(4, 1, 6, 6, device=DEVICE), labels()), earlier_steps)


def test_it_leaves_arguments_and_python_state_alone():
    history = []
    inner = refrain.capture(lambda x: x.mul_(2))

    @refrain.capture
    def step(batch, weight):
        history.append(random.random())
        batch["sum"] = (inner(batch["x"]) * weight * history[-1]).sum()
        batch["sum"].backward()
        return batch["sum"].item(), "text"

    batch = {"x": torch.ones(3, device=DEVICE)}
    weight = torch.ones(3, device=DEVICE, requires_grad=True)
    state = random.getstate()
    verdict = step.check(batch, weight=weight)
    assert verdict, str(verdict)
    assert (history, list(batch), batch["x"].tolist(), weight.grad) == ([], ["x"], [1, 1, 1], None)
    assert random.getstate() == state
    assert inner._repr_html_() is None


class Faulty(nn.Module):
    def forward(self, x):
        return F.leaky_relu(x, differently(0.1, 0.101))


class FaultyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * differently(2, 3)


class WithFaultyGradient(nn.Module):
    def forward(self, x):
        return FaultyGradient.apply(x)


@pytest.mark.parametrize(("layer", "op"), [(Faulty, "leaky_relu"), (WithFaultyGradient, "gradient of faulty_gradient")])
def test_it_names_the_first_op_that_differs(layer, op):
    def check(trainer, args):
        verdict = trainer.step.check(*args)
        assert not verdict
        assert (verdict.op, verdict.module, verdict.file) == (op, "self.model.2", __file__)
        if layer is Faulty:
            assert verdict.line == inspect.getsourcelines(Faulty.forward)[1] + 1
        assert str(verdict).startswith(f"{__file__}:{verdict.line}: {op} in 'self.model.2' differs")

    def model():
        return nn.Sequential(nn.Linear(8, 8), nn.Dropout(), layer(), nn.Linear(8, 8))

    assert_unchanged(check, model, lambda: (torch.randn(4, 8, device=DEVICE), labels()), 1)


def test_an_op_with_no_twin_is_found_at_the_next():
    verdict = refrain.capture(lambda x: differently(x.sin, x.cos)().exp()).check(torch.ones(3, device=DEVICE))
    assert verdict.op == "exp"
    assert "just before it" in str(verdict)


def test_a_difference_that_no_op_shows_is_found_in_the_outcome():
    x = torch.ones(3, device=DEVICE)
    total = torch.ones(3, device=DEVICE)
    assert refrain.capture(lambda x: (x, differently(1, 2))).check(x).op == "`result.1`"
    assert refrain.capture(lambda x: differently(x.sin, x.cos)()).check(x).op == "`result`"
    for writes in (True, False):
        step = refrain.capture(lambda x, writes: total.add_(x).dim() if differently(writes, not writes) else 1)
        assert step.check(x, writes).op == "`total`"
        assert total.tolist() == [1, 1, 1]


def test_bad_input_fails_in_refrain_before_pytorch_sees_it():
    trainer = Trainer(nn.Linear(8, 4))
    x = torch.randn(4, 8, device=DEVICE)
    before = trainer.state()
    with pytest.raises(refrain.LaunchError, match="nll_loss"):
        trainer.step.check(x, labels())
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)


def test_numpy_arrays_logs_and_draws_on_the_host(tmp_path):
    losses = []
    generator = numpy.random.default_rng(0)

    @refrain.capture
    def step(x, scale):
        total = (torch.from_numpy(x).to(DEVICE) * generator.beta(1, 1) * scale).sum()
        losses.append(total)
        return total.expand(2).cpu().numpy()

    x = numpy.ones(3, "float32")
    for scale in range(3):
        step(x, scale)
    before = generator.bit_generator.state, recordings(step)
    verdict = step.check(x, 5)
    assert verdict, str(verdict)
    step.profile(tmp_path / "profile.txt", x, 5)
    assert (len(losses), generator.bit_generator.state) == (3, before[0])
    step(x, 6)
    assert (len(losses), recordings(step)) == (4, before[1])
    assert not refrain.capture(lambda x: differently(x.sin, x.cos)().cpu().numpy()).check(torch.ones(2, device=DEVICE))
