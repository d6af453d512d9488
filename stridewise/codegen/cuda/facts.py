"""What a kernel's code may assume of the sizes and addresses that it is launched with.

Symbolic sizes stay parameters. A kernel is compiled again only if one of these facts changes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.ir import symbolic
from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Kernel, Lookup, iterations
from stridewise.ir.symbolic import Atom, Axis, Division, Index, Quotient, Symbol, evaluate

FACTORS = (16, 4, 1)  # Few, so that sizes that keep changing compile few variants.
NARROW = 2**31 - 2**16  # An index below this fits an int, even in a thread that is past the end.


class Facts(NamedTuple):
    factors: tuple[tuple[Symbol, int], ...] = ()  # A number that divides each symbol.
    is_wide: bool = False  # Some index needs 64 bits.
    misaligned: frozenset[Buffer] = frozenset()  # Those that start off a 16-byte boundary.

    @classmethod
    def of(cls, kernel: Kernel, sizes: Sizes) -> Facts:
        indices = {index for stage in kernel.stages for index in stage.indices}
        indices |= {iterations(stage.axes) for stage in kernel.stages}
        atoms = {atom for index in indices for atom in symbolic.atoms_of(index)}
        indices |= {part for atom in atoms for part in atom.parts()}
        factors = [
            (symbol, next(factor for factor in FACTORS if sizes[symbol] % factor == 0))
            for symbol in sorted(atom for atom in atoms if isinstance(atom, Symbol))
        ]
        return cls(tuple(factors), any(_magnitude(index, sizes) > NARROW for index in indices))

    def is_multiple(self, index: Index, divisor: int) -> bool:
        """Whether it can be proved."""
        known: dict[Atom, int] = dict(self.factors)
        return all(
            coefficient * math.prod([known.get(atom, 1) for atom in term]) % divisor == 0
            for term, coefficient in symbolic.terms_of(index).items()
        )


def _magnitude(index: Index, sizes: Sizes) -> int:
    """A bound on the size of an index, and of every partial sum of its terms."""

    def most(atom: Atom) -> int:
        if isinstance(atom, (Axis, Lookup)):
            return int(evaluate(atom.extent if isinstance(atom, Axis) else atom.size, sizes)) - 1
        if isinstance(atom, Division):
            divisor = int(evaluate(atom.divisor, sizes))
            is_quotient = isinstance(atom, Quotient)
            return _magnitude(atom.dividend, sizes) // divisor + 1 if is_quotient else divisor
        return int(evaluate(atom.index, sizes))

    terms = symbolic.terms_of(index).items()
    return sum(abs(coefficient) * math.prod(map(most, term)) for term, coefficient in terms)
