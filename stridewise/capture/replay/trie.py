"""A function's traces, stored as a trie: calls that do the same things walk the same steps.

Each new shape adds a branch as long as the function. So only the branches that were used lately
exist as steps. The others are packed, and a call that turns into one unpacks it.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from stridewise.capture.collector import without_collecting
from stridewise.capture.replay.packing import PackedSteps
from stridewise.capture.replay.steps import Key, Step, Version
from stridewise.eager.runtime import platform

USUAL_STEPS = 8_000  # So many stay unpacked.
RECENT_CALLS = 8  # What these used stays unpacked too, so that a long function is not slowed,
MOST_RECENT_STEPS = 100_000  # up to so many.

_LOCK = threading.RLock()
platform.hold_across_forks(_LOCK)


class Branch:
    """Steps that were recorded one after the other. It stands for them, packed or not."""

    __slots__ = ("trie", "parent", "packed", "last_call")

    def __init__(self, trie: Trie, parent: Branch | None) -> None:
        self.trie, self.parent = weakref.ref(trie), parent
        self.packed: PackedSteps | None = None  # Once it has been packed, it cannot grow.
        self.last_call = 0


class Trie:
    """Packing only cuts the links to children, so it never harms a call that is under way."""

    def __init__(self) -> None:
        self._unpacked: collections.OrderedDict[Branch, list[Step]] = collections.OrderedDict()
        self.root = Step()
        self.root.branch = Branch(self, None)
        self.calls = self.unpacked_steps = 0
        self.shared: dict[Any, Any] = {}  # One copy of each thing that many traces have.
        self._forks: dict[Key, Branch] = {}

    def __del__(self) -> None:
        """Steps are in no cycle but that of parent and child, so this frees them."""
        for steps in self._unpacked.values():
            self._unlink(steps)

    def add(self, step: Step) -> Step:
        """The step, now in the trie; or its equal, if another thread was quicker."""
        parent = step.parent
        assert parent is not None and parent.branch is not None
        with _LOCK:
            if (known := parent.children.get(step.key)) is not None:
                return known
            steps = self._unpacked.get(parent.branch)
            if steps and steps[-1] is parent and parent.branch.packed is None:
                step.branch = parent.branch
                steps.append(step)
                parent.children[step.key] = step
                self.unpacked_steps += 1
            else:
                branch = Branch(self, parent.branch)
                self._link(branch, [step])
                self._forks[_fork(parent, step.key)] = branch
            return step

    def unpack(self, parent: Step, key: Key) -> Step | None:
        """The child of a step, if it is the start of a packed branch."""
        branch = self._forks.get(_fork(parent, key))
        if branch is None:
            return None
        with _LOCK:
            # About as many objects go as come, so by the end no collection is due.
            return parent.children.get(key) or without_collecting(
                lambda: self._swap_in(branch, parent)
            )

    def touch(self, branch: Branch | None) -> None:
        """Note a use of a branch, and so of those that lead to it, which will be packed later."""
        if self.unpacked_steps < USUAL_STEPS // 2:
            return  # Nothing is about to be packed.
        with _LOCK:
            while branch is not None:
                if branch in self._unpacked:
                    branch.last_call = self.calls
                    self._unpacked.move_to_end(branch)
                branch = branch.parent

    def pack_unused(self) -> None:
        if self.unpacked_steps <= USUAL_STEPS:
            return
        with _LOCK:
            while self._unpacked and self.unpacked_steps > USUAL_STEPS:
                oldest = next(iter(self._unpacked))
                is_recent = oldest.last_call >= self.calls - RECENT_CALLS
                if is_recent and self.unpacked_steps <= MOST_RECENT_STEPS:
                    return
                self._pack(oldest)

    def _swap_in(self, branch: Branch, parent: Step) -> Step:
        if branch in self._unpacked:  # Behind an earlier copy of the parent.
            self._pack(branch)
        assert branch.packed is not None
        steps = branch.packed.unpack(parent)
        self._link(branch, steps)
        self.pack_unused()
        return steps[0]

    def _link(self, branch: Branch, steps: list[Step]) -> None:
        self._unpacked[branch] = steps
        self.unpacked_steps += len(steps)
        for step in reversed(steps):  # The first last, since other threads may follow it at once.
            assert step.parent is not None
            step.branch = branch
            step.parent.children[step.key] = step
        self.touch(branch)

    def _pack(self, branch: Branch) -> None:
        steps = self._unpacked[branch]
        branch.packed = branch.packed or PackedSteps(steps, self.shared)
        self._unlink(steps)
        self.unpacked_steps -= len(self._unpacked.pop(branch))

    @staticmethod
    def _unlink(steps: Sequence[Step]) -> None:
        """A method, since at exit `__del__` may outlast the module's names."""
        assert steps[0].parent is not None
        steps[0].parent.children.pop(steps[0].key, None)
        for step in steps:
            step.children.clear()


def trie_of(step: Step) -> Trie | None:
    """None for a trace that is not kept, or whose trie has been forgotten."""
    return step.branch.trie() if step.branch else None


def _fork(parent: Step, key: Key) -> Key:
    """A name for a step that outlasts packing: it has versions by their numbers."""
    parts = [
        (each[0].number, *each[1:])
        if isinstance(each, tuple) and isinstance(each[0], Version)
        else each
        for each in key
    ]
    return parent.branch, parent.depth, *parts
