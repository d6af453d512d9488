"""What compiling a program unasked has come to."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Tally:
    """Outermost calls, of one object or of all those of a class."""

    calls: int = 0
    compiled: int = 0
    direct: int = 0
    reason: str | None = None  # Why they are not compiled, or not direct.

    def __add__(self, other: Tally) -> Tally:
        """The reason is that of the one with more calls that were not direct."""
        worse = max(other, self, key=lambda each: each.calls - each.direct)
        counts = self.calls + other.calls, self.compiled + other.compiled
        return Tally(*counts, self.direct + other.direct, worse.reason)


def render(tallies: Mapping[str, Tally]) -> str:
    heading = f"Stridewise, process {os.getpid()}:"
    if not tallies:
        return f"{heading} no module or optimizer was called outside compiled code"
    width = max(map(len, [heading, *tallies]))

    def line(name: str, counts: tuple[object, ...], reason: str | None) -> str:
        cells = [name.ljust(width), *[f"{each:>8}" for each in counts], reason or ""]
        return "  ".join(cells).rstrip()

    lines = [line(heading, ("calls", "compiled", "direct"), "why not")]
    for name, tally in sorted(tallies.items(), key=lambda item: -item[1].calls):
        lines.append(line(name, (tally.calls, tally.compiled, tally.direct), tally.reason))
    return "\n".join(lines)
