"""Building, printing, verifying and interpreting graphs."""

import numpy as np
import pytest

from stridewise import float16, float32, float64, int32, int64
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.printer import graph_text
from stridewise.ir.symbolic import Symbol
from stridewise.ir.verifier import InvalidGraph, verify

ROWS = Symbol("rows", 32)


def example():
    """Returns the row sums of `x.t() * 2`, and clears the first column of `x`."""
    graph, rows = Graph(), ROWS.index
    x = graph.input((rows, 3), float32)
    i, j = index_maps.coordinates((3, rows))
    turned = graph.view(x, (3, rows), (j, i))
    doubled = graph.elementwise("mul", turned, graph.constant(2.0, (3, rows), float32))
    graph.outputs = [(graph.reduce("sum", doubled, [1]), (0,))]
    zeros = graph.constant(0.0, (rows,), float32)
    column = (*index_maps.coordinates((rows,)), 0)
    graph.writes[x] = graph.like(x, "update", [x, zeros], map=column)
    return graph


def test_a_graph_prints_as_text():
    assert graph_text(example()).splitlines() == [
        "%0: float32[rows, 3] = input",
        "%1: float32[3, rows] = view %0 [j, i]",
        "%2: float32[3, rows] = constant 2.0",
        "%3: float32[3, rows] in order (1, 0) = mul %1, %2",
        "%4: float32[3, 1] = sum %3 dims=(1,)",
        "%5: float32[rows] = constant 0.0",
        "%6: float32[rows, 3] = update %0, %5 [i, 0]",
        "%0 <- %6",
        "return %4",
    ]


@pytest.mark.parametrize("rows", [2, 5])
def test_the_interpreter_returns_and_writes(rows):
    graph, x = example(), np.arange(rows * 3, dtype="float32").reshape(rows, 3)
    verify(graph)
    before = x.copy()
    (sums,) = interpret(graph, [x], {ROWS: rows})
    assert sums.ravel().tolist() == (2 * before.sum(0)).tolist()
    assert x.tolist() == (before * [0, 1, 1]).tolist()


def test_equal_nodes_are_shared_but_zeros_keep_their_signs():
    graph = Graph()
    x = graph.input((4,), float32)
    assert graph.elementwise("exp", x) is graph.elementwise("exp", x)
    assert graph.input((4,), float32) is not x
    assert graph.constant(0.0, (), float32) is not graph.constant(-0.0, (), float32)
    assert graph.constant(float("nan"), (), float32) is graph.constant(float("nan"), (), float32)


def use_after_store(graph, x):
    graph.like(x, "store", [x, graph.constant(0.0, (), float32)], map=(0,))
    graph.elementwise("neg", x)


def first(shape):
    return index_maps.coordinates(shape)[0]


FAULTS = {
    "not defined": lambda g, x: g.elementwise("neg", Graph().input((4,), float32)),
    "overwritten": use_after_store,
    "bad order": lambda g, x: g.add("neg", [x], (4,), float32, (1,)),
    "unknown operation": lambda g, x: g.like(x, "shuffle", [x]),
    "differ in shape": lambda g, x: g.elementwise("add", x, g.input((5,), float32)),
    "differ in dtype": lambda g, x: g.elementwise("add", x, g.input((4,), float64)),
    "wrong dtype": lambda g, x: g.like(x, "lt", [x, x]),
    "half types": lambda g, x: g.elementwise("neg", g.convert(x, float16)),
    "type of a reduction": lambda g, x: g.like(x, "sum", [x], dims=(0,)),
    "leaves its source": lambda g, x: g.view(x, (3,), (first((3,)) + 2,)),
    "axis of another shape": lambda g, x: g.view(x, (3,), (first((2,)),)),
    "one index for each": lambda g, x: g.add("view", [x], (), float32, map=(0, 0)),
    "must be int64": lambda g, x: g.like(x, "gather", [x, g.input((4,), int32)]),
    "wrong shape": lambda g, x: g.like(x, "gather", [x, g.input((2,), int64)]),
    "another dtype": lambda g, x: g.like(x, "update", [x, g.input((), int64)], map=(0,)),
    "only inputs": lambda g, x: g.writes.update({g.elementwise("neg", x): x}),
    "changes a type": lambda g, x: g.writes.update({x: g.convert(x, float64)}),
    "does not exist": lambda g, x: g.outputs.append((Graph().input((), float32), ())),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_the_verifier_rejects(problem):
    graph = Graph()
    x = graph.input((4,), float32)
    verify(graph)
    FAULTS[problem](graph, x)
    with pytest.raises(InvalidGraph, match=problem):
        verify(graph)
