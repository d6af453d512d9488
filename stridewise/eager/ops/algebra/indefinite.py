"""LDL factors of symmetric or Hermitian matrices that need not be definite."""

from __future__ import annotations

import functools
from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import broadcast_shapes
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.algebra.matrices import (
    by_columns,
    each_matrix,
    require_factorable,
    require_success,
    routine,
    status_spec,
)
from stridewise.eager.ops.algebra.solving import solution_spec
from stridewise.eager.ops.shared.validation import no_derivative, require_same_dtype


class PackedLDL(NamedTuple):
    LD: Tensor
    pivots: Tensor


class CheckedLDL(NamedTuple):
    LD: Tensor
    pivots: Tensor
    info: Tensor


def _factor_rule(a: Spec, *, hermitian: bool) -> tuple[Spec, ...]:
    return by_columns(a, a.shape), a.new(a.shape[:-1], dtypes.int32), status_spec(a)


def _factor_kernel(xp: Any, a: Any, *, hermitian: bool) -> tuple[Any, ...]:
    if not a.size:
        return a, xp.zeros(a.shape[:-1]), xp.zeros(a.shape[:-2])
    factor = routine("hetrf" if hermitian else "sytrf", a)
    return each_matrix(functools.partial(factor, lower=True), xp.tril(a))


def _blocks(pivots: list[int]) -> list[tuple[slice, list[int]]]:
    """The rows of each block of D, and the two rows that were exchanged before it."""
    blocks, start = [], 0
    while start < len(pivots):
        pivot = pivots[start]
        end = start + (2 if pivot < 0 else 1)  # LAPACK gives both rows of a block one pivot.
        if end > len(pivots) or pivots[end - 1] != pivot or not 0 < abs(pivot) <= len(pivots):
            raise RuntimeError(f"ldl_solve(): {pivots} are not pivots that ldl_factor gives")
        blocks.append((slice(start, end), [end - 1, abs(pivot) - 1]))
        start = end
    return blocks


def _solve_one(xp: Any, hermitian: bool, packed: Any, pivots: Any, b: Any) -> list[Any]:
    mirrored = packed.conj().T if hermitian else packed.T
    x, blocks = b.copy(), _blocks(pivots[:, 0].tolist())
    for rows, pair in blocks:
        x[pair] = x[pair[::-1]]
        x[rows.stop :] -= packed[rows.stop :, rows] @ x[rows]
        if rows.stop - rows.start == 1:
            x[rows] /= packed[rows, rows].real if hermitian else packed[rows, rows]
        else:
            block = xp.tril(packed[rows, rows]) + xp.triu(mirrored[rows, rows], 1)
            x[rows] = xp.linalg.solve(block, x[rows])
    for rows, pair in reversed(blocks):
        x[rows] -= mirrored[rows, rows.stop :] @ x[rows.stop :]
        x[pair] = x[pair[::-1]]
    return [x]


def _solve_rule(packed: Spec, pivots: Spec, b: Spec, *, hermitian: bool) -> Spec:
    return solution_spec(packed.new(broadcast_shapes(packed.shape, pivots.shape)), b)


def _solve_kernel(xp: Any, packed: Any, pivots: Any, b: Any, *, hermitian: bool) -> Any:
    batch = xp.broadcast_shapes(packed.shape[:-2], pivots.shape[:-2], b.shape[:-2])
    operands = [xp.broadcast_to(each, batch + each.shape[-2:]) for each in (packed, pivots, b)]
    if not operands[2].size:
        return operands[2].copy()
    return each_matrix(functools.partial(_solve_one, xp, hermitian), *operands)[0]


LDL_FACTOR = Samplewise(
    "ldl_factor", rule=_factor_rule, kernel=_factor_kernel, derivative=no_derivative("ldl_factor")
)
LDL_SOLVE = Primitive(
    "ldl_solve",
    "packed, pivots, b",
    rule=_solve_rule,
    kernel=_solve_kernel,
    derivatives={"packed, b": no_derivative("ldl_solve")},
    batching="systems",
    may_fail=True,
)


@namespaced
def ldl_factor_ex(
    input: Tensor, *, hermitian: bool = False, check_errors: bool = False
) -> CheckedLDL:
    """As `ldl_factor`, but a singular matrix is reported in `info`."""
    require_factorable("ldl_factor", input, square=True)
    factors = CheckedLDL(*LDL_FACTOR.several(input, hermitian=hermitian and input.is_complex()))
    if check_errors:
        require_success(factors.info, "ldl_factor(): the matrix is singular")
    return factors


@namespaced
def ldl_factor(input: Tensor, *, hermitian: bool = False) -> PackedLDL:
    """L and the block diagonal D in one lower triangle, and the rows that were exchanged."""
    return PackedLDL(*ldl_factor_ex(input, hermitian=hermitian, check_errors=True)[:2])


@namespaced
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """As `solve`, for the matrix that `ldl_factor` was given."""
    require_factorable("ldl_solve", LD, square=True)
    require_same_dtype("ldl_solve", LD, B)
    if pivots.shape != LD.shape[:-1] or pivots.dtype.kind is not Kind.INTEGER:
        raise RuntimeError(f"ldl_solve() needs integer pivots of shape {list(LD.shape[:-1])}")
    return LDL_SOLVE(LD, pivots.unsqueeze(-1), B, hermitian=bool(hermitian))
