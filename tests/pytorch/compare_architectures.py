"""Exports small copies of common architectures as the manual says, and compares one SGD step of each with PyTorch's.

    pip install torch torchvision timm transformers onnx onnxscript safetensors
    python tests/pytorch/compare_architectures.py target/release/refrain [NAME..] [--keep FOLDER]

A model that draws random numbers only has to lower its loss. `--keep` keeps the exports and PyTorch's results, and uses
those that the folder already has.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from architectures import ARCHITECTURES, BATCH, RANDOM
from safetensors.torch import load_file, save_file
from torch import nn

# Relative to the loss, and to the largest change of a tensor.
TOLERANCE = 1e-3
# The floor for that change, as a share of the largest in the model. A bias in front of a norm moves only by rounding.
FLOOR = 1e-2


def export(name: str, folder: Path) -> None:
    """Writes the model, a batch, and the weights before and after PyTorch's step."""
    torch.manual_seed(0)
    model, inputs = (ARCHITECTURES | RANDOM)[name]()
    model.train(name in RANDOM)
    with torch.no_grad():
        # Layers that start at zero would hide the gradients of all before them.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 20
    names = [f"x{place}" for place in range(len(inputs))]
    shapes = torch.export.ShapesCollection()
    shapes[inputs[0]] = {0: torch.export.Dim.AUTO}
    settings = {"input_names": names, "dynamic_shapes": shapes.dynamic_shapes(model, inputs), "verbose": False}
    torch.onnx.export(model, inputs, folder / "model.onnx", optimize=False, **settings)
    for own, values in zip(names, inputs, strict=True):
        np.save(folder / f"{own}.npy", values.numpy())

    before = {key: values.clone() for key, values in model.state_dict().items()}
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train()
    output = model(*inputs)
    labels = torch.randn(output.shape)
    np.save(folder / "labels.npy", labels.numpy())
    loss = nn.functional.mse_loss(output, labels)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    after = {key: values.clone() for key, values in model.state_dict().items()}
    save_file(before, folder / "before.safetensors")
    save_file(after | {"loss": loss.detach()}, folder / "after.safetensors")


def train(program: Path, folder: Path, flags: str) -> list[float]:
    command = [str(program), "train", "model.onnx", "--labels", "labels.npy", "--save", "got.safetensors", "--json"]
    command += [f"--feed={path.stem}={path.name}" for path in folder.glob("x*.npy")]
    command += f"--batch {BATCH} --held-out 0 {flags}".split()
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if result.returncode:
        raise ValueError(result.stderr.strip())
    return [json.loads(line)["loss"] for line in result.stdout.splitlines()]


def compare(program: Path, folder: Path) -> str:
    (loss,) = train(program, folder, "--epochs 1 --optimizer sgd --lr 1")
    before, after, got = (load_file(folder / f"{own}.safetensors") for own in ("before", "after", "got"))
    errors = {"the loss": abs(loss / after.pop("loss").item() - 1)}
    changes = {key: (after[key] - own).abs().max().item() for key, own in before.items() if own.is_floating_point()}
    floor = FLOOR * max(changes.values())
    for key, change in changes.items():
        # A tied weight may be saved under another of its names.
        tied = (got[other] for other in got.keys() & after.keys() if after[other].equal(after[key]))
        values = got[key] if key in got else next(tied, before[key])
        errors[key] = (values - after[key]).abs().max().item() / max(change, floor)
    if wrong := {key: error for key, error in errors.items() if not error <= TOLERANCE}:
        raise ValueError(f"relative errors {wrong}")
    return f"relative error {max(errors.values()):.1e}"


def learn(program: Path, folder: Path) -> str:
    losses = train(program, folder, "--epochs 100 --lr 0.01")
    first, last = np.mean(losses[:5]), np.mean(losses[-5:])
    if not last < 0.95 * first:
        raise ValueError(f"the loss went from {first:.3f} to {last:.3f}")
    return f"loss {first:.3f}, then {last:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES | RANDOM))
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names:
            folder = (args.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            try:
                if not (folder / "after.safetensors").exists():
                    export(name, folder)
                print(f"{name}: {(learn if name in RANDOM else compare)(args.program.resolve(), folder)}", flush=True)
            except Exception as error:
                print(f"{name}: FAILED: {error}", flush=True)
                failed.append(name)
    if failed:
        raise SystemExit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
