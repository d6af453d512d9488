"""The wide unsigned integers and the 8-bit floats."""

import io
import itertools
import math

import numpy as np
import pytest

import stridewise as sw
from stridewise.eager.core import dtypes
from tests.compiled import assert_compiles, outcome

torch = pytest.importorskip("torch")

FLOAT8 = [dtype.name for dtype in dtypes.FLOAT8]
UNSIGNED = [dtype.name for dtype in dtypes.WIDE_UNSIGNED]
# Every bfloat16, which includes all ties, and the float32 on each side of it.
UPPER_HALVES = np.arange(1 << 16, dtype=np.uint32) << 16
EDGES = np.concatenate([UPPER_HALVES, UPPER_HALVES + 1, UPPER_HALVES + 0xFFFF]).view(np.float32)


def bytes_of(library, tensor):
    return tensor.contiguous().view(library.uint8).numpy()


def extremes(name):
    top = sw.iinfo(getattr(sw, name)).max
    return [0, 1, 2, 7, 15, 16, 33, 70, top // 2, top // 2 + 1, top - 1, top]


@pytest.mark.parametrize("name", FLOAT8)
def test_rounding_and_overflow_are_pytorchs(name):
    dtype, x = getattr(sw, name), sw.tensor(EDGES)
    expected = bytes_of(torch, torch.tensor(EDGES).to(getattr(torch, name)))
    for narrow in (
        x.to(dtype),
        sw.tensor(EDGES, dtype=dtype),
        sw.empty(len(x), dtype=dtype).copy_(x),
        sw.compile(lambda x: x.to(dtype), fullgraph=True)(x),
    ):
        np.testing.assert_array_equal(bytes_of(sw, narrow), expected)


@pytest.mark.parametrize("name", FLOAT8)
def test_every_byte_widens_as_in_pytorch(name):
    x = sw.arange(256).byte().view(getattr(sw, name))
    expected = torch.arange(256).byte().view(getattr(torch, name)).float().numpy()
    for wide in (x.float(), sw.compile(lambda x: x.float(), fullgraph=True)(x)):
        np.testing.assert_array_equal(wide.numpy(), expected)
        assert (np.signbit(wide.numpy()) == np.signbit(expected))[~np.isnan(expected)].all()


def test_conversions_between_all_dtypes_are_pytorchs():
    names = [dtype.name for dtype in dtypes.ALL if not dtype.is_complex]
    for source, target in itertools.product(names, repeat=2):
        if {source, target} & {*FLOAT8, *UNSIGNED}:
            got, expected = (
                each.tensor([0.0, 0.7, 1, 2.5, 19, 47] * 7)
                .to(getattr(each, source))
                .to(getattr(each, target))
                for each in (sw, torch)
            )
            assert got.tolist() == expected.tolist(), (source, target)


@pytest.mark.parametrize("name", UNSIGNED)
def test_floats_wrap_into_unsigned_types(name):
    values = [-1.0, -300.0, 3.9, 40000.0] * 9 + [3e9] * (name != "uint16")
    values += [1.5e19] * (name == "uint64")
    dtype, expected = getattr(sw, name), torch.tensor(values).to(getattr(torch, name)).tolist()
    assert sw.tensor(values).to(dtype).tolist() == expected
    assert sw.compile(lambda x: x.to(dtype))(sw.tensor(values)).tolist() == expected


def test_promotion_is_pytorchs():
    for a, b in itertools.product([dtype.name for dtype in dtypes.ALL], FLOAT8 + UNSIGNED):
        got, expected = (
            outcome(each.promote_types, getattr(each, a), getattr(each, b)) for each in (sw, torch)
        )
        assert str(got).replace("stridewise", "torch") == str(expected), (a, b)


@pytest.mark.parametrize("name", FLOAT8 + UNSIGNED)
def test_limits_names_and_printing_are_pytorchs(name):
    def facts(library):
        dtype = getattr(library, name)
        limits = (library.finfo if dtype.is_floating_point else library.iinfo)(dtype)
        fields = ["bits", "min", "max"] + ["tiny", "resolution"] * dtype.is_floating_point
        x = library.tensor([[1, 2], [4, 32]], dtype=dtype)
        text = repr(x).replace("stridewise", "torch").split()
        return [getattr(limits, field) for field in fields], dtype.is_signed, x.type(), text

    assert facts(sw) == facts(torch)


@pytest.mark.parametrize("name", FLOAT8 + UNSIGNED)
def test_data_moves_as_in_pytorch_and_compiles(name):
    def moves(library, x):
        y = library.cat([x.t(), x[[2, 0, 0]]]).clone()
        y[1] = 16
        y[2:4, 1:] = x[:2, :2].float() * 3
        picked = library.where(x == 4, x * x, library.zeros_like(x))
        return [each.float() for each in (y, picked, x != x.t(), x.new_full((2,), 8))]

    x, theirs = (
        each.tensor([[1, 2, 4], [32, 8, 4], [2, 1, 16]]).to(getattr(each, name))
        for each in (sw, torch)
    )
    for got, expected in zip(moves(sw, x), moves(torch, theirs)):
        np.testing.assert_array_equal(got.numpy(), expected.numpy())
    assert_compiles(lambda x: moves(sw, x), x, exact=True, fullgraph=True)


@pytest.mark.parametrize("name", UNSIGNED)
def test_unsigned_arithmetic_is_that_of_python_modulo_the_range(name):
    values, dtype = extremes(name), getattr(sw, name)
    modulus = sw.iinfo(dtype).max + 1
    formulas = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * b,
        lambda a, b: a // (b | 1),
        lambda a, b: a % (b | 1),
        lambda a, b: a >> (b & 127),
        lambda a, b: a << (b & 127),
        lambda a, b: a ** (b & 7),
        lambda a, b: abs(a) ^ b,
        lambda a, b: a < b,
        lambda a, b: a >= b,
    ]

    def everything(a, b):
        others = [sw.maximum(a, b).amin(0), sw.minimum(a, b).argmax(1), a.double(), b.t() @ b]
        return [formula(a, b) for formula in formulas] + others

    a = sw.tensor(values, dtype=dtype).expand(len(values), -1).contiguous()
    results = everything(a, a.t())
    for formula, result in zip(formulas, results):
        assert result.tolist() == [[formula(x, y) % modulus for x in values] for y in values]
    assert results[-1].tolist() == [[sum(x * x for x in values) % modulus] * 12] * 12
    assert_compiles(everything, a, a.t(), exact=True)


def test_the_largest_unsigned_numbers_can_be_written():
    def program(x):
        return x + sw.full((1,), 2**63 + 5, dtype=sw.uint64), x == 2**64 - 1

    x = sw.tensor([2**64 - 1, 1], dtype=sw.uint64)
    assert [each.tolist() for each in program(x)] == [[2**63 + 4, 2**63 + 6], [True, False]]
    assert_compiles(program, x, exact=True)
    with pytest.raises(RuntimeError, match="cannot draw uint64"):
        x.random_(2**64)


@pytest.mark.parametrize("compile", [lambda function: function, sw.compile])
@pytest.mark.parametrize("name", FLOAT8)
def test_gradients_pass_through_casts(name, compile):
    def gradient(library, compile):
        x = library.linspace(0.1, 3, 7, requires_grad=True)
        compile(lambda x: (x.to(getattr(library, name)).float() * x).sum())(x).backward()
        return x.grad.tolist()

    assert gradient(sw, compile) == pytest.approx(gradient(torch, lambda function: function))


@pytest.mark.parametrize("compile", [lambda function: function, sw.compile])
def test_formulas_refuse_8_bit_floats(compile):
    x = sw.tensor([448.0, -448.0]).to(sw.float8_e4m3fn)
    for refused in (sw.exp, lambda x: x @ x, lambda x: x / 2, lambda x: x.sort()):
        with pytest.raises(NotImplementedError, match="not implemented for float8_e4m3fn"):
            compile(refused)(x)
    assert not compile(lambda x: x.isinf() | x.isposinf() | x.isneginf())(x).any()
    assert compile(sw.isposinf)(sw.tensor(math.inf).to(sw.float8_e5m2))
    with pytest.raises(TypeError, match="16 bits or more"):
        sw.set_default_dtype(x.dtype)


@pytest.mark.parametrize("name", FLOAT8 + UNSIGNED)
def test_numpy_shares_them(name):
    x = sw.tensor([1, 2, 4]).to(getattr(sw, name))
    again = sw.from_numpy(x.numpy())
    again[0] = 8
    assert again.dtype is x.dtype and x.tolist() == [8, 2, 4]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "uint32"])
def test_an_exported_program_takes_and_gives_them(name):
    dtype = getattr(sw, name)

    class Scale(sw.nn.Module):
        def forward(self, x):
            return (x.float() * 100).to(dtype)

    x, file = sw.tensor([1, 2, 5]).to(dtype), io.BytesIO()
    sw.export.save(sw.export.export(Scale(), (x,)), file)
    file.seek(0)
    assert sw.export.load(file).module()(x).tolist() == Scale()(x).tolist()
