"""Random ops draw from the distributions of PyTorch's own, and follow its generators."""

import math

import pytest
import torch
from support import DEVICE
from torch import distributions
from torch.nn import functional

import refrain

COUNT = 40_000


def filled(value):
    return torch.full((COUNT,), float(value), device=DEVICE)


def slopes_by_gradient():
    x = filled(-1).requires_grad_()
    return torch.autograd.grad(functional.rrelu(x, 0.1, 0.4, training=True).sum(), x)[0]


DRAWS = {
    "uniform": lambda: filled(0).uniform_(-2, 3),
    "normal": lambda: torch.normal(filled(1), filled(2)),
    "log_normal": lambda: filled(0).log_normal_(0.5, 0.3),
    "exponential": lambda: filled(0).exponential_(3),
    "cauchy": lambda: filled(0).cauchy_(1, 2),
    "geometric": lambda: filled(0).long().geometric_(0.2),
    "bernoulli": lambda: filled(0.3).bernoulli(),
    "randint": lambda: torch.randint(-100, 100, (COUNT,), dtype=torch.int8, device=DEVICE),
    "random": lambda: filled(0).short().random_(),
    "trunc_normal": lambda: torch.nn.init.trunc_normal_(filled(0), a=-1, b=2),
    "multinomial": lambda: torch.multinomial(torch.arange(9.0, device=DEVICE), COUNT, replacement=True),
    "multinomial_once": lambda: torch.multinomial(torch.arange(9.0, device=DEVICE).expand(COUNT, 9), 3)[:, 2],
    "gumbel_softmax": lambda: functional.gumbel_softmax(torch.arange(3.0, device=DEVICE).expand(COUNT, 3))[:, 0],
    "rrelu": lambda: functional.rrelu(filled(-2), 0.1, 0.4, training=True),
    "rrelu_gradient": slopes_by_gradient,
    "alpha_dropout": lambda: functional.alpha_dropout(filled(1), 0.3, training=True).round(decimals=3),
    "beta": lambda: distributions.Beta(filled(0.2), filled(0.7)).sample(),
    "dirichlet": lambda: distributions.Dirichlet(torch.stack([filled(0.5), filled(2), filled(7)], 1)).sample()[:, 1],
    "student": lambda: distributions.StudentT(filled(3)).sample(),
    "negative_binomial": lambda: distributions.NegativeBinomial(filled(5), filled(0.7)).sample(),
    **{f"gamma_{a}": lambda a=a: distributions.Gamma(filled(a), 2).sample() for a in (0.05, 1, 2.5, 1000)},
    **{f"poisson_{rate}": lambda rate=rate: torch.poisson(filled(rate)) for rate in (0.1, 9.9, 10, 75, 1e6)},
    **{
        f"binomial_{count}_{p}": lambda count=count, p=p: torch.binomial(filled(count), filled(p))
        for count, p in ((3, 0.4), (19, 0.5), (21, 0.5), (1000, 0.005), (200, 0.9), (100_000, 0.3))
    },
}


def largest_gap(first, second):
    """The Kolmogorov-Smirnov distance between two samples."""
    first, second = (x.double().sort().values for x in (first, second))
    points = torch.cat([first, second])
    ranks = [torch.searchsorted(x, points, right=True) for x in (first, second)]
    return (ranks[0] - ranks[1]).abs().max().item() / COUNT


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_pytorchs_distribution_and_follow_the_seed(name):
    step = refrain.capture(lambda: DRAWS[name]())
    torch.manual_seed(0)
    first, second = step(), step()
    torch.manual_seed(0)
    assert torch.equal(step(), first) and not torch.equal(first, second)
    expected = DRAWS[name]()
    assert first.dtype == expected.dtype
    # Two samples of one distribution lie further apart once in a million times.
    assert largest_gap(first, expected) < math.sqrt(math.log(2e6) / COUNT)


def test_the_ends_of_the_parameters_give_certain_counts():
    def counts(zeros):
        return torch.poisson(zeros), torch.binomial(zeros + 50, zeros), torch.binomial(zeros + 50, zeros + 1)

    torch.testing.assert_close(refrain.capture(counts)(filled(0)), counts(filled(0)))


def test_a_16_bit_uniform_stays_below_its_bound():
    assert refrain.capture(lambda: filled(0).bfloat16().uniform_())().max() < 1


def test_a_negative_rate_fails_the_launch():
    with pytest.raises(refrain.LaunchError, match="Poisson"):
        refrain.capture(torch.poisson)(filled(-1))


def test_gradients_flow_through_a_gamma_draw():
    @refrain.capture
    def slope_of_mean(shape):
        return torch.autograd.grad(distributions.Gamma(shape, 2).rsample((COUNT,)).mean(0).sum(), shape)[0]

    torch.manual_seed(0)
    shapes = torch.tensor([0.5, 3.0], device=DEVICE, requires_grad=True)
    torch.testing.assert_close(slope_of_mean(shapes), torch.full_like(shapes, 0.5), atol=0.02, rtol=0)


def test_an_own_generator_is_followed_and_leaves_the_default_alone():
    generator = torch.Generator(DEVICE)
    step = refrain.capture(lambda: torch.poisson(filled(4), generator) + filled(0).cauchy_(generator=generator))
    draws = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        expected = torch.rand(3, device=DEVICE)
        torch.manual_seed(seed)
        generator.manual_seed(7)
        draws.append(step())
        assert torch.equal(torch.rand(3, device=DEVICE), expected)
    assert torch.equal(*draws)
