"""A dynamic size is right for every value that it allows, or is refused."""

import math
import random

import pytest

import stridewise as torch
from stridewise.export import Dim, ExportError, _sizes, export
from stridewise.export._graphs import main_stage
from stridewise.ir import symbolic
from stridewise.ir.interpreter import interpret
from stridewise.nn import functional as F
from stridewise.testing import assert_close
from tests.export.models import Transformer, reloaded, tokens


def exported(function, **limits):
    return export(function, (torch.ones(10, 2),), dynamic_shapes=[{0: Dim("n", **limits)}])


def interpreted(program, x):
    """The program's one result, without the cost of compiling for each size."""
    point = dict(zip(program._contents.region, x.shape))
    case = program._contents.case_at(point)
    graph = main_stage(case, lambda size: symbolic.evaluate(size, point)).graph
    return torch.from_numpy(interpret(graph, [x.numpy()])[0])


def resized(x, *size, **options):
    return F.interpolate(x.t()[None], *size, **options)


RIGHT = {
    "mean": lambda x: x.var(0, correction=0) + x.mean(0),
    "number": lambda x: x / (x.size(0) + 1) + torch.tensor(x.numel()),
    "one value": lambda x: x * 2 if x.shape[0] == 17 else x,
    "some values": lambda x: -x if 20 < x.shape[0] * 2 < 30 or torch.numel(x) in (46, 7) else x,
    "whole shape": lambda x: x.t() if x.shape == (19, 2) else x,
    "least": lambda x: x[: min(x.shape[0], 6)],
    "cropped": lambda x: x[-73:] + x[:73],
    "every third": lambda x: x[::3].flip(0),
    "half": lambda x: x[x.shape[0] // 2 :],
    "ends": lambda x: torch.cat([x[-1:], x[1:], x]).roll(1, 0),
    "square": lambda x: (x[:, :1] * x[:, 1]).tril().flatten(),
    "pooling": lambda x: F.max_pool1d(x.t(), 3, 2, 1) + F.avg_pool1d(x.t(), 3, 2, 1),
    "aligned corners": lambda x: resized(x, scale_factor=2, mode="linear", align_corners=True),
    "to a fixed size": lambda x: resized(x, 21) + resized(x, 21, mode="linear"),
    "to another's size": lambda x: resized(x[::2], x.shape[0]),
    "squeeze": lambda x: x.squeeze().sum(0),
    "rare remainder": lambda x: x * (x.shape[0] // 37),
}


@pytest.mark.parametrize("name", RIGHT)
def test_every_size_is_right(name):
    program = reloaded(exported(RIGHT[name]))
    for n in (*range(1, 41), 73, 74, 300):
        x = torch.randn(n, 2)
        assert_close(interpreted(program, x), RIGHT[name](x), msg=f"wrong when n={n}")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: sum(x[at] for at in range(x.shape[0])), "more than 64 graphs"),
        (lambda x: x if x.shape[0] % 1000 else -x, "more than 64 graphs"),
        (lambda x: x * (len(x) == 777), r"sizes.py:\d+ takes len"),
        (lambda x: x * {777: 2}.get(x.shape[0], 1), r"sizes.py:\d+ uses it as a key"),
        (lambda x: x * (x.shape[0] / 7 == 111), r"sizes.py:\d+ uses it in truediv"),
        (lambda x: x / math.sqrt(x.shape[0]), "more than 64 graphs"),
        (lambda x: x[5], r"not when n=5: .*Dim\('n', min=6\)"),
        (lambda x: x.long() // (x.shape[0] - 777), "not when n=777: ZeroDivision"),
        (lambda x: x.view(-1, 4), "not when n=9"),
        (lambda x: (x, x.shape[0]), "other plain values"),
    ],
)
def test_what_cannot_be_right_is_refused(function, message):
    with pytest.raises(ExportError, match=message):
        exported(function)


def test_too_many_graphs_are_blamed_on_the_size_that_needs_them():
    shapes = [{0: Dim("rows", max=64), 1: Dim("columns", max=64)}]
    with pytest.raises(ExportError, match="rows cannot be dynamic"):
        export(lambda x: x / math.sqrt(x.shape[0]), (torch.ones(3, 4),), dynamic_shapes=shapes)


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear", "align_corners": True}])
def test_an_image_of_any_size_is_doubled(options):
    upsample = torch.nn.Upsample(scale_factor=2, **options)
    shapes = [{2: Dim("height", min=2, max=99), 3: Dim("width", min=2, max=99)}]
    module = export(upsample, (torch.ones(1, 2, 4, 4),), dynamic_shapes=shapes).module()
    for size in ((3, 5), (70, 9)):
        x = torch.randn(1, 2, *size)
        assert_close(module(x), upsample(x))


def test_resizing_to_the_same_size_spreads_no_infinity():
    x = torch.ones(21, 2)
    x[3] = math.inf
    program = exported(lambda x: resized(x, 21, mode="linear"))
    assert_close(interpreted(program, x), x.t()[None])


def test_a_narrow_range_allows_anything():
    def function(x):
        return x.view(len(x), -1) * (2 if len(x) == 23 else 1)

    for each, most in ((function, 40), (lambda x: x[:7] / math.sqrt(x.shape[0]), 12)):
        program = exported(each, max=most)
        for n in range(1, most + 1):
            x = torch.randn(n, 2)
            assert_close(interpreted(program, x), each(x))


def test_a_size_of_zero_is_allowed_on_request():
    module = reloaded(exported(lambda x: (x * 2, x.sum(0)), min=0)).module()
    assert_close(module(torch.ones(0, 2)), (torch.ones(0, 2), torch.zeros(2)))


def test_a_limit_of_the_model_is_suggested():
    with pytest.raises(ExportError, match=r"41 is too long.*Dim\('length', max=40\)"):
        export(Transformer(), (tokens(2, 5),), dynamic_shapes=[{1: Dim("length")}])


def test_dimensions_are_told_apart_though_the_example_has_them_equal():
    def function(past, new):
        both = torch.cat([past, new])
        return (new.unsqueeze(1) * both).softmax(1)[:, past.shape[0] :]

    shapes = [{0: Dim("past")}, {0: Dim("new")}]
    program = export(function, (torch.ones(3), torch.ones(3)), dynamic_shapes=shapes)
    assert program.range_constraints["new"][-1] >= 2**16
    for sizes in ((1, 4), (5, 2), (3, 3)):
        past, new = map(torch.randn, sizes)
        assert_close(program.module()(past, new), function(past, new))


def test_a_range_without_a_max_stops_short_of_wider_indices():
    shapes = [{0: Dim("rows"), 1: Dim("columns", max=300)}]
    program = export(lambda x: x.argmax(), (torch.ones(3, 4),), dynamic_shapes=shapes)
    assert 2**20 <= program.range_constraints["rows"][-1] < 2**31 / 300


def test_hints_find_their_own_ranges():
    table = torch.randn(20, 3)

    def function(x, y):
        return (x + table[: x.shape[1]])[:, 2] * y

    example, everywhere = (torch.ones(4, 5, 3), torch.ones(4, 3)), [Dim.AUTO] * 3
    program = export(function, example, dynamic_shapes=[everywhere, [Dim.DYNAMIC, Dim.STATIC]])
    assert program.range_constraints == {
        "x_shape_0": range(1, 2**24 + 1),
        "x_shape_1": range(3, 21),
    }
    x, y = torch.randn(7, 20, 3), torch.randn(7, 3)
    assert_close(program.module()(x, y), function(x, y))
    with pytest.raises(ExportError, match="x_shape_2 is DYNAMIC, but the model needs 3"):
        export(function, example, dynamic_shapes=[{2: Dim.DYNAMIC}, None])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": None}, r"names \['y'\]"),
        ([None, None], "an item for each"),
        ([{2: Dim("n")}], "no dimension 2"),
        ([{0: Dim("n", max=3)}], "does not allow"),
        ([{0: 3 * Dim("n")}], "does not allow"),
        ([(Dim("n"), Dim("n"))], "elsewhere n is 4"),
        ([(Dim("n"), Dim("n", max=9))], "one name"),
        ([("n", None)], "needs a Dim or None"),
    ],
)
def test_wrong_dynamic_shapes_are_explained(shapes, message):
    with pytest.raises(ValueError, match=message):
        export(lambda x: x, (torch.ones(4, 2),), dynamic_shapes=shapes)


def test_proofs_agree_with_trying_every_value():
    generator = random.Random(0)
    a, b = symbolic.Symbol("a", 1), symbolic.Symbol("b", 1)

    def factor():
        size = generator.choice([a.index, b.index, a.index + b.index]) + generator.randint(-2, 2)
        return _sizes.quotient(size, generator.choice([1, 1, 2, 3]))

    for _ in range(60):
        region = {a: range(generator.randint(0, 3), 24), b: range(2, generator.randint(3, 20))}
        terms = [[factor() for _ in range(generator.randint(1, 3))] for _ in range(3)]
        size = symbolic.total([symbolic.product(x) * generator.randint(-3, 3) for x in terms])
        least = min(symbolic.evaluate(size, point) for point in _sizes.points_of(region))
        assert _sizes.where_negative(size - least, region) is None
        assert symbolic.evaluate(size, _sizes.where_negative(size - least - 1, region)) == least
