"""Which sizes and numbers have changed from one watched call to another."""

from __future__ import annotations

from typing import Any

from stridewise.eager.core.spec import Spec
from stridewise.ir.graph import is_same_number

MOST_PLACES = 100_000
MOST_FAILURES = 3

Path = int  # A hash of the way to a place. It only steers guesses, so a collision is harmless.


class History:
    def __init__(self, sizes_may_vary: bool = True) -> None:
        self._sizes_may_vary = sizes_may_vary
        self._last: dict[Path, tuple[Any, ...]] = {}
        self._changed: dict[Path, tuple[frozenset[int], int]] = {}  # Which, and how often.
        self._failures = 0
        self.obstacle: str | None = None  # Why this function cannot have symbols.

    @property
    def calls_for_symbols(self) -> bool:
        return bool(self._changed) and self.obstacle is None

    def note_failure(self, reason: str) -> None:
        """One may come of sizes that happened to be equal."""
        self._failures += 1
        if self._failures >= MOST_FAILURES:
            self.obstacle = reason

    def number_varies(self, path: Path, number: int | float) -> bool:
        return bool(self._note(path, (number,)))

    def sizes_vary(self, sizes: tuple[int, ...]) -> bool:
        """Whether any has changed of the sizes that values have decided in a call."""
        return self._sizes_may_vary and bool(
            sizes and self._note(hash(("sizes", len(sizes))), sizes)
        )

    def varying_integers(self, path: Path, spec: Spec) -> frozenset[int]:
        """Positions among the sizes and then the strides."""
        integers = spec.shape + spec.strides
        return self._note(hash((path, spec.ndim)), integers if self._sizes_may_vary else ())

    def _note(self, path: Path, numbers: tuple[Any, ...]) -> frozenset[int]:
        if len(self._last) > MOST_PLACES:
            self._last, self._changed = {}, {}
        last, self._last[path] = self._last.get(path, numbers), numbers
        known, count = self._changed.get(path, (frozenset(), 0))
        if last == numbers:
            return known if count > 1 else frozenset()  # One change may be the only one.
        known |= {at for at, pair in enumerate(zip(last, numbers)) if not is_same_number(*pair)}
        self._changed[path] = known, count + 1
        return known
