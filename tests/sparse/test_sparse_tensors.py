"""What PyTorch has no answer for: derivatives of any order, refusals, memory and files."""

import io
import pathlib
import tracemalloc

import numpy as np
import pytest

import stridewise as torch
from tests.compiled import leaf, whole
from tests.sparse.matrices import matrix

PINNED = pathlib.Path(__file__).parents[1] / "serialization" / "version3.safetensors"
FUNCTIONS = {
    "product": lambda a, x: a @ x,
    "from the left": lambda a, x: x.t() @ a,
    "sampled": lambda a, x: torch.sparse.sampled_addmm(a, x, x.t().sin(), beta=2).to_dense(),
    "softmax": lambda a, x: torch.sparse.softmax(a, 0) @ x,
    "sum": lambda a, x: torch.sparse.sum(a.sin(), 1).to_dense() * x[:, 0],
    "square": lambda a, x: (a @ a.t()) @ x,
    "batch": lambda a, x: torch.stack([a, a.t().to_sparse(layout=a.layout)]) @ x,
    "arithmetic": lambda a, x: (a * x[:, :1] + a.t().to_sparse(layout=a.layout) * a).to_dense(),
}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name, layout):
    indices = matrix(4, 4, 7, "coo")._indices()

    def function(values, x):
        a = torch.sparse_coo_tensor(indices, values, (4, 4))
        return FUNCTIONS[name](a if layout == "coo" else getattr(a, f"to_sparse_{layout}")(), x)

    assert torch.autograd.gradcheck(function, (leaf(7), leaf(4, 2, seed=1)))
    assert torch.autograd.gradgradcheck(function, (leaf(7), leaf(4, 2, seed=1)))


def test_complex_derivatives():
    indices, x = matrix(4, 4, 7, "coo")._indices(), torch.complex(leaf(4, 2), leaf(4, 2, seed=1))
    values = torch.complex(leaf(7), leaf(7, seed=1))

    def function(values, x):
        a = torch.sparse_coo_tensor(indices, values, (4, 4))
        return a @ x, torch.sparse.sampled_addmm(a, x, x.t()).values(), (a @ a).values()

    assert torch.autograd.gradcheck(
        function, [each.detach().requires_grad_() for each in (values, x)]
    )


def test_transforms():
    a, x = matrix(5, 4, 9), whole(3, 4)
    full = a.to_dense()
    assert torch.equal(torch.vmap(lambda v: a @ v)(x), x @ full.t())
    assert torch.equal(torch.func.jacrev(lambda v: a @ v)(x[0]), full)
    assert torch.equal(torch.func.jacfwd(lambda v: a @ v)(x[0]), full)


def test_a_leaf_has_a_gradient_of_its_own_pattern():
    a, seen = matrix(5, 4, 9, "coo").requires_grad_(), []
    a.register_hook(lambda grad: seen.append(grad.layout) or grad * 2)
    (a @ torch.ones(4)).sum().backward()
    (a * 3).backward(torch.ones(5, 4))
    assert seen == [torch.sparse_coo] * 2 and a.grad.values().unique().tolist() == [8]
    assert torch.equal(a.grad.indices(), a.coalesce().indices())
    with pytest.raises(RuntimeError, match="leaf"):
        a.add_(matrix(5, 4, 9, "coo", seed=1))


@pytest.mark.parametrize("name", ["cos", "exp", "cumsum", "mean", "flatten", "tolist"])
def test_an_operator_without_a_kernel_is_named(name):
    with pytest.raises(NotImplementedError, match=f"{name} is not supported for sparse_csr"):
        getattr(matrix(5, 4, 9), name)()


SPELLINGS = {
    "NumPy's zero": lambda a, b: a.sum(np.int64(0), True),
    "a tensor of zero": lambda a, b: a.sum(torch.tensor(0), True),
    "axis": lambda a, b: a.sum(axis=1, keepdims=True),
    "axis of a join": lambda a, b: torch.cat([a, b], axis=1),
    "factors in reverse": lambda a, b: torch.addmm(a, mat2=b, mat1=a),
    "every dimension": lambda a, b: a.norm(3, (1, 0)),
    "an order by name": lambda a, b: torch.linalg.vector_norm(a, ord=1),
    "scaled bools": lambda a, b: a.bool().add(b.bool(), alpha=2),
    "scaled integers": lambda a, b: torch.addmm(a.int(), a.int(), b.int(), alpha=2.5),
}


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_arguments_mean_what_they_do_to_dense_tensors(name, layout):
    a, b, call = matrix(4, 4, 7, layout), matrix(4, 4, 7, layout, seed=1), SPELLINGS[name]
    torch.testing.assert_close(call(a, b).to_dense(), call(a.to_dense(), b.to_dense()))


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.any(0),
        lambda a: a.count_nonzero(0),
        lambda a: a.norm(2, 0),
        lambda a: a.norm(axis=0),
        lambda a: a.norm(keepdims=True),
        lambda a: torch.linalg.vector_norm(a, 2, 0),
        lambda a: torch.linalg.norm(a, None, 0),
        lambda a: torch.linalg.norm(a, 0),
    ],
)
def test_a_reduction_of_a_part_is_not_taken_for_one_of_the_whole(call):
    with pytest.raises(NotImplementedError, match="not supported for sparse_csr"):
        call(matrix(5, 4, 9))


def test_alpha_does_not_promote_integers():
    a, b = matrix(4, 4, 7).int(), matrix(4, 4, 7, seed=1).int()
    with pytest.raises(RuntimeError, match="alpha must not be float"):
        a.add(b, alpha=0.5)


def test_out_and_meta_and_autocast():
    a, x, out = matrix(5, 4, 9), whole(4, 3), torch.empty(0)
    assert torch.mm(a, x, out=out) is out and torch.equal(out, a.to_dense() @ x)
    twice = torch.zeros(1, 1, layout=torch.sparse_csr)
    torch.testing.assert_close(torch.add(a, a, out=twice), a * 2)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(twice, a)
    assert (a.to("meta").t() @ torch.empty(5, 2, device="meta")).shape == (4, 2)
    with torch.autocast("cpu"):
        assert (a @ x).dtype is torch.bfloat16


def test_memory_follows_the_entries():
    size = 10**6
    tracemalloc.start()
    try:
        a = matrix(size, size, 1000, "coo").requires_grad_()
        b = torch.sparse.softmax((a + a.t()) * a, 1).to_sparse_csr()
        (torch.cat([b, b]) @ torch.ones(size)).sum().backward()
        assert a.grad._nnz() <= 1000 and repr(a.index_select(0, torch.tensor([3, 0])))
        assert tracemalloc.get_traced_memory()[1] < 200 * size
    finally:
        tracemalloc.stop()


def stored():
    loose = torch.sparse_coo_tensor([[2, 0, 2], [1, 3, 1]], [1.0, 2.0, 3.0], (3, 4))
    narrow = [torch.tensor(each, dtype=torch.int32) for each in ([0, 1, 1], [1])]
    return {
        "coo": loose,
        "again": loose,
        "transposed": loose.t(),
        "csc": loose.to_sparse_csc().double(),
        "bsr": torch.sparse_bsr_tensor(*narrow, torch.arange(6.0).view(1, 2, 3), (4, 6)),
        "weight": torch.nn.Parameter(loose.coalesce()),
    }


def assert_is_stored(loaded):
    torch.testing.assert_close(loaded, stored(), rtol=0, atol=0)
    assert loaded["coo"] is loaded["again"] and loaded["coo"]._nnz() == 3
    assert isinstance(loaded["weight"], torch.nn.Parameter) and loaded["weight"].requires_grad
    assert loaded["weight"].is_coalesced() and loaded["bsr"].col_indices().dtype is torch.int32


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("shape", [(40, 9), (9, 40)])
def test_low_rank_factors(layout, shape):
    a = matrix(*shape, 90, layout, dtype=torch.float64)
    for function in (torch.svd_lowrank, torch.pca_lowrank):
        factors = [(torch.manual_seed(0), function(x, 3))[1] for x in (a, a.to_dense())]
        torch.testing.assert_close(*[u * s @ v.t() for u, s, v in factors])


def test_a_scaler_looks_at_sparse_gradients():
    table = torch.nn.Embedding(5, 2, sparse=True, _weight=torch.zeros(5, 2))
    optimizer, scaler = torch.optim.SGD(table.parameters(), lr=1), torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(table(torch.tensor([1, 1])).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert table.weight[:, 0].tolist() == [0, -2, 0, 0, 0]


def test_export_refuses_a_sparse_input():
    with pytest.raises(torch.export.ExportError, match="is a sparse tensor"):
        torch.export.export(torch.nn.Identity(), (matrix(5, 4, 9),))


def saved(library, value, **options):
    library.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def test_version_3_opens_for_ever():
    assert_is_stored(torch.load(PINNED))


def test_only_a_file_with_sparse_tensors_has_version_3():
    assert b'"stridewise.version":"3"' in saved(torch, stored()).getvalue()
    assert b'"stridewise.version":"1"' in saved(torch, torch.ones(2)).getvalue()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_zipped", [True, False])
def test_checkpoints_go_to_pytorch_and_back(is_zipped):
    pytorch = pytest.importorskip("torch")
    theirs = pytorch.load(saved(torch, stored(), format="pytorch"))
    assert theirs["bsr"].to_dense().tolist() == stored()["bsr"].to_dense().tolist()
    assert_is_stored(torch.load(saved(pytorch, theirs, _use_new_zipfile_serialization=is_zipped)))


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_bad_indices_in_a_file_are_refused(format):
    a = matrix(5, 4, 9)
    a.col_indices()[0] = 4
    with pytest.raises(RuntimeError, match="the index 4"):
        torch.load(saved(torch, a, format=format)) @ torch.ones(4)


def test_attributes_go_to_pytorchs_format():
    tensors = [matrix(3, 3, 4), torch.nn.Parameter(matrix(3, 3, 4))]
    for tensor in tensors:
        tensor.tag = "kept"
    for library in (torch, pytest.importorskip("torch")):
        loaded = library.load(saved(torch, tensors, format="pytorch"))
        assert [(x.tag, x.requires_grad) for x in loaded] == [("kept", False), ("kept", True)]


def test_lbfgs_takes_sparse_gradients():
    def trained(sparse):
        table = torch.nn.Embedding(4, 2, sparse=sparse, _weight=torch.arange(8.0).view(4, 2))
        optimizer = torch.optim.LBFGS(table.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := table(torch.tensor([1, 1, 3])).square().sum()).backward()
            return loss.detach()

        optimizer.step(closure)
        return table.weight

    torch.testing.assert_close(trained(True), trained(False))


def test_a_model_with_a_sparse_buffer_is_quantized():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    model.register_buffer("edges", matrix(3, 3, 4))
    assert isinstance(torch.quantization.quantize_(model)[0], torch.quantization.QuantizedLinear)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_new_zeros_keeps_the_layout(layout):
    model = torch.eye(3, dtype=torch.float64).to_sparse(layout=layout)
    zeros = model.new_zeros(10**6, 10**6)
    assert (zeros.layout, zeros.dtype, zeros._nnz()) == (layout, torch.float64, 0)
    assert model.new_zeros(2, layout=torch.strided).tolist() == [0, 0]
