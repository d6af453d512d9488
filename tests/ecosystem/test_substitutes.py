"""What stands in for PyTorch's internals gives what they give."""

import numpy as np
import pytest

import stridewise
from stridewise._stand_in.foreach import FOREACH
from stridewise._stand_in.substitutes import SUBSTITUTES

torch = pytest.importorskip("torch")

ARITHMETIC = ["a, b", "a, 0.5", "a, [0.5, 2]"]
ARGUMENTS = {
    **dict.fromkeys(("clamp_max", "clamp_min", "maximum", "minimum"), ARITHMETIC),
    **dict.fromkeys(("mul", "div"), (*ARITHMETIC, "a, b[0][0]")),
    **dict.fromkeys(("add", "sub"), (*ARITHMETIC, "a, b, alpha=3")),
    **dict.fromkeys(
        ("addcdiv", "addcmul"),
        ("a, b, b", "a, b, b, 2", "a, b, b, value=2", "a, b, b, [2, 3]", "a, b, b, b[0][:2]"),
    ),
    "copy": ["a, b"],
    "lerp": ["a, b, 0.25", "a, b, weight=0.25", "a, b, b", "a, b, [0.25, 0.5]"],
    "norm": ["a", "a, 1", "a, ord=3", "a, 2, dtype=library.float64"],
    "pow": ARITHMETIC,
}


def foreach(library, function, arguments):
    generator = np.random.default_rng(0)
    a, b = ([library.tensor(generator.random(shape)) for shape in (3, (2, 2))] for _ in "ab")
    results = eval(f"function({arguments})")
    return [each.numpy() for each in (*results, *a, *b)]


@pytest.mark.parametrize("name", FOREACH)
def test_foreach(name):
    cases = ARGUMENTS.get(name.removeprefix("_foreach_").rstrip("_"), ["a"])
    for arguments in [*cases, *(["2.0, a"] if name == "_foreach_pow" else [])]:
        expected = foreach(torch, getattr(torch, name), arguments)
        for got, wanted in zip(
            foreach(stridewise, FOREACH[name], arguments), expected, strict=True
        ):
            np.testing.assert_allclose(got, wanted, 1e-10, err_msg=arguments, strict=True)


def test_foreach_refuses_lists_of_two_lengths():
    x = stridewise.zeros(2)
    with pytest.raises(RuntimeError, match=r"one length, above 0, but got \[1, 2\]"):
        FOREACH["_foreach_add_"]([x, x], [x + 1])
    assert not x.any()


@pytest.mark.parametrize(
    "arguments",
    [
        "'cpu'",
        "t.half",
        "'meta', t.half, True",
        "t.ones(1).double()",
        "dtype=t.half, device=t.device('cpu'), memory_format=t.channels_last",
    ],
)
def test_parse_to(arguments):
    got = eval(f"f({arguments})", {"t": stridewise, "f": SUBSTITUTES["torch._C._nn"]["_parse_to"]})
    expected = eval(f"f({arguments})", {"t": torch, "f": torch._C._nn._parse_to})
    assert str(got).replace("stridewise", "torch") == str(expected)


def test_cast():
    def dtypes(library, cast):
        values = [library.ones(1, dtype=each) for each in (library.float, library.double, int)]
        number, nested = cast((1.5, {"values": values}), "cpu", library.half)
        return number, [str(each.dtype).partition(".")[2] for each in nested["values"]]

    ours = SUBSTITUTES["torch.amp.autocast_mode"]["_cast"]
    assert dtypes(stridewise, ours) == dtypes(torch, torch.amp.autocast_mode._cast)


def test_sample_dirichlet():
    stridewise.manual_seed(0)
    samples = SUBSTITUTES["torch"]["_sample_dirichlet"](stridewise.tensor([[1.0, 3.0]] * 2000))
    assert samples.mean(0).tolist() == pytest.approx([0.25, 0.75], abs=0.02)
