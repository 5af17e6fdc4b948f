#!/usr/bin/env python3
"""The training steps of benches/sizes.rs in PyTorch on a GPU. It prints one JSON line a case and mode.

`torch-best` is compiled, has fused AdamW, and is captured whole by hand. Its attention is FlexAttention, whose block
mask is made once and not at each step. `refrain` is the same function under `refrain.capture`.
"""

import argparse
import json
import sys
from collections.abc import Callable
from itertools import accumulate, count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from harness import Row, run_workers, time_steps, wait_for_turn
from torch_steps import capture_by_hand

sys.path.append(str(Path(__file__).resolve().parents[1] / "zoo"))

from handwritten import Llama  # noqa: E402

ROWS, LENGTH = 8, 1024
CASES = [
    "llama packed:torch-best",
    *(f"experts {routing}:{mode}" for routing in ("even", "skewed") for mode in ("torch-best", "refrain")),
]


class PackedLlama(Llama):
    def __init__(self) -> None:
        super().__init__()
        lengths = (64 + document * document * 7919 % 384 for document in count())
        rows = [[next(lengths) for _ in range(LENGTH // 64)] for _ in range(ROWS)]
        starts = torch.tensor([[0, *accumulate(row[:-1])] for row in rows]).unsqueeze(1)
        places = torch.arange(LENGTH).unsqueeze(1)
        first = torch.where(starts <= places, starts, 0).amax(2)
        self.positions = (places.T - first).cuda()
        first = first.cuda()
        self.tiles = create_block_mask(
            lambda row, head, query, key: (key <= query) & (key >= first[row, query]), ROWS, None, LENGTH, LENGTH
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed = flex_attention(q, k, v, block_mask=self.tiles, enable_gqa=True)
        assert isinstance(mixed, Tensor)
        return mixed

    def loss(self) -> Tensor:
        tokens = torch.randint(49152, (ROWS, LENGTH), device="cuda")
        labels = F.pad(torch.where(self.positions[:, 1:] > 0, tokens[:, 1:], -100), (0, 1), value=-100)
        cos, sin = (self.get_buffer(name)[self.positions].unsqueeze(1) for name in ("cos", "sin"))
        h = self.embed(tokens)
        for block in self.blocks:
            h = block(h, cos, sin, self.attend)
        return F.cross_entropy(F.linear(self.norm(h), self.embed.weight).flatten(0, 1), labels.flatten())


class Experts(nn.Module):
    """Eight, of which each token takes two. The input gets a gradient too."""

    def __init__(self, is_skewed: bool) -> None:
        super().__init__()
        shapes = (8, 1024), (8, 2048, 1024), (8, 2048, 1024), (8, 1024, 2048)
        self.router, self.gate, self.up, self.down = (nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes)
        self.x = (torch.randn(8192, 1024) + 16 * is_skewed * self.router[0].detach()).cuda().requires_grad_()
        self.target = torch.randn(8192, 1024, device="cuda")

    def loss(self) -> Tensor:
        probabilities = F.linear(self.x, self.router).float().softmax(-1)
        gates, chosen = probabilities.topk(2)
        ordered, order = chosen.flatten().sort(stable=True)
        counts = (ordered == torch.arange(8, device="cuda").unsqueeze(1)).sum(1)
        ends = counts.cumsum(0).int()

        def grouped(rows: Tensor, weights: Tensor) -> Tensor:
            return torch._grouped_mm(rows, weights.bfloat16().mT, ends)

        rows = self.x.bfloat16()[order // 2]
        results = grouped(F.silu(grouped(rows, self.gate)) * grouped(rows, self.up), self.down)
        y = (results[order.argsort()].view(8192, 2, -1) * (gates / gates.sum(1, keepdim=True)).unsqueeze(2)).sum(1)
        return F.mse_loss(y, self.target) + 0.01 * 8 * (counts / 16384 * probabilities.mean(0)).sum()


def measure(case: str, mode: str) -> Row:
    torch.manual_seed(0)
    model = (PackedLlama() if case == "llama packed" else Experts(case == "experts skewed")).cuda()
    is_peer = mode == "torch-best"
    rate = 1e-4 if isinstance(model, PackedLlama) else 1e-9
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=is_peer, capturable=is_peer)
    loss_of: Callable[[], Tensor] = torch.compile(model.loss) if is_peer else model.loss
    last = torch.zeros((), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        if isinstance(model, Experts):
            model.x.grad = None
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.backward()
        if isinstance(model, PackedLlama):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        last.copy_(loss.detach())

    replay: Callable[[], object]
    if is_peer:
        replay = capture_by_hand(step)
    else:
        import refrain

        import captured

        replay = decorated = refrain.capture(step)
        captured.call_until_replayed(decorated, decorated)

    def launch(_: int) -> None:
        replay()

    wait_for_turn()
    return time_steps(launch, last.item)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("starts", nargs="*", metavar="START", help=f"of some of: {', '.join(CASES)}")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(measure(*args.worker)))
    wanted = [case.split(":") for case in CASES if case.startswith(tuple(args.starts or [""]))]
    cases = [({"case": case, "mode": mode}, [sys.argv[0], "--worker", case, mode]) for case, mode in wanted]
    sys.exit(any([row.get("failed") for row in run_workers(cases, len(CASES))]))


if __name__ == "__main__":
    main()
