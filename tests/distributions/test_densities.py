"""Everything about a distribution that is not random, against PyTorch."""
# ruff: noqa: E501  (A case is one line of source text.)

import numpy as np
import pytest

import stridewise
from tests.distributions.families import ALL, DISCRETE, World
from tests.distributions.oracle import assert_as_pytorch

DTYPES = ["float64", "float32"]
MATRICES = ["covariance_matrix", "precision_matrix", "scale_tril"]


def tolerance_for(source):
    """PyTorch has short polynomials for Bessel functions, and some constants in float32."""
    return 1e-6 if source.startswith(("VonMises", "Multinomial", "LKJ", "Wishart")) else 1e-8


def is_faulty_in_pytorch(source, fact, dtype):
    if source.startswith("GeneralizedPareto"):
        return fact.startswith(("log_", "cdf")) and dtype == "float64"  # It mixes in a float32.
    return source.startswith("Kumaraswamy") and fact == "mode"  # It is always NaN.


def draws(source):
    stridewise.manual_seed(0)
    return World()(source).sample((2,)).numpy()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("source", ALL)
@pytest.mark.sweep(one_in=2)
def test_values_and_gradients(source, dtype):
    value = "x.detach()" if source in DISCRETE or "OneHotCategorical(l" in source else "x"
    facts = ["mean", "variance", "entropy()", f"log_prob({value})", "cdf(x)", "icdf(u)"]
    if dtype == "float64":
        distribution = World()(source)
        facts += ["stddev", "mode", "enumerate_support()"]
        facts += ["enumerate_support(False)"] * distribution.has_enumerate_support
        facts += [name for name in [*MATRICES, "probs", "logits"] if hasattr(distribution, name)]
    facts = [fact for fact in facts if not is_faulty_in_pytorch(source, fact, dtype)]
    x = draws(source)
    u = np.linspace(0.02, 0.98, x.size).reshape(x.shape)
    for fact in facts:
        # Neither library has the gradient of the incomplete gamma function's first operand.
        gradients = not (fact == "cdf(x)" and source.startswith(("Gamma", "Chi2", "InverseGamma")))
        assert_as_pytorch(f"{source}.{fact}", dtype, tolerance_for(source), gradients, x=x, u=u)


@pytest.mark.parametrize("source", ALL)
def test_shapes_flags_and_text(source):
    facts = "d.batch_shape, d.event_shape, d.has_rsample, d.has_enumerate_support, repr(d)"
    support = "d.support.event_dim, d.support.is_discrete, type(d.support).__name__"
    draw = "d.sample((5, 1)).shape, d.sample().shape, d.sample().dtype, d.sample().requires_grad"
    report = f"(lambda d: ({facts}, {support}, {draw}, list(d.arg_constraints)))"
    assert isinstance(assert_as_pytorch(f"{report}({source})"), str)


@pytest.mark.parametrize("source", ALL)
def test_expand(source):
    plain = World()(source)
    x = plain.sample()
    expected = plain.log_prob(x)  # Lazy attributes now exist, and must be expanded too.
    for original in (plain, World()(source)):
        wide = original.expand((4, *plain.batch_shape))
        assert type(wide) is type(plain) and wide.event_shape == plain.event_shape
        assert wide.sample((2,)).shape == (2, 4, *x.shape)
        assert wide.log_prob(x).shape == wide.batch_shape == (4, *plain.batch_shape)
        assert wide.log_prob(x).allclose(expected)
        for name in wide.arg_constraints:
            assert getattr(wide, name).shape == (4, *getattr(plain, name).shape)


EDGES = {
    "Bernoulli(given([0, 1, 0.5]))": "log_prob(given([[0], [1]]).detach()); entropy(); mode; logits",
    "Bernoulli(logits=given([-100, 100, 0]))": "log_prob(given([[0], [1]])); entropy(); probs",
    "Bernoulli(logits=given([-inf, inf]))": "log_prob(given([[0], [1]])); mean; variance",
    "Binomial(given([0, 3, 3]), given([0.5, 0, 1]))": "log_prob(given([0, 0, 3])); mode; entropy()",
    "Binomial(3, logits=given([-90, 0, 90]))": "log_prob(given([[0], [3]])); entropy()",
    "Categorical(given([[0, 1, 3], [1, 0, 0]]))": "log_prob(torch.tensor(0)); entropy(); perplexity()",
    "Categorical(logits=given([-inf, 1, 3]))": "log_prob(torch.arange(3)); entropy(); probs; mode",
    "OneHotCategorical(logits=given([-inf, 1]))": "log_prob(torch.eye(2)); entropy(); variance",
    "Multinomial(3, logits=given([-inf, 1, 2]))": "log_prob(given([[0, 1, 2], [1, 1, 1]])); mean",
    "Geometric(given([1, 0.5]))": "log_prob(given([[0], [2]])); mean; entropy()",
    "NegativeBinomial(given([0, 2]), given([0.5, 0]))": "log_prob(given([[0], [2]])); mean; mode",
    "Poisson(given([0, 2]))": "log_prob(given([[0], [2]])); mode",
    "Beta(given([[0.5], [1], [2]]), given([0.5, 1, 2]))": "log_prob(given([[[0]], [[1]]])); mode",
    "Dirichlet(given([[0.5, 0.7, 0.2], [1, 1, 1], [2, 1, 0.5]]))": "log_prob(given([0, 0.5, 0.5])); mode",
    "Gamma(given([0.5, 1, 2]), 2)": "log_prob(given(0)); log_prob(1.5); mode",
    "Exponential(given(2))": "log_prob(given(0)); cdf(given([0, inf])); icdf(given([0, 1]))",
    "Normal(given(1), 2)": "log_prob(given([-inf, 80])); cdf(given([-inf, inf])); icdf(given([0, 1]))",
    "Laplace(given(1), 2)": "log_prob(given(1)); cdf(given([1, inf])); icdf(given([0, 0.5, 1]))",
    "Uniform(given(1), 2)": "log_prob(given([1, 2])); cdf(given([1, 2])); icdf(given([0, 1]))",
    "Uniform(given(1), 2, False)": "log_prob(given([0, 3])); cdf(given([0, 3]))",
    "HalfNormal(given(2), False)": "log_prob(given([-1, 0])); cdf(given(0)); icdf(given([0, 1]))",
    "HalfCauchy(given(2), False)": "log_prob(given([-1, 0])); cdf(given(0))",
    "Pareto(2, given([0.5, 1, 2, 3]))": "log_prob(given(2)); cdf(given(2)); mean; variance",
    "StudentT(given([0.5, 1, 2, 3]))": "mean; variance; entropy()",
    "FisherSnedecor(given([[1], [2], [3]]), given([2, 4, 5]))": "mean; variance; mode",
    "InverseGamma(given([0.5, 1, 2, 3]), 2)": "mean; variance",
    "Kumaraswamy(given([[0.5], [1], [2]]), given([0.5, 1, 2]))": "mode; mean",
    "Weibull(2, given([0.5, 1, 2]))": "mode",
    "GeneralizedPareto(0, 2, given([-0.5, 0, 0.5, 1]).detach())": "log_prob(given([[0], [1]])); mean; variance; log_cdf(given(1)); log_survival_function(given(1)); icdf(given([[0], [1]]))",
    "ContinuousBernoulli(given([0.5, 0.4995, 0.45]))": "log_prob(given([[0], [1]])); mean; entropy()",
    "ContinuousBernoulli(given([0, 1]))": "log_prob(given([[0], [1]])); mean; variance; probs",
    "VonMises(0, given([1e-4, 50]))": "log_prob(given([[0], [7]])); variance",
    "Wishart(given([2.5, 3, 4]), definite(2))": "mode; mean",
    "MixtureSameFamily(Categorical(given([0, 1])), Normal(given([0, 50]), 1))": "log_prob(given([0, 50])); mean",
    "Normal(torch.zeros(0, 3), 1)": "log_prob(torch.zeros(3)); sample((2,)); entropy()",
    "Normal(torch.zeros(3).long(), 1)": "log_prob(torch.ones(3)); entropy()",
}  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("source", EDGES)
def test_edges(source, dtype):
    for fact in EDGES[source].split("; "):
        if not is_faulty_in_pytorch(source, fact, dtype):
            assert_as_pytorch(f"{source}.{fact}", dtype, 1e-6)


def test_the_mode_of_kumaraswamy_is_its_peak():
    distribution = World()("Kumaraswamy(positive(3) + 1, positive(3) + 1)")
    peak = distribution.mode.detach().requires_grad_()
    distribution.log_prob(peak).sum().backward()
    assert peak.grad.abs().max() < 1e-12


@pytest.mark.parametrize("logit", [-500, -3, -0.0041, -0.0039, 0, 1e-6, 0.0039, 0.0041, 40, 500])
def test_continuous_bernoulli_is_consistent_on_both_sides_of_its_limits(logit):
    world = World()
    distribution = world(f"ContinuousBernoulli(logits=given({logit}))")
    levels = world.given([0.01, 0.3, 0.99])
    x = distribution.icdf(levels)
    assert distribution.cdf(x).allclose(levels, atol=1e-9)
    (slope,) = stridewise.autograd.grad(x.sum(), levels)
    assert distribution.log_prob(x).allclose(-slope.log(), atol=1e-8)
    (slope,) = stridewise.autograd.grad(distribution.mean, world.leaves[0])
    assert distribution.variance.allclose(slope, atol=1e-10)
