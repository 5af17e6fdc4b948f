"""Small models and batches, and a decorator for tests that run one loop both plainly and captured."""

import copy
import functools
import inspect
import random
from unittest import mock

import numpy
import torch
from support import DEVICE, recordings, run_both
from torch import nn
from torch.nn import functional

import refrain


def beside_plain(most_recordings=3, rtol=1e-4, atol=1e-5):
    """The test gets `capture`, or a decorator that does nothing, and returns what has to be equal in both runs.

    No step may be recorded more often than `most_recordings`, so that the other calls are replays.
    """

    def decorate(loop):
        @functools.wraps(loop)
        def test(**kwargs):
            def seeded(capture):
                random.seed(0)
                numpy.random.seed(0)
                return loop(capture, **kwargs)

            with mock.patch.object(refrain.Step, "_record", autospec=True, side_effect=refrain.Step._record) as record:
                found = run_both(seeded, rtol=rtol, atol=atol, equal_nan=True)
            assert found is not None
            assert 0 < max(recordings(call.args[0]) for call in record.call_args_list) <= most_recordings

        test.__signature__ = inspect.Signature(list(inspect.signature(loop).parameters.values())[1:])
        return test

    return decorate


def randn(*shape):
    """The same numbers on every device."""
    return torch.randn(shape).to(DEVICE)


def mlp(*middle, sizes=(4, 8, 3)):
    return nn.Sequential(nn.Linear(*sizes[:2]), *middle, nn.Tanh(), nn.Linear(*sizes[1:])).to(DEVICE)


def batch(size=6):
    return randn(size, 4), torch.randint(3, (size,)).to(DEVICE)


def batches(count=6):
    return [batch() for _ in range(count)]


def training(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def state(model, *optimizers):
    """Copies of the weights, the gradients and the optimizers' tensors."""
    tensors = dict(model.state_dict())
    tensors |= {f"{name}.grad": each.grad for name, each in model.named_parameters() if each.grad is not None}
    for number, optimizer in enumerate(optimizers):
        for key, values in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}.{key}.{name}": value for name, value in values.items()}
    return copy.deepcopy(tensors)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def line_of(function, text):
    """The pattern of the place, in a message, of the line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(number for number, line in enumerate(lines) if text in line)
    return rf"{function.__module__}\.py:{number}\b"
