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


def by_baddbmm(q, k, v, tokens):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    slopes = torch.arange(LENGTH, device=DEVICE, dtype=q.dtype) / 8
    return torch.bmm(torch.baddbmm(slopes, q, k.mT, alpha=0.3).softmax(-1), v)


def with_channels_first(q, k, v, tokens):
    q, k, v = (x.flatten(0, 1).mT for x in (q, k, v))
    return torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q * 0.5, k * 0.5).softmax(-1), v)


def less_the_maximum(q, k, v, tokens):
    scores = q @ k.mT / 3
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def with_a_softmax_by_hand(q, k, v, tokens):
    scores = q @ k.mT / 3
    exponentials = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return exponentials / exponentials.sum(-1, keepdim=True) @ v


def with_a_tensor_as_its_scale(q, k, v, tokens):
    return (q @ k.mT / tokens[0].sum(0, keepdim=True).sqrt()).softmax(-1) @ v


def with_cleared_weights(q, k, v, tokens):
    hidden = tokens[:, None, None, :] * tokens[:, None, :, None] == 0
    return (q @ k.mT / 3).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v


def by_the_module_that_also_gives_weights(q, k, v, tokens):
    q, k, v = (x.permute(2, 0, 1, 3).flatten(2) for x in (q, k, v))
    identity = torch.eye(16, device=DEVICE)
    projections = identity.repeat(3, 1), None, None, None, False, 0.0, identity, None
    return torch.nn.functional.multi_head_attention_forward(q, k, v, 16, 2, *projections, True, tokens == 0)[0]


SPELLINGS = [
    by_a_buffer,
    by_a_large_number,
    by_a_bias,
    with_heads_in_the_batch,
    by_einsum,
    by_baddbmm,
    with_channels_first,
    less_the_maximum,
    with_a_softmax_by_hand,
    with_a_tensor_as_its_scale,
    with_cleared_weights,
    by_the_module_that_also_gives_weights,
]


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


@pytest.mark.parametrize("attention", SPELLINGS)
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


def test_dropout_as_a_gpu_has_it_is_fused_and_drops_the_same_weights(tmp_path):
    torch.manual_seed(0)
    q, k, v = (torch.randn(6, LENGTH, 8).to(DEVICE).requires_grad_() for _ in range(3))
    bias = torch.randn(LENGTH).to(DEVICE)

    @refrain.capture
    def step(keeps_weights):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            weights = torch.baddbmm(bias, q, k.mT, alpha=0.3).softmax(-1)
            mixed = torch.native_dropout(weights, 0.1, True)[0] @ v
        gradients = torch.autograd.grad(mixed.float().square().sum() / 2, (q, k, v))
        return gradients, weights.detach() if keeps_weights else None

    gradients = []
    for keeps_weights in (False, True):
        torch.manual_seed(0)
        gradients.append(step(keeps_weights)[0])
        step.dump(tmp_path / "plan.txt")
        assert ("attention dq dk dv" in (tmp_path / "plan.txt").read_text()) != keeps_weights
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.05)
