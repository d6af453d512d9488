"""Each graph pass as text in and text out, and against the interpreter."""

import inspect

import numpy as np
import pytest

import stridewise as torch
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.printer import graph_text
from stridewise.passes import partition, pipeline
from stridewise.passes.dead_nodes import remove_dead_nodes
from stridewise.passes.reductions import reshape_reductions
from stridewise.passes.simplify import simplify
from stridewise.passes.views import map_views
from stridewise.passes.writes import drop_overwritten, write_in_place
from tests.codegen.programs import PROGRAMS
from tests.compiled import graphs_of, whole


def assert_rewrites(graph_pass, function, args, before, after):
    graph = graphs_of(function, *args)[-1]
    for earlier in pipeline.COMMON_PASSES:
        if earlier.__name__ == graph_pass.__name__:
            break
        graph = remove_dead_nodes(earlier(graph))
    assert graph_text(graph) == inspect.cleandoc(before)
    assert graph_text(remove_dead_nodes(graph_pass(graph))) == inspect.cleandoc(after)


def test_strides_become_index_maps():
    def body(x):
        return x.exp().t()[1:].clone(), x.view(-1)[::5].clone()

    before = """
        %0: float32[4, 6] = input
        %1: float32[4, 6] = exp %0
        %2: float32[5, 4] in order (1, 0) = as_strided %1 strides=(1, 6) offset=1
        %3: float32[5, 4] in order (1, 0) = convert %2
        %4: float32[5] = as_strided %0 strides=(5,) offset=0
        %5: float32[5] = convert %4
        return %3, %5
    """
    after = """
        %0: float32[4, 6] = input
        %1: float32[4, 6] = exp %0
        %2: float32[5, 4] = view %1 [j, i + 1]
        %3: float32[5, 4] in order (1, 0) = convert %2
        %4: float32[5] = view %0 [((5*i) // 6), ((5*i) % 6)]
        %5: float32[5] = convert %4
        return %3, %5
    """
    assert_rewrites(map_views, body, [whole(4, 6)], before, after)


def test_constants_and_index_arithmetic_are_folded():
    def body(x):
        return x[torch.arange(3) * 2 + 1] / (torch.ones(3) + 3)

    before = """
        %0: float32[8] = input
        %1: int64[3] = iota [i]
        %2: int64[] = constant 2
        %3: int64[3] = view %2 []
        %4: int64[3] = mul %1, %3
        %5: int64[] = constant 1
        %6: int64[3] = view %5 []
        %7: int64[3] = add %4, %6
        %8: float32[3] = gather %0, %7
        %9: float32[3] = constant 1.0
        %10: int64[] = constant 3
        %11: float32[] = convert %10
        %12: float32[3] = view %11 []
        %13: float32[3] = add %9, %12
        %14: float32[3] = div %8, %13
        return %14
    """
    after = """
        %0: float32[8] = input
        %1: int64[3] = iota [2*i + 1]
        %2: float32[3] = gather %0, %1
        %3: float32[3] = constant 0.25
        %4: float32[3] = mul %2, %3
        return %4
    """
    assert_rewrites(simplify, body, [whole(8)], before, after)


def test_what_floats_do_not_obey_is_left_alone():
    (graph,) = graphs_of(lambda x: (x * 0, x + 0, x - x, x / x, x / 3), whole(8))
    left = [node.op for node in remove_dead_nodes(simplify(map_views(graph))).nodes]
    assert " ".join(op for op in left if op != "constant") == "input mul add sub div div"


def test_a_tiny_reduction_is_unrolled():
    before = """
        %0: float32[8, 2] = input
        %1: float32[8, 1] = amax %0 dims=(1,)
        return %1
    """
    after = """
        %0: float32[8, 2] = input
        %1: float32[8, 1] = view %0 [i, 0]
        %2: float32[8, 1] = view %0 [i, 1]
        %3: float32[8, 1] = maximum %1, %2
        %4: float32[8, 1] = convert %3
        return %4
    """
    assert_rewrites(reshape_reductions, lambda x: x.amax(1, True), [whole(8, 2)], before, after)


def test_a_long_reduction_is_split():
    before = """
        %0: float32[512, 8] = input
        %1: float32[1, 8] = sum %0 dims=(0,)
        return %1
    """
    after = """
        %0: float32[512, 8] = input
        %1: float32[4, 128, 8] = view %0 [128*i + j, k]
        %2: float32[4, 1, 8] = sum %1 dims=(1,)
        %3: float32[1, 8] = view %2 [0, 0, j]
        %4: float32[1, 8] = view %2 [1, 0, j]
        %5: float32[1, 8] = view %2 [2, 0, j]
        %6: float32[1, 8] = view %2 [3, 0, j]
        %7: float32[1, 8] = add %3, %4
        %8: float32[1, 8] = add %7, %5
        %9: float32[1, 8] = add %8, %6
        %10: float32[1, 8] = constant 0.0
        %11: float32[1, 8] = add %9, %10
        return %11
    """
    assert_rewrites(reshape_reductions, lambda x: x.sum(0, True), [whole(512, 8)], before, after)


def test_a_write_that_is_overwritten_is_dropped():
    def body(x, y):
        x[0] = y
        x[0] = -y

    before = """
        %0: float32[6] = input
        %1: float32[6] = input
        %2: float32[6] = convert %1
        %3: float32[6] = update %0, %2 [i]
        %4: float32[6] = neg %1
        %5: float32[6] = update %3, %4 [i]
        %0 <- %5
        return
    """
    after = """
        %0: float32[6] = input
        %1: float32[6] = input
        %2: float32[6] = neg %1
        %3: float32[6] = update %0, %2 [i]
        %0 <- %3
        return
    """
    assert_rewrites(drop_overwritten, body, [whole(4, 6), whole(6)], before, after)


def test_an_input_is_written_in_place_and_a_temporary_is_not():
    def body(x):
        y = -x
        x[1] = y[2] = 5
        return y

    before = """
        %0: float32[4] = input
        %1: float32[4] = neg %0
        %2: float32[] = constant 5.0
        %3: float32[4] = update %0, %2 [1]
        %4: float32[4] = update %1, %2 [2]
        %0 <- %3
        return %4
    """
    after = before.replace("update %0", "store %0")
    assert_rewrites(write_in_place, body, [whole(4)], before, after)


def test_dead_nodes_go_and_inputs_stay():
    (graph,) = graphs_of(lambda x, y: (x.exp(), y.sin().cos()), whole(3), whole(3))
    del graph.outputs[1]
    assert [node.op for node in remove_dead_nodes(graph).nodes] == ["input", "input", "exp"]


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


def test_the_cut_keeps_the_fewest_bytes_and_no_matmul_is_repeated():
    def body(x, w):
        hidden = x @ w
        centred = hidden - hidden.amax(1, keepdim=True)
        return centred.exp(), centred.tanh(), x.sin()

    (graph,) = graphs_of(body, whole(8, 16), whole(16, 16))
    wanted = [node for node, _ in graph.outputs]
    kept = partition.choose_kept(graph, wanted, free=set(graph.inputs))
    assert [node.op for node in kept] == ["input", "sub"]
    recipe = partition.recipe(graph, kept, wanted)
    assert [node.op for node in recipe.nodes] == ["input", "input", "exp", "tanh", "sin"]
