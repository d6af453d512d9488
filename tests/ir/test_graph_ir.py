"""Building, printing, verifying and interpreting graphs."""

import numpy as np
import pytest

from stridewise import float32
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.parser import parse_graph
from stridewise.ir.printer import graph_text
from stridewise.ir.symbolic import Symbol
from stridewise.ir.verifier import InvalidIR, verify_graph

ROWS = Symbol("rows", 32, most=64)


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
        "symbol rows hint=32 least=2 most=64",
        "%0: float32[rows, 3] = input",
        "%1: float32[3, rows] in order (1, 0) = view %0 [j, i]",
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
    verify_graph(graph)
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


GIVEN = """
    %x: float32[4] = input
    %long: float32[5] = input
    %double: float64[4] = input
    %half: float16[4] = input
    %int: int32[4] = input
    %at: int64[2] = input
    %zero: float32[] = constant 0.0
"""
FAULTS = {
    "overwritten": "%a: float32[4] = store %x, %zero [0]\n%b: float32[4] = neg %x",
    "bad order": "%a: float32[4] in order (1,) = neg %x",
    "number of inputs": "%a: float32[4] = neg %x, %x",
    "differ in shape": "%a: float32[4] = add %x, %long",
    "differ in dtype": "%a: float32[4] = add %x, %double",
    "wrong dtype": "%a: float32[4] = lt %x, %x",
    "neg does not take": "%a: float16[4] = neg %half",
    "exp does not take": "%a: int32[4] = exp %int",
    "must be bool": "%a: float32[4] = where %x, %x, %x",
    "wrong type of dims": "%a: float32[1] = sum %x dims=0",
    "shape of a reduction": "%a: float32[4] = sum %x dims=(0,)",
    "differ in rank": "%a: float32[1] = dot %x, %zero dims=(0,)",
    "a view leaves": "%a: float32[3] = view %x [i + 2]",
    "leaves its source": "%a: float32[3] = as_strided %x strides=(2,) offset=0",
    "one index for each": "%a: float32[] = view %x [0, 0]",
    "must be int64": "%a: float32[4] = gather %x, %int",
    "wrong shape": "%a: float32[4] = gather %x, %at",
    "operands differ": "%a: float64[4] = update %double, %zero [0]",
    "changes the shape": "%a: float32[5] = update %x, %zero [0]",
    "only inputs": "%a: float32[4] = neg %x\n%a <- %x",
    "changes a type": "%x <- %double",
    "no write to it": "%a: float32[4] = neg %x\n%x <- %a",
}
# The parser refuses these already.
BUILT_FAULTS = {
    "not defined": lambda g, x: g.elementwise("neg", Graph().input((4,), float32)),
    "unknown operation": lambda g, x: g.like(x, "shuffle", [x], unique=True),
    "wrong attributes": lambda g, x: g.like(x, "neg", [x], dims=(0,)),
    "axis of another shape": lambda g, x: g.view(x, (3,), index_maps.coordinates((2,))),
    "does not exist": lambda g, x: g.outputs.append((Graph().input((), float32), ())),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_the_verifier_rejects(problem):
    graph = parse_graph(f"{GIVEN}{FAULTS[problem]}\nreturn")
    with pytest.raises(InvalidIR, match=problem):
        verify_graph(graph)


@pytest.mark.parametrize("problem", BUILT_FAULTS)
def test_the_verifier_rejects_what_has_no_text(problem):
    graph = parse_graph(f"{GIVEN}return")
    verify_graph(graph)
    BUILT_FAULTS[problem](graph, graph.inputs[0])
    with pytest.raises(InvalidIR, match=problem):
        verify_graph(graph)
