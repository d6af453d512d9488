"""When to watch a call, and when to believe what that has shown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.direct.script import Entries, Script
from stridewise.capture.direct.tape import write_entry
from stridewise.capture.direct.watch import Watcher, reason_of, why_not_watchable
from stridewise.capture.replay.journal import Journal
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager.core.state import local

FREE_ATTEMPTS = 24  # Beyond these, each attempt waits twice as long as the one before.
LONGEST_WAIT = 4096
NEVER_ALIKE = "the sizes, numbers or objects that it reads have been new on each call"


class DirectTier:
    """The entries of one function. A call that none of them takes comes to `replay`."""

    def __init__(self, cache: TraceCache) -> None:
        self.entries, self._cache = Entries(), cache
        self._attempts = self._calls_to_wait = self._direct_calls = self._unconfirmed = 0
        self._is_confirming = False

    def replay(
        self, recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not self._is_time_to_try():
            with recorder:
                return function(*args, **kwargs)
        result, found = watch(recorder, function, args, kwargs)
        if isinstance(found, str):
            self._cache.replay_reason = found
            self._attempts += 1  # It is likely to be refused again.
            self._is_confirming = False
        else:
            is_in_use = self.entries.offer(found)
            self._unconfirmed = 0 if is_in_use else self._unconfirmed + 1
            self._cache.replay_reason = NEVER_ALIKE if self._unconfirmed > 3 else None
            # However long the wait has grown, a prediction is tested by the very next call.
            self._is_confirming = not (is_in_use or self._is_confirming)
        return result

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
    recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, Script | str]:
    """Replay a call. Beside its result comes the script that repeats it, or why there is none."""
    if (reason := why_not_watchable()) is not None:
        with recorder:
            return function(*args, **kwargs), reason
    recorder.journal = journal = Journal()
    watcher = Watcher(function, args, kwargs)
    with recorder:
        result = watcher.run()
    if watcher.refusal is not None:
        return result, watcher.refusal
    try:
        return result, write_entry(watcher.guards, journal, recorder, result)
    except Exception as error:  # The call itself is unharmed.
        return result, reason_of(error)
