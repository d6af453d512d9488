"""When to watch a call, and when to believe what that has shown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.capture.collector import Pause
from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.direct.memo import with_memos
from stridewise.capture.direct.script import MOST_ENTRIES, Entries, NotProved, Script
from stridewise.capture.direct.watch import Watcher, reason_of, why_not_watchable
from stridewise.capture.direct.writing.tape import write_entry
from stridewise.capture.dynamic.history import History
from stridewise.capture.dynamic.program import NeedsConstants
from stridewise.capture.replay.journal import Journal
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.core.state import local

FREE_ATTEMPTS = 24  # Beyond these, each attempt waits twice as long as the one before.
LONGEST_WAIT = 4096
INSTRUCTIONS_PER_ATTEMPT = 100_000  # A longer call counts as several.
FEW_GRAPHS = 8  # A call of more, and not as many as the last, counts as several attempts too.
TRIPS_COST, MOST_FOR_TRIPS = 10, FREE_ATTEMPTS + 10
TOO_MANY_KINDS = f"its calls are of more than {MOST_ENTRIES} kinds"
NEVER_ALIKE = "the sizes, numbers or objects that it reads have been new on each call"


class DirectTier:
    """The entries of one function. A call that none of them takes comes to `replay`."""

    def __init__(self, cache: TraceCache) -> None:
        self.entries, self._cache = Entries(), cache
        self._history = History(sizes_may_vary=cache.compiler.dynamic is not False)
        self._attempts = self._calls_to_wait = self._direct_calls = self._unconfirmed = 0
        self._is_confirming = False
        self._graphs = 0  # Of the last call that was watched.

    def replay(
        self, recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not self._is_time_to_try():
            with recorder:
                return function(*args, **kwargs)
        # Nearly all that watching makes lasts until the entry is written, and is in no cycle.
        pause = Pause()
        return pause.during(lambda: self._try(recorder, function, args, kwargs, pause))

    def _try(
        self, recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any, pause: Pause
    ) -> Any:
        result, found, cost = watch(recorder, function, args, kwargs, self._history, pause)
        self._attempts += cost // INSTRUCTIONS_PER_ATTEMPT
        self._note_graphs(len(recorder.journal.traces) if recorder.journal else 0)
        if isinstance(found, str):
            self._cache.replay_reason = found
            self._attempts += 1  # It is likely to be refused again.
            self._is_confirming = False
        else:
            is_full, is_in_use = (
                len(self.entries.in_use) == MOST_ENTRIES,
                self.entries.offer(found, with_memos),
            )
            self._unconfirmed = 0 if is_in_use else self._unconfirmed + 1
            reason = self._history.obstacle or found.reason_for_constants or NEVER_ALIKE
            self._cache.replay_reason = reason if self._unconfirmed > 3 else None
            if is_full and is_in_use:
                self._cache.replay_reason = TOO_MANY_KINDS
            # However long the wait has grown, a prediction is tested by the very next call.
            self._is_confirming = not (is_in_use or self._is_confirming)
        return result

    def _note_graphs(self, count: int) -> None:
        """A loop whose count of trips keeps changing is long to watch, and never repeats."""
        if min(count, self._graphs) > FEW_GRAPHS and count != self._graphs:
            self._attempts = max(self._attempts, min(self._attempts + TRIPS_COST, MOST_FOR_TRIPS))
        self._graphs = count

    def _is_time_to_try(self) -> bool:
        """Watching is slow, so attempts thin out unless direct calls pay for them."""
        self._calls_to_wait -= 1
        if (self._calls_to_wait >= 0 and not self._is_confirming) or local.state.included:
            return False
        earned = self._cache.direct_calls - self._direct_calls
        self._direct_calls += earned
        self._attempts = max(self._attempts - earned, 0) + 1
        excess = self._attempts - FREE_ATTEMPTS
        self._calls_to_wait = min(2 ** min(excess // 2, 30), LONGEST_WAIT) if excess > 0 else 0
        return True


def watch(
    recorder: Recorder,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    history: History,
    pause: Pause | None = None,
) -> tuple[Any, Script | str, int]:
    """Replay a call. Beside its result comes the script that repeats it, or why there is none.

    The number is that of the instructions that were watched.
    """
    pause = pause or Pause()
    if (reason := why_not_watchable()) is not None:
        pause.end()
        with recorder:
            return function(*args, **kwargs), reason, 0
    recorder.journal = Journal()
    watcher = Watcher(function, args, kwargs, history, pause)
    with recorder:
        result = watcher.run()
    if watcher.refusal is not None:
        return result, watcher.refusal, watcher.count
    try:
        return result, write_entry(watcher.guards, recorder, result), watcher.count
    except Exception as error:  # The call itself is unharmed.
        is_about_symbols = isinstance(error, NeedsConstants) or not isinstance(error, NotProved)
        if is_about_symbols and watcher.guards.numbers.has_symbols:
            history.note_failure(reason_of(error))
        return result, reason_of(error), watcher.count
