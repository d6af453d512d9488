import numpy as np
import pytest

import stridewise
from tests.eager.scenarios import as_in_pytorch, assert_as_in_pytorch, outcome

SHAPES = [(), (1,), (37,), (3, 4), (2, 1, 3, 2), (1001,), (40, 30), (7, 2, 90), (0,), (2, 0)]
DTYPES = "bool uint8 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905


def samples():
    random = np.random.default_rng(0)
    for shape in SHAPES:
        for scale in (1e-6, 1, 50, 3e4, 1e10):
            values = np.asarray(random.normal(size=shape) * scale)
            special = np.where(
                random.random(shape) < 0.2, random.choice([np.nan, -np.inf, -0.0]), values
            )
            yield from (
                values,
                np.round(values),
                special,
                np.round(special),
                np.asarray(abs(values) + scale),
            )


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_print_alike(dtype):
    def scenario(lib):
        for values in samples():
            if "complex" in dtype:
                values = np.asarray(values).astype(complex)
                values.imag = np.flip(values.real) / 3
            elif dtype in ("float16", "bfloat16"):
                values = values.astype("float32")  # PyTorch rounds a float64 twice.
            elif "float" not in dtype:
                values = np.nan_to_num(values).clip(-1e9, 1e9).astype("int64")
            yield repr(lib.tensor(np.asarray(values)).to(getattr(lib, dtype)))

    assert_as_in_pytorch(lambda lib: list(scenario(lib)))


@pytest.mark.parametrize(
    "options",
    [
        {"precision": 2},
        {"sci_mode": True},
        {"sci_mode": False},
        {"linewidth": 30},
        {"threshold": 5, "edgeitems": 1},
        {"profile": "short"},
        {"profile": "full", "linewidth": 200},
    ],
    ids=str,
)
def test_print_options(options):
    def scenario(lib):
        lib.set_printoptions(**options)
        try:
            return [str(lib.tensor(values)) for values in list(samples())[:150:2]]
        finally:
            lib.set_printoptions(profile="default")

    assert_as_in_pytorch(scenario)


@as_in_pytorch
def test_suffixes(lib):
    leaf = lib.ones(17, requires_grad=True)
    meta = [lib.ones(3, device="meta"), lib.ones(2, 0, dtype=lib.int64, device="meta")]
    wrapped = [lib.ones(count, dtype=lib.float64) for count in range(8, 20)]
    return [*map(repr, (leaf, leaf * 2, leaf[:3].exp(), lib.nn.Parameter(leaf), *meta, *wrapped))]


@as_in_pytorch
def test_formatting(lib):
    x = lib.tensor([1.25, 2.0])
    return f"{x[0]:.1f} {x[1]} {x} {lib.tensor(7):03d}", outcome(format, x, ".2f")


def test_printing_a_huge_view_reads_only_its_edges():
    assert str(stridewise.ones(1).expand(10**12)) == "tensor([1., 1., 1.,  ..., 1., 1., 1.])"


def test_describe(capsys):
    stridewise.describe(stridewise.zeros(3, 4)[1:].t())
    facts = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert (facts["shape"], facts["strides"], facts["offset"]) == ("(4, 2)", "(1, 4)", "4")
    assert facts["contiguous"] == "False" and facts["storage"].startswith("48 bytes")
