"""Both targets' graph passes against the interpreter, and the runner's own checks."""

import dataclasses

import numpy as np
import pytest

from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.parser import parse_graph
from stridewise.ir.verifier import InvalidIR
from stridewise.passes import pipeline
from tests.codegen.programs import PROGRAMS
from tests.compiled import graphs_of, whole

NEGATION = "%x: float32[4] = input\n%y: float32[4] = neg %x\nreturn %y"


@pytest.mark.parametrize("shape", [(3, 2), (300, 7)], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_pass_changes_what_the_interpreter_computes(program, shape):
    def run(graph):
        random = np.random.default_rng(0)
        arrays = [random.integers(-4, 5, x.shape).astype(x.dtype.numpy) for x in graph.inputs]
        return [*interpret(graph, arrays), *arrays]

    def compare(name, graph):
        if not isinstance(graph, Graph):
            return
        for got, wanted in zip(run(graph), expected, strict=True):
            np.testing.assert_array_equal(got.ravel("K"), wanted.ravel("K"), name)

    graph = graphs_of(program, whole(*shape), whole(*shape))[-1]
    expected = run(graph)
    for passes in (pipeline.CPU_PASSES, pipeline.CUDA_PASSES):
        pipeline.optimise(graph, passes, compare)


@pytest.mark.parametrize("passes", [pipeline.CPU_PASSES, pipeline.CUDA_PASSES], ids=["cpu", "cuda"])
def test_passes_with_nothing_to_do_are_skipped(passes):
    names = []
    pipeline.optimise(parse_graph(NEGATION), passes, lambda name, ir: names.append(name))
    assert names == [each.__name__ for each in pipeline.COMMON_PASSES if callable(each)]


def test_the_runner_verifies_graphs_and_loops():
    def reverse_nodes(graph):
        graph.nodes.reverse()
        return graph

    def drop_steps(program):
        return dataclasses.replace(program, steps=[])

    with pytest.raises(InvalidIR, match="not defined before its use"):
        pipeline.run_passes(parse_graph(NEGATION), [reverse_nodes])
    with pytest.raises(InvalidIR, match="never written"):
        pipeline.run_passes(parse_graph(NEGATION), [*pipeline.CUDA_PASSES, drop_steps])
