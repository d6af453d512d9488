"""Every schedule gives eager mode's results, and stays inside its buffers."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as binding
import pytest

import stridewise as torch
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.emitter import Emitter
from stridewise.codegen.cpu.schedule import schedule_loops
from stridewise.codegen.cpu.target import host
from stridewise.passes.pipeline import COMMON_PASSES, optimise
from tests.codegen.programs import PROGRAMS, check, columns, rows
from tests.compiled import assert_compiles, assert_same, graphs_of, noise, whole
from tools.fuzz_machines import MACHINES, as_if_huge, compiling_for


def run_alone(source):
    """In another process, so that a crash is one failure."""
    command = [sys.executable, "-X", "faulthandler", "-W", "error", "-c", source]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("machine", [name for name in MACHINES if name != "host"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_vector_width(program, machine):
    with compiling_for(machine):
        check(program, (35, 67))


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (2, 4100), (600, 3), (300, 290)], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_shape(program, shape):
    check(program, shape)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_size_of_element(program, dtype):
    check(program, (17, 21), dtype)


@pytest.mark.parametrize("width", [9, 17])
@pytest.mark.parametrize("narrow", [torch.uint8, torch.int16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wide", [torch.uint8, torch.int32, torch.int64, torch.float32], ids=str)
def test_the_last_lane_of_a_narrowing_store_spares_its_neighbour(wide, narrow, width):
    def halve_into(out, x):
        out[:, :width] = x[:, :width] // 2

    x = (torch.arange(8 * 40).reshape(8, 40) % 100).to(wide)
    got, expected = (torch.ones(8, width + 8, dtype=narrow) for _ in range(2))
    torch.compile(halve_into)(got, x)
    halve_into(expected, x)
    assert torch.equal(got, expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_symbolic_sizes(program):
    compiled = torch.compile(program)
    for shape in [(9, 20), (11, 37), (14, 50), (16, 32), (33, 17), (70, 300), (6, 9)]:
        ours, theirs = ([whole(*shape, seed=seed) for seed in (1, 2)] for _ in range(2))
        assert_same([compiled(*ours), ours], [program(*theirs), theirs], exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_lengths_around_the_vector_width(dynamic):
    def body(x):
        x.sub_(5)
        return x.amax(), (-x).amin(), (x + 1).sum(), (x < 0).all(), x.flip(0)

    compiled = torch.compile(body, dynamic=dynamic)
    for length in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 4097):
        ours, theirs = whole(length + 2), whole(length + 2)
        assert_same([compiled(ours[1:-1]), ours], [body(theirs[1:-1]), theirs], exact=True)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1, 1)], ids=str)
def test_empty_and_zero_dimensional(shape):
    def body(x):
        x.mul_(2)
        joined = torch.cat([x.flatten(), x.new_ones(2)])
        return x.exp(), x.sum(), x.prod(0), x.mean(), x.softmax(-1), (x > 0).any(), joined

    assert_compiles(body, noise(*shape))


def test_no_result_depends_on_the_number_of_threads():
    compiled = torch.compile(lambda x, y: (rows(x, y), columns(x, y), x.tanh() + y, x.var()))
    x, y, before, results = noise(700, 900), noise(700, 900, seed=1), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(compiled(x, y))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2, exact=True)


@pytest.mark.parametrize("shape", [(1_000_003,), (400_000, 3), (3, 400_000), (70_001, 20)], ids=str)
def test_long_sums_keep_their_precision(shape):
    x = torch.full(shape, 0.1)
    sums = torch.compile(lambda x: (x.sum(), x.sum(0), x.sum(-1)))(x)
    for got, count in zip(sums, (x.numel(), shape[0], shape[-1])):
        assert (got.double() / (0.1 * count) - 1).abs().max() < 5e-6


def test_an_index_that_the_same_kernel_has_just_filled():
    def body(x):
        index = torch.ones(20, dtype=torch.int64)
        return index, x[index]

    assert_compiles(body, noise(3))


def test_one_index_into_a_view_that_needs_division():
    def body(x, index):
        return x.t().reshape(4, 6).t().reshape(-1)[index]

    assert_compiles(body, noise(8, 3), torch.tensor([5]))


def test_nothing_outside_a_buffer_is_touched():
    run_alone("""
from tests.codegen.programs import PROGRAMS, check
from tools.fuzz_machines import compiling_for, fenced_memory

for machine, shape in (("host", (19, 37)), ("host", (16, 32)), ("no AVX-512", (19, 37))):
    for at_end in (True, False):
        with compiling_for(machine), fenced_memory(at_end):
            for program in PROGRAMS:
                check(program, shape)
""")


@pytest.mark.parametrize("program", PROGRAMS)
def test_rows_of_any_length_can_be_streamed(program):
    with as_if_huge():
        check(program, (7, 53))


def test_a_row_is_streamed_from_its_first_aligned_element():
    with as_if_huge():
        (kernel,) = torch.explain(lambda x: x - x.amax(1, keepdim=True))(whole(7, 53)).kernels
    assert "nontemporal" in kernel.source


def test_code_for_huge_tensors_also_runs_on_small_ones():
    """Huge results are streamed past the cache, by instructions that need aligned memory."""
    run_alone("""
import stridewise as torch

double = torch.compile(lambda x: x * 2, dynamic=True)
lengths = [1 << 24, *range(64, 104)]
assert all([x.min() == 2 for x in [double(torch.ones(length)) for length in lengths]])
""")


@pytest.mark.parametrize("program", PROGRAMS)
def test_code_is_emitted_for_aarch64(program):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = dataclasses.replace(
        host(), triple="aarch64-unknown-linux-gnu", cpu="generic", features="+neon", vector_bits=128
    )
    graph = graphs_of(lambda x, y: program(x, y.exp().erf()), whole(19, 37), whole(19, 37))[-1]
    for kernel in optimise(graph, COMMON_PASSES).steps:
        code = jit.object_code(Emitter(arm, schedule_loops(kernel, arm, ())).emit(), arm)
        assert (code[:4], code[18]) == (b"\x7fELF", 183)  # The number of the architecture.
