"""Run the same source text on PyTorch and on us, and compare all that a caller can see."""

import ast
import math
import warnings

import numpy as np
import pytest

import stridewise

torch = pytest.importorskip("torch")

ERRORS = (IndexError, ValueError, TypeError, RuntimeError)


def cases(text):
    """Parametrize a test with the lines of a text."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return pytest.mark.parametrize("source", lines)


def _namespace(library):
    generator = np.random.default_rng(0)

    def numbers(*shape, dtype=library.float64):
        values = generator.normal(size=shape)
        if dtype.is_complex:
            values = values + 1j * generator.normal(size=shape)
        return library.tensor(values).to(dtype)

    def counting(*shape):
        return library.arange(float(math.prod(shape))).view(shape).clone()

    return {
        "torch": library,
        "linalg": library.linalg,
        "fft": library.fft,
        "np": np,
        "t": library.tensor,
        "numbers": numbers,
        "complexes": lambda *shape: numbers(*shape, dtype=library.complex128),
        "counting": counting,
        "channels_last": lambda *shape: counting(*shape).to(memory_format=library.channels_last),
    }


def evaluate(library, source):
    """The value of the last of some statements."""
    *statements, last = ast.parse(source).body
    names = _namespace(library)
    exec(compile(ast.Module(statements, []), "<case>", "exec"), names)
    return eval(ast.unparse(last), names)


def _seen(library, value):
    """Flatten a result into pairs of what must be equal, and what must be close."""
    if isinstance(value, (tuple, list)):
        return [(len(value), 0), *[pair for item in value for pair in _seen(library, item)]]
    if not isinstance(value, library.Tensor):
        return [(value, 0)]
    strides = [step for size, step in zip(value.shape, value.stride()) if size > 1]
    name = str(value.dtype).partition(".")[2]
    facts = name, tuple(value.shape), strides if value.numel() else None, value.requires_grad
    return [(facts, np.array(value.tolist()))]


def _outcome(library, source):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _seen(library, evaluate(library, source))
    except ERRORS as error:
        return [(next(kind for kind in ERRORS if isinstance(error, kind)), 0)]


def assert_parity(source):
    """The same dtypes, shapes, strides and values, or the same type of exception."""
    ours, theirs = _outcome(stridewise, source), _outcome(torch, source)
    assert [facts for facts, _ in ours] == [facts for facts, _ in theirs], source
    for (_, got), (_, wanted) in zip(ours, theirs):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, err_msg=source)


def assert_same_derivatives(source):
    """The first two derivatives of `x = ...; result`, with respect to `x`."""
    definition, _, rest = source.partition("; ")
    *statements, result = rest.split("; ")
    program = "; ".join(
        [
            definition,
            "x = x.clone().requires_grad_()",
            *statements,
            f"y = {result}",
            "loss = ((y + numbers(*y.shape)).abs() ** 3).sum()",
            "(first,) = torch.autograd.grad(loss, x, create_graph=True)",
            "(second,) = torch.autograd.grad((first.abs() ** 2).sum(), x)",
            "[each.detach().contiguous() for each in (y, first, second)]",
        ]
    )
    for got, wanted in zip(evaluate(stridewise, program), evaluate(torch, program)):
        np.testing.assert_allclose(got.tolist(), wanted.tolist(), rtol=1e-6, atol=1e-8)
