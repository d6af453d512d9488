"""Graphs that repeat themselves are compiled in pieces, with the same results and loops."""

from unittest import mock

import pytest

import stridewise as torch
from stridewise.ir.loop_verifier import verify_loops
from stridewise.ir.loops import Call
from stridewise.passes.pieces import cutting
from tests.compiled import assert_compiles, assert_same, assert_steps_agree, graphs_of, noise
from tools.fuzz_machines import in_pieces

F = torch.nn.functional


@pytest.fixture(autouse=True)
def short_graphs_too(monkeypatch):
    monkeypatch.setattr(cutting, "LONG", 0)


def weights_for(depth):
    return [noise(8, 8, seed=seed, dtype=torch.float64) / 2 for seed in range(depth)]


def rows(count):
    return noise(count, 8, seed=count, dtype=torch.float64)


def decode(x, weights, caches):
    grown = []
    for weight, cache in zip(weights, caches):
        normal = F.rms_norm(x, (8,))
        grown.append(torch.cat([cache, normal @ weight]))
        x = x + (normal @ grown[-1].t()).softmax(-1) @ grown[-1]
    return x, grown


def test_the_passes_see_no_more_of_a_deeper_model():
    def nodes_seen(depth):
        graphs = graphs_of(decode, rows(1), weights_for(depth), [rows(6) for _ in range(depth)])
        return sum(len(graph.nodes) for graph in graphs)

    assert nodes_seen(5) == nodes_seen(20)


def test_caches_that_grow():
    compiled, weights, caches = torch.compile(decode), weights_for(5), [rows(6) for _ in range(5)]
    for step in range(6):
        expected = decode(rows(1) + step, weights, caches)
        assert_same(compiled(rows(1) + step, weights, caches), expected)
        caches = expected[1]
    assert torch.stats(compiled).graphs_compiled <= 3


def test_explain_and_verify_see_the_loops_that_run():
    arguments = rows(1), weights_for(5), [rows(6) for _ in range(5)]
    assert_compiles(decode, *arguments, verify=True)
    report = torch.explain(decode)(*arguments)
    (code,) = [each.executable for each in report.compiled]
    assert [step.name for step in code.steps] == [each.ir.name for each in report.kernels]
    assert code.program.steps[0] not in code.steps and "<svg" in report.html()
    verify_loops(code.program)


def training(depth):
    weights = [each.requires_grad_() for each in weights_for(depth)]
    optimizer = torch.optim.AdamW(weights)

    def step(x):
        optimizer.zero_grad()
        for weight in weights:
            x = F.layer_norm(x + F.gelu(x @ weight), (8,))
        x[0].sum().backward()
        optimizer.step()

    return step, lambda step: (step(rows(6)), [(x.clone(), x.grad) for x in weights])


def test_a_training_step_has_the_same_results_and_no_more_kernels():
    def kernels():
        return len(torch.explain(training(8)[0])(rows(6)).kernels)

    assert_steps_agree(lambda: training(8), calls=3)
    assert len(graphs_of(training(8)[0], rows(6))) > 1
    with mock.patch.object(cutting, "LONG", 10**9):
        whole = kernels()
    assert kernels() <= whole


def test_an_optimizer_is_cut_between_its_parameters():
    def nodes_seen(count):
        weights = weights_for(count)
        for weight in weights:
            weight.grad = weight + 1
        return sum(len(x.nodes) for x in graphs_of(torch.optim.AdamW(weights).step))

    assert nodes_seen(6) == nodes_seen(18)


def reads_what_was_overwritten(x, weight):
    old = x * 2
    x += x @ weight
    return (x @ weight) @ weight + old, x @ weight


def returns_what_it_has(x, weight):
    y = x @ weight
    return y, y.clone(), x.clone(), y.t().contiguous(), torch.zeros_like(y), y @ weight


def fills_a_result(x, weight):
    result = torch.zeros(3, *x.shape, dtype=x.dtype)
    for step in range(3):
        result[step] = x = (x @ weight).tanh()
    return result


def differs_only_in_eager_kernels(x, weight):
    for step in range(4):
        x = ((x @ weight).abs() + 1).polygamma(step % 2 + 1)
    return x


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        reads_what_was_overwritten,
        returns_what_it_has,
        fills_a_result,
        differs_only_in_eager_kernels,
    ],
)
def test_any_cut_is_sound(function, verify):
    with in_pieces():
        assert_compiles(function, rows(6), *weights_for(1), verify=verify)


def test_attention_by_hand_is_still_found_and_proved_causal():
    def model(x, weights):
        hidden = torch.ones(64, 64).tril() == 0
        for weight in weights:
            query = x @ weight
            x = (query @ x.t() / 3).masked_fill_(hidden, -torch.inf).softmax(-1) @ x
        return x

    arguments = rows(64), weights_for(6)
    assert len(graphs_of(model, *arguments)) > 1
    report = torch.explain(model)(*arguments)
    calls = [each.ir for each in report.kernels if isinstance(each.ir, Call)]
    assert [call.kernel.attrs["causal"] for call in calls] == [True] * 6


def test_convolutions_stay_whole():
    def model(x, weight):
        for _ in range(12):
            x = (F.conv1d(x, weight) @ weight[..., 0]).tanh()
        return x

    assert len(graphs_of(model, noise(2, 8, 8), noise(8, 8, 1))) == 1
