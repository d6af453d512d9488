"""`compile(verify=True)`: run compiled code one kernel at a time, beside the interpreter.

Each kernel is checked on the very operands that it was given, so errors do not pile up and the
first to disagree is the one at fault. Then the whole is checked against the graph as it was
captured, which catches the passes. An eager kernel runs only once, and both sides use its result.
"""

from __future__ import annotations

import collections
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np

from stridewise.capture.events import VerificationError
from stridewise.codegen.launch import Callee, Resumable, host_copy
from stridewise.eager.runtime.memory import Array, flat_bytes, on_host
from stridewise.ir import index_maps, printer
from stridewise.ir.error_bounds import Estimate, Estimator
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.loops import Buffer, Kernel, Program
from stridewise.passes.graph.products import is_generated


class Witness:
    """An eager kernel that remembers what it was given, and what it returned."""

    def __init__(self, kernel: Callee) -> None:
        self.kernel = kernel
        self.operands: list[Array] = []
        self.results: list[Array] = []

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        self.operands = list(map(_snapshot, arrays))
        results = self.kernel(arrays)
        self.results = list(map(_snapshot, results))
        return results


def run_verified(
    graph: Graph, launch: Resumable, witnesses: dict[EagerKernel, Witness], inputs: list[Array]
) -> list[Array]:
    """Run a launch whose eager kernels are the witnesses, or raise `VerificationError`."""
    originals = list(map(host_copy, inputs, graph.inputs))
    outputs = _run_kernels(launch, inputs)
    expected = _interpret(graph, originals, witnesses)
    for (node, order), array in zip(graph.outputs, outputs):
        _compare_captured(node, expected[node], _reshaped(array, expected[node].value, order))
    for target, array in zip(graph.inputs, inputs):
        if final := graph.writes.get(target):
            _compare_captured(final, expected[final], host_copy(array, target))
    return outputs


def _snapshot(array: Array) -> Array:
    return np.array(on_host(array))


def _run_kernels(launch: Resumable, inputs: list[Array]) -> list[Array]:
    program, estimator, done = launch.program, Estimator(launch.sizes), list[Any]()
    known: dict[Node | None, Estimate] = {}  # What the buffers have really held.
    kernels = [step for step in program.steps if isinstance(step, Kernel)]

    def contents(buffer: Buffer) -> Estimate:
        return Estimate.exact(_snapshot(launch.contents(buffer, done)))

    for step, run in launch.in_steps(inputs, done):
        known = known or {buffer.node: contents(buffer) for buffer in program.inputs}
        run()
        if not isinstance(step, Kernel):
            known.update({buffer.node: contents(buffer) for buffer in step.results.values()})
            continue
        values = collections.ChainMap({}, known)
        finals = {s.buffer: s.node for s in step.stages if s.buffer not in step.private}
        for buffer, node in finals.items():
            assert node is not None
            expected, actual = _evaluate(node, values, estimator), contents(buffer)
            if difference := _difference(expected, actual.value):
                raise _blame(step, kernels.index(step), program, difference)
            known[node] = actual
    return launch.resume(inputs, done)


def _evaluate(
    wanted: Node, values: MutableMapping[Node | None, Estimate], estimator: Estimator
) -> Estimate:
    """Add a node to `values`, and what it needs that is not there yet."""
    waiting = [wanted]
    while waiting:
        node = waiting.pop()
        if node in values:
            continue
        if missing := [each for each in node.inputs if each not in values]:
            waiting += [node, *missing]
        else:
            values[node] = estimator.run(node, [values[each] for each in node.inputs])
    return values[wanted]


def _interpret(
    graph: Graph, inputs: list[Array], witnesses: dict[EagerKernel, Witness]
) -> dict[Node, Estimate]:
    """The graph's results. The operands of its calls are compared on the way."""
    estimator, values = Estimator({}), dict(zip(graph.inputs, map(Estimate.exact, inputs)))
    uses = graph.uses()
    for node in graph.nodes:
        call = node.call
        if is_generated(node):  # Its value is what the eager kernel gives, to within rounding.
            operands = [values[each] for each in node.inputs]
            values[node] = estimator.product(node, *operands) if node is call else operands[0]
        elif node is call:
            for operand, array in zip(node.inputs, witnesses[node.attrs["kernel"]].operands):
                _compare_captured(operand, values[operand], array)
        elif call:  # One that the passes found to be dead has no results.
            results, at = witnesses[call.attrs["kernel"]].results, node.attrs["position"]
            values[node] = Estimate.exact(results[at]) if results else estimator.unknown(node)
        elif node not in values:
            values[node] = estimator.run(node, [values[each] for each in node.inputs])
        uses.subtract(node.inputs)
        for finished in [each for each in node.inputs if not uses[each]]:
            values.pop(finished, None)
    return values


def _reshaped(array: Array, model: Array, order: Sequence[int]) -> Array:
    """An output may come in any shape that has the right bytes."""
    dims = index_maps.all_dims(order, model.ndim)
    flat = on_host(flat_bytes(array)).view(array.dtype)
    return flat.reshape([model.shape[dim] for dim in dims]).transpose(np.argsort(dims))


def _difference(expected: Estimate, actual: Array) -> str | None:
    wrong = np.argwhere(expected.violations(actual))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {actual.size} elements differ; at {at} it has {actual[at]}, "
        f"where {expected.value[at]} is right to within {expected.bound[at]:.1g}"
    )


def _blame(kernel: Kernel, number: int, program: Program, difference: str) -> VerificationError:
    lines = ", ".join(map(str, kernel.sources))
    return VerificationError(
        f"kernel {number} ({kernel.name}), from {lines}, disagrees with the interpreter: "
        f"{difference}\n{printer.kernel_text(kernel, printer.buffer_names(program))}"
    )


def _compare_captured(node: Node, expected: Estimate, actual: Array) -> None:
    if difference := _difference(expected, actual):
        raise VerificationError(
            f"every kernel does what the passes asked of it, but the result of {node.op} at "
            f"{node.source} disagrees with the graph as it was captured: {difference}"
        )
