"""Transforms, constraints, their registries and the helpers, against PyTorch."""
# ruff: noqa: E501  (A case is one line of source text.)

import copy
import pickle

import pytest

import stridewise
from stridewise import distributions as D
from tests.distributions.families import World
from tests.distributions.oracle import assert_as_pytorch

# Each with an input.
TRANSFORMS = {
    "AbsTransform()": "real(2, 3)",
    "AffineTransform(1, -2.5)": "real(2, 3)",
    "AffineTransform(real(3), real(2, 3), event_dim=1)": "real(4, 2, 3)",
    "CatTransform([ExpTransform(), TanhTransform()], -1, [1, 2])": "real(2, 3)",
    "CatTransform([ExpTransform(), AffineTransform(0, 2, 1)], 0)": "real(2, 3)",
    "CatTransform([ExpTransform(), AffineTransform(0, 2, 1)], 1, [2, 1])": "real(2, 3)",
    "ComposeTransform([AffineTransform(real(3), -2), StickBreakingTransform(), ExpTransform()])": "real(2, 3)",
    "ComposeTransform([ExpTransform(), ReshapeTransform((3,), (1, 3)), AffineTransform(0, 2, 3)])": "real(2, 3)",
    "CorrCholeskyTransform()": "real(2, 6)",
    "CumulativeDistributionTransform(Normal(real(3), 2))": "real(2, 3)",
    "ExpTransform()": "real(2, 3)",
    "ExpTransform().inv": "positive(2, 3)",
    "identity_transform": "real(2, 3)",
    "IndependentTransform(SigmoidTransform(), 2)": "real(4, 2, 3)",
    "LowerCholeskyTransform()": "real(2, 3, 3)",
    "PositiveDefiniteTransform()": "real(2, 3, 3)",
    "PowerTransform(real(3))": "positive(2, 1)",
    "ReshapeTransform((2, 3), (6,))": "real(4, 2, 3)",
    "SigmoidTransform()": "given([-800, -3, 0, 3])",
    "SoftmaxTransform()": "real(2, 3)",
    "SoftplusTransform()": "given([-30, 0, 3, 50])",
    "StackTransform([ExpTransform(), SigmoidTransform()], 0)": "real(2, 3)",
    "StickBreakingTransform()": "real(2, 3)",
    "StickBreakingTransform().inv": "real(2, 3).softmax(-1)",
    "TanhTransform()": "given([-3, 0, 0.5])",
}
CONSTRAINTS = """boolean corr_cholesky greater_than(1) greater_than_eq(1) half_open_interval(0,1)
independent(constraints.positive,2) integer_interval(0,1) interval(-1,1) less_than(1) lower_cholesky
lower_triangular multinomial(1) nonnegative nonnegative_integer one_hot positive positive_definite
positive_integer real real_vector simplex square symmetric unit_interval positive_semidefinite
cat([constraints.positive,constraints.unit_interval],-1) stack([constraints.real,constraints.positive],-2)
MixtureSameFamilyConstraint(constraints.positive) dependent dependent(is_discrete=True,event_dim=1)
"""
MATRICES = [
    [[1, 0], [0, 1]], [[1, 0], [0.6, 0.8]], [[2, 1], [1, 2]], [[1, 2], [2, 1]], [[0.5, 0.5], [0, 1]],
    [[-1, 0], [3, 0]], [[1, 0], [0, 0]], [[float("inf"), 0], [1, float("nan")]],
]  # fmt: skip


@pytest.mark.parametrize("source", TRANSFORMS)
def test_transform(source):
    facts = [
        "t(x)", "t.inv(t(x))", "t.inv(t(x).detach().requires_grad_())", "t.sign", "t.event_dim",
        "t.log_abs_det_jacobian(x, t(x))", "t.inv.log_abs_det_jacobian(t(x), x)",
        "(t, t.inv, t.bijective, t.domain, t.codomain, t.inv.domain, t.domain.event_dim)",
        "(tuple(t.forward_shape(x.shape)), tuple(t.inverse_shape(t(x).shape)))",
        "(t == t, t.inv == t.inv, t != ExpTransform(), t.inv.inv is t)",
        "t.with_cache(1)(x)", "t.with_cache(2)", "t.forward_shape(()) and None",
    ]  # fmt: skip
    for fact in facts:
        assert_as_pytorch(f"(lambda t, x: {fact})({source}, {TRANSFORMS[source]})", tolerance=1e-7)


@pytest.mark.parametrize("source", TRANSFORMS)
def test_a_cache_makes_the_way_back_exact(source):
    world = World()
    transform, x = world(source).with_cache(1), world(TRANSFORMS[source])
    assert transform.inv(transform(x)) is x


@pytest.mark.parametrize("source", TRANSFORMS)
def test_copies(source):
    world = World()
    transform, x = world(source), world(TRANSFORMS[source])
    inverse = transform.inv
    for twin in (pickle.loads(pickle.dumps(transform)), copy.copy(transform)):
        assert twin(x).equal(transform(x))
        assert twin.inv(transform(x)).equal(inverse(transform(x)))


@pytest.mark.parametrize("name", CONSTRAINTS.split())
def test_constraint(name):
    constraint = f"constraints.{name}"
    # PyTorch checks the symmetry of a whole batch before it looks at any eigenvalue.
    for x in MATRICES[:-1] if "definite" in name else [MATRICES]:
        assert_as_pytorch(f"{constraint}.check(x)", x=x)
    for fact in ("c", "c.event_dim", "c.is_discrete", "constraints.is_dependent(c)"):
        assert_as_pytorch(f"(lambda c: {fact})({constraint})")
    for registry in ("biject_to", "transform_to"):
        assert_as_pytorch(f"{registry}({constraint})")
        assert_as_pytorch(f"{registry}({constraint})(real(3, 2, 2))")


def test_a_registry_takes_new_constraints():
    class Negative(D.constraints.Constraint): ...

    registry = D.constraint_registry.ConstraintRegistry()
    with pytest.raises(NotImplementedError, match="Negative"):
        registry(Negative())
    registry.register(Negative)(lambda _: D.biject_to(D.constraints.less_than(0)))
    assert registry(Negative())(stridewise.zeros(())) == -1
    with pytest.raises(TypeError, match="Constraint"):
        registry.register(int, print)


@pytest.mark.parametrize(
    "source",
    [
        "broadcast_all(1, real(2, 1), real(3))[0]",
        "broadcast_all(1, 2)[1]",
        "broadcast_all([1], 2)",
        "clamp_probs(given([0, 0.5, 1]))",
        "logits_to_probs(real(2, 3))",
        "logits_to_probs(real(2, 3), is_binary=True)",
        "probs_to_logits(given([0, 0.3, 1]))",
        "probs_to_logits(given([0, 0.3, 1]), is_binary=True)",
        *[f"tril_matrix_to_vec(real(2, 4, 4), {diag})" for diag in (-5, -2, -1, 0, 1, 2, 4)],
        *[f"vec_to_tril_matrix(real(2, {pair})" for pair in ("6), 0", "6), -1", "3), -2")],
        *[f"vec_to_tril_matrix(real({pair})" for pair in ("8), 1", "13), 1", "15), 2")],
    ],
)
def test_helper(source):
    assert_as_pytorch(f"utils.{source}")


def test_a_vector_must_fill_its_triangle():
    with pytest.raises(ValueError, match="4 elements do not fill"):
        D.utils.vec_to_tril_matrix(stridewise.ones(4))
