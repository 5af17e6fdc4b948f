#!/usr/bin/env python3
"""Exports a workload for `cargo bench --bench onnx`: NAME.onnx, which gives the loss, and NAME.safetensors."""

import argparse
from pathlib import Path

import safetensors.torch
import torch

from catalog import ZOO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=ZOO)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    model, batch = ZOO[args.workload]()
    named = {f"input{number:02}": tensor for number, tensor in enumerate(batch)}
    # The exporter keeps dropout only in training mode, and cannot export a batch norm there.
    model.train(not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()))
    path = args.folder / args.workload
    torch.onnx.export(model, batch, f"{path}.onnx", input_names=list(named), optimize=False, verbose=False)
    safetensors.torch.save_file(named, f"{path}.safetensors")


if __name__ == "__main__":
    main()
