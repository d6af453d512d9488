"""Each pass as text in and text out. The examples are in `examples/<name of the pass>.ir`:

=== What the example shows
a graph
--- passes that are run on it
what they must give, which can be followed by more passes
"""

import re
from pathlib import Path

import numpy as np
import pytest

from stridewise.ir import printer
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.parser import parse_graph
from stridewise.ir.verifier import verify_graph
from stridewise.passes import pipeline
from stridewise.passes.graph.partition import choose_kept, recipe


def partition(graph):
    """What a backward pass runs if it wants the outputs. Its inputs are what is kept for it."""
    wanted = [node for node, _ in graph.outputs]
    return recipe(graph, choose_kept(graph, wanted, free=set(graph.inputs)), wanted)


def flattened(steps):
    for step in steps:
        yield from flattened(step.passes) if isinstance(step, pipeline.When) else [step]


PASSES = {
    each.__name__: each
    for each in flattened([*pipeline.CPU_PASSES, *pipeline.CUDA_PASSES, partition])
}
EXAMPLES = {
    f"{path.stem}: {title}": text
    for path in sorted(Path(__file__).with_name("examples").glob("*.ir"))
    for title, text in re.findall(r"^=== (.*)\n((?:(?!===).*\n)*)", path.read_text(), re.M)
}


def parts_of(example):
    """The graph, and the names of each group of passes with the text that they must give."""
    graph, *rest = re.split(r"^--- (.*)\n", example, flags=re.M)
    return parse_graph(graph), list(zip(map(str.split, rest[::2]), map(str.strip, rest[1::2])))


def results_of(graph):
    """On small whole numbers, whose sums are exact in any order."""
    random = np.random.default_rng(0)
    arrays = [np.array(random.integers(0, 4, x.shape), x.dtype.numpy) for x in graph.inputs]
    return [each.ravel("K") for each in (*interpret(graph, arrays), *arrays)]


@pytest.mark.parametrize("title", EXAMPLES)
def test_example(title):
    graph, steps = parts_of(EXAMPLES[title])
    verify_graph(graph)
    assert steps, "an example needs a line `--- name_of_a_pass`"
    ir, expected_results = graph, results_of(graph)
    for names, expected in steps:
        ir = pipeline.run_passes(ir, [PASSES[name] for name in names])
        assert printer.text(ir) == expected, f"{' '.join(names)} gave:\n{printer.text(ir)}"
        # A partition has other inputs, and recognised attention has no eager kernel.
        if isinstance(ir, Graph) and names != ["partition"] and "-> ()" not in expected:
            np.testing.assert_equal(results_of(ir), expected_results)


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_has_an_example_that_it_changes(name):
    changes = []
    for example in (text for title, text in EXAMPLES.items() if title.startswith(f"{name}:")):
        ir, steps = parts_of(example)
        for each in (each for names, _ in steps for each in names):
            before, ir = printer.text(ir), PASSES[each](ir)
            changes.append(each == name and printer.text(ir) != before)
    assert any(changes), f"write one in tests/passes/examples/{name}.ir"
