"""Compares the `gpt2` example with the `transformers` package, on the device that REFRAIN_DEVICE names.

    pip install torch transformers
    cargo build --release --example gpt2
    python tests/pytorch/compare_gpt2.py target/release/examples/gpt2 [FOLDER] [--precision bf16]

Without a folder, it makes a model of GPT-2's size with random weights. It compares the logits of one whole pass and
those from the cache, then the losses of a few steps on one sentence, and loads the saved result into `transformers`.
"""

import argparse
import math
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

SENTENCE = "It is the east, and Juliet is the sun. Arise, fair sun, and kill the envious moon, who is already sick."
STEPS = 4
RATE = 1e-5
# For the logits, relative in the 2-norm, and for the losses.
TOLERANCES = {"f32": 1e-4, "tf32": 5e-3, "bf16": 5e-2, "f16": 5e-2}


def check(what: str, got: torch.Tensor, want: torch.Tensor, tolerance: float) -> None:
    error = ((got - want).norm() / want.norm()).item()
    worst = (got - want).abs().max() / want.abs().max()
    print(f"{what}: relative error {error:.1e}, at most {worst:.1e} of the largest")
    if not error <= tolerance:
        raise SystemExit(f"{what} are off by more than {tolerance}")


def compare(program: str, folder: Path, precision: str, scratch: Path) -> None:
    def run(*flags: object) -> tuple[str, dict[str, torch.Tensor]]:
        common = [program, folder, "--precision", precision, "--prompt", SENTENCE, "--logits", scratch / "logits"]
        output = subprocess.run([str(part) for part in (*common, *flags)], check=True, stdout=subprocess.PIPE).stdout
        return output.decode(), load_file(scratch / "logits")

    def check_logits(when: str, model: GPT2LMHeadModel, found: dict[str, torch.Tensor]) -> None:
        want = model(found["tokens"][None]).logits[0].detach()
        for way in ("whole", "cached"):
            check(f"{way} logits {when}", found[way], want, TOLERANCES[precision])

    model = GPT2LMHeadModel.from_pretrained(folder).eval()
    (output, found) = run("--tokens", 40, "--temperature", 0)
    check_logits("as loaded", model, found)

    sentence = found["tokens"][None, : len(found["tokens"]) - int(re.findall(r"(\d+) new tokens", output)[0])]
    (scratch / "text").write_text(SENTENCE)
    sizes = ["--steps", STEPS, "--batch", 1, "--context", sentence.numel() - 1, "--lr", RATE, "--tokens", 0]
    output, found = run("--text", scratch / "text", "--save", scratch / "tuned", *sizes)
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    losses = []
    for step in range(STEPS):
        adamw.param_groups[0]["lr"] = RATE * (0.55 + 0.45 * math.cos(math.pi * step / STEPS))
        adamw.zero_grad()
        losses.append(model(sentence, labels=sentence).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
    printed = torch.tensor([float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.MULTILINE)])
    shown = [round(loss, 4) for loss in printed.tolist()]
    check(f"losses {shown}", printed, torch.stack(losses).detach(), TOLERANCES[precision])
    check_logits("as saved", GPT2LMHeadModel.from_pretrained(scratch / "tuned").eval(), found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--precision", choices=TOLERANCES, default="f32")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if not args.folder:
            torch.manual_seed(0)
            GPT2LMHeadModel(GPT2Config()).save_pretrained(Path(name, "random"))
        compare(args.program, args.folder or Path(name, "random"), args.precision, Path(name))


if __name__ == "__main__":
    main()
