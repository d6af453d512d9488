"""Where each load of a kernel gets its value from: a register if it can, and otherwise memory."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

from stridewise.ir.loops import Buffer, Expr, Kernel, Phase, Stage
from stridewise.ir.symbolic import Axis
from stridewise.passes.loops.dependence import may_collide

KEPT_WORDS = 64  # The registers that a thread may fill with values for a later loop.


class Dataflow:
    """`shares` has the loops whose length is fixed, and how many elements a thread takes in each.

    feeds: for a stage, the loads that only read back what it has just stored.
    kept: the loads whose values a thread keeps, and the phase in whose loop it first has them.
    fetched: for each phase, the loads that go to memory.
    """

    def __init__(self, kernel: Kernel, shares: Mapping[tuple[Axis, ...], int]) -> None:
        self.feeds: dict[Stage, list[Expr]] = collections.defaultdict(list)
        self.kept: dict[Expr, int] = {}
        self.fetched: list[list[Expr]] = [[] for _ in kernel.phases]
        self._phases, self._shares, self._room = kernel.phases, shares, KEPT_WORDS
        origins, seen = self._origins(), dict[tuple[Expr, tuple[Axis, ...]], int]()
        uses = [(load, at) for at, phase in enumerate(kernel.phases) for load in _loads(phase)]
        # What was computed here comes first: unlike an input, it need not be in memory at all.
        for load, at in sorted(uses, key=lambda use: use[0] not in origins):
            axes = kernel.phases[at].axes
            if load in origins:
                born, stage = origins[load]
                self.feeds[stage].append(load)
                is_at_hand = born == at or stage.reduction or not kernel.phases[born].axes
            else:
                born, is_at_hand = seen.get((load, axes), at), False
                if load in certain_loads(kernel.phases[at].stages):
                    seen[load, axes] = born
            if not (is_at_hand or self._keep(load, born, at)):
                self.fetched[at].append(load)
        read = {load.detail[0] for loads in self.fetched for load in loads}
        self.in_memory: list[Buffer] = [
            buffer for buffer in kernel.buffers if buffer in read or buffer not in kernel.private
        ]

    def _origins(self) -> dict[Expr, tuple[int, Stage]]:
        """The loads that read just what one stage wrote, with that stage and its phase."""
        origins, earlier = {}, list[tuple[int, Stage]]()
        for at, phase in enumerate(self._phases):
            for stage in phase.stages:
                for load, read in zip(stage.loads, stage.reads):
                    last = next((x for x in earlier[::-1] if may_collide(x[1].write, read)), None)
                    if last is not None and last[1].write == read:
                        origins[load] = last
                earlier.append((at, stage))
        return origins

    def _keep(self, load: Expr, born: int, used: int) -> bool:
        axes = self._phases[used].axes
        if born == used or self._phases[born].axes != axes or axes not in self._shares:
            return False
        if load not in self.kept:
            words = self._shares[axes] * max(load.dtype.itemsize // 4, 1)
            if words > self._room or not load.axes.issuperset(axes):
                return False
            self.kept[load], self._room = born, self._room - words
        return self.kept[load] == born


def certain_exprs(stages: Iterable[Stage]) -> list[Expr]:
    """The expressions that no guard protects, so that they can be evaluated ahead of time."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            for operand in expr.operands if expr.op != "guarded" else ():
                visit(operand)
            found[expr] = None

    for stage in stages:
        visit(stage.value)
    return list(found)


def certain_loads(stages: Iterable[Stage]) -> list[Expr]:
    return [expr for expr in certain_exprs(stages) if expr.op == "load"]


def _loads(phase: Phase) -> list[Expr]:
    return list(dict.fromkeys(load for stage in phase.stages for load in stage.loads))
