"""A call of a NumPy function: regions, and between them single instructions on real values."""

from __future__ import annotations

import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.arrays.python.frames import RETURNED, Frame
from stridewise.capture.arrays.python.listing import listing_of
from stridewise.capture.arrays.race import Race
from stridewise.capture.arrays.regions import FAILED, RAISES, Region
from stridewise.capture.arrays.tracing.sources import History
from stridewise.capture.collector import without_collecting
from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.direct.script import MISS
from stridewise.capture.events import Break, GraphBreakError
from stridewise.codegen.cpu import jit
from stridewise.eager.capturing.reasons import Reason

MOST_REGIONS = 12  # That start at one place.
_QUIET = {"ignore", "warn"}


class Options(NamedTuple):
    fullgraph: bool = False
    races: bool = True


class Match(NamedTuple):
    region: Region
    sizes: tuple[int, ...]
    run: Callable[..., Any]


def _is_quiet() -> bool:
    """Generated code reports no floating-point error, so none must be wanted as an exception."""
    return _QUIET.issuperset(np.geterr().values())


class ArrayFunction:
    """The regions of one function, by the places where they start. `cache` keeps its counts."""

    def __init__(self, function: types.FunctionType, cache: TraceCache, options: Options) -> None:
        self.function, self.cache, self.options = function, cache, options
        self.listing = listing_of(function.__code__)
        self._regions: dict[int, tuple[Region, ...]] = {}
        self._histories: dict[int, History] = {}
        self._races: dict[tuple[Region, tuple[int, ...]], Race] = {}
        self.compilations = 0

    def frame_for(self, args: Any, kwargs: Any) -> Frame | None:
        """None if the function has to run as it is."""
        function, listing = self.function, self.listing
        if function.__code__ is not self.listing.code and function.__code__ != listing.code:
            return None
        try:
            variables = listing.binder(function.__defaults__, function.__kwdefaults__)(
                *args, **kwargs
            )
        except TypeError:
            return None
        if function.__closure__:
            variables.update(enumerate(function.__closure__, listing.first_free))
        builtins = getattr(function, "__builtins__")  # noqa: B009 (mypy's cache drops this name)
        return Frame(listing, function.__globals__, builtins, variables)

    def __call__(self, args: Any, kwargs: Any) -> Any:
        frame, before = self.frame_for(args, kwargs), self.compilations
        if frame is None or (match := self.match(frame)) is None:
            return self.function(*args, **kwargs)
        race = self._race_for(match)
        if race.is_over and race.is_numpy_next:
            return self.function(*args, **kwargs)
        start = time.perf_counter()
        result = (
            self._in_numpy(args, kwargs)
            if race.is_numpy_next
            else self._run(frame, match, race, args, kwargs)
        )
        if not race.is_over and self.compilations == before:
            race.note(time.perf_counter() - start)
            if race.is_over and race.is_numpy_next:
                self.cache.replay_reason = "NumPy itself was found to be as fast"
        return result

    def _in_numpy(self, args: Any, kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _race_for(self, match: Match) -> Race:
        key = match.region, match.sizes and tuple(map(int.bit_length, match.sizes))
        if (race := self._races.get(key)) is None:
            is_whole = not (match.region.breaks or match.region.symbols)
            race = self._races[key] = Race(match.region.numpy_seconds * is_whole)
            race.is_over = not self.options.races
        return race

    def _run(self, frame: Frame, match: Match, race: Race, args: Any, kwargs: Any) -> Any:
        if not _is_quiet():
            return self._in_numpy(args, kwargs)
        if (outcome := self.run_region(frame, match)) < 0:
            result = self._in_numpy(args, kwargs)
            if outcome == FAILED:  # It raised nothing, so it needs what the routine leaves out.
                self._concede(race)
            return result
        self.cache.direct_calls += frame.position == RETURNED
        while frame.position != RETURNED:
            if frame.position in match.region.stepped:
                self.step(frame)
            found = self.match(frame) if _is_quiet() else None
            if found is None or (outcome := self.run_region(frame, match := found)) < 0:
                self._finish_by_steps(frame)
                if found is None or outcome == FAILED:
                    self._concede(race)
        return frame.stack[0]

    def _concede(self, race: Race) -> None:
        if self.options.races:
            race.concede()
            self.cache.replay_reason = "its values have left the range that compiled code covers"

    def _finish_by_steps(self, frame: Frame) -> None:
        while frame.position != RETURNED:
            self.step(frame)

    def step(self, frame: Frame) -> None:
        line = frame.listing.lines[frame.position]
        try:
            frame.step()
        except Exception as error:
            error.add_note(f"in {self.cache.name}, at {line}")  # It has no frame to show that.
            raise

    def run_region(self, frame: Frame, match: Match) -> int:
        region = match.region
        if self.options.fullgraph:
            self.forbid_breaks(region)
        outcome: int = match.run(region.launch)
        if outcome >= 0:
            frame.position = region.exits[outcome][0]
        return outcome

    def forbid_breaks(self, region: Region) -> None:
        if found := self.breaks_of(region):
            raise GraphBreakError(f"{found[0]} (fullgraph=True forbids breaks)")

    def breaks_of(self, region: Region) -> list[Break]:
        if not region.obstacle or region.obstacle == RAISES:
            return region.breaks
        line = region.breaks[0].source if region.breaks else self.listing.lines[0]
        return [Break(Reason(region.obstacle, "all of it runs in NumPy"), line)]

    def match(self, frame: Frame) -> Match | None:
        """The region that starts where a frame is; None if too many have."""
        regions = self._regions.get(frame.position, ())
        for region in regions:
            if (found := region.entry(frame.variables, frame.stack)) is not MISS:
                return Match(region, *found)
        if len(regions) >= MOST_REGIONS:
            self.cache.replay_reason = f"its calls are of more than {MOST_REGIONS} kinds"
            return None
        with jit.LOCK:
            region = without_collecting(lambda: self._compiled(frame))
        self._regions[frame.position] = (region, *regions)
        found = region.entry(frame.variables, frame.stack)
        return None if found is MISS else Match(region, *found)

    def _compiled(self, frame: Frame) -> Region:
        history = self._histories.setdefault(frame.position, History(self.cache.compiler.dynamic))
        region, log, before = Region(frame, history), self.cache.log, jit.Library.compiled
        self.compilations += 1
        try:
            log.graphs_compiled += self.prepare(region)
        except Exception as error:
            region.obstacle = f"the compiler failed ({type(error).__name__}: {error})"
            log.warn_once("failure", f"{region.obstacle}, so {self.cache.name} runs in NumPy")
        log.kernels_compiled += jit.Library.compiled - before
        self.cache.replay_reason = region.obstacle or self.cache.replay_reason
        return region

    def prepare(self, region: Region) -> bool:
        return region.compile()
