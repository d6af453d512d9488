"""Products from panels: of floats, of quantized codes, and of Winograd's transformed filters."""

import itertools
import math

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.capture.explain.stats import cache_of
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Executable
from stridewise.eager.ops.algebra import packed
from stridewise.export._native.targets import target_named
from stridewise.nn import functional as F
from tests.compiled import assert_compiles, assert_same, noise, whole
from tools.fuzz_machines import MACHINES, compiling_for, fenced_memory


def loops_of(function, *args):
    return "\n".join(kernel.loops for kernel in torch.explain(function)(*args).kernels)


def weight_of(values):
    return nn.Parameter(values, requires_grad=False)


def quantized(rows, depth, group, bits):
    """The codes reach both ends, and the scales keep every sum exact."""
    torch.manual_seed(0)
    half = 1 << bits - 1
    codes, scales = torch.randint(-half, half, (rows, depth)), whole(rows, depth // group) / 4
    codes[0], codes[-1] = -half, half - 1
    return packed.pack(codes, scales, bits), codes * scales.repeat_interleave(group, 1)


@pytest.mark.parametrize("machine", [*MACHINES][:-1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_floats_in_panels(machine, dtype):
    weight, x = weight_of(whole(37, 602, dtype=dtype)), whole(11, 602, seed=1, dtype=dtype)
    with compiling_for(machine), fenced_memory(at_end=True):
        assert_compiles(lambda x: F.linear(x, weight).relu(), x, exact=True)
        assert "unpack" in loops_of(F.linear, x, weight)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_quantized_products_are_exact(machine, bits, is_rounded):
    with compiling_for(machine), fenced_memory(at_end=True):
        weight, matrix = quantized(21, 128, 64, bits)
        x = whole(7, 128) * 30
        x[:, ::64], x[0], x[1] = 127, 127, -127  # These would saturate 16 bits.

        def layer(x):
            return packed.packed_linear(
                packed.rounded_to_int8(x, 64) if is_rounded else x, *weight, 21, bits
            )

        assert_same([torch.compile(layer)(x), layer(x)], [x @ matrix.t()] * 2)
        assert ("dequantize" in (loops := loops_of(layer, x))) == is_rounded and "unpack" in loops


@pytest.mark.parametrize("machine", MACHINES)
def test_integer_products_are_exact(machine):
    a, b = (torch.randint(-128, 128, (rows, 1101)).to(torch.int8) for rows in (5, 9))
    a[0], a[1], b[0], b[1] = 127, -128, 127, -128
    with compiling_for(machine):
        assert_same(torch.compile(torch._int_mm)(a, b.t()), (a.long() @ b.long().t()).int())
        assert not torch.explain(torch._int_mm)(a, b.t()).fallbacks


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "use",
    [
        lambda matrix, x: matrix[torch.tensor([20, 0, 17])],
        lambda matrix, x: x[:, :21] @ matrix,
        lambda matrix, x: matrix @ x.t(),
        lambda matrix, x: x[:, :24] @ matrix[:, 8:32].t(),
        lambda matrix, x: x @ matrix[3:].t(),
        lambda matrix, x: x @ matrix[16:].t(),
        lambda matrix, x: packed.rounded_to_int8(x, 24) @ matrix.t(),
        lambda matrix, x: packed.rounded_to_int8(x, 16).flip(1) @ matrix.t(),
        lambda matrix, x: (matrix.sum(0) * x, matrix),
    ],
)
def test_any_use_of_a_packed_matrix_gives_its_values(bits, use):
    weight, matrix = quantized(21, 48, 16, bits)
    x = whole(5, 48)
    got = torch.compile(lambda x: use(packed.unpacked(*weight, 21, bits), x))(x)
    torch.testing.assert_close(got, use(matrix, x), atol=1e-2, rtol=1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_rounding_activations_hides_no_nan(value):
    weight, _ = quantized(16, 64, 32, 8)
    x = noise(3, 64)
    x[1, 40], x[2] = value, 0

    def layer(x):
        return packed.packed_linear(packed.rounded_to_int8(x, 32), *weight, 16, 8)

    for result in (layer(x), torch.compile(layer)(x)):
        assert result[0].isfinite().all() and not result[1].isfinite().any() and not result[2].any()


@pytest.mark.parametrize(
    ("cpu", "bits", "instruction"),
    [
        ("znver5", 8, "vpdpbusd"),
        ("alderlake", 4, "vpdpbusd"),
        ("znver3", 8, "vpmaddubsw"),
        ("haswell", 4, "vpmaddubsw"),
        ("skylake-avx512", 8, "vpmaddwd"),
        ("neoverse-n1", 8, "sdot"),
        ("neoverse-n1", 4, "sdot"),
        ("znver4", 16, "vdpbf16ps"),
    ],
)
def test_each_processor_uses_its_dot_instruction(cpu, bits, instruction):
    if bits == 16:
        arguments = F.linear, noise(4, 64).bfloat16(), weight_of(noise(32, 64).bfloat16())
    else:
        weight, _ = quantized(32, 64, 32, bits)
        arguments = (
            lambda x: packed.packed_linear(packed.rounded_to_int8(x, 32), *weight, 32, bits),
            noise(4, 64),
        )
    (graph,) = torch.explain(arguments[0])(*arguments[1:]).compiled
    target = target_named(cpu)
    *_, product = Executable(graph.executable.program, target=target).kernels.values()
    assert instruction in jit.assembly(product.source, target)


@pytest.mark.parametrize("machine", ["host", "AVX2 alone", "no AVX"])
@pytest.mark.parametrize(("shape", "tile"), [((2, 19, 9, 14), 4), ((1, 64, 11, 9), 2)])
def test_winograd_is_close_and_spreads_no_nan(machine, shape, tile):
    weight, x = weight_of(noise(37, shape[1], 3, 3)), noise(*shape, seed=1)
    x[0, 3, 4, 4], x[-1, 0, -1, -1], x[0, 1, 0, 6] = math.nan, math.inf, -math.inf

    def convolve(x):
        return F.conv2d(x, weight, padding=1)

    with compiling_for(machine), fenced_memory(at_end=True):
        expected = F.conv2d(x.double(), weight.double(), padding=1).float()
        torch.testing.assert_close(
            torch.compile(convolve)(x), expected, atol=6e-5, rtol=0, equal_nan=True
        )
        assert f"tile={tile}" in loops_of(convolve, x)


def test_winograd_serves_changing_sizes():
    model = nn.Sequential(nn.Conv2d(16, 24, 3), nn.ReLU(), nn.Conv2d(24, 16, 3, padding=1))
    compiled = torch.compile(model.requires_grad_(False))
    for step in range(9):
        x = noise(2, 16, 16 + step, 20 + 3 * step)
        assert_same(compiled(x), model(x))
    assert torch.stats(compiled).direct_calls and torch.stats(compiled).graphs_compiled <= 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_quantized_model_reads_only_integers_in_every_product(dynamic):
    layers = nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 20)
    model = torch.quantization.quantize_(nn.Sequential(*layers), "int4", "int8").requires_grad_(
        False
    )
    tokens, compiled = torch.arange(21).view(3, 7), torch.compile(model, dynamic=dynamic)
    torch.testing.assert_close(compiled(tokens), model(tokens), atol=1e-2, rtol=0)
    ((_, variant),) = itertools.chain(*cache_of(compiled).compiler._seen.values())
    products = [step.product for step in variant.executable.program.steps if step.product]
    assert [{x.op for x in each.value.operands} for each in products] == [
        {"dequantize", "unpack"}
    ] * 2


def test_scales_that_are_read_back_from_memory_of_another_layout():
    (words, scales), _ = quantized(48, 16, 8, 8)

    def product(x, scales, log):
        doubled = scales * 2
        log.neg_().permute(2, 1, 0)[1:] = doubled
        return packed.packed_linear(x, words[1:], doubled[1:], 32, 8)

    assert_compiles(product, whole(3, 16), scales, whole(16, 2, 4, dtype=scales.dtype), exact=True)
