"""Samplers, and the gradients of samples, against what is known of their distributions."""

import math

import numpy as np
import pytest
from scipy import special, stats

import stridewise as torch
from stridewise import distributions as D
from tests.distributions.families import ALL, World

COUNT = 4000
LEVEL = 1e-4  # Of each statistical test. The seeds are fixed.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_mean(draws, expected):
    """Within five standard errors."""
    draws, expected = draws.detach().double(), torch.as_tensor(expected).detach()
    assert ((draws.mean(0) - expected).abs() <= 5 * draws.std(0) / len(draws) ** 0.5 + 1e-9).all()


def moments(distribution):
    try:
        mean, variance = distribution.mean, distribution.variance
    except NotImplementedError:
        return None
    is_usual = variance.isfinite().all() and not isinstance(distribution, D.VonMises)
    return (mean, variance) if is_usual else None


@pytest.mark.parametrize("source", ALL)
def test_samples_fit_the_density(source):
    world = World()
    distribution = world(source)
    draws = distribution.sample((COUNT,))
    assert distribution.support.check(draws).all()
    if known := moments(distribution):
        assert_mean(draws, known[0])
        assert_mean((draws - known[0]).square(), known[1])
    # The score has mean zero, unless the support moves with the parameters.
    if not any(name in source for name in ("Uniform", "Pareto", "Tanh")):
        scores = [
            np.concatenate([*map(np.ravel, world.gradients(world(source).log_prob(part).mean()))])
            for part in draws.chunk(16)
            for world in [World()]
        ]
        assert_mean(torch.tensor(np.array(scores)), 0.0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("source", "reference"),
    [
        ("Beta(given(0.3), 0.6)", stats.beta(0.3, 0.6)),
        ("Beta(given(200), 3)", stats.beta(200, 3)),
        ("Cauchy(given(1), 2)", stats.cauchy(1, 2)),
        ("ContinuousBernoulli(logits=given(-200))", stats.expon(0, 1 / 200)),
        ("ContinuousBernoulli(given(0.5))", stats.uniform()),
        ("FisherSnedecor(given(1), 2)", stats.f(1, 2)),
        ("Gamma(given(0.1), 2)", stats.gamma(0.1, 0, 0.5)),
        ("Gamma(given(1e6), 1)", stats.gamma(1e6)),
        ("GeneralizedPareto(given(1), 2, 0.9)", stats.genpareto(0.9, 1, 2)),
        ("Gumbel(given(1), 2)", stats.gumbel_r(1, 2)),
        ("HalfCauchy(given(2))", stats.halfcauchy(0, 2)),
        ("Laplace(given(1), 2)", stats.laplace(1, 2)),
        ("Pareto(given(2), 0.7)", stats.pareto(0.7, 0, 2)),
        ("StudentT(given(0.7))", stats.t(0.7)),
        ("VonMises(given(0), 1e-9)", stats.uniform(-math.pi, math.tau)),
        ("VonMises(given(0), 1.5)", stats.vonmises(1.5)),
        ("VonMises(given(0), 1e9)", stats.norm(0, 1e9**-0.5)),
        ("Binomial(10**6, given(0.3))", stats.norm(3e5, 21e4**0.5)),
        ("Poisson(given(1e6))", stats.norm(1e6, 1e3)),
    ],
)
def test_kolmogorov_smirnov(source, reference, dtype):
    draws = World(dtype=dtype)(source).sample((COUNT,))
    assert stats.kstest(draws.numpy(), reference.cdf).pvalue > LEVEL


@pytest.mark.parametrize("source", [s for s in ALL if World()(s).has_enumerate_support])
def test_frequencies(source):
    distribution = World()(source)
    values, draws = distribution.enumerate_support(), distribution.sample((COUNT, 1))
    hits = (draws == values).reshape(COUNT, len(values), *distribution.batch_shape, -1).all(-1)
    chances = distribution.log_prob(values).exp()
    assert ((hits.sum(0) - COUNT * chances).abs() <= 5 * (COUNT * chances).sqrt() + 2).all()


def test_what_is_impossible_is_never_drawn():
    ends = torch.tensor([0.0, 1.0])
    assert (D.Bernoulli(ends).sample((COUNT,)) == ends).all()
    assert (D.Binomial(9, ends).sample((COUNT,)) == 9 * ends).all()
    for nothing in (D.Binomial(0, 0.5), D.Geometric(1.0), D.NegativeBinomial(0, 0.5), D.Poisson(0)):
        assert not nothing.sample((COUNT,)).any()
    masked = D.Categorical(logits=torch.tensor([-math.inf, 0, -math.inf, 0, -math.inf]))
    assert set(masked.sample((COUNT,)).tolist()) == {1, 3}
    assert set(masked.expand((COUNT,)).sample().tolist()) == {1, 3}


def test_tiny_concentrations_pick_a_corner():
    concentration = torch.tensor([1e-6, 3e-6], requires_grad=True)
    draws = D.Dirichlet(concentration).rsample((COUNT,))
    assert_mean(draws, [0.25, 0.75])
    assert (draws.amax(-1) > 0.99).float().mean() > 0.99
    assert D.Beta(*concentration).log_prob(draws[:, 0]).isfinite().all()
    assert torch.autograd.grad(draws[:, 0].sum(), concentration)[0].isfinite().all()


def test_lkj_correlations_have_their_beta_distribution():
    factors = D.LKJCholesky(4, 1.5).sample((COUNT,))
    for row, column in zip(*np.tril_indices(4, -1)):
        correlations = (factors @ factors.mT)[:, row, column]
        assert stats.kstest(correlations.numpy(), stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > LEVEL


def test_a_mixture_with_shared_weights_chooses_for_each_member():
    components = D.Normal(torch.tensor([-9.0, 9.0]).expand(COUNT, 2), 1)
    draws = D.MixtureSameFamily(D.Categorical(torch.ones(2)), components).sample()
    assert_mean(draws, 0.0)


REPARAMETERISED = [s for s in ALL if World()(s).has_rsample and moments(World()(s))]


@pytest.mark.parametrize("source", REPARAMETERISED)
def test_pathwise_gradients_are_those_of_the_moments(source):
    def gradient(statistic):
        world = World()
        return np.concatenate([*map(np.ravel, world.gradients(statistic(world(source))))])

    def sampled(distribution):
        draws = distribution.rsample((100,))
        return (draws if "Straight" in source else draws + draws.square()).mean(0)

    def exact(d):
        return d.mean if "Straight" in source else d.mean + d.variance + d.mean.square()

    assert_mean(torch.tensor(np.array([gradient(sampled) for _ in range(16)])), gradient(exact))


@pytest.mark.parametrize("shape", [0.01, 0.3, 1, 7, 1e4])
def test_a_gamma_draw_keeps_its_level(shape):
    """That is implicit reparameterisation: the total derivative of `cdf(x, shape)` is zero."""
    shapes = torch.full((50,), shape, dtype=torch.float64, requires_grad=True)
    draws = D.Gamma(shapes, 1).rsample()
    (slopes,) = torch.autograd.grad(draws.sum(), shapes)
    x, step = draws.detach().numpy(), 1e-6 * min(shape, shape**0.5)
    rise = (special.gammainc(shape + step, x) - special.gammainc(shape - step, x)) / (2 * step)
    np.testing.assert_allclose(slopes.numpy() * stats.gamma.pdf(x, shape), -rise, 1e-6)


def test_binomial():
    counts, chances = torch.tensor([[0.0], [5], [300]]), torch.tensor([0, 0.01, 0.7, 1])
    assert_mean(torch.binomial(counts.expand(COUNT, 3, 1), chances), (counts * chances).double())
    twice = [torch.binomial(counts, chances, torch.Generator().manual_seed(1)) for _ in range(2)]
    assert torch.equal(*twice)
    for bad in ((-counts, chances), (counts, chances + 1), (counts * math.nan, chances)):
        with pytest.raises(RuntimeError, match="binomial expects"):
            torch.binomial(*bad)
    with pytest.raises(ValueError, match="needs floats"):
        torch.binomial(counts.long(), chances)
