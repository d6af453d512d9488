"""Sparse tensors on a GPU."""

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise.eager.cuda import language, nvrtc
from tests.compiled import assert_same, noise, whole
from tests.cuda.comparing import assert_as_on_cpu
from tests.sparse.matrices import LAYOUTS, blocks, matrix

pytestmark = pytest.mark.usefixtures("gpu")


def as_on_cpu(function, sparse, *dense, exact=True):
    """Eagerly, and compiled."""

    def with_matrix(*tensors):
        return function(sparse.to(tensors[0].device), *tensors)

    on_gpu, compiled = sparse.cuda(), torch.compile(function)
    assert_as_on_cpu(with_matrix, *dense, exact=exact, callee=lambda *x: compiled(on_gpu, *x))
    assert_as_on_cpu(with_matrix, *dense, exact=exact, callee=with_matrix)


def step(a, x):
    a, x = a.detach().requires_grad_(), x.detach().requires_grad_()
    y = (a @ x + 1).relu()
    by_a, by_x = torch.autograd.grad(y.square().sum(), (a, x))
    return y.detach(), by_a.to_dense(), by_x


@pytest.mark.parametrize(("layout", "columns"), list(zip(LAYOUTS, [(), (5,), (1,)])))
def test_products_and_their_gradients(layout, columns):
    as_on_cpu(step, matrix(40, 30, 300, layout), whole(30, *columns))


def test_a_product_and_what_follows_it_are_one_kernel():
    report = torch.explain(lambda a, x: (a @ x + 1).relu())(
        matrix(40, 30, 300).cuda(), whole(30, 5).cuda()
    )
    assert len(report.kernels) == 1 and not (report.breaks or report.fallbacks)


def test_blocks():
    as_on_cpu(lambda w, x: (F.linear(x, w), w @ x[0]), blocks(2, 5, (8, 3)), whole(4, 15))


@pytest.mark.parametrize("columns", [(), (2,)])
def test_a_long_row_is_shared(columns):
    a, x = matrix(300, 50, 140_000, "coo", hub=0.6), whole(50, *columns)
    kernels = torch.explain(torch.matmul)(a.cuda(), x.cuda()).kernels
    assert any("chunk" in kernel.loops for kernel in kernels)
    assert_same(torch.compile(torch.matmul)(a.cuda(), x.cuda()).cpu(), a @ x, exact=True)


def test_a_tall_band():
    a = torch.sparse.spdiags(whole(2, 17_000), torch.tensor([0, 3]), (17_000, 17_000))
    x = whole(17_000)
    assert_same(torch.compile(torch.mv)(a.cuda(), x.cuda()).cpu(), a @ x, exact=True)


def test_the_real_compiler_takes_every_kind_of_kernel():
    pytest.importorskip("cupy")

    def function(a, w, x):
        return a @ x, a @ x[:, 0], torch.sparse.mm(a, x, "amax"), w @ x

    arguments = matrix(300, 50, 140_000, "coo"), blocks(2, 5, (8, 10)), whole(50, 2)
    kernels = torch.explain(function)(*[each.cuda() for each in arguments]).kernels
    functions = {kernel.source.removeprefix(language.prelude()) for kernel in kernels}
    assert nvrtc.compile(language.prelude() + "".join(sorted(functions)), "sm_80").cubin


def test_other_operators():
    def function(a, x):
        sampled = torch.sparse.sampled_addmm(a, x, x.t())
        shares = torch.sparse.softmax(sampled.to_sparse_coo(), 1)
        return shares.values(), torch.sparse.mm(a, x, "amax"), (a @ a + a).to_dense()

    as_on_cpu(function, matrix(12, 12, 50), noise(12, 3), exact=False)


def test_a_dense_matrix_is_converted():
    def function(x):
        coo, csr = x.to_sparse(), x.to_sparse_csr()
        return coo.indices(), coo.values(), csr.crow_indices(), csr.col_indices(), csr.values()

    assert_as_on_cpu(function, matrix(12, 9, 30).to_dense(), exact=True, callee=function)


def test_indices_that_were_changed_are_refused():
    a, x, compiled = matrix(40, 30, 300).cuda(), whole(30).cuda(), torch.compile(torch.mv)
    compiled(a, x)
    a.col_indices()[3] = 10**6
    for function in (torch.mv, compiled):
        with pytest.raises(RuntimeError, match="index 1000000"):
            function(a, x).cpu()
