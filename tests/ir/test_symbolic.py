"""The index algebra, against plain integers."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from stridewise.ir import index_maps, symbolic
from stridewise.ir.symbolic import Axis, Symbol, evaluate

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

N, M = Symbol("n", 32), Symbol("m", 32)
OFFSET = Symbol("k", 32, least=0)
n, m = N.index, M.index
AXES = (Axis(3), Axis(8), Axis(n), Axis(2 * m))
SIZES = [{N: a, M: b, OFFSET: c} for a, b, c in ((2, 2, 0), (3, 5, 7), (8, 3, 1), (5, 4, 40))]

divisors = st.sampled_from([2, 3, 4, 6, 8, 24, n, m, 2 * m, 8 * n, n * m, n + 1, n - 1])
factors = st.sampled_from([1, 1, 2, 3, 4, 8, 24, -1, -2, -8, n, m, 2 * m, 8 * n, -n, n + 1])
starts = st.sampled_from([0, 0, 1, 2, 7, -1, -3, -24, n, n - 1, -m, OFFSET.index])
atoms = st.sampled_from([axis.index for axis in AXES])


def sums_of(terms):
    """Each is an index with a function that computes it from numbers, without any algebra."""

    def build(parts, start):
        index = symbolic.total([start, *[each * factor for (each, _), factor in parts]])
        return (
            index,
            lambda at: (
                evaluate(start, at)
                + sum(plain(at) * evaluate(factor, at) for (_, plain), factor in parts)
            ),
        )

    return st.builds(build, st.lists(st.tuples(terms, factors), min_size=1, max_size=3), starts)


def divisions_of(indices):
    def build(dividend, divisor, side):
        index, plain = dividend
        result = symbolic.divide(index, divisor)[side]
        return result, lambda at: divmod(plain(at), evaluate(divisor, at))[side]

    return st.builds(build, indices, divisors, st.sampled_from([0, 1]))


axes = atoms.map(lambda index: (index, lambda at: evaluate(index, at)))
linear = sums_of(axes)
divided = sums_of(axes | divisions_of(linear))
indices = linear | divided | divisions_of(divided | divisions_of(linear))


def everywhere():
    for sizes in SIZES:
        grid = np.indices([evaluate(axis.extent, sizes) for axis in AXES])
        yield {**sizes, **dict(zip(AXES, grid))}


@seeded
@given(indices)
def test_simplifying_keeps_every_value(case):
    index, plain = case
    recombined = symbolic.recombine(index)
    for at in everywhere():
        assert np.all(evaluate(index, at) == plain(at))
        assert np.all(evaluate(recombined, at) == plain(at))


@seeded
@given(indices)
def test_bounds_and_proofs_hold(case):
    index, plain = case
    low, high = symbolic.bounds(index)
    for at in everywhere():
        assert evaluate(low, at) <= np.min(plain(at)) <= np.max(plain(at)) <= evaluate(high, at)
        assert np.min(plain(at)) >= 0 or not symbolic.is_nonnegative(index)


@seeded
@given(indices, st.sampled_from(AXES))
def test_a_coefficient_is_the_step_everywhere(case, axis):
    index, plain = case
    step = symbolic.coefficient(index, axis)
    for at in everywhere() if step is not None else ():
        assert np.all(
            plain(at) - plain({**at, axis: 0 * at[axis]}) == evaluate(step, at) * at[axis]
        )


@seeded
@given(indices)
def test_splitting_an_axis_keeps_every_value(case):
    index, plain = case
    outer, inner = Axis(2), Axis(4)
    split = symbolic.substitute(index, {AXES[1]: 4 * outer.index + inner.index})
    for at in everywhere():
        halves = dict(zip((outer, inner), divmod(at[AXES[1]], 4)))
        assert np.all(evaluate(split, {**at, **halves}) == plain(at))


def test_ranges_remove_divisions():
    i, j = Axis(m).index, Axis(n).index
    assert symbolic.divide(n * i + j, n) == (i, j)
    assert symbolic.divide(n * i + n - 1 - j, n) == (i, n - 1 - j)
    assert symbolic.divide(n * i - 1 - j, n) == (i - 1, n - 1 - j)
    assert symbolic.recombine(4 * (j // 4) + j % 4) == j
    assert j // 2 // 3 == j // 6


shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


@seeded
@given(shapes, st.randoms(use_true_random=False))
def test_positions_and_addresses_are_inverses(shape, random):
    order = index_maps.natural_order(shape)
    order = tuple(random.sample(order, len(order)))
    flat = Axis(math.prod(shape))
    position = index_maps.position_at(flat.index, shape, order)
    strides = index_maps.dense_strides(shape, order)
    for at in range(flat.extent):
        digits = [evaluate(each, {flat: at}) for each in position]
        assert all(0 <= digit < size for digit, size in zip(digits, shape))
        assert np.dot(digits, strides) == at
    assert not order or index_maps.address(position, strides) == flat.index


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3), st.integers(1, 4)), max_size=3))
def test_inverting_a_box_finds_exactly_its_elements(slices):
    shape = tuple(length for _, _, length in slices)
    source = tuple(start + step * length + 1 for start, step, length in slices)
    box = [start + step * at for (start, step, _), at in zip(slices, index_maps.coordinates(shape))]
    conditions, inside = index_maps.invert(box, shape, index_maps.coordinates(source))
    members = {
        tuple(start + step * each for (start, step, _), each in zip(slices, at)): at
        for at in np.ndindex(shape)
    }
    for position in itertools.product(*map(range, source)):
        at = dict(zip(index_maps.dimension_axes(source).values(), position))
        assert all(evaluate(each, at) >= 0 for each in conditions) == (position in members)
        if position in members:
            assert tuple(evaluate(each, at) for each in inside) == members[position]


@pytest.mark.parametrize(
    "view",
    [
        lambda i, j: (i, i),
        lambda i, j: (i + j, 0),
        lambda i, j: (3 - i, j),
        lambda i, j: (i // 2, j),
    ],
)
def test_only_a_box_is_inverted(view):
    index_map = view(*index_maps.coordinates((4, 4)))
    assert index_maps.invert(index_map, (4, 4), index_maps.coordinates((8, 8))) is None
