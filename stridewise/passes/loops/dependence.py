"""Which iterations of two loops touch the same memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

from stridewise.ir import symbolic
from stridewise.ir.loops import Access
from stridewise.ir.symbolic import Axis, Division, Index, Substitution, hint


def may_collide(first: Access, second: Access) -> bool:
    """False if the two can be shown never to touch the same element."""
    if first.buffer is not second.buffer:
        return False
    if _are_other_fields(first.address, second.address):
        return False
    (low, high), (other_low, other_high) = map(symbolic.bounds, (first.address, second.address))
    return not any(map(symbolic.is_nonnegative, (other_low - high - 1, low - other_high - 1)))


def _are_other_fields(first: Index, second: Index) -> bool:
    """As `2*i` and `2*j + 1` are: no steps can make up for the difference of their starts."""
    terms = symbolic.terms_of(first), symbolic.terms_of(second)
    step = math.gcd(*[factor for each in terms for term, factor in each.items() if term])
    return step > 1 and (terms[0].get((), 0) - terms[1].get((), 0)) % step != 0


def digits(address: Index) -> tuple[list[tuple[Axis, Index]], Index] | None:
    """An address as a number in mixed radix: its axes and strides, outermost first, and its start.

    Returns None if it is not one, as when two iterations may share an address.
    """
    strides = []
    for axis in sorted(symbolic.axes_of(address)):
        stride = symbolic.coefficient(address, axis)
        if stride is None or symbolic.axes_of(stride):
            return None
        strides.append((axis, stride))
        address = address - stride * axis.index
    strides.sort(key=lambda pair: hint(pair[1]))
    reach: Index = 0
    for axis, stride in strides:
        if not symbolic.is_nonnegative(stride - reach - 1):
            return None
        reach = reach + stride * (axis.extent - 1)
    return strides[::-1], address


def iteration_touching(address: Index, other: Index) -> dict[Axis, Index] | None:
    """The iteration, if any, in which `address` is the element that `other` names."""
    if (form := digits(address)) is None:
        return None
    if address == other:
        return {axis: axis.index for axis, _ in form[0]}
    iteration, rest = {}, other - form[1]
    for axis, stride in form[0]:
        iteration[axis], rest = symbolic.divide(rest, stride)
    return iteration


def splitting(indices: Iterable[Index]) -> Substitution:
    """Split one axis in two so that a division disappears; empty if none would.

    With `i = 4*j + k`, `i // 4` is `j` and `i % 4` is `k`.
    """
    for atom in (atom for index in indices for atom in symbolic.atoms_of(index)):
        if not isinstance(atom, Division):
            continue
        for axis in sorted(atom.axes):
            stride = symbolic.coefficient(atom.dividend, axis)
            if stride is None or not symbolic.is_nonnegative(stride - 1):
                continue
            inner, misfit = symbolic.divide(atom.divisor, stride)
            if misfit == 0 and inner != 1:
                outer, misfit = symbolic.divide(axis.extent, inner)
                if misfit == 0 and outer != 1:
                    return {axis: Axis(outer).index * inner + Axis(inner).index}
    return {}
