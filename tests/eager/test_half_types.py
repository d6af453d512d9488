"""Half types are rounded once: the oracle is the same operation in float64, on exact values."""

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from tests.compiled import assert_same, noise, repeated, whole

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
MODES = pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
SCALES = {"alpha": 0.375, "beta": -0.625}
COUNT = 3000  # Beyond 2,048, where a sum of ones stops in float16.
INDEX = torch.arange(COUNT) // (COUNT - 10)

PRODUCTS = {
    "addmm": (lambda *xs: torch.addmm(*xs, **SCALES), (5,), (6, 40), (40, 5)),
    "addmm_": (lambda x, *xs: x.clone().addmm_(*xs), (6, 5), (6, 40), (40, 5)),
    "addmv": (lambda *xs: torch.addmv(*xs, **SCALES), (30,), (30, 40), (40,)),
    "addr": (lambda *xs: torch.addr(*xs, **SCALES), (6, 1), (6,), (40,)),
    "baddbmm": (lambda *xs: torch.baddbmm(*xs, **SCALES), (6, 5), (3, 6, 40), (3, 40, 5)),
    "addbmm": (lambda *xs: torch.addbmm(*xs, **SCALES), (6, 5), (3, 6, 40), (3, 40, 5)),
    "linear": (F.linear, (6, 40), (5, 40), (5,)),
    "matmul": (torch.matmul, (6, 40), (3, 40, 5)),
    "addcmul": (lambda *xs: torch.addcmul(*xs, value=0.375), (40,), (40,), (40,)),
    "add": (lambda *xs: torch.add(*xs, alpha=0.375), (40,), (40,)),
    "lerp": (lambda *xs: torch.lerp(*xs, 0.375), (40,), (40,)),
}
SPREAD = INDEX[:, None].expand(-1, 4)
SCATTERS = {
    "index_add": lambda x, rows: x.index_add_(0, INDEX, rows),
    "index_add alpha": lambda x, rows: x.index_add_(0, INDEX, rows, alpha=0.375),
    "index_add columns": lambda x, rows: x.t().index_add_(1, INDEX, rows.t()),
    "index_add copy": lambda x, rows: x.index_add(0, INDEX, rows),
    "index_put": lambda x, rows: x.index_put_((INDEX - 3,), rows, accumulate=True),
    "put": lambda x, rows: x.put_(INDEX, rows[:, 0], accumulate=True),
    "scatter_add": lambda x, rows: x.scatter_add_(0, SPREAD, rows),
    "scatter_add copy": lambda x, rows: x.scatter_add(0, SPREAD, rows),
    "sum": lambda x, rows: x.scatter_reduce_(0, SPREAD, rows, "sum", include_self=False),
    "mean": lambda x, rows: x.scatter_reduce_(0, SPREAD, rows * 64, "mean"),
    "prod": lambda x, rows: x.index_reduce_(0, INDEX[:300], 1 + rows[:300] / 128, "prod"),
    "embedding": lambda x, rows: F.embedding(INDEX, x) * rows,
    "gather": lambda x, rows: x.gather(0, SPREAD) * rows,
    "index_select": lambda x, rows: x.index_select(0, INDEX) * rows,
}


def assert_rounds_once(function, prepare, operands, tracked=True):
    def observe(function, dtype):
        inputs = [each.detach().to(dtype).requires_grad_(tracked) for each in operands]
        result = function(*inputs)
        if not tracked:
            return [result]
        return [
            result.detach(),
            *torch.autograd.grad(result, inputs, 4 + whole(*result.shape).to(dtype)),
        ]

    dtype = operands[0].dtype
    expected = [each.to(dtype).contiguous() for each in observe(function, torch.float64)]
    for got in repeated(observe, prepare(function), dtype):
        assert_same([each.contiguous() + 0 for each in got], [x + 0 for x in expected], exact=True)


@HALVES
@MODES
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, dtype, prepare):
    function, *shapes = PRODUCTS[name]
    operands = [(noise(*shape, seed=at) * 128).round() / 64 for at, shape in enumerate(shapes)]
    assert_rounds_once(function, prepare, [each.to(dtype) for each in operands])


@HALVES
@MODES
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name, tracked, dtype, prepare):
    operands = [whole(3, 4, dtype=dtype), torch.ones(COUNT, 4, dtype=dtype)]
    assert_rounds_once(lambda x, rows: SCATTERS[name](x * 1, rows), prepare, operands, tracked)


@MODES
def test_a_product_is_scaled_before_it_can_overflow(prepare):
    q = torch.full((1, 2, 64), 40.0, dtype=torch.float16)
    scores = prepare(lambda q: torch.baddbmm(q.new_zeros(1), q, q.mT, beta=0, alpha=0.125))(q)
    assert scores.unique().tolist() == [12800]


def test_operands_of_a_product_need_one_dtype():
    half, single = torch.ones(2, 2, dtype=torch.float16), torch.ones(2, 2)
    for operands in ((half, half, single), (half, single, half), (single, half, half)):
        with pytest.raises(RuntimeError, match="dtype"):
            torch.addmm(*operands)


@MODES
def test_adding_in_place_touches_only_the_named_rows(prepare):
    table = torch.full((4, 2), -0.0, dtype=torch.bfloat16)
    add = prepare(lambda index: table.index_add_(0, index, table.new_ones(COUNT, 2)))
    with pytest.raises(IndexError):
        add(INDEX + 3)
    add(INDEX)
    assert table[:, 0].tolist() == [2992, 10, 0, 0] and table[2:].signbit().all()
    assert table._version == 1


def test_adding_in_place_under_transforms():
    def total(rows):
        return rows.new_zeros(2).index_add_(0, INDEX, rows)

    rows = torch.ones(COUNT, dtype=torch.float16)
    assert torch.func.vmap(total)(rows.expand(2, -1)).tolist() == [[2990, 10]] * 2
    assert torch.func.jvp(total, (rows,), (rows,))[1].tolist() == [2990, 10]
    assert torch.func.grad(lambda rows: total(rows).sum())(rows).equal(rows)


@pytest.mark.parametrize("name", sorted(SCATTERS.keys() - {"prod"}))
def test_a_scatter_stays_in_one_graph_and_is_exported(name):
    x, rows = whole(3, 4, dtype=torch.bfloat16), torch.ones(COUNT, 4, dtype=torch.bfloat16)
    for function in (
        torch.compile(SCATTERS[name], fullgraph=True),
        torch.export.export(SCATTERS[name], (x, rows)).module(),
    ):
        ours, eager = x.clone(), x.clone()
        assert function(ours, rows).equal(SCATTERS[name](eager, rows)) and ours.equal(eager)
