"""Linear algebra under `compile`: small matrices are generated, and fail as in eager mode."""

import math

import pytest

import stridewise as torch
from stridewise import linalg
from tests.compiled import assert_compiles, assert_same, assert_steps_agree, noise

SIZES = [1, 2, 3, 4, 5, 12]


def regular(*batch, size, dtype=torch.float64):
    """Well conditioned, but in need of pivoting."""
    order = noise(*batch, size, seed=1).argsort(-1)
    return noise(*batch, size, size, dtype=dtype) + 2 * size * torch.eye(size, dtype=dtype)[order]


def definite(a):
    return a @ a.mH / a.shape[-1] ** 2


PROGRAMS = {
    "det": lambda a, b: (linalg.det(a / a.shape[-1]), *linalg.slogdet(a)),
    "inv": lambda a, b: linalg.inv(a),
    "solve": lambda a, b: (linalg.solve(a, b[..., 0]), linalg.solve(a[0], b)),
    "cholesky": lambda a, b: torch.cholesky_solve(b[..., :2], linalg.cholesky(definite(a))),
    "triangular": lambda a, b: (
        linalg.solve_triangular(definite(a), b[0], upper=True),
        linalg.solve_triangular(a / 40, b[..., :1], upper=False, unitriangular=True),
    ),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep(one_in=2)
def test_batches_are_generated(name, size):
    dtype = torch.float32 if size % 2 else torch.float64
    given = regular(21, size=size, dtype=dtype), noise(21, size, 6, dtype=dtype)
    assert_compiles(PROGRAMS[name], *given, fullgraph=True)
    assert not torch.explain(PROGRAMS[name])(*given).fallbacks


@pytest.mark.parametrize(("size", "factor"), [(3, 1), (6, 1), (4, 0.6 + 0.8j)])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep(one_in=3)
def test_gradients(name, size, factor):
    def prepare():
        a, b = regular(21, size=size), noise(21, size, 6, dtype=torch.float64)
        leaves = a * factor + a.sin() / 3, b * factor
        leaves = [each.requires_grad_() for each in leaves]

        def loss(*leaves):
            results = PROGRAMS[name](*leaves)
            return sum(
                (x + 1).abs().square().sum() for x in (results if name == "det" else [*results][:2])
            )

        return loss, lambda loss: torch.autograd.grad(loss(*leaves), leaves, allow_unused=True)

    assert assert_steps_agree(prepare, calls=4)


@pytest.mark.parametrize("size", [3, 6])
def test_singular_and_indefinite_matrices(size):
    a = regular(21, size=size)
    a[1], a[2, :, 1], a[3, :, -1], a[4, 0, 0] = 0, 0, 0, math.nan
    indefinite = definite(regular(21, size=size))
    indefinite[3], indefinite[4, 2, 0], indefinite[5, 1, 1] = 0, math.nan, -1

    def function(a, indefinite):
        factor, info = linalg.cholesky_ex(indefinite)
        scaled = a / size
        return linalg.det(scaled), linalg.slogdet(a)[1], linalg.inv_ex(a).info[:4], info, factor[6:]

    assert_compiles(function, a, indefinite)


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("compile", [torch.compile, lambda function: function])
def test_a_singular_matrix_has_a_gradient_of_its_determinant(compile, size):
    a, expected = torch.eye(size), torch.zeros(size, size)
    a[:2, :2], expected[:2, :2] = torch.tensor([[[1.0, 2], [3, 6]], [[6, -3], [-2, 1]]])
    a = torch.stack([a, torch.eye(size)]).requires_grad_()
    compile(linalg.det)(a).sum().backward()
    assert_same(a.grad.contiguous(), torch.stack([expected, torch.eye(size)]))


def test_large_matrices_keep_their_precision_and_report_failure():
    a, b = regular(2, size=40, dtype=torch.float32), noise(3, 1, 40, 2)
    assert_same((a @ linalg.solve(a, b)).contiguous(), b.expand(3, 2, 40, 2).contiguous())
    assert_same(linalg.slogdet(a)[0], linalg.slogdet(a.double() / 80)[0].float())
    factor = linalg.cholesky(definite(a))
    assert_same(factor @ factor.mT, definite(a))
    a[1, :, 7] = 0
    assert linalg.inv_ex(a).info.tolist() == [0, 8] and linalg.det(a)[1] == 0
    assert linalg.cholesky_ex(a.mT @ a).info.tolist() == [0, 8]


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.parametrize(
    ("function", "message"), [(linalg.inv, "singular"), (linalg.cholesky, "not positive-definite")]
)
def test_direct_calls_raise_too(function, message, size):
    compiled, a = torch.compile(lambda a: function(a) + 1), definite(regular(21, size=size))
    for _ in range(4):
        compiled(a)
    assert torch.stats(compiled).direct_calls
    a[7] = 0
    with pytest.raises(linalg.LinAlgError, match=message):
        compiled(a)


def test_a_loss_and_its_gradient_are_one_direct_call():
    def prepare():
        length, x = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), regular(size=40)

        def step(length):
            gaps = (x[:, None] - x).square().mean(-1)
            factor = linalg.cholesky((-gaps / length / 999).exp() + torch.eye(40))
            loss = torch.cholesky_solve(x[:, :1], factor).sum() + factor.diagonal().log().sum()
            return loss.detach(), torch.autograd.grad(loss, length)

        return step, lambda step: step(length)

    assert assert_steps_agree(prepare)


@pytest.mark.parametrize("size", [5, 40])
def test_iterative_factorizations_break_no_graph(size):
    def function(a):
        (u, s, vh), (values, vectors) = linalg.svd(a), linalg.eigh(a + a.mT, "U")
        q, r = linalg.qr(a)
        rebuilt = u * s @ vh, vectors * values @ vectors.mT - a.mT, q @ r
        gaps = linalg.svdvals(a) - s, linalg.eigvalsh(a + a.mT) - values
        solved = a @ linalg.lu_solve(*linalg.lu_factor(a), a)
        return [*[each - a for each in (*rebuilt, solved)], *gaps]

    compiled, a = torch.compile(function, fullgraph=True), regular(size=size).float() / size
    for _ in range(4):
        assert all(each.abs().max() < 1e-4 for each in compiled(a))
    assert torch.stats(compiled).direct_calls
    for callee in (compiled, function):
        with pytest.raises(linalg.LinAlgError, match=r"svd.*finite"):
            callee(a * math.nan)
