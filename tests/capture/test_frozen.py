"""Frozen weights are prepared once, shared, let go, and never stale."""

import copy
import ctypes
import gc
import io
import threading
import weakref

import numpy as np
import pytest

import stridewise as torch
from stridewise import nn
from stridewise.capture.compile import cache, frozen, traces
from stridewise.export import _module
from stridewise.passes.freezing import rewrite
from stridewise.passes.freezing.preparations import Preparation
from tests.compiled import assert_same, noise, repeated

IMAGE = noise(1, 16, 13, 13)


class Network(nn.Sequential):
    """It has a weight in each form: transformed, reordered, folded, and in panels."""

    def __init__(self):
        torch.manual_seed(0)
        convolutions = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, groups=16)
        super().__init__(*convolutions, nn.BatchNorm2d(16), nn.Linear(11, 20))
        self.eval()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def prepared(monkeypatch):
    """A weak reference to each array that has been prepared."""
    arrays, prepare = [], Preparation.__call__

    def spy(self, weights):
        arrays.append(weakref.ref(array := prepare(self, weights)))
        return array

    monkeypatch.setattr(Preparation, "__call__", spy)
    return arrays


def frozen_of(model):
    return model[0].weight, model[1].weight, model[2].running_var, model[3].weight


def step(kind, compiled=False, **options):
    def change(weight):
        with torch.enable_grad():
            leaf = weight.detach().requires_grad_()
            leaf.grad = -torch.ones_like(leaf)
        optimizer = kind([leaf], lr=0.01, **options)
        repeated(torch.compile(optimizer.step) if compiled else optimizer.step)

    return change


@torch.library.custom_op("frozen::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.numpy()[...] *= 2


def through_pointer(weight):
    ctypes.c_float.from_address(weight.data_ptr()).value += 3


def in_a_thread(weight):
    thread = threading.Thread(target=weight.data.mul_, args=(2,))
    thread.start()
    thread.join()


def through_exported_program(weight):
    program = torch.export.export(lambda x: x.mul_(2), (weight.detach().clone(),))
    program.module()(weight.data)


def after_moving(weight):
    weight.share_memory_().numpy()[...] *= 2


doubled = torch.compile(lambda x: x.mul_(2))
CHANGES = {
    "in place": lambda w: w.mul_(2),
    "data": lambda w: w.data.add_(0.5),
    "new data": lambda w: setattr(w, "data", w * 2),
    "detached": lambda w: w.detach().fill_(0.25),
    "view": lambda w: w.view(-1)[::2].mul_(3),
    "item": lambda w: w.__setitem__(0, 2),
    "mask": lambda w: w.masked_fill_(w > 0, 0.5),
    "index_add_": lambda w: w.index_add_(0, torch.tensor([1]), torch.ones_like(w[:1])),
    "copy_": lambda w: w.copy_(w.abs() + 1),
    "out": lambda w: torch.add(w, 1, out=w.data),
    "init": lambda w: nn.init.uniform_(w, 0.5, 1),
    "set_": lambda w: w.set_(w * 2),
    "swap": lambda w: torch.utils.swap_tensors(w, copy.deepcopy(w).mul_(2)),
    "bytes": lambda w: w.data.view(torch.int32).add_(1 << 23),
    "storage": lambda w: w.untyped_storage().copy_((w * 2).untyped_storage()),
    "storage slice": lambda w: w.untyped_storage()[:4].fill_(64),
    "numpy": lambda w: w.detach().numpy().__imul__(2),
    "asarray": lambda w: np.asarray(w.data).__imul__(2),
    "dlpack": lambda w: torch.from_dlpack(w.data).mul_(2),
    "pointer": through_pointer,
    "shared memory": after_moving,
    "thread": in_a_thread,
    "custom operator": lambda w: double(w.data),
    "compiled": lambda w: [doubled(w.data), w.mul_(0.75)],
    "compiled alone": lambda w: doubled(w.data),
    "exported": through_exported_program,
    "SGD": step(torch.optim.SGD),
    "AdamW": step(torch.optim.AdamW, foreach=True),
    "compiled optimizer": step(torch.optim.Adam, compiled=True),
}


def assert_follows(model, compiled, change):
    before = compiled(IMAGE)
    change()
    expected = model(IMAGE)
    assert not torch.allclose(before, expected, atol=1e-3)
    torch.testing.assert_close(compiled(IMAGE), expected, atol=1e-4 * expected.abs().max(), rtol=0)


@pytest.fixture(scope="module")
def run():
    return torch.compile(lambda model, x: model(x))


@pytest.mark.parametrize("way", CHANGES)
def test_a_frozen_weight_is_never_stale(way, run, monkeypatch):
    monkeypatch.setattr(frozen, "WORTHWHILE_CALLS", 0)
    model = Network()
    for weight in frozen_of(model):
        repeated(run, model, IMAGE)
        assert torch.stats(run).frozen_bytes or way in ("pointer", "shared memory")
        assert_follows(model, lambda x: run(model, x), lambda: CHANGES[way](weight))  # noqa: B023


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict({k: x * 2 for k, x in m.state_dict().items()}),
        lambda m: m.load_state_dict(reloaded(Network().apply(grow).state_dict()), assign=True),
        lambda m: setattr(m[3], "weight", nn.Parameter(m[3].weight * 2)),
        lambda m: m[2].train()(IMAGE * 5 + 1).shape and m.eval(),
        lambda m: setattr(m[2], "eps", 1.0),
        lambda m: nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(m.parameters()) * 2, m.parameters()
        ),
    ],
)
def test_a_changed_module_is_never_stale(change):
    model = Network()
    repeated(compiled := torch.compile(model), IMAGE)
    assert_follows(model, compiled, lambda: change(model))


def grow(module):
    for parameter in module.parameters(recurse=False):
        parameter.mul_(2)


@pytest.mark.parametrize("expose", [lambda w: w.detach().numpy(), torch.Tensor.data_ptr])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_weight_that_cannot_be_watched_is_not_frozen(expose, is_early):
    model = Network()
    compiled, weight = torch.compile(model), model[3].weight
    if not is_early:
        repeated(compiled, IMAGE)
    kept = expose(weight)
    address = kept if isinstance(kept, int) else kept.ctypes.data
    for _ in range(8):
        assert_follows(
            model,
            compiled,
            lambda: np.ctypeslib.as_array((ctypes.c_float * 9).from_address(address)).__iadd__(1),
        )
    assert torch.stats(compiled).frozen_bytes


def test_a_call_may_write_a_weight_between_its_graphs():
    layer = nn.Linear(16, 16)

    def function(layer, x):
        first = layer(x)
        if first.sum() < 1e9:
            layer.weight.mul_(0.9)
        return first, layer(x)

    twin, compiled = copy.deepcopy(layer), torch.compile(function)
    for _ in range(8):
        assert_same(compiled(layer, noise(4, 16)), function(twin, noise(4, 16)))


def test_a_write_during_the_preparation_is_heard(monkeypatch):
    model, prepare = Network(), Preparation.__call__

    def interrupted(self, weights):
        array = prepare(self, weights)
        model[3].weight._storage.expire_dependents()  # As at the end of another thread's write.
        return array

    compiled = torch.compile(model)
    with monkeypatch.context() as patch:
        patch.setattr(Preparation, "__call__", interrupted)
        repeated(compiled, IMAGE)
    assert_follows(model, compiled, lambda: model[3].weight._raw_array().__imul__(2))


def test_a_preparation_during_an_exported_programs_write_is_discarded(monkeypatch):
    model, prepare_write = Network(), _module._prepare_write
    compiled = torch.compile(model)

    def interrupted(*args):
        prepare_write(*args)
        compiled(IMAGE)  # As another thread might.

    monkeypatch.setattr(_module, "_prepare_write", interrupted)
    assert_follows(model, compiled, lambda: through_exported_program(model[3].weight))


def test_weights_are_prepared_once_for_all_sizes_and_functions(prepared):
    model = nn.Sequential(nn.Linear(20, 40), nn.Tanh(), nn.Linear(40, 30))
    first, second = torch.compile(model), torch.compile(lambda x: model(x) + 1)
    for rows in (5, 6, 7, 9, 12, 15, 20):
        assert_same(
            [first(noise(rows, 20)), second(noise(rows, 20)) - 1], [model(noise(rows, 20))] * 2
        )
    assert len(prepared) == 2 and torch.stats(first).direct_calls
    assert torch.stats(first).frozen_bytes == (48 * 20 + 32 * 40) * 4


SQUARE, TABLE = nn.Parameter(noise(16, 16)), nn.Parameter(noise(40, 16))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + TABLE[: len(x)] * 2,
        lambda x: x @ TABLE[: len(x)].t(),
        lambda x: x @ TABLE[len(x) : len(x) + 16],
        lambda x: x @ (SQUARE / len(x)),
        lambda x: x + torch.zeros(len(x), 16) @ SQUARE,
    ],
)
def test_a_changing_length_costs_neither_copies_nor_direct_calls(function, prepared):
    compiled = torch.compile(function)
    for length in range(12, 24):
        assert_same(compiled(noise(length, 16)), function(noise(length, 16)))
    assert len(prepared) <= 2 and torch.stats(compiled).direct_calls >= 7


def test_slices_that_take_the_place_of_a_weight_are_not_kept(prepared):
    compiled, x = torch.compile(torch.matmul), noise(4, 16)
    for weight in [SQUARE, *[TABLE[at : at + 16] for at in range(1, 20)]]:
        assert_same(compiled(x, weight), x @ weight)
    assert len(prepared) <= 1 + frozen.MOST_WASTED and not torch.stats(compiled).frozen_bytes


def test_only_what_has_changed_is_prepared_again(prepared):
    model = Network()
    repeated(compiled := torch.compile(model), IMAGE)
    count = len(prepared)
    model[3].weight.mul_(2)
    repeated(compiled, IMAGE)
    assert len(prepared) == count + 1


def test_a_weight_that_keeps_changing_stops_being_frozen(prepared):
    model = Network()
    compiled = torch.compile(model)
    for _ in range(10):
        assert_follows(model, compiled, lambda: model[3].weight.neg_())
    count, stats = len(prepared), torch.stats(compiled)
    for _ in range(3):
        assert_follows(model, compiled, lambda: model[3].weight.neg_())
    assert len(prepared) == count and stats.frozen_bytes
    assert torch.stats(compiled).direct_calls == stats.direct_calls + 6


def test_many_models_can_take_turns_in_one_function(prepared):
    layers = [nn.Linear(16, 16) for _ in range(12)]
    compiled = torch.compile(lambda layer, x: layer(x))
    for layer in layers * 3:
        assert_same(compiled(layer, noise(4, 16)), layer(noise(4, 16)))
    assert len(prepared) == len(layers)


def test_the_memory_goes_with_the_model_or_the_function(prepared):
    gc.disable()
    try:
        compiled, model = torch.compile(lambda model, x: model(x)), Network()
        repeated(compiled, model, IMAGE)
        assert prepared and all(each() is not None for each in prepared)
        del model
        assert all(each() is None for each in prepared) and not torch.stats(compiled).frozen_bytes
    finally:
        gc.enable()
    repeated(compiled, model := Network(), IMAGE)
    del compiled
    gc.collect()
    assert all(each() is None for each in prepared) and model is not None


def test_what_is_being_trained_is_not_frozen(prepared):
    base, adapter = nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 16)
    optimizer = torch.optim.SGD(adapter.parameters(), lr=0.1)
    compiled = torch.compile(lambda x: adapter(base(x)).square().mean())
    with torch.enable_grad():
        for _ in range(6):
            compiled(noise(4, 16)).backward()
            optimizer.step()
    assert len(prepared) == 1


def test_work_on_weights_alone_leaves_the_graph():
    weight, low, high = (nn.Parameter(noise(*shape)) for shape in ((24, 16), (24, 2), (2, 16)))

    def function(x):
        merged = torch.cat([weight + 0.5 * low @ high, weight / weight.norm(dim=1, keepdim=True)])
        return x @ merged.t() + weight.sum()

    report = torch.explain(function)(noise(5, 16))
    assert len(report.kernels) == 1
    assert_same(repeated(torch.compile(function), noise(5, 16))[-1], function(noise(5, 16)))


def test_a_result_that_is_all_weights_is_a_new_tensor_each_time():
    weight = nn.Parameter(noise(16, 16))
    compiled = torch.compile(lambda x: (weight.exp(), weight.exp() * x))
    for _ in range(5):
        result, _ = compiled(noise(16, 16))
        assert_same(result, weight.exp())
        result.zero_()


@pytest.mark.parametrize("options", [{"freezing": False}, {"winograd": False}])
def test_the_switches(options):
    compiled = copy.deepcopy(torch.compile(Network(), options=options))
    assert_same(compiled(IMAGE), Network()(IMAGE))
    assert bool(torch.stats(compiled).frozen_bytes) == options.get("freezing", True)
    assert not any("tile=4" in each.loops for each in torch.explain(compiled)(IMAGE).kernels)
    assert any("tile=4" in each.loops for each in torch.explain(Network())(IMAGE).kernels)


def test_a_model_that_would_crowd_the_memory_is_not_frozen(monkeypatch, prepared):
    monkeypatch.setattr(traces, "memory_limit", lambda: 1000)
    assert_same(torch.compile(Network())(IMAGE), Network()(IMAGE))
    assert not prepared


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("is_shared", [False, True])
def test_batch_norm_is_folded_unless_its_input_is_needed_too(groups, is_shared):
    convolve, norm = nn.Conv2d(16, 16, 3, 2, groups=groups), nn.BatchNorm2d(16).eval()
    for seed, each in enumerate((norm.weight, norm.bias, norm.running_mean, norm.running_var)):
        each.copy_(noise(16, seed=seed) + (seed == 3) * 2)

    def function(x):
        y = convolve(x)
        return norm(y) + y if is_shared else norm(y)

    assert_same(torch.compile(function)(IMAGE), function(IMAGE))
    loops = "".join(kernel.loops for kernel in torch.explain(function)(IMAGE).kernels)
    assert ("sub(" in loops) == is_shared


def test_large_weights_wait_for_a_second_call(monkeypatch, prepared):
    monkeypatch.setattr(cache, "MOST_FROZEN_AT_FIRST", 1000)
    compiled = torch.compile(model := Network())
    assert_same(compiled(IMAGE), model(IMAGE))
    assert not prepared
    assert_same(repeated(compiled, IMAGE), [model(IMAGE)] * 4)
    assert torch.stats(compiled).frozen_bytes
    assert torch.stats(compiled).direct_calls


ROW = noise(1, 160)


@pytest.fixture
def narrow(monkeypatch):
    """A float32 model that was loaded from bfloat16."""
    monkeypatch.setattr(rewrite, "LEAST_NARROWED_IN_ALL", 1)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(160, 131), nn.Linear(131, 160)).bfloat16().float()


def test_narrowed_weights_give_the_very_same_numbers(narrow):
    compiled = torch.compile(narrow)
    expected = torch.compile(narrow, options={"freezing": False})(ROW)
    assert_same(repeated(compiled, ROW), [expected] * 4, exact=True)
    assert torch.stats(compiled).frozen_bytes == 2 * 2 * 160 * 131
    assert torch.stats(compiled).direct_calls == 2


@pytest.mark.parametrize("calls_before", [0, 1, 4])
@pytest.mark.parametrize("value", [1.0, 1.001])
@pytest.mark.parametrize("is_shared", [False, True])
def test_one_new_element_of_a_narrowed_weight_is_seen(narrow, calls_before, value, is_shared):
    compiled, weight = torch.compile(narrow), narrow[1].weight
    for _ in range(calls_before):
        compiled(ROW)
    (weight.detach().numpy() if is_shared else weight)[159, 130] = 1024 * value
    assert_same(repeated(compiled, ROW), [narrow(ROW)] * 4)
    assert torch.stats(compiled).direct_calls


def test_an_entry_for_narrowed_weights_meets_others(narrow):
    function = torch.compile(lambda model, x: model(x))
    wide = nn.Sequential(nn.Linear(160, 131), nn.Linear(131, 160))
    for model in [narrow] * 4 + [wide, narrow] * 4:
        assert_same(function(model, ROW), model(ROW))


def test_a_call_that_changes_a_weight_before_it_is_narrowed(narrow):
    def function(model, x, step):
        model[0].weight.add_(step)
        np.asarray(x)  # The write is over.
        return model(x)

    compiled, twin = torch.compile(function), copy.deepcopy(narrow)
    for step in torch.tensor([0, 0, 0, 0, 1e-3, 1e-3]):
        assert_same(compiled(narrow, ROW, step), function(twin, ROW, step))


@pytest.mark.parametrize("depth", [24, 700])
def test_every_count_of_rows_meets_packed_weights(depth):
    compiled = torch.compile(layer := nn.Linear(depth, 100))
    for rows in range(2, 27):
        assert_same(compiled(x := noise(rows, depth, seed=rows)), layer(x))
