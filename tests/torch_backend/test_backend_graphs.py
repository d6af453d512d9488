"""What surrounds the operators: layouts, aliases, writes, sizes, errors and fallbacks."""

import concurrent.futures

import pytest

import stridewise

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from stridewise._torch_backend import dynamic, plans, regions  # noqa: E402
from stridewise.ir.loops import Kernel  # noqa: E402
from stridewise.ir.symbolic import evaluate  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def codes(monkeypatch):
    """The code of each plan that is made."""
    made = []

    def noted(*arguments):
        plan = plans.CompiledRegion(*arguments)
        if not isinstance(arguments[0], dynamic.SymbolicTracer):
            made.append(plan._code.graph)
        return plan

    monkeypatch.setattr(regions, "CompiledRegion", noted)
    return made


def test_results_have_the_strides_of_eager_mode(compile, fallbacks):
    def results(x, image):
        y = x.t().exp()
        pooled = F.adaptive_avg_pool2d(image, 1)
        return y, y[1:, ::2], x.sum(0).expand(3, -1), F.max_pool2d(image, 2), pooled, image.flip(1)

    image = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    inputs = torch.randn(5, 7), image
    assert_close(compile(results)(*inputs), results(*inputs), check_stride=True)
    assert not fallbacks


def test_inputs_of_any_layout_are_read_in_place(compile, codes):
    whole, function = torch.randn(9, 12), compile(lambda a, b, c: a * b + c, dynamic=False)
    for inputs in [
        (whole[1:4, 2:10:2], whole[4:8, 3:6].t(), whole[0, :4].expand(3, 4)),
        (whole[2:5, 3:11:2], whole[5:9, 4:7].t(), whole[1, :4].expand(3, 4)),
    ]:
        assert_close(function(*inputs), inputs[0] * inputs[1] + inputs[2])
    assert len(codes) == 1
    whole.resize_(20, 20)  # Lending it to NumPy would have forbidden this.


def test_results_alias_what_they_do_in_eager_mode(compile):
    def results(x):
        y = x + 1
        return x[1], y, y.t(), x + 1, F.pad(x, (0, 0))

    x = torch.zeros(2, 3)
    row, y, turned, twin, padded = compile(results)(x)
    row.fill_(5)
    y.fill_(7)
    assert (x.sum(), turned.sum(), twin.sum(), padded.sum()) == (15, 42, 6, 0)


def test_a_result_outlives_later_calls(compile):
    double = compile(lambda x: x * 2)
    results = [double(torch.full((10_000,), float(each))) for each in range(4)]
    assert [each.unique().tolist() for each in results] == [[0], [2], [4], [6]]


@pytest.mark.parametrize("part", [(...,), (slice(1, 3),), (slice(None), slice(0, 4, 2))])
def test_writes_reach_the_inputs(compile, part):
    def swap_and_add(a, b):
        old = a.clone()
        a.copy_(b).add_(1)
        b.copy_(old)
        return old, a

    ours, theirs = (torch.arange(32.0).view(2, 4, 4) for _ in range(2))
    a, b = (each[part] for each in (ours[0].clone(), ours[1].clone()))
    expected = swap_and_add(theirs[0][part], theirs[1][part])
    version = a._version
    old, same = compile(swap_and_add)(a, b)
    assert_close((old, a, b), (*expected, theirs[1][part]))
    assert same is a and a._version > version


def test_a_write_is_seen_through_an_input_that_overlaps(compile):
    def shift(a, b):
        a.mul_(2)
        return b + 1

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close(
        (compile(shift)(ours[:4], ours[2:]), ours), (shift(theirs[:4], theirs[2:]), theirs)
    )


WRITES = {
    "index": lambda cache, row, position: cache.__setitem__((slice(None), position), row),
    "index_copy_": lambda cache, row, position: cache.index_copy_(1, position, row),
    "slice": lambda cache, row, position: cache[:, 3:4].copy_(row),
    "nested": lambda cache, row, position: cache[1, 3:4].copy_(row[0]),
    "nested index": lambda cache, row, position: cache[1].index_copy_(0, position, row[0]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writing_a_row_of_a_cache_costs_one_row(compile, codes, write):
    def step(cache, row, position):
        write(cache, row * 2, position)

    ours, theirs = torch.zeros(2, 1000, 8), torch.zeros(2, 1000, 8)
    others = torch.randn(2, 1, 8), torch.tensor([3])
    compile(step)(ours, *others)
    step(theirs, *others)
    assert_close(ours, theirs)
    (code,) = codes
    kernels = [each for each in code.executable.program.steps if isinstance(each, Kernel)]
    assert sum(evaluate(code.executable.kernels[each].work, {}) for each in kernels) < 1000


def test_changing_sizes_share_machine_code(compile, codes, fallbacks):
    def function(x, shift):
        rows = torch.arange(x.size(0))[:, None] / x.size(1)
        return (x + rows + shift).softmax(-1).t().reshape(-1)[: x.size(0) * 2], x.size(0) // 2

    compiled = compile(function, dynamic=True)
    for rows in range(3, 12):
        x = torch.randn(rows, rows + 20)
        assert_close(compiled(x, rows + 2), function(x, rows + 2))
    assert len(codes) <= 3
    assert not fallbacks


def test_a_number_that_changes_is_not_built_in(compile):
    scale = compile(lambda x, factor: x * factor)
    for factor in (2.0, 3.0, 0.0, -0.0, 0.5):
        assert_close(1 / scale(torch.ones(3), factor), 1 / torch.full((3,), factor))


def test_what_we_lack_runs_in_pytorch_and_is_listed(compile, fallbacks):
    def function(x):
        return torch.special.bessel_j0(x * 2).t().relu() + torch.fft.fft(x).abs().t()

    x = torch.randn(4, 5)
    assert_close(compile(function)(x), function(x))
    first = fallbacks[0]
    assert (first.op, first.source.file) == ("aten.special_bessel_j0.default", __file__)
    assert str(first).endswith("PyTorch runs it, as we have no such operator")
    assert any("complex64" in each.reason for each in fallbacks)
    assert not any("relu" in each.op for each in fallbacks)


def test_our_own_eager_kernels_are_listed_too(compile, fallbacks):
    x = torch.rand(6)
    assert_close(compile(lambda x: x.erfinv() + 1)(x), x.erfinv() + 1)
    assert [each.op for each in fallbacks] == ["erfinv"]


def test_sizes_may_depend_on_values(compile):
    def function(x):
        kept = x[x > 0]
        return kept * 2 + kept.size(0), x + (x > 0).sum().item()

    settings = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(settings):
        compiled = compile(function, fullgraph=True)
        for count in (4, 0, 1, 7):
            x = count - torch.arange(8.0)
            assert_close(compiled(x), function(x))


def test_custom_operators_and_control_flow_run_in_order(compile):
    @torch.library.custom_op("stridewise_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        before = x + torch.tensor([1.0, 2.0, 3.0])
        double_(x)
        return before, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,))

    ours, theirs = torch.ones(3), torch.ones(3)
    assert_close((compile(function, fullgraph=True)(ours), ours), (function(theirs), theirs))


BAD_VALUES = {
    "an input": (lambda table, at: F.embedding(at, table), IndexError),
    "a cheap index": (lambda table, at: table[at * 2 - 1], IndexError),
    "a costly index": (lambda table, at: table[(table.sum() * 0 + at).long()], IndexError),
    "an index of an index": (lambda table, at: table[torch.arange(4)[at] // 2], IndexError),
    "a class": (lambda table, at: F.cross_entropy(table[:2], at), RuntimeError),
    "a divisor": (lambda table, at: 7 // (at - 9), RuntimeError),
}


@pytest.mark.parametrize(("function", "error"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values_raise_and_good_ones_still_work(compile, fallbacks, function, error):
    compiled, table, good = compile(function), torch.randn(4, 3), torch.tensor([1, 2])
    assert_close(compiled(table, good), function(table, good))
    with pytest.raises(error):
        compiled(table, torch.tensor([1, 9]))
    assert_close(compiled(table, good), function(table, good))
    assert not fallbacks


def test_a_bad_index_writes_nothing(compile):
    cache = torch.zeros(4, 2)
    with pytest.raises(IndexError):
        compile(lambda cache, at: cache.index_put_((at,), torch.ones(2)))(
            cache, torch.tensor([0, 4])
        )
    assert not cache.any()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8], ids=str
)
def test_dtypes_cross(compile, fallbacks, dtype):
    def function(x, empty):
        return x.t() * 2, x > 1, x.sum(), empty + 1

    inputs = torch.arange(6).view(2, 3).to(dtype), torch.empty(0, 3, dtype=dtype)
    assert_close(compile(function)(*inputs), function(*inputs))
    assert not fallbacks


def test_random_numbers_are_those_of_eager_mode(compile, codes):
    def function(x):
        return F.dropout(F.dropout(x.exp(), 0.3).t().sin(), 0.6) + torch.rand(7, 5)

    x, results = torch.randn(5, 7), []
    for each in (compile(function), function):
        torch.manual_seed(1)
        results.append([each(x), each(x)])
    assert_close(*results)
    assert len(codes) == 1


def test_our_own_modes_do_not_reach_it(compile):
    x, weight = torch.randn(1, 2, 5, 5, requires_grad=True), torch.randn(3, 2, 2, 2)
    with stridewise.inference_mode(), stridewise.autocast("cpu"), stridewise.device("meta"):
        ours = torch.autograd.grad(compile(F.conv2d)(x, weight).square().sum(), x)
    assert_close(ours, torch.autograd.grad(F.conv2d(x, weight).square().sum(), x))


def test_threads_may_share_a_function(compile):
    function, inputs = compile(lambda x: (x * 2).softmax(-1)), torch.randn(16, 300, 300).unbind()
    function(inputs[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(function, inputs)], [(x * 2).softmax(-1) for x in inputs])


def test_it_runs_on_as_many_threads_as_pytorch():
    from stridewise._torch_backend.pools import Pools

    before = stridewise.get_num_threads()
    stridewise.set_num_threads(torch.get_num_threads() + 1)
    try:
        assert Pools().run(lambda _: stridewise.get_num_threads(), None) == torch.get_num_threads()
        assert stridewise.get_num_threads() == torch.get_num_threads() + 1
    finally:
        stridewise.set_num_threads(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_autotune": True}, "max_autotune"), ({"on_fallback": []}, "must be a function")],
)
def test_bad_options_are_refused(compile, options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="stridewise", options=options)(torch.ones(2))


def test_a_region_that_cannot_be_traced_runs_in_pytorch(compile, fallbacks, monkeypatch):
    monkeypatch.setattr(regions, "CompiledRegion", lambda *arguments: 1 / 0)
    x = torch.ones(2, 3)
    assert_close(compile(lambda x: x.mul_(2).t().sum(0))(x), torch.full((2,), 6.0))
    assert_close(x, torch.full((2, 3), 2.0))
    assert [(each.op, "ZeroDivisionError" in each.reason) for each in fallbacks] == [
        ("graph", True)
    ]


def test_a_write_waits_for_readers_that_go_by_another_name(compile):
    def function(x):
        bits = x.view(torch.int32).flip(0) + 1
        x.mul_(2)
        return bits

    ours, theirs = torch.arange(5000.0), torch.arange(5000.0)
    assert_close((compile(function)(ours), ours), (function(theirs), theirs))


def test_strides_mean_what_they_do_in_pytorch(compile):
    def function(x):
        updated = torch.slice_scatter(x, x[:1] * 2, 0, 0, 1)
        return (
            updated,
            updated.as_strided((2, 2), (6, 2)) + 1,
            x.t().exp().as_strided((3,), (2,), 1),
        )

    x = torch.arange(30.0).view(5, 6)[1:, ::2]
    assert_close(compile(function)(x), function(x), check_stride=True)
