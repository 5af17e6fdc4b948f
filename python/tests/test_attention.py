"""Attention that a model spells out, which the compiler fuses together with PyTorch's own backward ops."""

import math

import pytest
import torch
from support import DEVICE, run_both

import refrain

LENGTH = 24


def by_a_buffer(q, k, v, tokens):
    scores = q @ k.mT * (1 / math.sqrt(8))
    return scores.masked_fill(tokens[:, None, None, :] == 0, -math.inf).softmax(-1) @ v


def by_a_large_number(q, k, v, tokens):
    mask = tokens[:, None, None, :] * tokens[:, None, :, None]
    return (q @ k.mT / 3).masked_fill(mask == 0, -1e9).softmax(-1) @ v


def by_a_bias(q, k, v, tokens):
    future = torch.full((LENGTH, LENGTH), torch.finfo(q.dtype).min, device=DEVICE).triu(1)
    return ((q * 0.3) @ k.mT + future).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def with_heads_in_the_batch(q, k, v, tokens):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)


def by_einsum(q, k, v, tokens):
    return torch.einsum("bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.3).softmax(-1), v)


def loop_over(attention, tokens, dump=None, autocast=False):
    def loop(decorator):
        qkv = torch.nn.Linear(16, 48, device=DEVICE)
        optimizer = torch.optim.SGD(qkv.parameters(), 0.5)

        @decorator
        def step(x, tokens):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
                q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in qkv(x).chunk(3, -1))
                mixed = attention(q, k, v, tokens).float()
            mixed.square().mean().backward()
            optimizer.step()
            return mixed.detach()

        results = [step(torch.randn(3, LENGTH, 16).to(DEVICE), tokens) for _ in range(4)]
        if dump and decorator is refrain.capture:
            step.dump(dump)
        return results, qkv.weight.grad

    return loop


def padded(*lengths):
    return (torch.arange(LENGTH) < torch.tensor(lengths)[:, None]).long().to(DEVICE)


@pytest.mark.parametrize("attention", [by_a_buffer, by_a_large_number, by_a_bias, with_heads_in_the_batch, by_einsum])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_it_is_fused_and_matches_pytorch(attention, autocast, tolerance, tmp_path):
    dump = tmp_path / "plan.txt"
    run_both(loop_over(attention, padded(24, 9, 1), dump, autocast), rtol=tolerance, atol=tolerance)
    # Without tensor cores, a GPU's matmuls are faster.
    if autocast or DEVICE.type == "cpu":
        assert "attention dq dk dv" in dump.read_text()


def test_a_query_that_sees_no_key_still_gives_nan():
    loop = loop_over(by_a_buffer, padded(24, 9, 0), autocast=True)
    results, gradient = run_both(loop, rtol=0.03, atol=0.03, equal_nan=True)
    assert results[0][2].isnan().all() and results[0][:2].isfinite().all() and gradient.isnan().any()
