"""Whether compiling a module's calls, or an optimizer's steps, can pay.

That is decided by counts and never by the clock, so a seeded program rounds alike on every run.
"""

from __future__ import annotations

import collections
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from stridewise._stand_in.report import Tally, render
from stridewise.compiler import _call_eagerly
from stridewise.eager.capturing.source import PACKAGE
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.module import Module

if TYPE_CHECKING:
    from stridewise.capture.function import CompiledFunction

EAGER_CALLS = 8  # In each mode, before the first that is compiled.
EAGER_CALLS_WITHOUT_PARAMETERS = 64  # A loss or an activation has less to gain.
TRIAL = 64  # So many calls in a row that are not direct end compiling, unless a tensor is large.
LARGE = 2**16  # Elements. From here on, fusion saves more than recording costs.

_LOADERS = os.path.join(PACKAGE, "utils", "data", "")

CANDIDATES: dict[Hashable, Candidate] = {}
_departed: dict[str, Tally] = collections.defaultdict(Tally)  # By name.


class Candidate:
    """One method of one object, for as long as that lives."""

    def __init__(self, key: Hashable, owner: Any, method: Callable[..., Any]) -> None:
        self.is_step = not isinstance(owner, Module)
        self._name = type(owner).__name__ + ".step" * self.is_step
        self._method, self._calls = method, 0
        self._compiled: CompiledFunction | None = None
        self._calls_to_wait: dict[Hashable, int] = {}  # By mode. At 0, calls are compiled.
        self._direct_calls = self._calls_since_direct = 0
        self._is_abandoned = False
        self._reason = "it was called too few times"  # Why the last eager call was one.
        CANDIDATES[key] = self
        weakref.finalize(owner, self._depart, key).atexit = False

    def choose(self, owner: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
        """What to call this time."""
        state = local.state
        if state.level is not None:
            return self.note_eager_call("it is called under a function transform")
        if state.saving_hooks is not None or state.backward_pass is not None:
            return self.note_eager_call("it is called in a checkpoint or a backward pass")
        self._calls += 1
        # One evaluation after much training is not worth compiling either.
        mode = vars(owner).get("training"), state.allowed
        if self._is_abandoned or (
            self._calls_to_wait.get(mode) != 0 and self._waits(mode, owner, args, kwargs)
        ):
            return self._method
        self._compiled = compiled = self._compiled or _compile(self._method, self._name)
        if (reason := self._why_abandon(compiled, owner, args, kwargs)) is not None:
            self._is_abandoned, self._reason = True, reason
            return self._method
        return compiled

    def note_eager_call(self, reason: str) -> Callable[..., Any]:
        self._calls, self._reason = self._calls + 1, reason
        return self._method

    def _waits(self, mode: Hashable, owner: Any, args: Any, kwargs: Any) -> bool:
        if mode not in self._calls_to_wait:
            has_parameters = self.is_step or any(True for _ in owner.parameters())
            first = EAGER_CALLS if has_parameters else EAGER_CALLS_WITHOUT_PARAMETERS
            self._calls_to_wait[mode] = first + 1
        wait = max(self._calls_to_wait[mode] - 1, 0)
        if not wait and (obstacle := _obstacle(_tensors(owner, args, kwargs))) is not None:
            self._reason, wait = obstacle, self._calls  # It may pass, so look again, ever later.
        self._calls_to_wait[mode] = wait
        return wait > 0

    def _why_abandon(
        self, compiled: CompiledFunction, owner: Any, args: Any, kwargs: Any
    ) -> str | None:
        cache = compiled._trace_cache
        if cache.gave_up:
            return "most of its calls had to compile anew"
        if cache.direct_calls != self._direct_calls:
            self._direct_calls, self._calls_since_direct = cache.direct_calls, 0
        self._calls_since_direct += 1
        if self._calls_since_direct == TRIAL and all(
            each._spec.numel < LARGE for each in _tensors(owner, args, kwargs)
        ):
            return f"its tensors are small, and its calls were not direct: {cache.replay_reason}"
        return None

    def tally(self) -> Tally:
        if self._compiled is None:
            return Tally(self._calls, reason=self._reason)
        cache = self._compiled._trace_cache
        reason = self._reason if self._is_abandoned else cache.replay_reason
        return Tally(self._calls, cache.calls, cache.direct_calls, reason)

    def _depart(self, key: Hashable) -> None:
        CANDIDATES.pop(key, None)
        _departed[self._name] += self.tally()


def print_report() -> None:
    tallies = _departed.copy()
    for candidate in list(CANDIDATES.values()):
        tallies[candidate._name] += candidate.tally()
    print(render(tallies), file=sys.stderr)


def _compile(method: Callable[..., Any], name: str) -> CompiledFunction:
    from stridewise.capture.function import CompiledFunction, Settings

    cache = Settings().new_cache(name)
    cache.log.warned_of |= {"giving up", "idle"}  # The program has not asked for this.
    return CompiledFunction(method, Settings(), cache)


def _tensors(owner: Any, args: Any, kwargs: Any) -> list[Tensor]:
    is_module = isinstance(owner, Module)
    own = [*owner.parameters(), *owner.buffers()] if is_module else owner._parameters()
    return [each for each in (*own, *args, *kwargs.values()) if isinstance(each, Tensor)]


def _obstacle(tensors: list[Tensor]) -> str | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(_LOADERS):
            return "it is called by a DataLoader"
        if frame.f_code is _call_eagerly.__code__:
            return "it is called under `compiler.disable`"
    if not tensors:
        return "it has no tensors, and is given none"
    return "it has tensors on `meta`" if any(each.is_meta for each in tensors) else None
