"""What each rank of `test_distributed.py` runs: `python ranks.py CASE RANK COUNT FILE`."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, recordings, run_both
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import refrain


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten())
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.shared = nn.Linear(12, 12)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = self.shared(self.frozen(self.image(x)))
        return checkpoint(self.shared, x.tanh(), use_reentrant=False)


def wrapped(module, **settings):
    model = DistributedDataParallel(module.to(DEVICE, torch.float64), **settings)
    torch.manual_seed(dist.get_rank())
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def trains_as_ddp():
    """Each rank changes the size of its batch at its own times, and so records on its own."""
    for settings in [{}, {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}, {"broadcast_buffers": False}]:

        def loop(decorator, settings=settings):
            net = Net().to(memory_format=torch.channels_last)
            model, optimizer = wrapped(net, find_unused_parameters=True, **settings)

            def train(x):
                with model.no_sync():
                    model(x[:2]).square().mean().backward()
                loss = model(x[2:]).square().mean()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                mean = loss.detach().clone()
                dist.all_reduce(mean)
                return mean / dist.get_world_size() if dist.get_rank() == 0 else loss.detach()

            step = decorator(train)
            # One step in between is plain.
            steps = [step, step, step, train, step, step]
            losses = [each(noise(5 + (call > dist.get_rank() + 1), 2, 4, 4)) for call, each in enumerate(steps)]
            return losses, model.state_dict()

        run_both(loop)


def shards_the_optimizers_state():
    for as_views in [False, True]:

        def loop(decorator, as_views=as_views):
            model, _ = wrapped(nn.Sequential(*(nn.Linear(size, size + 1) for size in range(3, 9))))
            weights = list(model.parameters())
            groups = [{"params": weights[:3], "lr": 0.1}, {"params": weights[3:]}]
            optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, None, as_views, lr=0.01, eps=1e-3)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

            @decorator
            def step(x):
                model(x).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()

            for _ in range(12):
                step(noise(4, 3))
                schedule.step()
            if decorator is refrain.capture:
                assert recordings(step) <= 4 and len(optimizer.optim.state) < 12
                with tempfile.TemporaryDirectory() as folder:
                    step.dump(Path(folder, "plan.json"))
                    nodes = json.loads(Path(folder, "plan.json").read_text())["nodes"]
                assert sum("broadcast" in node["kind"] for node in nodes) == dist.get_world_size()
            optimizer.consolidate_state_dict()
            return model.state_dict(), optimizer.state_dict()["state"] if dist.get_rank() == 0 else None

        run_both(loop)


def buckets_are_reduced_during_the_backward_pass():
    model, optimizer = wrapped(nn.Sequential(*(nn.Linear(200, 200) for _ in range(6))), bucket_cap_mb=0.5)
    step = refrain.capture(lambda x: (model(x).sin().sum().backward(), optimizer.step()))
    step(noise(8, 200))
    with tempfile.TemporaryDirectory() as folder:
        step.dump(Path(folder, "plan.json"))
        kinds = [node["kind"] for node in json.loads(Path(folder, "plan.json").read_text())["nodes"]]
    assert kinds.count("all_reduce") == 4 and kinds[kinds.index("all_reduce") :].count("matmul") >= 4, kinds


def plain_calls_may_come_before_and_after():
    class Heads(nn.ModuleList):
        def forward(self, x, head):
            return self[head](x)

    def loop(decorator):
        heads = Heads([nn.Linear(3, 2), nn.Linear(3, 2)])
        heads.register_buffer("levels", torch.full([3], dist.get_rank(), dtype=torch.int8))
        model, optimizer = wrapped(heads, find_unused_parameters=True)
        model.module.levels += dist.get_rank()
        forward, backward = model.forward, functools.partial(torch.autograd.backward)

        def train(x, head):
            backward(forward(x, head).square().mean())
            optimizer.step()
            optimizer.zero_grad()

        step = decorator(train)
        for each, head in [(step, 0), (step, 0), (train, 1), (step, 1), (train, 0)]:
            each(noise(2, 3), head)
        return model.state_dict()

    run_both(loop)


def a_reentrant_checkpoint_around_the_model():
    def loop(decorator):
        model, _ = wrapped(nn.Linear(3, 2))
        # No backward pass follows this.
        model(noise(2, 3))
        step = decorator(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True).square().mean().backward())
        for _ in range(3):
            step(noise(2, 3))
        return [weight.grad for weight in model.parameters()]

    run_both(loop)


def two_models_and_a_gradient_penalty():
    def loop(decorator):
        (maker, of_maker), (critic, of_critic) = wrapped(nn.Linear(3, 4)), wrapped(nn.Linear(4, 1))

        @decorator
        def step(z, real):
            score = critic(torch.cat([real.requires_grad_(), maker.module(z).detach()])).tanh()
            [slope] = torch.autograd.grad(score.sum(), real, create_graph=True)
            (score.mean() + slope.square().sum()).backward()
            of_critic.step()
            critic.module(maker(z)).mean().backward()
            of_maker.step()
            of_maker.zero_grad()
            of_critic.zero_grad()

        for _ in range(3):
            step(noise(5, 3), noise(5, 4))
        return maker.state_dict(), critic.state_dict()

    run_both(loop)


def collectives_equal_pytorchs():
    rank, count = dist.get_rank(), dist.get_world_size()

    def loop(decorator):
        torch.manual_seed(rank)

        @decorator
        def step(x):
            largest, tokens, reduced = x.t().contiguous(), torch.tensor(rank + 1, device=DEVICE), x * 2
            dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
            dist.all_reduce(tokens)
            dist.reduce(reduced, dst=count - 1)
            # On the other ranks these two have one operand, and the second is not used.
            sent = [x + number if rank == 0 else torch.zeros_like(x) for number in range(2)]
            for each in sent:
                dist.broadcast(each, src=0)
            signs = [torch.empty_like(x, dtype=torch.bool) for _ in range(count)]
            dist.all_gather(signs, x > 0)
            rows, part = x.new_empty(count * 2, 3), torch.empty_like(x)
            dist.all_gather_into_tensor(rows, input_tensor=x)
            dist.reduce_scatter_tensor(part, rows.sin() * rank)
            return largest, tokens, reduced if rank == count - 1 else x, sent[rank == 0], signs, rows, part

        return [step(noise(2, 3)) for _ in range(3)]

    run_both(loop)


def ranks_may_take_different_branches():
    def loop(decorator):
        model, optimizer = wrapped(nn.Linear(3, 3))

        @decorator
        def step(x):
            loss = model(x if x.sum() > 0 else x.cos()).square().mean()
            (loss if loss < 0.6 else loss.sqrt()).backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(12):
            step(noise(4, 3))
        assert decorator is not refrain.capture or 2 < recordings(step) < 7
        return model.state_dict()

    run_both(loop)


def a_failed_launch_changes_no_rank(has_branch=False):
    model, optimizer = wrapped(nn.Linear(3, 3))

    @refrain.capture
    def step(labels):
        loss = nn.functional.cross_entropy(model(noise(2, 3)), labels)
        (loss * 0 if has_branch and loss > 100 else loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step(torch.tensor([0, 2], device=DEVICE))
    before = model.module.weight.clone()
    with pytest.raises(refrain.LaunchError, match="index 3" if dist.get_rank() == 1 else "another rank"):
        step(torch.tensor([0, 3 * (dist.get_rank() == 1)], device=DEVICE))
        refrain.sync()
    assert torch.equal(model.module.weight, before)
    assert optimizer.state[model.module.weight]["step"] == 3


def a_failed_launch_with_a_branch_changes_no_rank():
    a_failed_launch_changes_no_rank(has_branch=True)


def ranks_that_train_different_parameters_are_told_so():
    class Either(nn.ModuleList):
        def forward(self, x):
            return self[dist.get_rank() % 2](x)

    model, optimizer = wrapped(Either([nn.Linear(3, 3), nn.Linear(3, 3)]), find_unused_parameters=True)
    with pytest.raises(refrain.LaunchError, match="another step"):
        refrain.capture(lambda x: (model(x).sum().backward(), optimizer.step()))(noise(2, 3))
    assert not optimizer.state and model.module[0].weight.grad is None


def a_rank_that_dies_fails_the_others():
    step = refrain.capture(lambda x: dist.all_reduce(x))
    x = noise(3)
    step(x)
    refrain.sync()
    if dist.get_rank() == 1:
        os._exit(0)
    before = x.clone()
    with pytest.raises(refrain.LaunchError, match="collective"):
        step(x)
        refrain.sync()
    assert torch.equal(x, before)


def refusals_name_their_cause_and_leave_ddp_usable():
    model, _ = wrapped(nn.Linear(3, 3))
    alone = dist.new_group([0])

    def branches(x):
        model(x).sum().backward()
        return x if model.module.bias.grad.sum() > 0 else -x

    for function, words in [
        (branches, "follows from a collective"),
        (lambda x: dist.barrier(), "barrier"),
        (lambda x: dist.all_reduce(x, dist.ReduceOp.PRODUCT), "SUM, AVG"),
        (lambda x: refrain.scan(lambda h, row: (h, dist.all_reduce(row)), None, x), "body of a scan"),
        *[(lambda x: dist.all_reduce(x, group=alone), "among all ranks")] * (dist.get_rank() == 0),
    ]:
        with pytest.raises(refrain.CaptureError, match=words):
            refrain.capture(function)(noise(2, 3))
    with pytest.raises(refrain.CaptureError, match="work alone"):
        refrain.capture(lambda x: dist.all_reduce(x)).check(noise(2, 3))
    branches(noise(2, 3))
    step = refrain.capture(lambda x: model(x).sum().backward())
    step(noise(2, 3))
    model.register_comm_hook(None, noop_hook)
    with pytest.raises(refrain.CaptureError, match="communication hook"):
        step(noise(2, 3))


if __name__ == "__main__":
    case, rank, count, path = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{path}", rank=int(rank), world_size=int(count))
    globals()[case]()
