"""Products, contractions, factorizations and Fourier transforms."""

import random

import pytest

import stridewise
from tests.eager.ops.parity import assert_parity, assert_same_derivatives, cases


@pytest.mark.parametrize("seed", range(60))
def test_random_einsum_equations(seed):
    rng = random.Random(seed)
    sizes = {letter: rng.choice([0, 1, 2, 2, 3, 3, 4]) for letter in "abcD"}
    terms, operands = [], []
    for _ in range(rng.randint(1, 4)):
        letters = rng.choices(list(sizes), k=rng.randint(0, 3))
        shape = [1 if rng.random() < 0.1 else sizes[letter] for letter in letters]
        if rng.random() < 0.3:
            at = rng.randint(0, len(letters))
            letters.insert(at, "...")
            shape[at:at] = rng.choice([[], [2], [3, 1], [3, 2]])
        terms.append("".join(letters))
        operands.append(f"numbers(*{shape})")
    used = [*sorted(set("".join(terms)) - {"."}), "..."]
    output = "->" + "".join(rng.sample(used, rng.randint(0, len(used)))) if seed % 3 else ""
    assert_parity(f"torch.einsum('{','.join(terms)}{output}', {', '.join(operands)}).contiguous()")


@cases("""
    counting(2, 3) @ counting(2, 3)
    counting(2, 3) @ counting(3, 2).double()
    counting(3) @ counting(4)
    t(1.0) @ counting(1)
    counting(2, 3) @ 2
    counting(2, 1, 2, 3) @ counting(4, 3, 2), counting(3) @ counting(2, 3, 4), counting(2, 0) @ counting(0, 3)
    counting(2, 3).long() @ counting(3).long(), counting(4, 3, 2).mT @ counting(3, 2)
    counting(2, 3).half() @ counting(3, 2).half(), counting(3).bfloat16().dot(counting(3).bfloat16())
    counting(2, 3).mm(counting(3))
    counting(2, 2, 2).bmm(counting(1, 2, 2))
    torch.addmm(t(float("nan")), counting(2, 3), counting(3, 2), beta=0, alpha=2)
    torch.addmm(counting(3, 2, 2), counting(2, 3), counting(3, 2))
    torch.addmm(counting(2, 2).T, counting(2, 3), counting(3, 2)), counting(2, 2).addr_(counting(2), counting(2))
    complexes(3).vdot(complexes(3)), torch.kron(counting(2), counting(2, 2))
    torch.tensordot(counting(2, 3, 4), counting(4, 3, 2), ([1, 2], [1, 0])), torch.inner(counting(2, 3), counting(3))
    torch.tensordot(counting(2, 3), counting(2, 3), 1)
    torch.einsum(counting(2, 3), [0, 1], counting(3, 2), [1, ...], [..., 0]).contiguous()
    torch.einsum("i j, j -> i", [counting(2, 3), counting(3)]), torch.einsum("ii", counting(2, 2).int())
    x = counting(2, 2); torch.einsum("ii->i", x).zero_(), x
    torch.einsum("ij->ii", counting(2, 2))
    torch.einsum("ij->k", counting(2, 2))
    torch.einsum("i", counting(2, 2))
    torch.einsum("i,i", counting(2))
    torch.einsum("i1", counting(2, 2))
    torch.einsum("...i...", counting(2, 2))
    torch.cdist(numbers(2, 30, 3), numbers(4, 3)), torch.cdist(numbers(3, 2), numbers(4, 2), 1)
    linalg.inv(numbers(2, 3, 3)), linalg.solve(numbers(3, 3), numbers(2, 3, 2)), linalg.qr(numbers(4, 3))
    linalg.solve(numbers(2, 2, 2), numbers(2, 2)).contiguous(), linalg.inv(numbers(0, 0)), linalg.det(numbers(0, 0))
    linalg.inv(counting(2, 3))
    linalg.inv(counting(2, 2).long())
    linalg.inv(counting(2, 2).half())
    linalg.solve(counting(2, 2), counting(3))
    linalg.inv_ex(torch.stack([torch.eye(2), torch.ones(2, 2)])).info, torch.ones(2, 2).slogdet()
    linalg.cholesky_ex(torch.stack([torch.eye(2), counting(2, 2), torch.eye(2) / 0 * 0])).info
    linalg.solve_triangular(numbers(9, 2, 2), numbers(2, 3), upper=True, unitriangular=True).contiguous()
    linalg.matrix_rank(counting(3, 3)), linalg.pinv(counting(3, 3).double()), counting(2, 2).logdet()
    linalg.norm(counting(2, 3, 2)), linalg.norm(counting(2, 3), -1), linalg.norm(counting(2, 3), "nuc", keepdim=True)
    linalg.norm(counting(3), "fro")
    linalg.norm(counting(2, 3), 3)
    linalg.multi_dot([numbers(3), numbers(3, 9), numbers(9, 2), numbers(2)]), counting(2, 2).matrix_power(-3).contiguous()
    [each.contiguous() for each in linalg.lstsq(numbers(5, 2), numbers(5, 3), driver="gelsd")]
    fft.fft(t([1, 2, 3])), fft.irfft(complexes(4), 5, norm="ortho"), fft.fftfreq(5, 0.5)
    fft.rfft(complexes(4))
    fft.fft(counting(4), 0)
    fft.fft(t(1.0))
""")
def test_behaves_as_pytorch(source):
    assert_parity(source)


@pytest.mark.parametrize("kind", ["numbers", "complexes"])
@cases("""
    x = {0}(3, 3); torch.einsum("ij,jk,kk->ik", x, x, x)
    x = {0}(2, 3, 3); linalg.solve(x, x[0, 0]) + linalg.inv(x)[:, 0]
    x = {0}(3, 3); linalg.solve_triangular(x, x.T, upper=False, left=False)
    x = {0}(2, 3, 3); x.det() + x.slogdet().sign * x.slogdet().logabsdet
    x = {0}(3, 3); linalg.cholesky(x @ x.mH + torch.eye(3))
    x = {0}(4, 3); torch.cat(linalg.qr(x))
    x = {0}(2, 4); torch.cat(linalg.qr(x), 1)
    x = {0}(4, 3); linalg.lu_factor(x).LU + linalg.lu_factor(x.T).LU.T
    x = {0}(4, 3); u, s, vh = linalg.svd(x, full_matrices=False); (u * s * s) @ vh + linalg.svdvals(x)
    x = {0}(2, 4); u, s, vh = linalg.svd(x); u @ vh[:2]
    x = {0}(3, 3); w, v = linalg.eigh(x + x.mH); (v * w.exp()) @ v.mH + linalg.eigvalsh(x + x.mH)
    x = {0}(3, 3); w, v = linalg.eig(x); (v * w.exp()) @ v.inverse()
    x = {0}(4, 2); linalg.pinv(x) + linalg.pinv(x.T).T
    x = {0}(3, 3); x.matrix_exp()
    x = {0}(3, 4); fft.irfft2(fft.fft(x, 5), (4, 6)) + fft.hfft(x, 6, norm="forward")[0]
    x = {0}(3, 4); fft.rfftn(x.real, norm="ortho") + fft.ihfft(x.real, 5)
""")
def test_differentiates_as_pytorch(source, kind):
    assert_same_derivatives(source.format(kind))


@cases("""
    x = torch.eye(3).requires_grad_(); linalg.svd(x).S.sum().backward(); x.grad.contiguous()
    x = torch.eye(3).requires_grad_(); linalg.eigh(x)[0].sum().backward(); x.grad.contiguous()
    x = torch.eye(3, 2).requires_grad_(); linalg.pinv(x).sum().backward(); x.grad.contiguous()
    x = counting(2, 2).requires_grad_(); torch.cdist(x, x).sum().backward(); x.grad
""")
def test_degenerate_inputs_have_finite_gradients(source):
    assert_parity(source)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    x = stridewise.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    x.det().backward()
    stridewise.testing.assert_close(x.grad, stridewise.tensor([[4.0, -2.0], [-2.0, 1.0]]))


@pytest.mark.parametrize("name", ["inv", "cholesky", "lu_factor"])
def test_a_singular_matrix_raises_linalg_error(name):
    with pytest.raises(stridewise.linalg.LinAlgError):
        getattr(stridewise.linalg, name)(stridewise.ones(2, 2))
