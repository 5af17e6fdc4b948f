#!/usr/bin/env python3
"""Compares the greedy text of the example `smollm2` with that of `transformers`.

    python3 tests/pytorch/compare_smollm2.py target/release/examples/smollm2 [FOLDER]

With no folder, it makes a small model with random weights, whose tokens are letters.
"""

import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM

TOKENS = 40


def make_model(folder):
    torch.manual_seed(0)
    sizes = dict(hidden_size=192, intermediate_size=256, num_hidden_layers=3, num_attention_heads=6)
    config = LlamaConfig(vocab_size=52, num_key_value_heads=2, eos_token_id=0, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(string.ascii_letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))


def compare(example, folder, prompts):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for prompt in prompts:
        tokens = torch.tensor([tokenizer.encode(prompt).ids])
        tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=TOKENS, do_sample=False)
        *tokens, last = tokens[0].tolist()
        wanted = tokenizer.decode(tokens if last == model.config.eos_token_id else [*tokens, last])
        command = [example, folder, "--f32", "--temperature=0", f"--tokens={TOKENS}", f"--prompt={prompt}"]
        text, summary = subprocess.check_output(command, text=True)[1:].rsplit("\n\n", 1)
        print(json.dumps({"is_equal": text == wanted, "text": text, "summary": summary.strip()}))
        if text != wanted:
            sys.exit(f"transformers gives {wanted!r}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        compare(sys.argv[1], Path(sys.argv[2]), ["The capital of France is", "In  1984, naïve   12 cafés:\n\n  1."])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make_model(Path(scratch))
            compare(sys.argv[1], Path(scratch), ["Refrain", "Q", "packedSequences"])
