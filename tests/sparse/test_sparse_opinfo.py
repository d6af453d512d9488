"""PyTorch's own samples for the operators that take sparse tensors."""

import unittest

import numpy as np
import pytest

import stridewise

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

LAYOUTS = "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"
DTYPES = "float64", "int64", "complex128"
SAMPLED = [
    pytest.param(op, layout, id=f"{op.full_name}-{layout}")
    for op in op_db
    for layout in LAYOUTS
    if op.supports_sparse_layout(getattr(torch, layout)) and not op.name.startswith("masked.")
    if (op.name, layout) != ("randn_like", "sparse_coo")  # PyTorch refuses every sample.
]
WITH_OWN_SAMPLES = [op for op in op_db if op.name.startswith("sparse.") or op.name == "to_sparse"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ours(value):
    if isinstance(value, (torch.dtype, torch.layout)):
        return getattr(stridewise, str(value).removeprefix("torch."))
    if isinstance(value, (list, tuple)):
        return tuple(map(ours, value))
    if not isinstance(value, torch.Tensor):
        return value
    source = value.detach()
    if source.layout is torch.strided:
        tensor = stridewise.tensor(source.resolve_conj().numpy())
    elif source.is_sparse:
        parts = ours((source._indices(), source._values()))
        tensor = stridewise.sparse_coo_tensor(
            *parts, source.shape, is_coalesced=source.is_coalesced()
        )
    else:
        by_rows = source.layout in (torch.sparse_csr, torch.sparse_bsr)
        names = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
        parts = [ours(getattr(source, name)()) for name in (*names, "values")]
        tensor = stridewise.sparse_compressed_tensor(
            *parts, source.shape, layout=ours(source.layout)
        )
    return tensor.requires_grad_(value.requires_grad)


def our_function(name):
    found = stridewise.Tensor if name == "to_sparse" else stridewise
    for part in name.split("."):
        found = getattr(found, part)
    return found


def assert_same(got, expected, note, with_values=True):
    assert (got.layout, got.dtype) == ours((expected.layout, expected.dtype)), note
    assert got.shape == expected.shape, note
    if with_values:
        wanted = expected.detach().to_dense().resolve_conj().numpy()
        np.testing.assert_allclose(
            got.detach().to_dense().numpy(), wanted, 1e-6, 1e-9, err_msg=note
        )


def described(sample):
    return f"{sample.input.shape} {sample.input.dtype} {sample.kwargs}"


def both_results(op, sample):
    """Ours and PyTorch's, each with its arguments. None where PyTorch refuses its own sample."""
    theirs = sample.input, *sample.args
    try:
        expected = op(*theirs, **sample.kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None
    arguments, options = ours(theirs), {name: ours(x) for name, x in sample.kwargs.items()}
    return our_function(op.name)(*arguments, **options), arguments, expected, theirs


def sparse_samples(op, layout, dtype):
    """The operator's own, or if it has none for the layout, its dense ones converted."""
    try:
        return list(op.sample_inputs_sparse(layout, "cpu", dtype))
    except (NotImplementedError, unittest.SkipTest):
        block = (1, 1) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
        samples = list(op.sample_inputs("cpu", dtype))
        for sample in samples:
            is_fit = layout is torch.sparse_coo or sample.input.ndim == 2
            source = sample.input if is_fit else sample.input.reshape(1, -1)
            sample.input = source.to_sparse(layout=layout, blocksize=block)
        return samples


@pytest.mark.parametrize(("op", "layout"), SAMPLED)
@pytest.mark.sweep(one_in=3)
def test_values(op, layout):
    torch.manual_seed(0)
    compared = 0
    for dtype in [getattr(torch, name) for name in DTYPES]:
        is_supported = op.supports_dtype(dtype, "cpu")
        for sample in sparse_samples(op, getattr(torch, layout), dtype) if is_supported else ():
            if results := both_results(op, sample):
                assert_same(results[0], results[2], described(sample), "rand" not in op.name)
                compared += 1
    assert compared


@pytest.mark.parametrize("op", WITH_OWN_SAMPLES, ids=lambda op: op.full_name)
def test_values_and_gradients(op):
    torch.manual_seed(0)
    for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True):
        got, arguments, expected, theirs = both_results(op, sample)
        assert_same(got, expected, described(sample))
        if expected.layout is not torch.strided and expected.ndim > 2 and not expected.is_sparse:
            continue  # PyTorch cannot differentiate a compressed batch.
        for result in (got, expected):
            result.to_dense().square().sum().backward()
        for own, other in zip(arguments, theirs):
            if getattr(other, "grad", None) is not None:
                assert_same(own.grad, other.grad, described(sample))
