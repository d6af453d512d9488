"""Each distribution as source text, which PyTorch and Stridewise can both evaluate."""
# ruff: noqa: E501  (A case is one line of source text.)

import numpy as np

import stridewise

# Most have a batch of shape (2, 3), which their parameters reach by broadcasting.
CONTINUOUS = [
    "Beta(positive(2, 1), positive(3))",
    "Cauchy(real(2, 1), positive(3))",
    "Chi2(positive(2, 3) * 3)",
    "ContinuousBernoulli(unit(2, 3))",
    "ContinuousBernoulli(logits=real(2, 3) * 3)",
    "Exponential(positive(2, 3))",
    "FisherSnedecor(positive(2, 1) + 3, positive(3) + 12)",
    "Gamma(positive(2, 1), positive(3))",
    "GeneralizedPareto(real(2, 1), positive(3), real(2, 3) / 6)",
    "Gumbel(real(2, 1), positive(3))",
    "HalfCauchy(positive(2, 3))",
    "HalfNormal(positive(2, 3))",
    "InverseGamma(positive(2, 1) + 6, positive(3))",
    "Kumaraswamy(positive(2, 1), positive(3))",
    "Laplace(real(2, 1), positive(3))",
    "LogNormal(real(2, 1), unit(3) / 2)",
    "Normal(real(2, 1), positive(3))",
    "Normal(real(), 2.0)",
    "Pareto(positive(2, 1), positive(3) + 8)",
    "RelaxedBernoulli(positive() + 1, unit(2, 3))",
    "StudentT(positive(2, 1) + 6, real(3), positive(3))",
    "Uniform(real(2, 1), positive(3) + 1)",
    "VonMises(real(2, 1), positive(3) ** 2)",
    "Weibull(positive(2, 1), positive(3) + 0.6)",
    "relaxed_bernoulli.LogitRelaxedBernoulli(positive(), logits=real(2, 3))",
    "MixtureSameFamily(Categorical(logits=real(2, 4)), Normal(real(2, 4) * 3, positive(4)))",
    "TransformedDistribution(Normal(real(3), 0.5), [TanhTransform(), AffineTransform(real(2, 1), -positive(3))])",
]
DISCRETE = [
    "Bernoulli(unit(2, 3))",
    "Bernoulli(logits=real(2, 3))",
    "Binomial(7, unit(2, 3))",
    "Binomial(40, logits=real(2, 3))",
    "Categorical(positive(2, 3, 4))",
    "Categorical(logits=real(4))",
    "Geometric(unit(2, 3))",
    "Geometric(logits=real(2, 3))",
    "NegativeBinomial(positive(2, 1), unit(3))",
    "NegativeBinomial(5, logits=real(2, 3))",
    "Poisson(positive(2, 3) * 4)",
]
MULTIVARIATE = [
    "Dirichlet(positive(2, 3, 4))",
    "Independent(Normal(real(2, 3, 4), positive(4)), 2)",
    "Independent(Bernoulli(logits=real(2, 3)), 1)",
    "LKJCholesky(4, positive(2, 3))",
    "LogisticNormal(real(2, 3), unit(3))",
    "LowRankMultivariateNormal(real(2, 1, 4), real(3, 4, 2), positive(4))",
    "MixtureSameFamily(Categorical(logits=real(2, 3)), MultivariateNormal(real(2, 3, 4), definite(3, 4)))",
    "Multinomial(6, positive(2, 3, 4))",
    "Multinomial(3, logits=real(4))",
    "MultivariateNormal(real(2, 1, 4), definite(3, 4))",
    "MultivariateNormal(real(3, 4), precision_matrix=definite(2, 1, 4))",
    "MultivariateNormal(real(4), scale_tril=lower(4))",
    "OneHotCategorical(logits=real(2, 3, 4))",
    "OneHotCategoricalStraightThrough(positive(2, 4))",
    "RelaxedOneHotCategorical(positive() + 1, positive(2, 3, 4))",
    "relaxed_categorical.ExpRelaxedCategorical(positive(), logits=real(2, 4))",
    "TransformedDistribution(Normal(real(2, 6), positive(6)), [ReshapeTransform((6,), (2, 3)), ExpTransform()])",
    "Wishart(positive(2, 1) + 6, definite(3, 3))",
    "Wishart(positive() + 6, precision_matrix=definite(2, 3))",
    "Wishart(7.0, scale_tril=lower(3))",
]
ALL = [*CONTINUOUS, *DISCRETE, *MULTIVARIATE]


class World:
    """Makes the same random parameters in either library, and keeps them as leaves."""

    def __init__(self, library=stridewise, dtype="float64", seed=0):
        self.library, self.dtype = library, getattr(library, dtype)
        self.random, self.leaves = np.random.default_rng(seed), []

    def __call__(self, source, **names):
        makers = ["given", "real", "positive", "unit", "lower", "definite"]
        scope = {name: getattr(self, name) for name in makers} | vars(self.library.distributions)
        return eval(source, scope | {"torch": self.library, "inf": np.inf, "nan": np.nan} | names)

    def constant(self, values):
        return self.library.tensor(np.asarray(values), dtype=self.dtype)

    def given(self, values):
        self.leaves.append(self.constant(values).requires_grad_())
        return self.leaves[-1]

    def real(self, *shape):
        return self.given(self.random.uniform(-1, 1, shape))

    def positive(self, *shape):
        return self.given(self.random.uniform(0.5, 3, shape))

    def unit(self, *shape):
        return self.given(self.random.uniform(0.1, 0.9, shape))

    def lower(self, *shape):
        return self.real(*shape, shape[-1]).tril(-1) / 2 + self.positive(*shape).diag_embed()

    def definite(self, *shape):
        factor = self.lower(*shape)
        return factor @ factor.mT

    def gradients(self, result):
        """Of a weighted sum of the finite elements, for every leaf."""
        grads = [None] * len(self.leaves)
        if result.requires_grad:
            weights = self.constant(np.cos(np.arange(result.numel())).reshape(result.shape))
            grads = self.library.autograd.grad(
                result, self.leaves, weights * result.isfinite(), allow_unused=True
            )
        return [np.zeros(x.shape) if g is None else g.numpy() for x, g in zip(self.leaves, grads)]
