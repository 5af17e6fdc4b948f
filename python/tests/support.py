"""What the tests share: the device, and running one loop both plainly and captured."""

import os

import torch
from torch.utils._pytree import tree_map

import refrain

DEVICE = torch.device(os.environ.get("REFRAIN_DEVICE", "cpu"))


def plain(function=None, **_):
    """Stands in for `refrain.capture`."""
    return plain if function is None else function


def run_both(loop, **tolerances):
    """Runs `loop(decorator)` plainly and captured from one seed, and compares what it returns."""
    results = []
    for decorator in (plain, refrain.capture):
        torch.manual_seed(0)
        results.append(tree_map(lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else x, loop(decorator)))
    refrain.sync()
    expected, found = results
    torch.testing.assert_close(found, expected, **tolerances)
    return found


def recordings(step):
    return step._recordings
