"""`explain`, `fullgraph`, `verify`, `benchmark` and `grad` of NumPy functions."""

import numpy as np
import pytest

import stridewise
from stridewise.capture.arrays.library import ufuncs
from stridewise.capture.arrays.race import Race
from tests.arrays.oracle import assert_same, compiled, floats
from tests.arrays.test_array_control_flow import (
    collects,
    elements,
    relax,
    sometimes_prints,
    swapping,
    triangular,
    until_small,
)


def test_explain():
    report = stridewise.explain(lambda a: np.sort(np.exp(a) + 1).sum() + np.unique(a)[0])(
        floats(40)
    )
    assert report.summary == "2 graphs, 3 kernels, 1 break, 1 fallback"
    assert "numpy.unique" in str(report.breaks[0]) and report.fallbacks[0].op == "numpy.sort"
    assert "exp" in report.graphs[0] and report.passes and "exp" in report.html()
    assert "goto" in str(stridewise.explain(elements)(floats(9, 9)))


def test_explain_takes_a_function_that_is_compiled_already():
    report = stridewise.explain(stridewise.compile(lambda a: np.exp(a) + 1))(floats(40))
    assert report.summary == "1 graph, 1 kernel, 0 breaks, 0 fallbacks"


def test_numpy_code_may_call_a_compiled_function():
    inner = stridewise.compile(lambda a: np.square(a))
    outer = stridewise.compile(lambda a: inner(a) + 1)
    assert_same(outer(floats(40)), np.square(floats(40)) + 1)
    assert stridewise.stats(outer).direct_calls == 1


def test_fullgraph_forbids_breaks():
    ours = compiled(collects, fullgraph=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"numpy\.unique.*fullgraph"):
            ours(floats(9, 9))


@pytest.mark.parametrize("function", [relax, sometimes_prints, swapping, collects])
def test_verify_accepts_what_is_right(function):
    assert_same(compiled(function, verify=True)(floats(9, 9)), function(floats(9, 9)))


def test_verify_finds_what_is_wrong(monkeypatch):
    monkeypatch.setitem(ufuncs.FORMULAS, "square", lambda x: x + x)
    with pytest.raises(RuntimeError, match="disagrees with NumPy"):
        compiled(lambda a: np.square(a), verify=True)(floats(5))


def test_benchmark():
    comparison = stridewise.benchmark(relax, floats(20, 20))
    assert comparison.agrees and comparison.kernels and not comparison.breaks


@pytest.mark.parametrize(("ours", "theirs", "runs"), [(1, 9, 0), (3, 9, 1), (3, 2, 2), (3, 3.1, 2)])
def test_the_faster_side_takes_the_calls(ours, theirs, runs):
    race, turns = Race(numpy_at_least=2), []
    while not race.is_over:
        turns.append(race.is_numpy_next)
        race.note(theirs if race.is_numpy_next else ours)
    assert (race.is_numpy_next, sum(turns)) == (theirs < ours, runs)


def test_tensor_code_may_use_numpy():
    class Holder:
        layer = stridewise.nn.Identity()
        wrap = staticmethod(stridewise.from_numpy)

    hidden = stridewise.compile(lambda holder, x: holder.layer(holder.wrap(np.exp(x)) * 2))
    named = stridewise.compile(lambda x: stridewise.from_numpy(x).sin() * np.sqrt(4.0))
    for _ in range(3):
        assert hidden(Holder(), np.zeros(2)).tolist() == [2, 2]
        assert named(np.zeros(2)).tolist() == [0, 0]
    assert stridewise.explain(named)(np.zeros(2)).compiled


def spectral(a):
    filtered = np.fft.ifft(np.fft.fft(a[0]) * (1 + 2j)).real
    return filtered @ np.linalg.solve(a + 9 * np.eye(9), np.sort(a[1])) + np.cumsum(a)[a.size // 2]


def picking(a):
    b = np.where(a > 0, a, 0.1 * a)[[0, 2, 2]]
    b[b > 0.5] *= 3
    np.add.at(b[0], [1, 1], a[3, :2])
    return np.log(np.exp(b).sum(1)).mean() + a.var() + (a @ a.T).max()


LOSSES = [
    *(relax, spectral, picking),
    lambda a: triangular(a).sum(),
    lambda a: elements(a)[0],
    lambda a: (until_small(a)[0] ** 2).sum(),
    lambda a: swapping(a * 1)[0].sum(),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_match_differences(loss):
    a, direction = floats(9, 9), floats(9, 9)[::-1].T
    gradient, value = stridewise.func.grad_and_value(loss)(a)
    slope = (loss(a + 1e-6 * direction) - loss(a - 1e-6 * direction)) / 2e-6
    assert_same((value, a), (loss(a.copy()), floats(9, 9)))
    assert type(gradient) is np.ndarray and np.isclose((gradient * direction).sum(), slope, 1e-5)


def test_gradients_by_several_arguments():
    def loss(parameters, scale, x):
        hidden = np.tanh(x @ parameters["w"])
        return scale * hidden.sum(), hidden[::-1]

    w, x = floats(3, 2), floats(4, 3)
    (by_w, by_scale), aux = stridewise.func.grad(loss, (0, 1), has_aux=True)({"w": w}, 2.0, x)
    assert_same(by_w, {"w": 2 * x.T @ (1 - np.tanh(x @ w) ** 2)})
    assert_same((by_scale, aux), (np.tanh(x @ w).sum(), np.tanh(x @ w)[::-1].copy()))


def test_a_break_has_no_gradient():
    with pytest.raises(RuntimeError, match=r"cannot differentiate through .*numpy\.unique"):
        stridewise.func.grad(lambda a: np.unique(a).sum())(floats(4))
