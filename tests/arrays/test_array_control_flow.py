"""Loops, branches, calls and breaks in NumPy functions."""

import sys

import numpy as np
import pytest

import stridewise
from tests.arrays.oracle import assert_agrees, assert_same, compiled, floats, ints, outcome


def relax(u, steps=30):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return np.abs(u).max()


def rebinding(u):
    for _ in range(20):
        u = u + 0.1 * (np.roll(u, 1, 0) - u)
    return u


def swapping(u):
    v = u.copy()
    for _ in range(int(abs(u[0, 0]) * 20) + 7):
        v[1:] = u[:-1] * 0.5 + u[1:]
        u, v = v, u
    return u, v


def three_terms(x):
    older, old = np.ones_like(x), x * 1
    for _ in range(9):
        older, old = old, 2 * x * old - older
    return old


def triangular(a):
    x = np.zeros(len(a))
    for i in range(len(a) - 1, -1, -1):
        x[i] = (1 - a[i, i + 1 :] @ x[i + 1 :]) / (3 + a[i, i])
    return x


def elements(a):
    total, count = 0, 0
    for i in range(a.shape[0]):
        for j in range(i):
            if a[i, j] < 0:
                continue
            a[i, j] += a[i - 1, j - 1]
            total += a[i, j]
            count += 1
    return total, count


def first_hit(a):
    for i, row in enumerate(a):
        for j, (x, y) in enumerate(zip(row, reversed(a[0]))):
            if x > 0.8 and y > 0:
                return i, j, a[i, :j] * 2
    return None


def until_small(a):
    x, trips = a[0].copy(), 0
    while np.abs(x).max() > 1e-3:
        x = x * 0.5
        trips += 1
        if trips > 100:
            break
    else:
        x += 1
    return x, trips


def best_of(a):
    best, least = 0.0, sys.maxsize
    for x in a.ravel():
        best = x if x > best else best
        least = min(least, int(x * 100))
    return best, least, max(0, a[0, 0] - 9)


def either_array(a):
    if a.sum() > 0:
        a = a * 2
    b = a + 1 if a[0, 0] > 0 else a - 1
    return a, b


def tiles(a):
    out = np.empty_like(a)
    for i in range(0, 9, 2):
        out[i : i + 2] = a[i : i + 2] - a[i : i + 2].mean()
    return out


def by_row_pointers(a):
    ends, values = np.array([0, 3, 3, 4, 9, 20, 20, 31]), a.ravel()
    sums = np.empty(7)
    for i in range(7):
        sums[i] = values[ends[i] : ends[i + 1]].sum()
    return sums


def changing_shapes(a):
    x = a.ravel()[:64]
    for stage in range(6):
        x = x.reshape(2**stage, 2, -1)[:, ::-1].ravel() + x
    return x


def _scaled(x, by=2, *, shift=0.0):
    return x * by + shift if by > 0 else x


def helpers(a):
    parts, named = [_scaled(a[k], k, shift=a[0, 0]) for k in range(3)], {"last": a[-1]}
    for key, value in named.items():
        parts.append((lambda y: y + len(key))(value))
    first, *rest = parts
    with np.errstate(divide="ignore"):
        return np.stack(rest) / first, named


def no_arrays(n=9):
    grid = np.zeros((n, n), np.uint16)
    for i in range(n):
        grid[i, : i + 1] = i * i % 7
    return grid


WHOLE = [
    *(relax, rebinding, swapping, three_terms, triangular, elements, first_hit, until_small),
    *(best_of, either_array, tiles, by_row_pointers, changing_shapes, helpers),
]


@pytest.mark.parametrize("function", WHOLE)
def test_a_function_is_one_routine(function):
    ours = assert_agrees(function, floats(9, 9))
    for a in (-floats(9, 9), floats(9, 9).T.copy()):
        assert_same(outcome(ours, [a]), outcome(function, [a]))
    assert stridewise.stats(ours).graphs_compiled == 1


def test_a_function_may_take_no_array():
    assert_agrees(no_arrays)


@pytest.mark.parametrize("function", [relax, triangular, elements, rebinding])
def test_sizes_become_symbols(function):
    ours = compiled(function, fullgraph=True)
    for size in range(8, 15):
        assert_same(outcome(ours, [floats(size, size)]), outcome(function, [floats(size, size)]))
    assert stridewise.stats(ours).graphs_compiled == 2


def test_more_trips_compile_nothing():
    ours = compiled(relax, fullgraph=True)
    for steps in (10, 20, 3000, 7):
        assert_same(outcome(ours, [floats(9, 9), steps]), outcome(relax, [floats(9, 9), steps]))
    assert stridewise.stats(ours).graphs_compiled == 2


def sometimes_prints(a):
    for i in range(len(a)):
        a[i] *= 2
        if i % 4 == 3:
            print(f"{i}: {a[i, 0]:.2f}", a[i].sum() > 0)
    return a[2]


def collects(a):
    history = []
    for row in a:
        history.append(np.unique(row.round()).sum() + row[0])
    return np.array(history) * 2, history


def grows(a):
    x = a[0]
    for _ in range(60):
        x = np.append(x, x[-2:].sum() / 2)
    return x


def catches(a):
    try:
        a[0] = np.linalg.inv(a * 0)[0]
    except np.linalg.LinAlgError:
        a[1] = 0
    return a + 1


def fails_late(a):
    for i in range(len(a)):
        a[i] += 1
        a[int(a[i, 0] * 8), 0] = 5


@pytest.mark.parametrize("function", [sometimes_prints, collects, grows, catches, fails_late])
def test_what_is_not_generated_runs_in_numpy(function, capsys):
    expected, printed = outcome(function, [floats(9, 9)]), capsys.readouterr()
    ours = compiled(function)
    for _ in range(2):
        assert_same(outcome(ours, [floats(9, 9)]), expected)
        assert capsys.readouterr() == printed


def test_arguments_that_overlap():
    def function(a, b):
        a += b
        return b.sum()

    ours = compiled(function)
    for views in (lambda x: (x[:4], x[4:]), lambda x: (x[1:5], x[:4]), lambda x: (x[:4],) * 2):
        mine, theirs = ints(8), ints(8)
        assert_same((ours(*views(mine)), mine), (function(*views(theirs)), theirs))


def test_what_it_reads_may_change(monkeypatch):
    class Model:
        weights, scale = floats(3), 2.0

        def apply(self, x):
            return _scaled(x * self.weights, self.scale)

    model, ours = Model(), compiled(Model.apply, fullgraph=True)
    changes = [
        lambda: None,
        lambda: setattr(model, "scale", 3.0),
        lambda: model.weights.fill(4),
        lambda: setattr(model, "weights", ints(3)),
        lambda: monkeypatch.setitem(globals(), "_scaled", np.subtract),
    ]
    for change in changes:
        change()
        assert_same(ours(model, floats(3)), model.apply(floats(3)))


def test_errors_that_are_asked_for_are_raised():
    ours = compiled(lambda x: 1 / x)
    ours(np.zeros(3))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        ours(np.zeros(3))
