"""Rolled loops in a graph: a call of `repeat` runs a body, which is a graph of its own.

Its operands are the first value of each *carried* input of the body, then for each *fed* input
its value in every trip, and then the *invariant* ones. Its results are the last value of each
input that the body writes, and then each of the body's outputs in the trips that keep it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from stridewise.eager.core.primitive import Primitive
from stridewise.ir import symbolic
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.symbolic import Index, Monomial, Symbol

T = TypeVar("T")

REPEAT = Primitive("loop", "*operands", rule=None)  # The interpreter knows what it does.


class Trip(Symbol):
    """The number of a trip, from 0. Offsets and sizes in a body are polynomials of it."""

    __slots__ = ()

    @staticmethod
    @functools.cache
    def of(count: int, depth: int) -> Trip:
        """`depth` is the number of loops around this one."""
        return Trip("trip" + "_" * depth, count // 2, 0, count - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    body: Graph
    trip: Trip
    # For each carried input, the output that it is in the next trip; None if it is written.
    carried: tuple[int | None, ...]
    fed: int
    kept: tuple[tuple[int, ...], ...]  # For each output.
    is_resized: bool = False  # Sizes in the body follow the trip, and so nothing else.

    @property
    def count(self) -> int:
        return self.trip.most + 1

    @property
    def wiring(self) -> tuple[object, ...]:
        """All that it is, apart from its body."""
        return self.trip.name, self.count, self.carried, self.fed, self.kept

    def operands(self, given: Sequence[T]) -> tuple[list[T], list[Sequence[T]], list[T]]:
        """Those that are carried, fed and invariant."""
        first = len(self.carried)
        last = first + self.fed * self.count
        fed = [given[at : at + self.count] for at in range(first, last, self.count)]
        return [*given[:first]], fed, [*given[last:]]

    def results(self) -> tuple[dict[int, int], list[dict[int, int]]]:
        """Their positions: for each written input, and for each output by its trip."""
        written = [at for at, output in enumerate(self.carried) if output is None]
        positions = iter(range(len(written), len(written) + sum(map(len, self.kept))))
        outputs = [{trip: next(positions) for trip in trips} for trips in self.kept]
        return {at: position for position, at in enumerate(written)}, outputs


def loop_in(kernel: EagerKernel | None) -> Loop | None:
    return kernel.attrs["loop"] if kernel and kernel.primitive is REPEAT else None


def loop_of(node: Node) -> Loop | None:
    return loop_in(node.attrs.get("kernel"))


def open_loop(node: Node) -> Loop | None:
    """One whose body has the sizes of the graph around it, whatever those become."""
    loop = loop_of(node)
    return None if loop is None or loop.is_resized else loop


def nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, and after an open loop those of its body."""
    for node in nodes:
        yield node
        if node.is_call and (loop := open_loop(node)):
            yield from nested(loop.body.nodes)


def by_trips(index: Index) -> dict[Monomial, Index]:
    """What each product of trip numbers is multiplied by, the empty product first."""
    factors: dict[Monomial, Index] = {(): 0}
    for term, factor in symbolic.terms_of(index).items():
        trips = tuple([atom for atom in term if isinstance(atom, Trip)])
        rest = symbolic.product([atom.index for atom in term if not isinstance(atom, Trip)])
        factors[trips] = factors.get(trips, 0) + rest * factor
    return dict(sorted(factors.items(), key=lambda item: [each.text({}) for each in item[0]]))
