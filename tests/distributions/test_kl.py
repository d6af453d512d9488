"""KL divergences: every pair that PyTorch has, and how a formula is chosen."""
# ruff: noqa: E501  (A case is one line of source text.)

import numpy as np
import pytest

import stridewise
from stridewise import distributions as D
from stridewise.distributions import kl_divergence, register_kl
from stridewise.distributions.kl import dispatch
from tests.distributions.families import World
from tests.distributions.oracle import assert_as_pytorch, torch

# `#` stands for the batch's shape.
MEMBERS = {
    "Bernoulli": "Bernoulli(unit(#))",
    "Beta": "Beta(positive(#), positive(#))",
    "Binomial": "Binomial(5, unit(#))",
    "Categorical": "Categorical(logits=real(#, 4))",
    "Cauchy": "Cauchy(real(#), positive(#))",
    "ContinuousBernoulli": "ContinuousBernoulli(unit(#))",
    "Dirichlet": "Dirichlet(positive(#, 4))",
    "Exponential": "Exponential(positive(#))",
    "ExponentialFamily": "Wishart(positive(#) + 4, definite(#, 2))",
    "Gamma": "Gamma(positive(#), positive(#))",
    "Geometric": "Geometric(unit(#))",
    "Gumbel": "Gumbel(real(#), positive(#))",
    "HalfNormal": "HalfNormal(positive(#))",
    "Independent": "Independent(Normal(real(#, 4), positive(4)), 1)",
    "Laplace": "Laplace(real(#), positive(#))",
    "LowRankMultivariateNormal": "LowRankMultivariateNormal(real(#, 4), real(#, 4, 2), positive(4))",
    "MultivariateNormal": "MultivariateNormal(real(#, 4), definite(#, 4))",
    "Normal": "Normal(real(#), positive(#))",
    "OneHotCategorical": "OneHotCategorical(positive(#, 4))",
    "Pareto": "Pareto(unit(#) / 4, positive(#) + 2)",
    "Poisson": "Poisson(positive(#))",
    "TransformedDistribution": "LogNormal(real(#), positive(#))",
    "Uniform": "Uniform(unit(#) / 3, 0.4 + unit(#) / 2)",
}
PAIRS = sorted((p.__name__, q.__name__) for p, q in torch.distributions.kl._KL_REGISTRY)


def member(name, shape):
    return MEMBERS[name].replace("#", shape)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(dispatch, "_KL_REGISTRY", dict(dispatch._KL_REGISTRY))
    monkeypatch.setattr(dispatch, "_chosen", {})


def test_the_same_pairs_are_registered():
    assert sorted((p.__name__, q.__name__) for p, q in dispatch._KL_REGISTRY) == PAIRS


@pytest.mark.parametrize(("p", "q"), PAIRS)
def test_pair(p, q):
    # PyTorch's general formula mixes up a batch of Wisharts, and drops the gradient of `p`.
    gradients = p != "ExponentialFamily"
    shape = "2, 3" if gradients else "*()"
    source = f"kl_divergence({member(p, shape)}, {member(q, shape)})"
    for dtype in ("float64", "float32"):
        assert isinstance(assert_as_pytorch(source, dtype, 1e-7, gradients), list)


def test_batches_broadcast_both_ways():
    for p, q in PAIRS:
        world = World()
        assert kl_divergence(world(member(p, "2, 1")), world(member(q, "3"))).shape == (2, 3)


@pytest.mark.parametrize(
    "pair",
    [
        "Bernoulli(given([[0], [1], [0.5]]).expand(3, 3)), Bernoulli(given([0, 1, 0.5]).expand(3, 3))",
        "Bernoulli(logits=given([-90, 5])), Bernoulli(logits=given([3, -20]))",
        "Categorical(given([[0, 1], [1, 1], [0, 1]])), Categorical(given([[0, 1], [0, 1], [1, 1]]))",
        "Categorical(logits=given([[-inf, 1, 2]] * 2)), Categorical(logits=given([[-inf, 2, 1], [1, -inf, 1]]))",
        "Binomial(given([3, 4]), 0.5), Binomial(3, given([0.2, 0.3]))",
        "Binomial(3, 0.5), Binomial(4, 0.5)",
        "Beta(positive(3), 2), Uniform(given([-1, 0, 0.1]), 2)",
        "Uniform(given([-1, 0, 1]), 2), Exponential(given(2))",
        "Uniform(given([0.5, 1, 1.5]), 2), Pareto(1, given(2))",
        "Uniform(given([-1, 0, 1]), 2), Uniform(given(0), 2)",
        "Pareto(1, given([0.5, 1, 1.5, 2])), Normal(given(0), 1)",
        "Pareto(1, given([0.5, 1, 2])), Gamma(given(2), 1)",
        "Chi2(positive(3)), Exponential(positive(3))",
        "Normal(0, 1), Cauchy(0, 1)",
        "Normal(0, 1), Poisson(1)",
        "LogNormal(0, 1), HalfNormal(1)",
        "Weibull(1, 2), Weibull(1, 3)",
        "InverseGamma(positive(3), 2), InverseGamma(positive(3), 1)",
        "Independent(Normal(real(2, 2), 1), 1), Independent(Normal(real(2, 2), 1), 2)",
        "MultivariateNormal(real(2), definite(2)), MultivariateNormal(real(3), definite(3))",
    ],
)
def test_edges(pair):
    assert_as_pytorch(f"kl_divergence({pair})", tolerance=1e-7)


def test_masked_categories_leave_gradients_finite():
    world = World()
    p, q = (world(f"Categorical(logits=given([-inf, {x}, 2]))") for x in (0, 1))
    assert np.isfinite(world.gradients(kl_divergence(p, q) + p.entropy())).all()


@pytest.mark.parametrize("name", ["Normal", "Gamma", "Beta", "Dirichlet", "Bernoulli", "Poisson"])
def test_the_general_formula_agrees_with_each_special_one(name):
    general = dispatch._KL_REGISTRY[D.ExponentialFamily, D.ExponentialFamily]
    seen = []
    for formula in (general, kl_divergence):
        world = World()
        result = formula(world(member(name, "2, 1")), world(member(name, "3")))
        seen.append([result.detach().numpy(), *world.gradients(result)])
    for got, expected in zip(*seen):
        np.testing.assert_allclose(got, expected, 1e-9, 1e-9)


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_most_specific_formula_wins(order):
    class Child(D.Normal): ...

    class Grandchild(Child): ...

    plain, child, grandchild = (cls(0.0, 1.0) for cls in (D.Normal, Child, Grandchild))
    assert kl_divergence(grandchild, child) == 0
    for at in order:
        pair = [(Child, D.Normal), (D.Normal, Child)][at]
        register_kl(*pair)(lambda p, q, at=at: stridewise.tensor(at + 1))
    assert (kl_divergence(grandchild, plain), kl_divergence(plain, grandchild)) == (1, 2)
    with pytest.warns(RuntimeWarning, match=r"register_kl\(Child, Child\)"):
        assert kl_divergence(grandchild, child) == 1
    register_kl(Child, Child)(lambda p, q: stridewise.tensor(3))
    assert kl_divergence(grandchild, child) == 3


def test_a_batch_of_wisharts_is_so_many_single_ones():
    df, matrices = World()("positive(2, 3) + 4, definite(2, 3, 2)")

    def divergence(at):
        return kl_divergence(*[D.Wishart(df[side, at], matrices[side, at]) for side in (0, 1)])

    assert divergence(slice(3)).allclose(stridewise.stack([*map(divergence, range(3))]))


def test_only_distributions_can_be_registered():
    with pytest.raises(TypeError, match="subclass of Distribution"):
        register_kl(D.Normal, 3)
