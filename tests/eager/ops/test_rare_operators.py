"""Operators for which PyTorch ships few samples or none."""

import pytest

import stridewise as torch
from tests.compiled import assert_compiles, leaf, noise
from tests.eager.ops.parity import assert_parity, assert_same_derivatives, cases

GRIDS = "t([0.1, 0.3]), t([0, 2], dtype=torch.int32)"


@cases(f"""
    torch.geqrf(complexes(2, 4, 3)), numbers(2, 5).geqrf(), numbers(3, 3).lu(get_infos=True)
    torch.orgqr(*torch.geqrf(complexes(2, 4, 3)))
    torch.ormqr(*torch.geqrf(complexes(4, 3)), complexes(2, 4), False, True)
    x = complexes(6, 6); x = x + x.mH; linalg.ldl_factor_ex(x, hermitian=True)
    x = complexes(2, 6, 6); linalg.ldl_solve(*linalg.ldl_factor(x.tril(-1)), complexes(6, 2))
    x = complexes(6, 6).tril(-1); f = linalg.ldl_factor(x, hermitian=True); linalg.ldl_solve(*f, x, hermitian=True)
    linalg.ldl_factor(torch.ones(2, 2))
    linalg.ldl_solve(numbers(2, 2), t([1, 5], dtype=torch.int32), numbers(2, 1))
    torch.vander(t([1, 2, 3])), torch.vander(numbers(2), 1), torch.vander(numbers(2), 4, True)
    torch.chain_matmul(numbers(2, 3), numbers(3, 4), numbers(4, 2))
    torch.frobenius_norm(numbers(2, 3), [0, 1]), torch.nuclear_norm(numbers(2, 3), True)
    [torch.norm_except_dim(numbers(2, 3, 4), 1, dim) for dim in (0, 1, 2, -1, -2)]
    torch.norm_except_dim(numbers(3))
    torch.range(1, 4), torch.range(0, 1, 0.3), torch.range(5, 0, -2, dtype=torch.int32)
    torch.range(1, 0)
    torch.slice_copy(counting(3, 5), 1, 1, None, 2), torch.detach_copy(counting(2, 3))
    torch.view_as_real_copy(complexes(2)), torch.view_as_complex_copy(numbers(3, 2))
    torch.unsafe_split_with_sizes(counting(3), [1, 2])
    torch.histogramdd(numbers(40, 2), [3, 2], range=[-1, 1, 0, 2], weight=numbers(40), density=True)
    torch.segment_reduce(numbers(5, 2), "mean", lengths=t([2, 0, 3]))
    torch.segment_reduce(numbers(1, 5), "max", offsets=t([[0, 2, 2, 5]]), axis=1)
    torch.segment_reduce(numbers(5), "sum", lengths=t([2, 2]))
    torch.fake_quantize_per_tensor_affine(numbers(50).float(), 0.1, 3, 0, 15)
    torch.fake_quantize_per_tensor_affine(numbers(9).float(), t(0.1), t(3).int(), -4, 15)
    torch.fake_quantize_per_tensor_affine(numbers(3), 0.1, 30, 0, 15)
    torch.fake_quantize_per_channel_affine(numbers(3, 2, 4).float(), {GRIDS}, axis=1, quant_min=-4, quant_max=7)
    x = numbers(50).requires_grad_(); torch.autograd.grad(torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15).sum(), x)
""")
def test_as_pytorch(source):
    assert_parity(source)


@cases("""
    x = complexes(4, 3); linalg.householder_product(x, x[0, :2])
    x = numbers(4, 4); torch.ormqr(x, x[0], x)
    x = numbers(5, 2); torch.norm_except_dim(x)
""")
def test_derivatives(source):
    assert_same_derivatives(source)


def test_as_strided_scatter_has_the_true_gradient():
    def scatter(x, src):
        return x[1:].as_strided_scatter(src, (2, 2), (1, 2), 4)

    assert torch.autograd.gradcheck(scatter, (leaf(3, 3), leaf(2, 2)))


@pytest.mark.parametrize("largest", [True, False])
def test_lobpcg_solves_the_generalised_problem(largest):
    a, b = (x @ x.mT + torch.eye(6) for x in (leaf(2, 6, 6), leaf(2, 6, 6, seed=1)))
    values, vectors = torch.lobpcg(a, 2, b, largest=largest)
    every = torch.linalg.eigvals(b.inverse() @ a).real.sort(descending=largest).values
    torch.testing.assert_close(values, every[:, :2])
    torch.testing.assert_close(a @ vectors, b @ vectors * values.unsqueeze(-2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.orgqr(*x.geqrf()),
        lambda x: torch.linalg.ldl_solve(*torch.linalg.ldl_factor(x), x),
        lambda x: torch.segment_reduce(x, "prod", lengths=torch.tensor([1, 3])),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        lambda x: torch.histogramdd(x[:, :2], 2).hist,
        lambda x: torch.sqrt_(x.abs()),
    ],
)
def test_compiled_and_batched(function):
    batch = noise(3, 4, 4)
    assert_compiles(function, batch[0])
    torch.testing.assert_close(torch.vmap(function)(batch), torch.stack([*map(function, batch)]))
