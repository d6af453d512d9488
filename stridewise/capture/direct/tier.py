"""When to try for a direct entry."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from stridewise.capture.cache import TraceCache
from stridewise.capture.direct.entry import Entry
from stridewise.capture.direct.script import NotProved
from stridewise.capture.direct.tape import write_entry
from stridewise.capture.direct.watch import Watcher
from stridewise.capture.direct.world import World
from stridewise.capture.journal import Journal
from stridewise.capture.recorder import Recorder
from stridewise.eager.source import SourceLine
from stridewise.eager.state import local

MOST_ENTRIES = 8
EAGER_ATTEMPTS = 12  # After so many, each attempt waits twice as long as the one before.


class DirectTier:
    """The entries of one function. A call that none of them takes comes to `replay`."""

    def __init__(self, cache: TraceCache) -> None:
        self.entries: list[Entry] = []
        self._cache = cache
        self._codes: dict[int, CodeType] | None = None  # What the last watched call ran.
        self._reads: set[str] = set()
        self._attempts = self._calls_to_wait = self._direct_calls = 0

    def replay(
        self, recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not self._is_time_to_try():
            with recorder:
                return function(*args, **kwargs)
        look = functools.partial(World, function, args, kwargs, self._codes or {}, self._reads)
        before = None
        with self._noting_refusals():
            before = None if self._codes is None else look()
        recorder.journal = journal = Journal()
        with recorder, Watcher() as watcher:
            result = function(*args, **kwargs)
        ran_known_code = watcher.codes.keys() <= (self._codes or {}).keys()
        with self._noting_refusals():
            _refuse_obstacles(watcher, journal)
            if before is not None and ran_known_code and watcher.names <= self._reads:
                _refuse_changes(before, look, function)
                self.entries.insert(0, write_entry(before, journal, recorder, result))
                del self.entries[MOST_ENTRIES:]
                self._cache.replay_reason = None
        self._codes, self._reads = watcher.codes, watcher.names
        return result

    def _is_time_to_try(self) -> bool:
        """Watching is slow, so attempts thin out unless their entries get used."""
        self._calls_to_wait -= 1
        if self._calls_to_wait >= 0 or sys.getprofile() is not None or local.state.included:
            return False
        if self._cache.direct_calls >= self._direct_calls + EAGER_ATTEMPTS:
            self._attempts = 0
        self._attempts, self._direct_calls = self._attempts + 1, self._cache.direct_calls
        if self._attempts > EAGER_ATTEMPTS:
            self._calls_to_wait = 2 ** min(self._attempts - EAGER_ATTEMPTS, 12)
        return True

    @contextlib.contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        """An object so odd that looking at it fails is a refusal too. The call is unharmed."""
        try:
            yield
        except Exception as error:
            self._cache.replay_reason = _reason(error)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotProved) else f"analysing it raised {error!r}"


def _refuse_changes(before: World, look: Callable[[], World], function: Callable[..., Any]) -> None:
    with contextlib.suppress(NotProved):
        if before.is_same_as(look()):
            return
    raise NotProved("it changes Python objects that outlive it", _start_of(function))


def reason_to_replay(
    function: Callable[..., Any], args: Any, kwargs: Any, watcher: Watcher, journal: Journal
) -> str | None:
    """What one watched call can tell. Only a second shows whether the body changes objects."""
    try:
        _refuse_obstacles(watcher, journal)
        World(function, args, kwargs, watcher.codes, watcher.names)
    except Exception as error:
        return _reason(error)
    return None


def _refuse_obstacles(watcher: Watcher, journal: Journal) -> None:
    if journal.obstacle is not None:
        raise NotProved(*journal.obstacle)
    if watcher.obstacle is not None:
        raise watcher.obstacle


def _start_of(function: Callable[..., Any]) -> SourceLine | None:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return code and SourceLine(code.co_filename, code.co_firstlineno)
