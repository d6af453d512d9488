"""Lowering and fusion as text, and the memory plan."""

import inspect
import itertools
import random

import pytest

import stridewise as torch
from stridewise.eager.memory import ALIGNMENT
from stridewise.ir.printer import program_text
from stridewise.passes.memory_plan import plan_memory
from stridewise.passes.pipeline import COMMON_PASSES, CPU_PASSES, optimise
from tests.compiled import graphs_of, whole


def program_of(function, *args):
    return optimise(graphs_of(function, *args)[-1], COMMON_PASSES)


def assert_loops(function, args, expected):
    assert program_text(program_of(function, *args)) == inspect.cleandoc(expected)


def test_a_view_leaves_only_an_index():
    expected = """
        for i < 8, j < 6:
          v0 = exp(in0[9*j + i])
          v1 = add(in1[6*i + j], v0)
          out0[6*i + j] = v1
    """
    assert_loops(lambda a, b: b + a.t()[1:].exp(), [whole(6, 9), whole(8, 6)], expected)


def test_a_reshape_splits_the_loop_instead_of_dividing():
    expected = """
        for i < 9, j < 6:
          v0 = neg(in0[9*j + i])
          out0[6*i + j] = v0
    """
    assert_loops(lambda x: -x.t().reshape(-1), [whole(6, 9)], expected)


def test_a_join_is_a_choice_for_each_element():
    expected = """
        for i < 12:
          v0 = in0[i] if -i + 4 >= 0 else float32(0)
          v1 = in1[i - 5] if i - 5 >= 0 else v0
          v2 = neg(v1)
          out0[i] = v2
    """
    assert_loops(lambda a, b: -torch.cat([a, b]), [whole(5), whole(7)], expected)


def test_softmax_is_three_passes_over_each_row():
    def softmax(x):
        weights = (x - x.amax(1, keepdim=True)).exp()
        return weights / weights.sum(1, keepdim=True)

    expected = """
        for i < 10:
          for j < 50:
            t0[i] amax= in0[50*i + j]
          for j < 50:
            v0 = sub(in0[50*i + j], t0[i])
            v1 = exp(v0)
            t1[50*i + j] = v1
            t2[i] sum= t1[50*i + j]
          for j < 50:
            v2 = div(t1[50*i + j], t2[i])
            out0[50*i + j] = v2
    """
    assert_loops(softmax, [whole(10, 50)], expected)


def test_siblings_read_their_input_once():
    expected = """
        for i < 10:
          for j < 50:
            out0[i] sum= in0[50*i + j]
            out1[i] amax= in0[50*i + j]
    """
    assert_loops(lambda x: (x.sum(1), x.amax(1)), [whole(10, 50)], expected)


def test_a_costly_value_is_not_repeated_under_a_broadcast():
    expected = """
        for i < 50:
          v0 = exp(in0[i])
          t0[i] = v0

        for i < 10, j < 50:
          v0 = mul(in1[50*i + j], t0[j])
          out0[50*i + j] = v0
    """
    assert_loops(lambda x, w: x * w.exp(), [whole(10, 50), whole(50)], expected)


def test_writing_a_row_of_a_cache_touches_one_row():
    def write(cache, row):
        cache[700] = row * 2

    expected = """
        for i < 64:
          v0 = mul(in0[i], float32(2.0))
          in1[i] = v0
    """
    assert_loops(write, [whole(1000, 64), whole(64)], expected)


def test_a_row_chosen_by_data_is_also_one_row():
    def write(cache, row, at):
        cache[at] = row

    expected = """
        for i < 64:
          in0[64*clamp(in2[0], 1000) + i] = in1[i]
    """
    assert_loops(write, [whole(1000, 64), whole(1, 64), torch.tensor([700])], expected)


def test_a_write_that_would_overtake_its_reads_goes_through_a_copy():
    def shift(x):
        x[1:] = -x[:-1]

    expected = """
        for i < 49:
          v0 = neg(in0[i])
          t0[i] = v0

        for i < 49:
          in0[i + 1] = t0[i]
    """
    assert_loops(shift, [whole(50)], expected)


def test_an_eager_kernel_takes_views_as_they_are():
    expected = """
        t0 = call matmul(in0, in1)

        for i < 8, j < 7:
          v0 = neg(t0[7*i + j])
          out0[7*i + j] = v0
    """
    assert_loops(lambda a, b: -(a.t()[1:] @ b), [whole(6, 9), whole(6, 7)], expected)


def test_a_generated_product_reads_half_weights_in_place_and_takes_an_epilogue():
    def layer(x, weight, bias):
        return (x @ weight.float().t() + bias).exp()

    expected = """
        for i < 8, j < 7:
          for k < 6:
            v0 = float32(in0[6*j + k])
            v1 = mul(in1[6*i + k], v0)
            t0[7*i + j] dot= v1
          v2 = add(t0[7*i + j], in2[j])
          v3 = exp(v2)
          out0[7*i + j] = v3
    """
    (graph,) = graphs_of(layer, whole(8, 6), whole(7, 6).bfloat16(), whole(7))
    assert program_text(optimise(graph, CPU_PASSES)) == inspect.cleandoc(expected)


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_share_bytes_only_if_never_live_together(seed):
    choose = random.Random(seed)
    nbytes = {name: choose.randint(1, 1000) for name in range(30)}
    steps = [choose.sample(range(start, start + 6), 3) for start in range(27)]
    offsets, size = plan_memory(steps, nbytes)
    uses = {name: [at for at, step in enumerate(steps) if name in step] for name in offsets}
    assert offsets.keys() == {name for step in steps for name in step} & nbytes.keys()
    assert all(start % ALIGNMENT == 0 and start + nbytes[b] <= size for b, start in offsets.items())
    for a, b in itertools.permutations(offsets, 2):
        if uses[a][0] <= uses[b][0] <= uses[a][-1]:
            assert offsets[a] + nbytes[a] <= offsets[b] or offsets[b] + nbytes[b] <= offsets[a]


def test_a_chain_needs_two_temporaries_however_long():
    steps = list(itertools.pairwise(range(100)))
    assert plan_memory(steps, dict.fromkeys(range(100), 1024))[1] == 2048
