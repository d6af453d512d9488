"""A graph's text says all there is to say about it."""

import inspect
import math
from unittest import mock

import numpy as np
import pytest

import stridewise as torch
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.workloads.model_workloads import MODELS
from benchmarks.workloads.scaling_workloads import ATTENTION, CACHE_WRITES
from benchmarks.workloads.training_workloads import TRAINING
from stridewise.bench.workloads import KERNELS, cases
from stridewise.capture.compile import sizes
from stridewise.eager.capturing.source import SourceLine
from stridewise.ir import symbolic
from stridewise.ir.graph import Graph
from stridewise.ir.interpreter import interpret
from stridewise.ir.parser import ParseError, parse_graph
from stridewise.ir.printer import graph_text
from stridewise.ir.verifier import verify_graph
from stridewise.passes import pipeline
from tests.compiled import graphs_of, noise
from tools import fuzz

EVERYTHING = """
    symbol j hint=32 least=2 most=4096
    symbol n hint=40 least=0 most=64
    %0: float32[n, 2*j] in order (1, 0) = input
    %1: int64[4] = input  # model.py:7
    %2: float32[n, j] = view %0 [i, 2*j_ + (i % 2)]
    %3: float32[j*n] = as_strided %0 strides=(1,) offset=j*n
    %4: float32[] = constant -0.0
    %5: float32[4] = constant nan
    %6: float32[4] = constant -nan
    %7: float64[2, 3] = constant undefined
    %8: bool[] = constant True
    %9: int64[2, 3] = iota [((3*i + j_) // 2) - 1]
    %10: float32[n, 2*j] in order (1, 0) = scatter %0, %5, %1 [1, i] viewed=(2*j,) accumulate=True
    %11 = call %7 qr(float64[2, 3](strides=(1, 2))) mode='r # x=' -> (float64[0], float64[2, 3])
    %12: float64[2, 3] = result %11 position=1
    %13 = call %5, %4 zeta(float32[4](device='meta'), float) -> float32[4]  # model.py:9
    %0 <- %10
    return %2 in order (1, 0), %12
"""


def test_every_kind_of_line_is_read_and_printed_back():
    graph = parse_graph(EVERYTHING)
    verify_graph(graph)
    assert graph_text(graph, sources=True) == inspect.cleandoc(EVERYTHING)
    zero, nan, negative_nan, undefined = (node.attrs["value"] for node in graph.nodes[4:8])
    assert [math.copysign(1, x) for x in (zero, nan, negative_nan)] == [-1, 1, -1]
    assert undefined is None and graph.inputs[1].source == SourceLine("model.py", 7)
    assert graph.nodes[11].attrs["kernel"].attrs == {"mode": "r # x="}


def test_nodes_can_have_names_and_equal_ones_stay_apart():
    graph = parse_graph("""
        # Twice the same.
        %x: float32[3] = input
        %once: float32[3] = exp %x
        %again: float32[3] = exp %x
        return %once, %again
    """)
    assert graph_text(graph).endswith("%2: float32[3] = exp %0\nreturn %1, %2")


BAD_LINES = {
    "exp %x": "expected `%name",
    "%y: float32[4] = shuffle %x": "unknown operation `shuffle`",
    "%y: float32[4] = exp %z": "unknown node `%z`",
    "%x: float32[4] = exp %x": "`%x` is defined twice",
    "%y = exp %x": "exp needs a type",
    "%y: float33[4] = exp %x": "unknown dtype `float33`",
    "%y: float32[n] = exp %x": "unknown size or dimension `n`",
    "%y: float32[4.0] = exp %x": "expected an index, not `4.0`",
    "%y: float32[4] = update %x [i]": "update needs 2 inputs",
    "%y: float32[4] = view %x": "view takes these attributes: map",
    "%y: float32[4] = exp %x dims=(0,)": "exp takes these attributes: none",
    "%y: float32[4] = view %x [j]": "unknown size or dimension `j`",
    "%y: float32[4] = view %x [i // 0]": "a divisor must be positive",
    "%y: float32[4] = view %x [i +]": "invalid syntax",
    "%y: float32[4] = constant abs(1)": r"expected a value, not `abs\(1\)`",
    "%y = call %x cumsum dim=0": "expected `primitive attributes -> results`",
    "%y = call %x shuffle -> float32[4]": "unknown primitive `shuffle`",
    "%y = call %x cumsum dim=dict(a=1) -> float32[4]": "unknown kind of value `dict`",
    "%y = call %x cumsum() dim=0 -> float32[4]": "a type for each input",
    "symbol n least=2": "hint",
    "%x <- %y": "unknown node `%y`",
    "return x": "expected a node",
}


@pytest.mark.parametrize("line", BAD_LINES)
def test_bad_text_gets_an_error_with_its_line(line):
    with pytest.raises(ParseError, match=f"^line 2: .*{BAD_LINES[line]}") as caught:
        parse_graph(f"%x: float32[4] = input\n{line}\nreturn %x")
    assert str(caught.value).endswith(line)


def test_a_graph_ends_with_its_return():
    with pytest.raises(ParseError, match="line 1: the graph ends without `return`"):
        parse_graph("%x: float32[4] = input")
    with pytest.raises(ParseError, match="line 2: nothing can follow"):
        parse_graph("return\n%x: float32[4] = input")


def results_of(graph, bound):
    """The bytes of the outputs and of the written inputs. Zeros are valid as indices."""
    random = np.random.default_rng(0)
    indices = [x for node in graph.nodes for x in (*node.shape, *node.attrs.get("map", ()))]
    indices += [x for node in graph.nodes for x in node.attrs.get("strides", ())]
    indices += [node.attrs.get("offset", 0) for node in graph.nodes]
    values = {symbol: bound[symbol.name] for symbol in symbolic.symbols_in(indices)}
    arrays = []
    for node in graph.inputs:
        shape = [symbolic.evaluate(size, values) for size in node.shape]
        data = random.uniform(0, 1 if node.dtype is torch.int64 else 4, shape)
        arrays.append(np.array(data).astype(node.dtype.numpy))
    return [(x.strides, x.tobytes()) for x in (*interpret(graph, arrays, values), *arrays)]


def assert_round_trips(graph, bound):
    """As it was captured, and after each pass of each target."""
    texts = {graph_text(graph, sources=True): graph}

    def keep(name, ir):
        if isinstance(ir, Graph):
            texts[graph_text(ir, sources=True)] = ir

    for passes in (pipeline.CPU_PASSES, pipeline.CUDA_PASSES):
        pipeline.optimise(graph, passes, keep)
    for text, original in texts.items():
        parsed = parse_graph(text)
        verify_graph(parsed)
        assert graph_text(parsed, sources=True) == text
        if "-> ()" not in text:  # Attention that a pass has recognised has no eager kernel.
            assert results_of(parsed, bound) == results_of(original, bound), text


def assert_all_round_trip(run):
    """Every graph that `run` would have compiled, with the sizes that it was first bound to."""
    found, bind = {}, sizes.Template.bind

    def keep(template, graph):
        if binding := bind(template, graph):
            found.setdefault(template.graph, {s.name: size for s, size in binding.sizes.items()})
        return binding

    with mock.patch.object(sizes.Template, "bind", keep):
        run()
    for graph, bound in found.items():
        assert_round_trips(graph, bound)
    return list(found)


@pytest.mark.parametrize("seed", range(110, 130))
@pytest.mark.sweep(one_in=4)
def test_the_graphs_of_a_random_program_round_trip(seed):
    program = fuzz.generate(seed)
    compiled = torch.compile(program.function(), dynamic=seed % 2 == 0 or None)
    assert_all_round_trip(lambda: [fuzz.observe(compiled, program, call) for call in (0, 3)])


WORKLOADS = cases([*KERNELS, *TRAINING, *MODELS, *ATTENTION, *CACHE_WRITES], ["tiny"])


@pytest.mark.parametrize("case", WORKLOADS, ids=lambda case: case.workload.name)
@pytest.mark.sweep(one_in=4)
def test_the_graphs_of_a_workload_round_trip(case):
    run = ENGINES[OURS].bind(case.workload, case.workload.arrays(case.size), {})
    assert assert_all_round_trip(run)


CALLS = {
    "sort": lambda x: x.t().sort(0, descending=True),
    "qr": lambda x: torch.linalg.qr(x, mode="complete"),
    "number": lambda x: torch.special.zeta(x + 2, 1.5),
    "scalar": lambda x: torch.special.zeta(x + 2, x.sum()),
    "positions": lambda x: x.nonzero_static(size=3),
}


def test_scans_and_scatters_round_trip():
    def function(x):
        return x.logcumsumexp(0).cumprod(1).index_reduce(0, torch.arange(4) // 2, x, "amax")

    assert_round_trips(graphs_of(function, noise(4, 5))[-1], {})


@pytest.mark.parametrize("name", CALLS)
def test_calls_of_eager_kernels_round_trip(name):
    graph = graphs_of(CALLS[name], noise(4, 5))[-1]
    assert " = call " in graph_text(graph)
    assert_round_trips(graph, {})
