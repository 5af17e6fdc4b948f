"""Records resizing, sampling, padding, pools and convolutions over three axes, for tests/api/images.rs.

python tests/pytorch/images.py
"""

from functools import partial

import torch
from recording import Case, record
from torch import Tensor
from torch.nn import functional as F


def grid(*shape: int) -> Tensor:
    """Points inside the image, and up to several reflections away."""
    return torch.randn(shape) * torch.randn(shape).exp().clamp(max=3)


def main() -> None:
    torch.manual_seed(0)
    line = torch.randn(2, 1, 23)
    image = torch.randn(2, 2, 4, 5)
    tall = torch.randn(1, 1, 13, 7)
    volume = torch.randn(1, 2, 5, 3, 4)
    ties = torch.randint(3, (1, 1, 5, 4, 5)).float()
    resize = partial(partial, F.interpolate)
    cases: dict[str, Case] = {
        "linear": (resize(size=9, mode="linear"), line),
        "bilinear": (resize(size=(8, 10), mode="bilinear"), image),
        "bilinear_corners": (resize(size=(7, 3), mode="bilinear", align_corners=True), image),
        "bilinear_to_one": (resize(size=1, mode="bilinear", align_corners=True), image),
        "bilinear_many_times": (resize(size=(2, 41), mode="bilinear"), image),
        "bilinear_factors": (resize(scale_factor=(1.7, 0.7), mode="bilinear"), image),
        "bilinear_antialias": (resize(size=(3, 9), mode="bilinear", antialias=True), tall),
        "bicubic": (resize(size=(9, 4), mode="bicubic"), image),
        "bicubic_corners": (resize(size=6, mode="bicubic", align_corners=True), image),
        "bicubic_antialias": (resize(scale_factor=0.4, mode="bicubic", antialias=True), tall),
        "trilinear": (resize(size=(3, 5, 6), mode="trilinear"), volume),
        "nearest_factors": (resize(scale_factor=(2.6, 0.7), mode="nearest"), image),
        "nearest_exact": (resize(size=(5, 10), mode="nearest-exact"), tall),
        "affine_grid": (lambda theta: F.affine_grid(theta, [2, 1, 3, 4], False), torch.randn(2, 2, 3)),
        "affine_grid_3d": (lambda theta: F.affine_grid(theta, [2, 1, 2, 3, 4], True), torch.randn(2, 3, 4)),
        "reflect": (lambda x: F.pad(x, (4, 3, 0, 2), "reflect"), image),
        "replicate": (lambda x: F.pad(x, (7, 1, 0, 2), "replicate"), image),
        "circular": (lambda x: F.pad(x, (5, 3, 1, 0), "circular"), image),
        "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), torch.randn(2, 8, 2, 3)),
        "pixel_unshuffle": (lambda x: F.pixel_unshuffle(x, 3), torch.randn(2, 3, 6)),
        "adaptive_avg_1d": (lambda x: F.adaptive_avg_pool1d(x, 5), line),
        "adaptive_avg_2d": (lambda x: F.adaptive_avg_pool2d(x, (2, 7)), image),
        "adaptive_avg_3d": (lambda x: F.adaptive_avg_pool3d(x, (3, 2, 2)), volume),
        "adaptive_avg_global": (lambda x: F.adaptive_avg_pool2d(x, 1), image),
        "adaptive_max_1d": (lambda x: F.adaptive_max_pool1d(x, 30), line),
        "adaptive_max_2d": (lambda x: F.adaptive_max_pool2d(x, (5, 3)), tall),
        "adaptive_max_3d": (lambda x: F.adaptive_max_pool3d(x, (3, 2, 2)), ties),
        "adaptive_max_global": (lambda x: F.adaptive_max_pool3d(x, 1), ties),
        "max_pool3d": (lambda x: F.max_pool3d(x, 3, 2, 1), ties),
        "max_pool3d_layer": (lambda x: F.max_pool3d(x, 2, (2, 2, 3), 0, (2, 1, 1), ceil_mode=True), volume),
        "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), volume),
        "avg_pool3d_layer": (lambda x: F.avg_pool3d(x, 3, 2, 1, True, False), volume),
        "avg_pool_divisor": (lambda x: F.avg_pool2d(x, 3, 2, 1, divisor_override=5), image),
        "conv3d": (lambda x, w: F.conv3d(x, w, None, 1, 1), volume, torch.randn(3, 2, 3, 3, 2)),
        "conv3d_groups": (
            lambda x, w: F.conv3d(x, w, None, (2, 1, 2), (3, 0, 1), (2, 1, 1), 2),
            torch.randn(2, 4, 5, 2, 3),
            torch.randn(2, 2, 3, 2, 2),
        ),
        "conv_transpose3d": (lambda x, w: F.conv_transpose3d(x, w, None, 2), volume[0], torch.randn(2, 1, 2, 2, 2)),
        "conv_transpose3d_groups": (
            lambda x, w: F.conv_transpose3d(x, w, None, (2, 1, 2), (1, 0, 1), (2, 0, 1), 2, (3, 1, 1)),
            torch.randn(2, 4, 3, 2, 2),
            torch.randn(4, 2, 3, 1, 2),
        ),
    }
    for mode in ("bilinear", "nearest", "bicubic"):
        for padding in ("zeros", "border", "reflection"):
            # Each mode and each padding meets both alignments.
            corners = (mode == "bicubic") != (padding == "border")
            sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
            cases[f"sample_{mode}_{padding}"] = (sample, image, grid(2, 3, 4, 2))
    cases["sample_volume"] = (partial(F.grid_sample, align_corners=True), volume, grid(1, 2, 3, 4, 3) / 2)
    record(__file__, cases)


if __name__ == "__main__":
    main()
