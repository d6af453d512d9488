"""When to try for a direct entry."""

from __future__ import annotations

import sys
from collections.abc import Callable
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
        self._calls_to_wait -= 1
        if self._calls_to_wait >= 0 or sys.getprofile() is not None or local.state.included:
            with recorder:
                return function(*args, **kwargs)
        has_paid_off = self._cache.direct_calls >= self._direct_calls + EAGER_ATTEMPTS
        self._attempts, self._direct_calls = (
            1 if has_paid_off else self._attempts + 1,
            self._cache.direct_calls,
        )
        self._calls_to_wait = (
            2 ** min(self._attempts - EAGER_ATTEMPTS, 12) if self._attempts > EAGER_ATTEMPTS else 0
        )
        before = self._look(function, args, kwargs) if self._codes is not None else None
        recorder.journal = journal = Journal()
        with recorder, Watcher() as watcher:
            result = function(*args, **kwargs)
        is_foreseen = (
            watcher.codes.keys() <= (self._codes or {}).keys() and watcher.names <= self._reads
        )
        try:
            _refuse_obstacles(watcher, journal)
            if before is not None and is_foreseen:
                after = self._look(function, args, kwargs)
                if after is None or not before.is_same_as(after):
                    raise NotProved(
                        "it changes Python objects that outlive it", _start_of(function)
                    )
                self.entries[:] = [write_entry(before, journal, recorder, result), *self.entries][
                    :MOST_ENTRIES
                ]
                self._cache.replay_reason = None
        except (NotProved, RecursionError) as refusal:
            self._cache.replay_reason = str(refusal)
        self._codes, self._reads = watcher.codes, watcher.names
        return result

    def _look(self, function: Callable[..., Any], args: Any, kwargs: Any) -> World | None:
        try:
            return World(function, args, kwargs, self._codes or {}, self._reads)
        except NotProved as refusal:
            self._cache.replay_reason = str(refusal)
            return None


def reason_to_replay(
    function: Callable[..., Any], args: Any, kwargs: Any, watcher: Watcher, journal: Journal
) -> str | None:
    """What one watched call can tell. Only a second shows whether the body changes objects."""
    try:
        _refuse_obstacles(watcher, journal)
        World(function, args, kwargs, watcher.codes, watcher.names)
    except NotProved as refusal:
        return str(refusal)
    return None


def _refuse_obstacles(watcher: Watcher, journal: Journal) -> None:
    if journal.obstacle is not None:
        raise NotProved(*journal.obstacle)
    if watcher.obstacle is not None:
        raise watcher.obstacle


def _start_of(function: Callable[..., Any]) -> SourceLine | None:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return code and SourceLine(code.co_filename, code.co_firstlineno)
