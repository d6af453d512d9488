"""Comparing compiled code with eager mode."""

from unittest import mock

import numpy as np

import stridewise as torch
from stridewise.passes import pipeline

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-11}


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.tensor(np.random.default_rng(seed).uniform(-1, 1, shape), dtype=dtype)


def whole(*shape, seed=0, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.tensor(np.random.default_rng(seed).integers(-4, 5, shape)).to(dtype)


def leaf(*shape, seed=0):
    return noise(*shape, seed=seed, dtype=torch.float64).requires_grad_()


def via_eager_kernel(x):
    """The same floats, by way of a kernel that graphs have to call."""
    return torch.ldexp(*x.frexp())


def repeated(function, *args, **kwargs):
    """Enough equal calls for the last to take the quickest way that there is."""
    return [function(*args, **kwargs) for _ in range(4)]


def outcome(function, *args):
    """The call's result, or the type of the error that it raises."""
    try:
        return function(*args)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
        return type(error)


def as_array(tensor):
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def assert_same(got, expected, exact=False, path="result"):
    """Tensors must agree in their layout too. Exact also tells 0.0 from -0.0."""
    assert type(got) is type(expected), f"{path} is {got!r}, not {expected!r}"
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(got, expected, exact, path)
    elif isinstance(expected, dict):
        assert list(got) == list(expected), path
        for key in expected:
            assert_same(got[key], expected[key], exact, f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert_same(dict(enumerate(got)), dict(enumerate(expected)), exact, path)
    else:
        assert got == expected, path


def _assert_same_tensor(got, expected, exact, path):
    for fact in (lambda x: (x.dtype, x.shape, x.requires_grad), torch.Tensor.stride):
        assert fact(got) == fact(expected), path
    tolerance = 0 if exact else TOLERANCES.get(expected.dtype.to_real(), 0)
    got, expected = as_array(got), as_array(expected)
    if tolerance:
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=path)
    elif got.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(got, expected, path)
        signs = [np.signbit(each[expected == 0]) for each in (got, expected)]
        np.testing.assert_array_equal(*signs, f"the signs of zeros in {path}")


def assert_compiles(function, *args, exact=False, **options):
    """The results, and what becomes of the arguments, are those of eager mode."""

    def observe(callee):
        copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
        return {"returned": callee(*copies), "arguments": copies}

    assert_same(observe(torch.compile(function, **options)), observe(function), exact)


def as_in_eager(scenario):
    """Make a test of a function that takes `compile` and returns what it saw."""

    def observe(compile):
        torch.manual_seed(0)
        return scenario(compile)

    return lambda: assert_same(observe(torch.compile), observe(lambda function: function))


def assert_steps_agree(prepare, calls=6):
    """Repeat a step, compiled and eager, by default often enough to run directly if it can.

    `prepare()` builds everything anew. It returns the step, and a function that is given the step,
    calls it once, and returns all that is to be compared. The result is the count of direct calls.
    """
    (step, run), (eager_step, run_eagerly) = prepare(), prepare()
    compiled = torch.compile(step)
    for call in range(calls):
        torch.manual_seed(call)
        got = run(compiled)
        torch.manual_seed(call)
        assert_same(got, run_eagerly(eager_step), path=f"call {call}")
    return torch.stats(compiled).direct_calls


def graphs_of(function, *args):
    """The graphs of one call, as the first pass gets them."""
    with mock.patch.object(pipeline, "run_passes", wraps=pipeline.run_passes) as runner:
        torch.compile(function)(*args)
    calls = [call.args for call in runner.call_args_list]
    return [graph for graph, passes, _ in calls if passes is pipeline.CPU_PASSES]


def compilations(compiled):
    return torch.stats(compiled).graphs_compiled
