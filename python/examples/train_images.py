"""Trains a pretrained ResNet-18 from a DataLoader. It needs timm, torchvision and scikit-learn.

With no `--data`, it learns scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

import argparse
import itertools
from pathlib import Path

import timm
import timm.data
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision import datasets, transforms

import refrain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with a subfolder of images for each class")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a name from timm")
    parser.add_argument("--side", type=int, default=64, help="pixels along each side of an image")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    if args.data:
        resized = transforms.Compose([transforms.Resize((args.side, args.side)), transforms.ToTensor()])
        data = datasets.ImageFolder(args.data, resized)
        classes = len(data.classes)
    else:
        pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
        images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, args.side, mode="bilinear")
        data = TensorDataset(images.expand(-1, 3, -1, -1), labels)
        classes = 10
    training, held_out = random_split(data, [0.9, 0.1])
    if len(training) < args.batch or len(held_out) == 0:
        parser.error(f"{len(data)} images are too few for batches of {args.batch}")
    loader = DataLoader(training, args.batch, shuffle=True, drop_last=True, num_workers=2, pin_memory=device == "cuda")

    model = timm.create_model(args.model, pretrained=True, num_classes=classes).to(device)
    config = timm.data.resolve_model_data_config(model)
    normalize = transforms.Normalize(config["mean"], config["std"])
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-3, total_steps=args.steps)

    @refrain.capture
    def train_step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(model(normalize(x.to(device))), y.to(device), label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    # The last batch is shorter, and gets a graph of its own.
    @refrain.capture
    @torch.no_grad()
    def count_correct(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(normalize(x.to(device)))
        return (logits.argmax(1) == y.to(device)).sum()

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (x, y) in enumerate(itertools.islice(batches, args.steps), 1):
        loss = train_step(x, y)
        scheduler.step()
        if step % 25 == 0 or step == args.steps:
            print(f"step {step}: loss {loss.item():.3f}")

    model.eval()
    correct = sum(count_correct(x, y).item() for x, y in DataLoader(held_out, args.batch))
    print(f"held-out accuracy: {correct / len(held_out):.1%} of {len(held_out)} images in {classes} classes")


if __name__ == "__main__":
    main()
