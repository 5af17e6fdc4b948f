"""The ways in which models hand their logits to a loss."""

import pytest
import torch
from support import DEVICE, run_both
from torch.nn import functional

import refrain

CLASSES = 9000


def shifted(logits, tokens):
    return functional.cross_entropy(logits.float()[:, :-1].reshape(-1, CLASSES), tokens[:, 1:].reshape(-1))


def transposed(logits, tokens):
    return functional.cross_entropy(logits.transpose(1, 2), tokens, ignore_index=3)


def shifted_and_transposed(logits, tokens):
    return transposed(logits[:, :-1], tokens[:, 1:])


@pytest.mark.parametrize("loss_of", [shifted, transposed, shifted_and_transposed])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 0.01)])
def test_one_kernel_reads_the_logits_by_rows(loss_of, autocast, tolerance, tmp_path):
    def loop(decorator):
        model = torch.nn.Sequential(torch.nn.Embedding(7, 8), torch.nn.Linear(8, CLASSES)).to(DEVICE)

        @decorator
        def step(tokens):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
                loss = loss_of(model(tokens), tokens)
            return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

        results = [step(torch.randint(7, (4, 60)).to(DEVICE)) for _ in range(2)]
        if decorator is refrain.capture:
            step.dump(tmp_path / "plan.txt")
        return results

    run_both(loop, rtol=tolerance, atol=tolerance)
    rows = 4 * (60 if loss_of is transposed else 59)
    plan = (tmp_path / "plan.txt").read_text()
    assert plan.count(f" row {rows} x {CLASSES}") == 1 and f" map {4 * 60 * CLASSES}" not in plan
