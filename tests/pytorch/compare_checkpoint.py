"""Loads a Hugging Face language model's sharded checkpoint into its ONNX export, and compares the logits.

    pip install torch transformers onnx onnxscript
    cargo build --release
    python tests/pytorch/compare_checkpoint.py target/release/refrain [HuggingFaceTB/SmolLM2-135M]

The export has random weights, so the logits match only if the load replaces them. The checkpoint is in bf16, in several
shards, and holds one name of each tied weight.

The bound is on the relative 2-norm, as in compare_gpt2.py. The largest absolute error of each token is printed too. At
SmolLM2's first token, `transformers` in f32 is itself 1.3e-4 away from its result in f64.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

TOKENS = [[504, 3575, 282, 4649, 314, 7042, 30, 198]]
SHARD_SIZE = "75MB"
TOLERANCE = 1e-4


class Logits(torch.nn.Module):
    """A language model's logits alone. Its parameters keep their names."""

    def __init__(self, whole: torch.nn.Module) -> None:
        super().__init__()
        self.model = whole.model
        self.lm_head = whole.lm_head

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.lm_head(self.model(tokens, use_cache=False).last_hidden_state)


def compare(program: Path, name: str, scratch: Path) -> None:
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).save_pretrained(
        scratch / "shards", max_shard_size=SHARD_SIZE
    )
    model = AutoModelForCausalLM.from_pretrained(scratch / "shards", dtype=torch.float32).eval()
    tokens = torch.tensor(TOKENS)
    with torch.no_grad():
        want = model(tokens).logits
        for parameter in model.parameters():
            parameter.normal_(0, 0.02)
    names = {"input_names": ["tokens"], "output_names": ["logits"]}
    torch.onnx.export(Logits(model).eval(), (tokens,), scratch / "model.onnx", optimize=False, **names)
    save_file({"tokens": tokens}, scratch / "tokens")

    run = [program.resolve(), "run", "model.onnx", "--feed", "tokens", "--load", "shards", "--out", "logits"]
    subprocess.run(run, cwd=scratch, check=True)
    difference = load_file(scratch / "logits")["logits"] - want
    error = (difference.norm() / want.norm()).item()
    errors = difference.abs().amax(-1)[0].tolist()
    shards = len(list((scratch / "shards").glob("*.safetensors")))
    print(f"{shards} shards: the logits differ by a relative {error:.1e}, and the largest is {want.abs().max():.1f}")
    print("absolute, by token:", " ".join(f"{each:.1e}" for each in errors))
    if not error <= TOLERANCE:
        raise SystemExit(f"the logits are off by more than {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.program, arguments.model, Path(scratch))


if __name__ == "__main__":
    main()
