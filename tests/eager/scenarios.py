"""Tests that are one program, run under Stridewise and under PyTorch, with the same outcome."""

import re
import warnings

import pytest

import stridewise


def outcome(function, *args, **kwargs):
    """The call's result, or the name of the exception that it raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def observed(value, lib):
    """The value, with nothing in it that depends on the library."""
    if isinstance(value, lib.Tensor):
        values = None if value.is_meta else repr(value.tolist())
        dtype = str(value.dtype).rpartition(".")[2]
        return type(value).__name__, dtype, tuple(value.shape), value.requires_grad, values
    if isinstance(value, (list, tuple)):
        return [observed(item, lib) for item in value]
    if isinstance(value, dict):
        return {key: observed(item, lib) for key, item in value.items()}
    if isinstance(value, str):  # The longer name can move a printed dtype to the next line.
        return re.sub(r"\s+dtype=", " dtype=", value).replace("stridewise.", "torch.")
    return value


def differences(got, expected, path):
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        got, expected = dict(enumerate(got)), dict(enumerate(expected))
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        for key in got:
            yield from differences(got[key], expected[key], f"{path}[{key}]")
    elif got != expected:
        yield f"{path} is {got!r}, but in PyTorch {expected!r}"


def assert_as_in_pytorch(scenario):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = observed(scenario(torch), torch)
    found = list(differences(observed(scenario(stridewise), stridewise), expected, "result"))
    assert not found, "\n".join(found[:20])


def as_in_pytorch(scenario):
    """Make a test of a function that takes the library and returns what it saw."""
    return lambda: assert_as_in_pytorch(scenario)
