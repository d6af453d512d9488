"""Module paths, signatures, validation, copies, and the subclasses that libraries write."""
# ruff: noqa: E501  (A case is one line of source text.)

import copy
import importlib
import inspect
import pickle
import pkgutil

import pytest

import stridewise
from stridewise import distributions as D
from tests.distributions.families import ALL, World
from tests.distributions.oracle import assert_as_pytorch, torch


def parameters(function):
    named = inspect.signature(function).parameters.values()
    return [(x.name, () if x.default == torch.Size() else x.default) for x in named]


@pytest.mark.parametrize(
    "name", [x.name for x in pkgutil.iter_modules(torch.distributions.__path__)]
)
def test_module_has_all_that_pytorch_has(name):
    ours, theirs = getattr(D, name), getattr(torch.distributions, name)
    assert importlib.import_module(f"stridewise.distributions.{name}") is ours
    for public in theirs.__all__:
        got, expected = getattr(ours, public), getattr(theirs, public)
        if inspect.isfunction(expected):
            assert parameters(got) == parameters(expected)
        elif inspect.isclass(expected) and name != "constraints":
            assert {x.__name__ for x in expected.__mro__} <= {x.__name__ for x in got.__mro__}
            for member, function in inspect.getmembers(expected):
                if member[0] != "_" or member == "__init__":
                    assert hasattr(got, member)
                    if inspect.isfunction(function):
                        assert parameters(getattr(got, member)) == parameters(function), member


def test_a_star_import_gives_the_same_names():
    assert sorted(D.__all__) == sorted(torch.distributions.__all__)


INVALID = """
Normal(0, 0); Normal(nan, 1); Normal('a', 1); Normal(real(2), positive(3)); Uniform(1, 1); Gamma(1, -1)
Beta(0, 1); Chi2(-1); StudentT(0); Pareto(1, 0); Weibull(-1, 1); HalfNormal(0); LogNormal(0, -1)
Bernoulli(); Bernoulli(0.5, 0.5); Bernoulli(1.1); Bernoulli(logits=nan); ContinuousBernoulli(1.1, validate_args=True)
Binomial(1.5, 0.5); Geometric(0); NegativeBinomial(1, 1); Poisson(-1); RelaxedBernoulli(1, 2)
Categorical(given(1)); Categorical(given([-1, 2])); Categorical(given([0, 0])); Dirichlet(given(1))
Categorical(logits=given([-inf, -inf])); OneHotCategorical(given([-1, 2])); Multinomial(1.0, unit(2))
MultivariateNormal(real(2)); MultivariateNormal(real(), definite(2)); MultivariateNormal(real(2), real(2))
MultivariateNormal(real(2), -definite(2)); MultivariateNormal(real(2), scale_tril=definite(2))
MultivariateNormal(real(2), -definite(2), validate_args=False); LKJCholesky(1); LKJCholesky(2, 0)
LowRankMultivariateNormal(real(2), real(3, 1), positive(2)); Wishart(3); Wishart(1, definite(3))
LowRankMultivariateNormal(real(4, 2), real(3, 2, 1), positive(2)); Wishart(1, definite(3), validate_args=False)
Independent(Normal(0, 1), 1); TransformedDistribution(Normal(0, 1), [abs])
TransformedDistribution(Normal(0, 1), SoftmaxTransform()); MixtureSameFamily(Normal(0, 1), Normal(0, 1))
MixtureSameFamily(Categorical(unit(2)), Normal(real(3), 1)); Distribution.set_default_validate_args('no')
MixtureSameFamily(Categorical(unit(2, 3)), Normal(real(4, 3), 1)); Normal(real(2), 1).expand((3,))
Normal(0, 1).log_prob(0.5); Normal(0, 1).cdf(given(nan)); Normal(real(2), 1).log_prob(real(3))
Dirichlet(unit(2)).log_prob(unit(3)); Dirichlet(unit(2)).log_prob(given([1, 1])); Beta(1, 1).log_prob(given(2))
Bernoulli(0.5).log_prob(given(0.5)); Poisson(1).log_prob(given(1.5)); Poisson(1).log_prob(given(inf))
Categorical(unit(2)).log_prob(torch.tensor(2)); Multinomial(2, unit(2)).log_prob(given([2, 1]))
Pareto(2, 1).log_prob(given(1)); LogNormal(0, 1).log_prob(given(0)); Wishart(3, definite(2)).log_prob(real(2, 2))
Binomial(given([1, 2]), 0.5).enumerate_support(); Poisson(1).rsample(); Normal(0, -1, False).sample()
Categorical(given([nan, 1]), validate_args=False).sample(); Distribution(validate_args=False).expand((1,))
"""


@pytest.mark.parametrize("source", INVALID.strip().replace("\n", "; ").split("; "))
def test_errors_have_pytorchs_types(source):
    assert isinstance(assert_as_pytorch(source), type)


def test_an_error_names_the_parameter_and_shows_it():
    with pytest.raises(ValueError, match=r"(?s)parameter scale .*GreaterThan.* Normal.*-2\."):
        D.Normal(0, stridewise.tensor([1.0, -2.0]))


def test_validation_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", True)  # So that it is put back.
    outside = stridewise.tensor(-1.0)
    assert D.Exponential(1, validate_args=False).expand((1,)).log_prob(outside) == 1
    D.Distribution.set_default_validate_args(False)
    assert D.Exponential(1).log_prob(outside) == 1
    with pytest.raises(ValueError, match="within the support"):
        D.Exponential(1, validate_args=True).expand((1,)).log_prob(outside)


def test_rounding_does_not_fail_validation():
    stridewise.manual_seed(0)
    weights = stridewise.rand(50000, 8).T  # A long sum, across the layout.
    assert D.constraints.simplex.check(D.Categorical(weights).probs).all()


@pytest.mark.parametrize("source", ALL)
def test_copies(source):
    world = World()
    world.given = world.constant  # A tensor that has a history cannot be copied.
    original = world(source)
    twins = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    x = original.sample()
    for twin in twins:
        assert type(twin) is type(original) and twin.log_prob(x).equal(original.log_prob(x))


def test_a_lazy_attribute_keeps_its_gradient_when_first_read_without():
    distribution = World()("Categorical(logits=real(3))")
    distribution.sample()
    with stridewise.no_grad():
        assert distribution.probs is distribution.probs and distribution.probs.requires_grad


def test_under_vmap_and_grad():
    def score(loc, x):
        return stridewise.func.grad(lambda loc: D.Normal(loc, 2.0).log_prob(x))(loc)

    locs, x = stridewise.arange(3.0), stridewise.ones(3)
    assert stridewise.vmap(score)(locs, x).allclose((x - locs) / 4)
    with pytest.raises(ValueError, match="parameter rate"):
        stridewise.vmap(lambda rate: D.Exponential(rate).mean)(locs)
    draw = stridewise.vmap(lambda shape: D.Gamma(shape, 1).rsample(), randomness="different")
    assert len(draw(x).unique()) == 3


def subclasses(library):
    """In the style of libraries for reinforcement learning and forecasting."""
    D = library.distributions

    class Cube(D.Transform):
        domain = codomain = D.constraints.real
        bijective, sign = True, 1

        def __init__(self):
            super().__init__(cache_size=1)

        def _call(self, x):
            return x**3

        def _inverse(self, y):
            return y.sign() * y.abs() ** (1 / 3)

        def log_abs_det_jacobian(self, x, y):
            return (3 * x * x).log()

    class Cubed(D.TransformedDistribution):
        def __init__(self, loc):
            super().__init__(D.Normal(loc, 1), [Cube()])

    class Shifted(D.Normal):
        def __init__(self, loc, shift):
            self.shift = shift
            super().__init__(loc + shift, 1)

        def expand(self, batch_shape, _instance=None):
            new = self._get_checked_instance(Shifted, _instance)
            new.shift = self.shift
            return super().expand(batch_shape, _instance=new)

    class Rayleigh(D.ExponentialFamily):
        arg_constraints = {"power": D.constraints.positive}  # noqa: RUF012
        support = D.constraints.positive
        _mean_carrier_measure = 0.25
        _natural_params = property(lambda self: (-0.5 / self.power,))

        def __init__(self, power):
            (self.power,) = D.utils.broadcast_all(power)
            super().__init__(self.power.shape)

        def _log_normalizer(self, slope):
            return -(-2 * slope).log()

        def log_prob(self, value):
            self._validate_sample(value)
            return (value / self.power).log() - value * value / (2 * self.power)

    class Greedy(D.Categorical):
        def sample(self, sample_shape=()):
            return self.mode.expand(self._extended_shape(sample_shape))

    return {cls.__name__: cls for cls in (Cubed, Shifted, Rayleigh, Greedy)}


@pytest.mark.parametrize(
    "source",
    [
        "Cubed(real(3)).log_prob(real(2, 1))",
        "Cubed(real(3)).cdf(real(3))",
        "Cubed(real(3)).expand((2, 3))",
        "Shifted(real(3), 2).expand((2, 3)).log_prob(real())",
        "kl_divergence(Shifted(real(3), 2), Normal(0, 1))",
        "Rayleigh(positive(3)).entropy().detach()",
        "kl_divergence(Rayleigh(positive(3)), Rayleigh(positive(3))).detach()",
        "Rayleigh(-1)",
        "Rayleigh(1).log_prob(given(-1))",
        "Rayleigh(2)",
        "Greedy(unit(3)).expand((2,)).sample((4,))",
    ],
)
def test_subclass(source, monkeypatch):
    for library in (stridewise, torch):
        for name, cls in subclasses(library).items():
            monkeypatch.setattr(library.distributions, name, cls, raising=False)
    assert_as_pytorch(source)


def test_a_subclass_that_declares_no_constraints_is_warned():
    class Bare(D.Distribution): ...

    with pytest.warns(UserWarning, match="arg_constraints"):
        bare = Bare()
    with pytest.warns(UserWarning, match="support"):
        bare._validate_sample(stridewise.ones(()))
