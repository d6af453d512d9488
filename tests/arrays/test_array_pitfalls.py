"""Programs that lean on what the tracer trusts: identities, second names, and unused results."""

import enum
import itertools
import math
import types

import numpy as np
import pytest

import stridewise
from tests.arrays.oracle import assert_agrees, assert_same, compiled, floats, ints, outcome

V = floats(7)
FIRST, SECOND = floats(7), 3 * floats(7)


def assert_agrees_on_each(function, *calls):
    ours = compiled(function)
    for args in calls:
        assert_same(outcome(ours, args), outcome(function, args))
    return ours


def test_one_array_may_be_given_twice_after_two_were():
    def function(a, b):
        a += 1
        return a * b

    assert_agrees_on_each(function, (V, 2 * V), (V, V))


def test_a_global_keeps_its_buffer_where_paths_meet():
    def function(c):
        x = FIRST if c[0] > 0 else SECOND
        return x + 2 * SECOND

    assert_agrees_on_each(function, (V,), (-V,))


def test_an_attribute_keeps_its_buffer_in_a_loop_that_swaps():
    def function(state):
        u, v = state.u, state.v
        for _ in range(51):
            v[:] = u + state.u
            u, v = v, u
        return state.u.copy(), state.v.copy()

    def state():
        return types.SimpleNamespace(u=V / 1e9, v=V.copy())

    assert_same(compiled(function)(state()), function(state()))


def test_a_callee_swaps_its_callers_argument():
    def relax(a, b):
        for _ in range(51):
            b[:] = np.sin(a)
            a, b = b, a
        return a

    assert_agrees(lambda a: relax(a, np.zeros(7)), V)
    assert_agrees(lambda a: (relax(a, np.zeros(7)), a), V, whole=False)
    assert_agrees(lambda a: (a, relax(a, np.zeros(7))), V, whole=False)


def test_writes_are_undone_before_numpy_raises():
    def swaps(a, at):
        b = np.zeros(7)
        for _ in range(51):
            b[:] = a + 1
            a, b = b, a
        return a[at[0]]

    def raises(a):
        if a[1] > 0:
            a[0] += 1
            raise ValueError
        return a

    assert_agrees_on_each(swaps, (V, np.array([1])), (V, np.array([9])))
    assert_agrees_on_each(raises, (V,), (-V,))


def test_a_call_raises_though_its_result_is_unused():
    def is_positive_definite(a):
        try:
            np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return False
        return True

    assert_agrees_on_each(is_positive_definite, (np.eye(3),), (-np.eye(3),))


@pytest.mark.parametrize("odd", [np.zeros(0), np.array(["a"])])
def test_paths_meet_with_an_array_that_has_no_code(odd):
    def function(c, a, b):
        chosen = a if c[0] > 0 else b
        return chosen, c + 1

    assert_agrees_on_each(function, (V, odd, V), (-V, odd, V))


def test_a_number_of_two_types_decides_a_dtype():
    assert_agrees_on_each(lambda a: np.array([max(0, a[0])]), (V,), (-V,))
    assert_agrees_on_each(lambda a: np.full(2, fill_value=max(0, a[0])), (V,), (-V,))


def adds_an_array_to_a_list(a):
    items = [1.0] * 7
    items += a
    return items


def repeats_a_row(a):
    row = [a]
    rows = [row] * 2
    rows[0][0] = 1
    return row, rows


def sums_twice(pairs):
    total = 0
    for _ in range(2):
        for x, y in pairs:
            total += x * y
    return total


def resumes_an_iterator(a):
    numbers = iter(range(7))
    for i in numbers:
        if i == 2:
            break
    return a[next(numbers)]


def resizes_a_result(a):
    doubled = 2 * a
    doubled.resize(9)
    return doubled


def reshapes_its_argument(a):
    a.squeeze().shape = (7, 1)


@pytest.mark.filterwarnings("ignore:Setting the shape")
@pytest.mark.parametrize(
    "function",
    [
        adds_an_array_to_a_list,
        repeats_a_row,
        resumes_an_iterator,
        reshapes_its_argument,
        resizes_a_result,
        lambda a: sums_twice(zip(a, a)),
        lambda a: 1j / (a[0] * 0),
        lambda a: a[(a[:1] * 0).astype(np.uint64)[0] - np.uint64(1)],
    ],
)
def test_python_behaves_as_it_does(function):
    assert_agrees(function, V, whole=False)


def test_a_list_within_an_older_list_stays_itself():
    assert_agrees(lambda a, rows: (rows * 1)[0].append(a), V, [[1], [2]], whole=False)


class Constants:
    SCALE = 3


def imports(a):
    import math

    from numpy import sin

    return sin(a) * math.pi * Constants.SCALE


def follows_links(a):
    links, at = (a * 9).astype(int) % 7, 0
    for _ in range(50):
        at = links[at]
    return at


def calls_a_closure(a):
    def second(k):
        return [a[k] * x for x in (1, 2)][1]

    total = 0
    for i in range(70):
        if i not in (3, 5):
            total += second(i % 7)
    return total


@pytest.mark.parametrize("function", [imports, follows_links, calls_a_closure])
def test_there_is_no_break(function):
    assert_agrees(function, V)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (sum(a), max(a), min(a), any(a > 2), all(a > -2), sum(a.reshape(-1, 3))),
        lambda a: sum(a[i] * a[j] for i in range(300) for j in range(i) if a[j] > 0),
        lambda a: (max(abs(x) for x in a), min(i * i - 9 * i for i in range(len(a)))),
        lambda a: (any(a[i] > 0 for i in range(999)), all(a[i] > 0 for i in range(999))),
        lambda a: (tuple(n + 1 for n in a.shape), list(2 * a[i] for i in range(3))),  # noqa: C400
        lambda a: (round(a[0], 2), math.log(2 + a[1], 3), math.hypot(*a[:3]), np.size(a, 0)),
    ],
)
def test_builtins_take_arrays_and_generators(function):
    assert_agrees(function, floats(300))


def test_a_generator_runs_when_it_is_read():
    def function(a):
        later = (2 * a[i] for i in range(3))
        a += 1
        return sum(later), sum(later), sorted(x for x in a), max(x for x in a if x > 9)

    assert_agrees(function, V, whole=False)
    assert_agrees(function, 99 * V, whole=False)


def test_a_number_is_built_in_again_if_that_avoids_a_break():
    ours = assert_agrees_on_each(lambda n: np.ones(2**n) * math.pi, (2,), (3,), (4,))
    assert stridewise.stats(ours).direct_calls == 3


def test_counts_go_into_a_narrow_array():
    def function(n):
        counts = np.zeros(9, np.int32)
        np.add.at(counts, n, 1)
        return counts

    assert_agrees(function, ints(7))


def sieve(n):
    is_prime, counts = np.ones(n, bool), np.arange(n)
    for i in range(2, n):
        if is_prime[i]:
            is_prime[i * i :: i] = False
            counts[::i] += counts[::-1][::i] + np.arange(0, n, i)
            for j in range(i, n, i):
                counts[j] -= n // i + j % i
    return is_prime, counts


def rolls(n):
    a = np.arange(n)
    for i in range(-50, 50):
        a = np.roll(a, i) + np.roll(a, 2 * n + 1) % 3
    return a


def goes_through_pairs(n):
    a = np.zeros((n, 3, n + 1))
    for i, j, k in np.ndindex(a.shape):
        a[i, j, k] = i - j * k
    for i, j in itertools.product(range(n - 1, 0, -2), range(1, n)):
        a[i, 0, j] += a[j, 1, i]
    return a


@pytest.mark.parametrize("function", [sieve, rolls, goes_through_pairs])
def test_steps_and_divisors_may_change(function):
    ours = assert_agrees_on_each(function, (50,), (61,), (47,))
    assert stridewise.stats(ours).direct_calls == 3


def test_a_step_may_turn_out_not_to_be_positive():
    def function(a, steps):
        return sum(a[:: steps[0]].sum() + i for i in range(0, 9, steps[1]))

    assert_agrees_on_each(function, *[(V, np.array(x)) for x in ([2, 3], [-2, 1], [1, -1], [0, 1])])


def test_rows_are_selected_without_a_break():
    def function(x, labels):
        rows, centre = x[labels == 1], x.mean(0)
        x[labels > 0] -= centre
        distances = ((rows - centre) ** 2).sum(axis=1)
        return rows.mean(axis=0), rows.max(0), rows.sum(), len(rows), rows.size, distances

    assert_agrees(function, floats(20, 3), ints(20, high=3))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (np.cross(a, a[0]), np.cross(a[1], a[2].astype(np.float32)), np.cross(a.T.T, -a)),
        lambda a: (np.array_equal(a, a + 0), np.array_equal(a, -a), np.array_equal(a, a[0])),
        lambda a: (a.argsort(axis=0), a[::2].sort(), a.T.sort(0)),
        lambda a: (a[a > 0].var(), np.std(a[a[:, 0] > 0])),
        lambda a: sum(a[i % 9, 0] for i in range(70) if i not in range(5, len(a))),
    ],
)
def test_everyday_calls_need_no_break(function):
    assert_agrees(function, floats(9, 3))


def test_a_property_is_followed():
    class Grid:
        def __init__(self, points):
            self.points = points

        @property
        def spacing(self):
            return 1 / self.points

    ours = compiled(lambda a, grid: a * grid.spacing)
    for points in (2, 4):
        assert_same(ours(V, Grid(points)), V / points)
    assert stridewise.stats(ours).direct_calls == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.split(a, -1),
        lambda a: np.eye(3, k=0.5),
        lambda a: len(zip(a)),
        lambda a: np.dot(a[:, None], a[None], out=np.zeros((7, 14))[:, ::2]),
    ],
)
def test_what_numpy_refuses_is_refused(function):
    assert_agrees(function, V, whole=False)


def test_a_filtered_list_is_a_break_and_no_more():
    def function(a):
        return [x for x in a if x > 0], np.exp(a)

    assert stridewise.stats(assert_agrees(function, floats(30), whole=False)).graphs_compiled


@pytest.mark.parametrize("rows", [6, 50])
def test_a_slice_of_a_single_column_leaves_its_neighbours_alone(rows):
    def function(a):
        column = a[:, 1:2].copy()
        for i in range(len(a) - 1, -1, -1):
            a[:, 1:2][i + 1 :, i:] = a[0, 0]
            column[i + 1 :, i:] = column[:1]
        return column

    assert_agrees(function, floats(rows, 3), whole=False)


@pytest.mark.parametrize("size", [3, 5, 9])
def test_the_last_of_a_strided_store_is_right(size):
    def function(z, w):
        z[::2] = w

    w = floats(size) + 2j * floats(size)
    assert_agrees(function, np.zeros(2 * size, complex), w)


class Mode(enum.Enum):
    FAST = enum.auto()


MANY = list(range(0, 900, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda n, mode: np.isin(n, MANY),
        lambda n, mode: np.isin(n, range(4)),
        lambda n, mode: n + ((mode, 1) == (Mode.FAST, 1)),
        lambda n, mode: n + ([range(len(n))] != [range(7)]),
    ],
)
def test_what_stands_for_an_object_is_not_taken_for_it(function):
    assert_agrees(function, ints(7), Mode.FAST, whole=False)


def test_a_list_of_objects_has_a_truth():
    assert_agrees(lambda a, modes: np.exp(a) if modes else a, V, [Mode.FAST])


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a ** np.full(3, 2.5).astype(int)[0],
        lambda a: (a + 1j) ** np.full(3, 2).astype(bool)[0],
        lambda a: np.arange(-3, 4) // np.full(7, 0.5).astype(int),
        lambda a: np.arange(7) ** np.full(7, 200).astype(np.int8),
    ],
)
def test_a_constant_is_what_a_cast_has_made_of_it(function):
    assert_agrees(function, abs(V), whole=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.pad(a, 2, constant_values=a[:2]),
        lambda a: np.pad(a, 2, constant_values=None),
        lambda a: np.full(a.shape, None, float),
        lambda a: np.full_like(a, None),
    ],
)
def test_a_fill_need_not_be_a_number(function):
    assert_agrees(function, V, whole=False)


def test_a_result_whose_shape_depends_on_values_is_not_broadcast():
    assert_agrees(lambda a, axis: np.median(a, axis), floats(1, 5), np.array(1), whole=False)


def test_an_object_of_numpy_that_can_be_called_may_still_change():
    polynomial = np.poly1d([1.0, 2.0, 3.0])

    def function(a):
        return polynomial(a) + np.sum(polynomial) + np.array(polynomial)[2]

    ours = compiled(function)
    for _ in range(2):
        assert_same(ours(V), function(V))
        polynomial[0] += 1


def test_leave_to_overwrite_may_be_given_by_position():
    def function(a):
        scratch, twin = a + 1, a + 1
        return twin - np.median(scratch, None, None, True)

    assert_agrees(function, V, whole=False)


@pytest.mark.parametrize(
    "operation", [lambda n: n > 2.0**53, lambda n: n == 2.0**53, lambda n: n / 3]
)
def test_an_int_is_not_rounded_before_it_is_compared_or_divided(operation):
    def function(a):
        return a + 1, operation(int(a[0]))

    ours = compiled(function)
    for number in (7, 2**53 + 1):
        assert ours(np.array([number]))[1] == operation(number)


def test_two_views_of_the_same_elements_stay_two_objects_when_swapped():
    def function(a, b):
        if a[0] > -9:
            a, b = b, a
        return b

    ours, view = compiled(function), V.T
    assert ours(V, view) is V and ours(view, V) is view


def test_the_layout_of_a_gather_beside_a_slice_of_one():
    rows = np.asfortranarray(ints(4, 5) % 2)
    assert_agrees(lambda a, rows: a[rows, 1, :1], floats(2, 4, 5), rows)


def test_a_view_keeps_the_bounds_that_it_was_made_with():
    def function(a, cursor):
        window = a[cursor : cursor + 2]
        cursor += 2
        return window

    assert_agrees(function, V, np.array(1))


def test_a_list_that_shrinks_while_it_is_gone_through_backwards():
    def function(a):
        items = [a[0] + 1, a[1] + 2, a[2] + 3, a[3] + 4]
        for item in reversed(items):
            a += item
            items.pop()
        return items

    assert_agrees(function, V, whole=False)


def test_a_list_that_grows_while_it_is_gone_through_backwards():
    def function(a):
        items = [a[0], a[1], a[2]]
        for item in reversed(items):
            items.append(2 * item)
        return items

    assert_agrees(function, V, whole=False)


def test_a_dict_that_grows_while_it_is_gone_through():
    def function(a):
        totals = {"first": a[0], "second": a[1]}
        for name in totals:
            totals["last"] = totals[name]

    with pytest.raises(RuntimeError, match="changed size"):
        compiled(function)(V)


@pytest.mark.parametrize("window", [np.hamming, lambda length: np.kaiser(length, 5)])
def test_a_window_whose_length_is_a_float_that_changes(window):
    def function(seconds):
        taps = window(seconds * 100)
        return len(taps), taps.sum()

    assert_agrees_on_each(function, (0.25,), (0.5,), (0.125,), (0.0,))
