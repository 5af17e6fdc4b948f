"""`REFRAIN_MEMORY_BUDGET`, which a process reads once, and so has a process of its own here."""

import json
import os
import subprocess
import sys

PROGRAM = """
import os, sys, refrain, torch
torch.manual_seed(0)
device = os.environ.get("REFRAIN_DEVICE", "cpu")
layers = [part for _ in range(12) for part in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())

@refrain.capture
def step(x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()

print([step(torch.randn(2048, 64).to(device)).item() for _ in range(5)])
step.dump(sys.argv[1])
"""


def train(dump, **settings):
    command = [sys.executable, "-c", PROGRAM, dump]
    losses = subprocess.check_output(command, text=True, env=os.environ | settings)
    return losses, json.loads(dump.read_text())["summary"]


def test_a_step_recomputes_to_fit_and_keeps_its_bits(tmp_path):
    losses, plain = train(tmp_path / "plain.json")
    budget = plain["peak_live_bytes"] // 2 + 4 * plain["frame_bytes"]
    found, fitted = train(tmp_path / "fitted.json", REFRAIN_MEMORY_BUDGET=str(budget))
    assert found == losses
    assert "recomputation" not in plain and fitted["recomputation"]["launches"] > 0
