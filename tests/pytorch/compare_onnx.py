"""Exports models from PyTorch, and compares `refrain` on them with onnxruntime, on the device of REFRAIN_DEVICE.

    pip install torch onnx onnxscript onnxruntime safetensors huggingface_hub
    python tests/pytorch/compare_onnx.py target/release/refrain [--minilm]

For an MLP, a ResNet-18 and a transformer it compares the outputs, with and without the exporter's optimizer. It checks
that `refrain train` lowers the loss, that its first steps are PyTorch's, and that the weights load back. `--minilm`
also downloads all-MiniLM-L6-v2 and compares its outputs.

`--keep FOLDER` keeps the models with their inputs and onnxruntime's outputs.
"""

import argparse
import copy
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

# Relative to the largest element.
TOLERANCE = 1e-4


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    stem = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Block(before, after, after // before) for before, after in zip(widths, widths[1:], strict=False)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(50, 32)
        self.places = nn.Embedding(16, 32)
        layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True) for _ in range(2)]
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(32, 50)

    def forward(self, x: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        x = self.tokens(x) + self.places(torch.arange(x.shape[1]))
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def check(what: str, got: Tensor, want: Tensor) -> None:
    error = ((got - want).abs().max() / want.abs().max()).item()
    print(f"  {what}: relative error {error:.1e}")
    if got.shape != want.shape or not error <= TOLERANCE:
        raise SystemExit(f"{what}: off by more than {TOLERANCE}")


class Comparison:
    def __init__(self, program: str, folder: Path) -> None:
        self.program = Path(program).resolve()
        self.folder = folder

    def refrain(self, *args: object) -> str:
        command = [str(part) for part in (self.program, *args)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=self.folder).stdout

    def outputs(self, what: str, model: str, inputs: dict[str, Tensor]) -> None:
        session = onnxruntime.InferenceSession(self.folder / model)
        results = session.run(None, {name: values.numpy() for name, values in inputs.items()})
        want = {own.name: torch.tensor(values) for own, values in zip(session.get_outputs(), results, strict=True)}
        save_file(inputs, self.folder / f"{model}.in")
        save_file(want, self.folder / f"{model}.want")
        self.refrain("run", model, "--feed", f"{model}.in", "--out", f"{model}.got")
        for name, got in load_file(self.folder / f"{model}.got").items():
            check(what, got, want[name])

    def train(self, name: str, *flags: object) -> list[float]:
        data = ["--feed", f"x={name}-x.npy", "--labels", f"{name}-y.npy", "--save", f"{name}.safetensors"]
        return [
            json.loads(line)["loss"]
            for line in self.refrain("train", f"{name}.onnx", *data, "--json", *flags).splitlines()
        ]

    def model(self, name: str, model: nn.Module, x: Tensor, y: Tensor) -> None:
        print(name)
        # This gives batch norms statistics of their own.
        model(x)
        settings = {"input_names": ["x"], "verbose": False}
        torch.onnx.export(model.eval(), (x[:4],), self.folder / f"{name}-plain.onnx", **settings)
        self.outputs("outputs of the default export", f"{name}-plain.onnx", {"x": x[:4]})
        settings |= {"dynamic_shapes": ({0: "batch"},), "optimize": False}
        torch.onnx.export(model, (x[:4],), self.folder / f"{name}.onnx", **settings)
        self.outputs("outputs with an open batch", f"{name}.onnx", {"x": x[:7]})
        np.save(self.folder / f"{name}-x.npy", x.numpy())
        np.save(self.folder / f"{name}-y.npy", y.numpy())

        # With all rows in one batch, their order does not matter.
        losses = self.train(name, "--epochs", 2, "--batch", len(x), "--held-out", 0, "--optimizer", "sgd", "--lr", 1e-3)
        twin = copy.deepcopy(model).train()
        want = []
        sgd = torch.optim.SGD(twin.parameters(), lr=1e-3)
        for _ in losses:
            sgd.zero_grad()
            want.append(nn.functional.cross_entropy(twin(x).flatten(0, -2), y.flatten()))
            want[-1].backward()
            sgd.step()
        check("losses beside PyTorch's", torch.tensor(losses), torch.stack(want).detach())
        model.load_state_dict(load_file(self.folder / f"{name}.safetensors"))
        self.refrain(
            "run", f"{name}.onnx", "--feed", f"x={name}-x.npy", "--load", f"{name}.safetensors", "--out", "trained"
        )
        check("outputs of the trained weights", *load_file(self.folder / "trained").values(), model(x).detach())
        ours, theirs = (
            [own.flatten() for own in one.state_dict().values() if own.is_floating_point()] for one in (model, twin)
        )
        check("trained weights and statistics", torch.cat(ours), torch.cat(theirs))

        for export in (name, f"{name}-plain"):
            data = ["--feed", f"x={name}-x.npy", "--labels", f"{name}-y.npy", "--epochs", 4, "--lr", 3e-4, "--json"]
            first, *_, last = (
                json.loads(line)["loss"] for line in self.refrain("train", f"{export}.onnx", *data).splitlines()
            )
            print(f"  training {export}.onnx: loss {first:.4f}, then {last:.4f}")
            if not last < first:
                raise SystemExit("the loss did not fall")

    def minilm(self) -> None:
        from huggingface_hub import hf_hub_download

        print("all-MiniLM-L6-v2")
        (self.folder / "minilm.onnx").write_bytes(
            Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()
        )
        tokens = torch.randint(1000, 30000, (3, 24))
        mask = (torch.arange(24) < torch.tensor([[24], [17], [5]])).long()
        self.outputs(
            "outputs", "minilm.onnx", {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--minilm", action="store_true")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        compare = Comparison(args.program, args.keep or Path(scratch))
        compare.folder.mkdir(exist_ok=True)
        x = torch.randn(512, 20)
        mlp = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
        compare.model("mlp", mlp, x, x[:, :10].argmax(1))
        y = torch.arange(40) % 10
        compare.model("resnet18", resnet18(), torch.randn(40, 3, 64, 64) + torch.randn(10, 3, 1, 1)[y], y)
        x = torch.randint(50, (256, 12))
        compare.model("transformer", Transformer(), x, (x + 1) % 50)
        if args.minilm:
            compare.minilm()


if __name__ == "__main__":
    main()
