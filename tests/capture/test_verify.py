import functools
import itertools
import math

import numpy as np
import pytest

import stridewise as torch
from stridewise.capture.events import VerificationError
from stridewise.codegen.cpu import kernels, operations
from stridewise.passes.graph import simplify
from tools import fuzz

F = torch.nn.functional


@pytest.fixture
def own_kernels(monkeypatch):
    """Broken kernels must not be found by other tests, nor sound ones by these."""
    monkeypatch.setattr(kernels, "_cache", type(kernels._cache)(kernels.MOST_KERNELS))


def two_kernels(x, y):
    total = y.exp().sum()
    scaled = x.tanh() * 2
    return total, scaled


@pytest.mark.parametrize("factor", [-1.0, 1.0001, math.nan])
def test_the_broken_kernel_is_named(own_kernels, monkeypatch, factor):
    def broken(op, *rest, apply=operations.apply):
        return apply(op, *rest) * factor if op == "tanh" else apply(op, *rest)

    monkeypatch.setattr(operations, "apply", broken)
    line = two_kernels.__code__.co_firstlineno + 2
    expected = rf"kernel 1 \(tanh_mul\), from test_verify.py:{line}, disagrees"
    with pytest.raises(VerificationError, match=expected):
        torch.compile(two_kernels, verify=True)(torch.linspace(-1, 1, 50), torch.ones(7))


def test_backward_is_checked_and_inputs_are_spared(own_kernels, monkeypatch):
    def broken(op, *rest, apply=operations.apply):
        return apply("sin" if op == "cos" else op, *rest)

    monkeypatch.setattr(operations, "apply", broken)
    x = torch.ones(5, requires_grad=True)
    result = torch.compile(torch.sin, verify=True)(x)
    with pytest.raises(VerificationError, match="cos"):
        result.sum().backward()
    y = torch.ones(5)
    with pytest.raises(VerificationError):
        torch.compile(lambda y: y.cos_(), verify=True)(y)
    assert y.tolist() == [1] * 5


def test_a_broken_pass_is_noticed(monkeypatch):
    monkeypatch.setattr(simplify, "folded", lambda node, inputs: 7.0)
    with pytest.raises(VerificationError, match="as it was captured"):
        torch.compile(lambda x: x + torch.ones(3).exp(), verify=True)(torch.ones(3))


def partly_defined(x):
    out = torch.empty(2, *x.shape)
    out[0] = x
    return out, (out * 2)[0], out.sum(0), out[1].sort().values


SOUND = {
    "long sum": lambda x: (x.abs() + 0.1).repeat(300, 1).sum(),
    "long columns": lambda x: (x * 0 + 0.1).repeat(300, 1).sum(0),
    "cancellation": lambda x: ((x + 1e4) - (x + 1e4).mean(-1, keepdim=True)).sum(-1),
    "dividing by rounding errors": lambda x: 1 / (x.exp().log() - x),
    "steps": lambda x: ((x.exp().log() > x).long(), (x.round().exp().log()).floor(), x.sinh() % 1),
    "many periods": lambda x: (x * 5).exp() % (x.flip(0) * 1e-2).sin(),
    "chaos": lambda x: (x.exp() * 1e6).sin().tan().lgamma(),
    "nan": lambda x: (x.log().sum(0), x.sqrt().amax(1), (x / 0).softmax(-1), x.log().int()),
    "overflow": lambda x: ((x * 50).exp().sum(0), (x * 1e3).prod(1), (x * 1e-3).prod(0)),
    "masked softmax": lambda x: x.masked_fill(x > 1, -math.inf).softmax(-1) @ x.t(),
    "half types": lambda x: (x.half().tanh() * 3).sum(0) + F.gelu(x.bfloat16()).sum(0),
    "scatter": lambda x: x.new_zeros(3, 64).index_add(0, torch.arange(40) % 3, x.exp()),
    "chosen rows": lambda x: x[(x.exp().log()[:, 0] > x[:, 0]).long()],
    "random": lambda x: F.dropout(x) + torch.randn_like(x),
    "empty": partly_defined,
}


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    torch.manual_seed(0)
    x = torch.randn(40, 64)
    assert torch.compile(SOUND[name], verify=True)(x) is not None


@pytest.mark.parametrize("seed", range(100, 105))
def test_random_programs_pass(seed, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, verify=True))
    assert fuzz.mismatch(fuzz.generate(seed)) is None


def test_a_custom_operator_runs_once():
    counter = itertools.count(1)

    @torch.library.custom_op("verify::stamp", mutates_args=())
    def stamp(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() + np.float32(next(counter)))

    stamp.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: stamp(x * 2) * 10, verify=True)
    assert [compiled(torch.ones(1)).item() for _ in range(2)] == [30, 40]
