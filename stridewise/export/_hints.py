"""Turn `Dim.AUTO` and `Dim.DYNAMIC` into ordinary dimensions, by trying which sizes work.

These are only guesses at the ranges. The program is then made and verified like any other.
"""

from __future__ import annotations

from stridewise.export._cases import Explorer, border
from stridewise.export._dims import Dim, Hint
from stridewise.export._errors import ExportError
from stridewise.export._tracing import Subject, Trace
from stridewise.ir.symbolic import Symbol

FARTHEST = 1 << 16  # A size that works up to here is taken to have no limit.


def resolve_hints(subject: Subject) -> dict[str, Dim | None]:
    """What each hinted size is to be, by its name."""
    explorer, hints = Explorer(subject), subject.signature.hints
    explorer.trace(explorer.example)
    groups: dict[object, list[Symbol]] = {}
    for symbol in hints:  # Sizes that cannot change alone may have to stay equal.
        groups.setdefault(symbol if _can_change(explorer, [symbol]) else symbol.hint, []).append(
            symbol
        )
    resolved: dict[str, Dim | None] = {}
    for group in groups.values():
        dim = _widest(explorer, group) if _can_change(explorer, group) else None
        for symbol in group:
            if dim is None and hints[symbol] is Hint.DYNAMIC:
                raise ExportError(f"{symbol.name} is DYNAMIC, but the model needs {symbol.hint}")
            resolved[symbol.name] = dim
    return resolved


def _attempt(explorer: Explorer, group: list[Symbol], size: int) -> Trace | None:
    outcome = explorer.attempt(explorer.example | dict.fromkeys(group, size))
    return outcome if isinstance(outcome, Trace) else None


def _can_change(explorer: Explorer, group: list[Symbol]) -> bool:
    """A size of 1 proves nothing, since it broadcasts."""
    neighbours = [group[0].hint + step for step in (1, -1)]
    return any(_attempt(explorer, group, size) for size in neighbours if size > 1)


def _widest(explorer: Explorer, group: list[Symbol]) -> Dim:
    first = group[0]

    def last_that_works(good: int, bad: int) -> int:
        ends = {first: good}, {first: bad}
        return border(*ends, lambda at: bool(_attempt(explorer, group, at[first])))[0][first]

    size, lowest = first.hint, min(first.hint, 1)
    least = lowest if _attempt(explorer, group, lowest) else last_that_works(size, lowest)
    usual = len(explorer.trace(explorer.example).case.operations)
    while size < FARTHEST:
        trace = _attempt(explorer, group, 4 * size + 1)
        if trace is None:
            return Dim(first.name, min=least, max=last_that_works(size, 4 * size + 1))
        if len(trace.case.operations) > 16 * usual + 1000:
            break  # It loops over the size, so going on would only take long.
        size = 4 * size + 1
    return Dim(first.name, min=least)
