"""Send each of a routine's graphs through the passes."""

from __future__ import annotations

from stridewise.ir.loops import Call
from stridewise.ir.repeats import loop_in
from stridewise.ir.routines import Routine, Run, flattened
from stridewise.passes.pipeline import Pipeline, optimise
from stridewise.passes.routines.expansion import expand


def lower_routine(routine: Routine, passes: Pipeline) -> Routine:
    """Fill in the steps of its runs. A loop in one of them becomes part of the routine."""
    for run in flattened(routine.steps):  # It comes to the runs that are added on the way.
        if isinstance(run, Run):
            program = optimise(run.graph, passes)
            buffers = dict(zip(program.inputs + program.outputs, run.inputs + run.outputs))
            for step in [each.with_buffers(buffers) for each in program.steps]:
                if isinstance(step, Call) and loop_in(step.kernel):
                    inner = expand(step)
                    run.steps += inner.steps
                    routine.limits |= inner.limits
                else:
                    run.steps.append(step)
    return routine
