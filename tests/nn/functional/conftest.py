"""Comparing a function with PyTorch's, in every way that a program could tell them apart."""

import contextlib
import warnings

import numpy as np
import pytest

import stridewise
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import Primitive, map_results, specs_of
from tests.compiled import assert_steps_agree


def make(library, source, dtype, position):
    """A shape becomes seeded normal numbers. Floats require a gradient."""
    if isinstance(source, tuple):
        source = np.random.default_rng(position).standard_normal(source)
    tensor = library.from_numpy(np.array(source))
    return tensor.to(dtype).requires_grad_() if tensor.is_floating_point() else tensor


def as_array(tensor):
    return tensor.detach().double().numpy().copy()


def weighted_sum(library, tensors):
    total = 0
    for tensor in tensors:
        weights = np.linspace(0.5, 1.5, tensor.numel()).reshape(tuple(tensor.shape))
        total = total + (tensor * library.from_numpy(weights)).sin().sum()
    return total


def observe(library, function, sources, dtype, order):
    """The results' metadata; and their values, followed by derivatives up to `order`."""
    inputs = [make(library, each, getattr(library, dtype), at) for at, each in enumerate(sources)]
    results = function(library.nn.functional, *inputs)
    results = results if isinstance(results, tuple) else (results,)
    metadata = [
        (each.shape, str(each.dtype).split(".")[1], each.is_contiguous()) for each in results
    ]
    values, variables = [*map(as_array, results)], [x for x in inputs if x.requires_grad]
    for remaining in reversed(range(order)):
        total = weighted_sum(library, [each for each in results if each.requires_grad])
        results = library.autograd.grad(
            total, variables, create_graph=remaining > 0, materialize_grads=True
        )
        values += map(as_array, results)
    return metadata, values


@contextlib.contextmanager
def decomposed():
    """Run each primitive as the compiler does: through its decomposition, if it has one."""
    execute = Primitive.execute

    def decompose(primitive, operands, attrs):
        if primitive.decomposition is None:
            return execute(primitive, operands, attrs)
        operands = [x.detach() if isinstance(x, stridewise.Tensor) else x for x in operands]
        specs = primitive.infer(specs_of(operands), attrs)
        if isinstance(primitive, Elementwise):
            dtype = primitive.promoted(specs_of(operands))
            operands = [stridewise.as_tensor(x, dtype=dtype).expand(specs.shape) for x in operands]
        results = primitive.decomposition(*operands, **attrs)
        layouts = iter(specs if isinstance(specs, tuple) else [specs])
        return map_results(lambda result: laid_out(result, next(layouts)), results)

    def laid_out(result, spec):
        assert (result.shape, result.dtype) == (spec.shape, spec.dtype)
        return stridewise.empty_strided(spec.shape, spec.strides, dtype=spec.dtype).copy_(result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Primitive, "execute", decompose)
        yield


def assert_same(got, want, tolerance):
    assert got[0] == want[0]
    for at, (ours, theirs) in enumerate(zip(got[1], want[1], strict=True)):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"observation {at}")


def check_half_types(function, sources):
    """A half type's result is the float32 result of the same inputs, rounded once."""
    F = stridewise.nn.functional
    narrow = [make(stridewise, each, stridewise.bfloat16, at) for at, each in enumerate(sources)]
    wide = [x.detach().float() if x.is_floating_point() else x for x in narrow]
    got, want = (function(F, *inputs) for inputs in (narrow, wide))
    got, want = (got[0], want[0]) if isinstance(got, tuple) else (got, want)
    assert got.dtype is stridewise.bfloat16
    np.testing.assert_array_equal(as_array(got), as_array(want.bfloat16()))
    got.sum().backward()


def check_reads_no_values(function, sources):
    inputs = [make(stridewise, each, stridewise.float32, 0).to("meta") for each in sources]
    result = function(stridewise.nn.functional, *inputs)
    assert (result[0] if isinstance(result, tuple) else result).is_meta


def check_compiled(function, sources, dtype):
    """Forward only, since backward passes take longer to compile. The layers' tests have those."""

    def step(*inputs):
        return function(stridewise.nn.functional, *inputs)

    def run(step):
        inputs = [make(stridewise, each, dtype, at).detach() for at, each in enumerate(sources)]
        return step(*inputs), inputs

    assert_steps_agree(lambda: (step, run))


@pytest.fixture
def agree():
    """`agree(lambda F, x: ..., shape_or_values, ...)` runs it eager, decomposed and compiled."""
    torch = pytest.importorskip("torch")

    def check(function, *sources, order=2, dtype="float64", half=True, meta=True):
        tolerance = 1e-8 if dtype == "float64" else 1e-4
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            want = observe(torch, function, sources, dtype, order)
        assert_same(observe(stridewise, function, sources, dtype, order), want, tolerance)
        with decomposed():
            assert_same(observe(stridewise, function, sources, dtype, order), want, tolerance)
        check_compiled(function, sources, getattr(stridewise, dtype))
        if half:
            check_half_types(function, sources)
        if meta:
            check_reads_no_values(function, sources)

    return check


@pytest.fixture
def refuse():
    """`refuse(lambda F, x: ..., shape_or_values, ...)` checks that we raise what PyTorch does."""
    torch = pytest.importorskip("torch")

    def check(function, *sources):
        with pytest.raises(Exception) as expected:
            observe(torch, function, sources, "float32", 0)
        with pytest.raises(expected.type):
            observe(stridewise, function, sources, "float32", 0)

    return check
