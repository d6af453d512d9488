"""Linear algebra on tiny matrices as elementwise code, with a tensor for each entry.

So a vector runs across the batch, on any back end, and the work fuses with its neighbours. Rows
are exchanged by `where`. Factors are computed in double precision, as eager mode's small ones are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.capture.replay.steps import Step
from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.pointwise.comparison import where

LARGEST = 4  # The code grows with the cube of this.

Rows = list[list[Tensor]]  # Each entry has the batch's shape, and then a dimension of size 1.


class Elimination(NamedTuple):
    rows: Rows  # The upper triangle, and what has become of any right-hand side.
    info: Tensor  # The first column without a pivot, from 1.
    is_odd: Tensor  # Of the number of exchanges.

    @property
    def pivots(self) -> list[Tensor]:
        return [row[at] for at, row in enumerate(self.rows)]


def is_small_algebra(step: Step, largest: int = LARGEST) -> bool:
    if step.primitive is None or step.primitive.name not in UNROLLED:
        return False
    matrices = step.specs[0]
    assert isinstance(matrices, Spec)
    return matrices.dtype.is_floating_point and 0 < matrices.shape[-1] <= largest


def _rows(x: Tensor) -> Rows:
    """A long row of a right-hand side stays whole."""
    rows, is_long = x.double().unbind(-2), x.shape[-1] > max(x.shape[-2], LARGEST)
    return [[row] if is_long else list(row.split(1, -1)) for row in rows]


def _assembled(rows: Rows, dtype: dtypes.DType) -> Tensor:
    """Matrices with contiguous columns, which are written in the order of memory."""
    *batch, width = rows[-1][0].shape
    columns = rows[-1][0].new_empty((*batch, len(rows[0]) * width, len(rows)), dtype=dtype)
    for j, column in enumerate(zip(*rows)):
        for i, entry in enumerate(column):
            columns[..., j * width : (j + 1) * width, i].copy_(entry)
    return columns.mT


def _first(conditions: Sequence[Tensor]) -> Tensor:
    """The position of the first that holds, from 1, or else 0."""
    found = conditions[0].new_zeros((), dtype=dtypes.int32)
    for position in range(len(conditions), 0, -1):
        found = where(conditions[position - 1], position, found)
    return found


def _eliminated(rows: Rows) -> Elimination:
    """Gaussian elimination with partial pivoting."""
    is_odd, are_zero = rows[0][0].new_zeros((), dtype=dtypes.bool_), []
    for at, top in enumerate(rows):
        for row in rows[at + 1 :]:
            is_larger = row[at].abs() > top[at].abs()
            pairs = list(zip(top[at:], row[at:]))
            top[at:] = [where(is_larger, low, high) for high, low in pairs]
            row[at:] = [where(is_larger, high, low) for high, low in pairs]
            is_odd = is_odd ^ is_larger
        are_zero.append(top[at] == 0)
        pivot = where(are_zero[-1], 1, top[at])
        for row in rows[at + 1 :]:
            factor = row[at] / pivot
            row[at + 1 :] = [low - factor * high for high, low in zip(top[at + 1 :], row[at + 1 :])]
    return Elimination(rows, _first(are_zero), is_odd)


def _substituted(a: Rows, b: Rows, upper: bool, unit: bool = False) -> Rows:
    solved: dict[int, list[Tensor]] = {}
    for i in reversed(range(len(a))) if upper else range(len(a)):
        rest = b[i]
        for j, known in solved.items():
            rest = [x - a[i][j] * y for x, y in zip(rest, known)]
        solved[i] = rest if unit else [x / a[i][i] for x in rest]
    return [solved[i] for i in range(len(a))]


def _solve(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    rows, info, _ = _eliminated([left + right for left, right in zip(_rows(a), _rows(b))])
    solution = _substituted(rows, [row[len(rows) :] for row in rows], upper=True)
    return _assembled(solution, a.dtype), info.squeeze(-1)


def _solve_triangular(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    shape = (a[..., :1, :1] + b).shape  # A diagonal of ones would not bring in the batch of `a`.
    return _assembled(_substituted(_rows(a), _rows(b.expand(shape)), upper, unit), a.dtype)


def _cholesky_solve(lower: Tensor, b: Tensor) -> Tensor:
    half_done = _substituted(_rows(lower), _rows(b), upper=False)
    return _assembled(_substituted(_rows(lower.mT), half_done, upper=True), b.dtype)


def _cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """As in LAPACK, the columns from one that fails on are left as they were."""
    rows, failures = _rows(a), list[Tensor]()
    for j, top in enumerate(rows):
        rests = [
            functools.reduce(operator.sub, map(operator.mul, row[:j], top[:j]), row[j])
            for row in rows[j:]
        ]
        square = where(failures[-1], top[j], rests[0]) if j else rests[0]
        failures.append(~(square > 0) | failures[-1] if j else ~(square > 0))
        root = square.sqrt()
        for row, rest in zip(rows[j + 1 :], rests[1:]):
            row[j] = where(failures[-1], row[j], rest / root)
        top[j:] = where(failures[-1], square, root), *[root.new_zeros(())] * (len(rows) - j - 1)
    return _assembled(rows, a.dtype), _first(failures).squeeze(-1)


def _det(a: Tensor) -> Tensor:
    found = _eliminated(_rows(a))
    product = functools.reduce(operator.mul, found.pivots)
    return where(found.info != 0, 0, where(found.is_odd, -product, product)).squeeze(-1)


def _slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    found = _eliminated(_rows(a))
    is_negative = functools.reduce(operator.xor, [x < 0 for x in found.pivots], found.is_odd)
    logarithm = functools.reduce(operator.add, [x.abs().log() for x in found.pivots])
    is_singular, one = found.info != 0, a.new_ones(())
    sign = where(is_singular, 0, where(is_negative, -one, one))
    return sign.squeeze(-1), where(is_singular, -math.inf, logarithm).squeeze(-1)


def _adjugate(a: Tensor) -> Tensor:
    """By cofactors, which singular matrices have too."""
    entries, every = _rows(a), tuple(range(a.shape[-1]))

    @functools.cache
    def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> Tensor:
        if len(rows) < 2:
            return entries[rows[0]][columns[0]] if rows else entries[0][0].new_ones(())
        terms = [entries[rows[0]][j] * minor(rows[1:], _without(columns, j)) for j in columns]
        return functools.reduce(lambda rest, term: term - rest, reversed(terms))

    def cofactor(i: int, j: int) -> Tensor:
        value = minor(_without(every, i), _without(every, j))
        return where(is_finite, -value if (i + j) % 2 else value, math.nan)

    is_finite = functools.reduce(operator.and_, [x.isfinite() for row in entries for x in row])
    return _assembled([[cofactor(i, j) for j in every] for i in every], a.dtype).mT


def _without(positions: tuple[int, ...], dropped: int) -> tuple[int, ...]:
    return tuple([each for each in positions if each != dropped])


# By the name of the primitive.
UNROLLED: dict[str, Callable[..., Any]] = {
    "solve": _solve,
    "solve_triangular": _solve_triangular,
    "cholesky": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "det": _det,
    "slogdet": _slogdet,
    "adjugate": _adjugate,
}
