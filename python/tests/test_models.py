"""Five steps of whole models, plainly and with only the decorator added."""

import numpy
import pytest
import torch
from architectures import ARCHITECTURES, without_dropout
from support import DEVICE, plain, recordings
from torch.utils._pytree import tree_map_only

import refrain


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def train(name, decorator, autocast=False):
    torch.manual_seed(0)
    numpy.random.seed(0)
    model, batch, loss_of = ARCHITECTURES[name]()
    without_dropout(model.to(DEVICE).train())
    optimizer = torch.optim.SGD(model.parameters(), 0.002, weight_decay=0.01)

    @decorator
    def step(*inputs):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(*tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses = torch.stack([step(*inputs) for inputs in [batch() for _ in range(5)]])
    gradients = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
    return step, losses, model.state_dict(), gradients


def distance(found, expected):
    assert found.keys() == expected.keys()
    error = sum((found[key].double() - expected[key].double()).square().sum() for key in expected)
    return (error / sum(each.double().square().sum() for each in expected.values())).sqrt().item()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_five_steps_match_plain_pytorch(name, tmp_path):
    _, losses, weights, gradients = train(name, plain)
    step, found_losses, found_weights, found_gradients = train(name, refrain.capture)
    torch.testing.assert_close(found_losses, losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(found_weights, weights, rtol=1e-4, atol=1e-5)
    assert distance(found_gradients, gradients) < 1e-3
    assert recordings(step) <= (5 if name == "wav2vec2" else 2)
    step.dump(tmp_path / "plan.txt")
    assert "PyTorch's" not in (tmp_path / "plan.txt").read_text()


@pytest.mark.parametrize("name", ["unet", "vit", "lstm", "bert", "llama", "t5"])
def test_autocast_is_as_close_to_full_precision_as_pytorchs(name, monkeypatch):
    # On a CPU with no instructions for bf16, PyTorch asks oneDNN for an LSTM that it does not have.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", torch.ops.mkldnn._is_mkldnn_bf16_supported())
    *_, exact = train(name, plain)
    *_, theirs = train(name, plain, autocast=True)
    *_, ours = train(name, refrain.capture, autocast=True)
    assert distance(ours, exact) < 2 * distance(theirs, exact)
