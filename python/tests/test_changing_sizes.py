"""transformers' packed batches, grouped experts and static cache, none of which needs a new recording."""

import pytest
import torch
from support import DEVICE, recordings, run_both

import refrain

hf = pytest.importorskip("transformers")

SIZES = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, initializer_range=0.2)
# The first call finds no gradients, so it has a recording of its own.
FOR_TRAINING = 2


def plan_of(step, tmp_path):
    step.dump(tmp_path / "plan.txt")
    return (tmp_path / "plan.txt").read_text()


def training(model, decorator):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @decorator
    def step(tokens, positions=None):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, position_ids=positions, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def test_positions_that_restart_become_spans(tmp_path):
    def loop(decorator):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).to(DEVICE)
        step = training(model, decorator)
        losses = []
        for lengths in [(100, 60), (1, 159), (40, 41, 79), (130, 2, 28), (80, 80)]:
            positions = torch.cat([torch.arange(length) for length in lengths]).unsqueeze(0)
            losses.append(step(torch.randint(50, (1, 160)).to(DEVICE), positions.to(DEVICE)))
        if decorator is refrain.capture:
            assert recordings(step) == FOR_TRAINING and "spans" in plan_of(step, tmp_path)
        return losses, dict(model.named_parameters())

    run_both(loop, rtol=1e-4, atol=1e-4)


def test_grouped_experts_become_grouped_matmuls(tmp_path):
    def loop(decorator):
        config = hf.MixtralConfig(**SIZES, num_local_experts=4, experts_implementation="grouped_mm")
        model = hf.MixtralForCausalLM(config).to(DEVICE)
        step = training(model, decorator)
        losses = [step(torch.randint(2 + 10 * number, (2, 12)).to(DEVICE)) for number in range(5)]
        if decorator is refrain.capture:
            plan = plan_of(step, tmp_path)
            assert recordings(step) == FOR_TRAINING and "grouped_matmul_dw" in plan and "custom" not in plan
        return losses, dict(model.named_parameters())

    run_both(loop, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shapes", [((24, 8), (3, 8, 16)), ((3, 16, 8), (8, 24)), ((8, 24), (24, 16))])
def test_each_form_of_grouped_mm(shapes):
    def loop(decorator):
        @decorator
        def step(left, right, ends):
            return torch._grouped_mm(left, right, ends)

        operands = [torch.randn(shape).to(DEVICE) for shape in shapes]
        all_ends = torch.tensor([[8, 16, 24], [0, 8, 24], [16, 16, 24]], dtype=torch.int32, device=DEVICE)
        return [step(*operands, ends) for ends in all_ends]

    run_both(loop)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_greedy_tokens_through_a_static_cache_are_those_of_generate(attention, tmp_path):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SIZES, eos_token_id=None, attn_implementation=attention)
    model = hf.LlamaForCausalLM(config).to(DEVICE).eval()
    prompt = torch.randint(3, 50, (2, 5)).to(DEVICE)
    expected = model.generate(prompt, max_new_tokens=12, do_sample=False)
    capacity = 2000
    cache = hf.StaticCache(config, max_cache_len=capacity)

    @torch.no_grad()
    def next_token(tokens):
        return model(input_ids=tokens, past_key_values=cache).logits[:, -1:].argmax(-1)

    step = refrain.capture(next_token)
    tokens = [prompt, next_token(prompt)]
    for _ in range(11):
        tokens.append(step(tokens[-1]))
    assert torch.equal(torch.cat(tokens, 1), expected) and recordings(step) == 1
    if attention == "sdpa":
        plan = plan_of(step, tmp_path)
        assert plan.count(" cached_attention f32") == 2 and f"{2 * 2 * capacity * 8} elements" not in plan


@pytest.mark.parametrize("rows", [[-1], [0, -2]])
def test_index_fill_counts_from_the_end_though_index_copy_does_not(rows):
    def loop(decorator):
        step = decorator(lambda x, rows: (x.index_fill(0, rows, 7), x.clone().index_fill_(-1, rows, x[1, 1])))
        return step(torch.randn(4, 3).to(DEVICE), torch.tensor(rows, device=DEVICE))

    run_both(loop)
