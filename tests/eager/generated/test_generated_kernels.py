"""Eager mode's generated kernels against its NumPy kernels."""

import concurrent.futures
import os
import subprocess
import sys

import numpy as np
import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise.bench.measures import relative_error
from stridewise.capture.events import CompilerWarning
from stridewise.capture.operations import generating, kernels
from stridewise.eager.core.declare import DECLARATIONS
from stridewise.eager.generated import composites, table

ROWS, COLUMNS = 363, 365
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "expanded": lambda x: x[:1].expand(x.shape),
}
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Generated kernels are on, and each launch adds an item."""
    seen, launch = [], kernels.OperationKernel.__call__
    monkeypatch.setattr(
        kernels.OperationKernel, "__call__", lambda *args: seen.append(1) or launch(*args)
    )
    with torch.use_generated_kernels(True):
        yield seen


def normal(*shape, dtype=torch.float32, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape or (ROWS, COLUMNS))
    with torch.use_generated_kernels(False):
        return torch.tensor(values if dtype.is_floating_point else values * 20).to(dtype)


def facts(tensor):
    is_view, producer = tensor._base is not None, tensor.grad_fn and tensor.grad_fn.name()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset(), is_view, producer


def compare(function, *inputs, exact=False):
    """The function gets the same random stream in both modes, and must leave it the same."""
    outcomes = []
    for mode in (True, False):
        torch.manual_seed(1)
        with torch.use_generated_kernels(mode):
            result = function(*inputs)
        outcomes.append((*(result if isinstance(result, tuple) else [result]), torch.rand(1)))
    with torch.use_generated_kernels(False):
        for actual, expected in zip(*outcomes, strict=True):
            assert facts(actual) == facts(expected)
            error = relative_error(*(x.detach().double().numpy() for x in (actual, expected)))
            assert error <= (0 if exact else TOLERANCES.get(actual.dtype, 0))


def with_gradients(function):
    def differentiated(*inputs):
        leaves = [each.detach().requires_grad_() for each in inputs]
        result = function(*leaves)
        seed = normal(*result.shape, dtype=result.dtype, seed=5) if result.ndim else None
        return result, *torch.autograd.grad(result, leaves, seed)

    return differentiated


def each_of(functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


ANY_DTYPE = {
    "arithmetic": lambda x, y: x * y[0] + 3,
    "compare": lambda x, y: torch.where(x > y, x, 1),
    "convert": lambda x, y: x.t().contiguous().double(),
    "join": lambda x, y: torch.stack([x, y], -1),
    "extremes": lambda x, y: tuple(x.max(0)),
    "order": lambda x, y: (x.argsort(1), y.argsort(0, descending=True)),
    "in place": lambda x, y: x.clone().mul_(y).copy_(y[:, :1]),
}


@each_of(ANY_DTYPE)
@pytest.mark.parametrize("dtype", [*TOLERANCES, torch.int64, torch.int8, torch.bool], ids=str)
def test_each_dtype_gets_the_same_bits(function, dtype, launches):
    compare(function, normal(dtype=dtype), normal(dtype=dtype, seed=1), exact=True)
    assert launches


ROW_INDEX = torch.arange(ROWS) * 7 % 100
MATRICES = {
    "exp": lambda x: x.exp(),
    "gelu": F.gelu,
    "elu": F.elu,
    "hardswish": F.hardswish,
    "one query": lambda x: F.scaled_dot_product_attention(x[None, :1] / 9, x[None], x[None]),
    "glu": lambda x: F.glu(x[:, 1:]),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.3),
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(1, keepdim=True),
    "std": lambda x: x.std(1),
    "norm": lambda x: x.norm(dim=1),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, [COLUMNS], x[0], x[1]),
    "rms_norm": lambda x: F.rms_norm(x, [COLUMNS], x[0]),
    "cross_entropy": lambda x: F.cross_entropy(x, ROW_INDEX, label_smoothing=0.1),
    "mse_loss": lambda x: F.mse_loss(x, x.flip(1)),
    "dropout": lambda x: F.dropout(x, 0.25),
    "linear": lambda x: F.linear(x, x[:50], x[0, :50]),
    "index": lambda x: x[ROW_INDEX],
    "index_add": lambda x: x.index_add(0, ROW_INDEX, x),
    "cat": lambda x: torch.cat([x, x[:, :40]], 1),
    "flip": lambda x: x.flip(0) - x.flip(1),
    "complex": lambda x: (torch.complex(x, x.flip(0)).exp() * x * 2j).imag,
    "inverse": lambda x: torch.linalg.inv(x[:, :363].reshape(-1, 3, 3) / 9 + torch.eye(3)),
    "cumsum": lambda x: x.cumsum(0),
    "cummax": lambda x: x.cummax(1).values,
    "sort": lambda x: x.sort(1).values,
    "topk": lambda x: x.topk(5, 0).values,
    "searchsorted": lambda x: x * torch.searchsorted(torch.linspace(-3, 3, 99), x.contiguous()),
    "scatter_reduce": lambda x: x.scatter_reduce(0, ROW_INDEX[:, None].expand_as(x), x * 2, "amax"),
    "tril": lambda x: x.tril(2),
}


@each_of(MATRICES)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.sweep(one_in=2)
def test_operators_and_their_gradients(function, layout, launches):
    x = LAYOUTS[layout](normal())
    compare(function, x)
    assert launches
    compare(with_gradients(function), x)


@each_of({name: MATRICES[name] for name in ("gelu", "sum", "softmax", "linear", "index")})
@pytest.mark.parametrize("layout", ["gaps", "expanded"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_other_layouts_and_floats(function, layout, dtype, launches):
    compare(function, LAYOUTS[layout](normal(dtype=dtype)))
    assert launches


FILTERS = normal(10, 10, 3, 3)
IMAGES = {
    "conv": lambda x: F.conv2d(x, FILTERS, FILTERS[:, 0, 0, 0], stride=2, padding=1),
    "depthwise": lambda x: F.conv2d(x, FILTERS[:, :1], groups=10),
    "conv_transpose": lambda x: F.conv_transpose2d(x, FILTERS, stride=2),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, FILTERS[:, 0, 0, 0], training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 2, 3, 0), mode="reflect"),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}


@each_of(IMAGES)
def test_layers_and_their_gradients(function, launches):
    x = normal(2, 10, 45, 39)
    compare(function, x.contiguous(memory_format=torch.channels_last))
    assert launches
    compare(with_gradients(function), x)


def test_random_numbers_keep_their_stream(launches):
    def draws():
        own = torch.Generator().manual_seed(3)
        uniform = torch.rand(ROWS, COLUMNS, dtype=torch.float64, generator=own)
        return uniform, torch.randint(9, (50_000,)), torch.rand(3, generator=own)

    compare(draws, exact=True)
    compare(lambda: torch.randn(ROWS, COLUMNS))
    assert len(launches) == 3


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "RAdam", "Adafactor"])
def test_an_optimizer_step_is_one_launch(name, launches):
    def train(x):
        param = x.clone().requires_grad_()
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(torch.optim, name)([param], lr=0.1, **options)
        for step in range(3):
            param.grad = normal(seed=step)
            optimizer.param_groups[0]["lr"] /= 2
            before = len(launches)
            optimizer.step()
            counts.append(len(launches) - before)
        return param.detach(), torch.tensor(param._version)

    counts = []
    compare(train, normal())
    assert counts[2] == 1


def test_a_frozen_layer_is_one_launch(launches):
    layer, x = torch.nn.LayerNorm(COLUMNS), normal()
    assert layer(x).grad_fn is not None
    launches.clear()
    assert layer.requires_grad_(False)(x).grad_fn is None
    assert len(launches) == 1


def test_running_statistics_are_updated():
    def track(x):
        layer = torch.nn.BatchNorm1d(COLUMNS)
        with torch.no_grad():
            return layer(x), layer.running_var, torch.tensor(layer.running_var._version)

    compare(track, normal())


def test_numbers_may_change_and_may_be_huge():
    x = normal(dtype=torch.bfloat16)
    for number in (2, 0.0, -0.0, 1e30, True, 2**63 + 5):
        compare(lambda x, number=number: 1 / (x * number), x, exact=True)


def test_nearby_sizes_share_code():
    def work(rows):
        x = normal(rows, 200)
        return F.layer_norm(x.exp() @ x[:200], [200]).sum(0), torch.cat([x, x[:1]], 0).t() * 2

    work(301)
    before = len(generating._codes)
    for rows in (303, 355, 411, 499):
        compare(work, rows)
    assert len(generating._codes) == before


RESIZED = {
    name: MATRICES[name]
    for name in (
        "glu",
        "std",
        "softmax",
        "rms_norm",
        "dropout",
        "linear",
        "cat",
        "flip",
        "sort",
        "tril",
    )
} | {
    "index": lambda x: x[ROW_INDEX[: len(x) // 2]],
    "columns": lambda x: F.layer_norm(x.t(), x.shape[:1]),
    "pool": lambda x: F.max_pool2d(x[None], 3, 2, 1),
    "conv": lambda x: F.conv2d(x[None], FILTERS[:2, :1], stride=2),
}


@each_of(RESIZED)
def test_new_sizes_give_what_tracing_them_would(function, monkeypatch):
    def outcome(rows):
        torch.manual_seed(0)
        return with_gradients(function)(normal(rows, COLUMNS))

    heights = [301, 305, 309, 310, 311, 333]
    *_, even, _, odd = map(outcome, heights)
    monkeypatch.setattr(table, "_kernels", {})
    monkeypatch.setattr(generating, "_shortcuts", {})
    monkeypatch.setattr(generating, "MOST_FAMILIES", 0)
    for actual, expected in zip((*even, *odd), (*outcome(310), *outcome(333))):
        assert facts(actual) == facts(expected)
        assert torch.equal(actual, expected)


def test_new_sizes_are_not_traced(monkeypatch):
    step = with_gradients(lambda x: F.dropout(F.layer_norm(x @ x[:200], [200])).softmax(1))
    for rows in (301, 302):
        step(normal(rows, 200))
    monkeypatch.setattr(generating, "trace", None)
    compare(step, normal(411, 200))


def test_sums_do_not_depend_on_earlier_sizes_or_on_threads(monkeypatch):
    x, threads = normal(), torch.get_num_threads()
    expected = x.sum(), x.sum(0), x @ x.t()
    monkeypatch.setattr(table, "_kernels", {})
    monkeypatch.setattr(generating, "_codes", {})
    monkeypatch.setattr(generating, "_shortcuts", {})
    other = normal(300, 500)
    other.sum(), other.sum(0), other @ other.t()
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, (x.sum(), x.sum(0), x @ x.t()), expected))
    finally:
        torch.set_num_threads(threads)


def test_operands_that_overlap_their_target():
    def shifted(x):
        array = x.numpy().copy().ravel()
        return torch.from_numpy(array[1:]).add_(torch.from_numpy(array[:-1]))

    compare(shifted, normal(), exact=True)
    compare(lambda x: (y := x.clone()).mul_(y[:, :1]), normal(), exact=True)
    with pytest.raises(RuntimeError, match="single memory location"):
        normal()[:1].expand(ROWS, -1).exp_()


def test_read_only_memory_is_not_written():
    array = normal().numpy()
    array.flags.writeable = False
    x, before = torch.from_numpy(array), array.copy()
    x.grad = x.exp()
    for change in (x.exp_, lambda: x.copy_(x.grad.double()), torch.optim.Adam([x]).step):
        with pytest.raises(RuntimeError, match="read-only"):
            change()
    assert np.array_equal(array, before)


def test_a_write_is_seen_by_the_tape_and_by_compiled_code():
    x = normal().requires_grad_()
    result = x.exp()
    result.detach().relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    layer = torch.nn.Linear(COLUMNS, ROWS).requires_grad_(False)
    compiled, row = torch.compile(layer), normal(4, COLUMNS)
    compiled(row)
    layer.weight.exp_()
    torch.testing.assert_close(compiled(row), layer(row), rtol=1e-4, atol=1e-4)


def test_bad_values_raise():
    x, index = normal(), torch.full((ROWS,), COLUMNS)
    with pytest.raises(IndexError, match="out of bounds"):
        x[index]
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.gather(1, index[:, None].expand(x.shape))
    with pytest.raises(IndexError):
        F.cross_entropy(x, index)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x.long() // 0
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.layer_norm(x, [3])


def test_modes_see_every_primitive():
    x = normal()
    compare(torch.vmap(lambda row: F.layer_norm(row, [COLUMNS])), x)
    compare(torch.func.grad(lambda x: F.gelu(x).logsumexp(1).sum()), x)
    compare(torch.autocast("cpu", torch.bfloat16)(lambda x: F.linear(x, x)), x)
    compare(torch.compile(lambda x: x[x[:, 0] > -2].softmax(1), verify=True), x)
    with torch.profiler.profile() as profile:
        x.logsumexp(1)
    assert "aten::logsumexp" in [event.key for event in profile.key_averages()]


def test_second_derivatives():
    def second(x):
        leaf = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(F.gelu(leaf).sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.sum(), leaf)

    compare(second, normal())


def test_threads_at_once():
    inputs = [normal(ROWS + extra, COLUMNS) for extra in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: x.tanh().softmax(0), inputs))
    assert all(torch.equal(y, x.tanh().softmax(0)) for x, y in zip(inputs, results))


def test_forked_workers():
    x = normal()
    expected = x.softmax(1)
    loader = torch.utils.data.DataLoader(
        [x, x], num_workers=2, collate_fn=lambda batch: batch[0].softmax(1), timeout=60
    )
    assert [torch.equal(batch, expected) for batch in loader] == [True, True]


def test_a_failure_of_the_compiler_leaves_numpy(monkeypatch):
    monkeypatch.setattr(table, "_kernels", {})
    monkeypatch.setattr(generating, "_codes", {})
    monkeypatch.setattr(generating, "_shortcuts", {})
    monkeypatch.setattr(generating, "code_for", lambda graph: 1 / 0)
    with pytest.warns(CompilerWarning, match="ZeroDivisionError"):
        compare(torch.sigmoid, normal(), exact=True)


def test_a_compiler_that_does_not_load_leaves_numpy(monkeypatch):
    monkeypatch.setattr(table, "_kernels", {})
    monkeypatch.setitem(sys.modules, generating.__name__, None)
    with pytest.warns(UserWarning, match="keeps to NumPy"):
        compare(torch.sigmoid, normal(), exact=True)


def test_every_listed_operator_exists():
    assert {each.name for each in DECLARATIONS} >= composites.OPERATORS


@pytest.mark.parametrize(("setting", "expected"), [("", "False True"), ("0", "False False")])
def test_llvm_is_loaded_by_the_first_large_operation(setting, expected):
    program = (
        "import sys, stridewise as torch\n"
        "for side in (100, 200):\n"
        "    torch.randn(side, side).softmax(0)\n"
        "    print('llvmlite' in sys.modules)"
    )
    environment = os.environ | {table.VARIABLE: setting}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == expected.split()


def test_the_switch_takes_a_bool(launches):
    with torch.use_generated_kernels(False):
        normal().exp()
    assert not launches
    with pytest.raises(TypeError, match="expects a bool"):
        torch.use_generated_kernels("numpy")


@pytest.mark.parametrize(
    "function",
    [lambda x: F.mse_loss(x, x[0]), lambda x: x.view(-1, 1).var(1), F.softmax],
    ids=["broadcast target", "no degree of freedom", "implicit dimension"],
)
def test_a_large_composite_warns_once_on_every_call(function):
    for _ in range(3):
        with pytest.warns(UserWarning) as given:
            function(normal())
        assert [each.filename for each in given] == [__file__]


def test_a_replacement_keeps_the_sign_of_its_zero():
    x = torch.full((300, 300), float("inf"))
    for function in (torch.nan_to_num, torch.compile(torch.nan_to_num)):
        assert not function(x, posinf=0.0).signbit().any()
        assert function(x, posinf=-0.0).signbit().all()
