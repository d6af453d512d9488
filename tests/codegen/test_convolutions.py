import numpy as np
import pytest

import stridewise as torch
from stridewise import nn
from stridewise.codegen.cpu.products.chains.finding import Chain
from stridewise.nn import functional as F
from tests.compiled import assert_compiles, assert_same, compilations, noise, whole
from tools.fuzz_machines import MACHINES, compiling_for, fenced_memory

# The shapes of the input and of the weight, and the options.
CASES = {
    "plain": ((2, 5, 9, 8), (20, 5, 3, 3), {"padding": 1}),
    "strided": ((2, 17, 9, 10), (7, 17, 3, 3), {"stride": 2, "padding": 1}),
    "stem": ((1, 3, 15, 13), (18, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((3, 33, 4, 5), (40, 33, 1, 1), {}),
    "projection": ((2, 9, 7, 6), (16, 9, 1, 1), {"stride": 2}),
    "dilated": ((1, 6, 12, 11), (5, 6, 3, 2), {"dilation": (2, 3), "stride": (2, 3), "padding": 4}),
    "grouped": ((2, 12, 6, 6), (18, 4, 3, 3), {"groups": 3}),
    "depthwise": ((2, 19, 7, 8), (19, 1, 3, 3), {"groups": 19, "padding": 1, "stride": (1, 2)}),
    "multiplied": ((1, 5, 6, 6), (15, 1, 3, 3), {"groups": 5}),
    "one_filter": ((2, 7, 6, 9), (1, 7, 3, 3), {}),
    "few_filters": ((2, 9, 5, 37), (3, 9, 3, 3), {"padding": 1}),
    "large": ((3, 17, 55, 53), (6, 17, 5, 3), {"padding": (2, 1), "stride": (1, 2)}),
    "one_position": ((3, 20, 4, 3), (6, 20, 4, 3), {}),
    "one_pixel": ((1, 40, 3, 3), (21, 40, 3, 3), {}),
    "deep": ((1, 70, 4, 4), (9, 70, 3, 3), {"padding": 1}),
    "sequence": ((2, 6, 31), (10, 6, 5), {"stride": 3, "padding": 2}),
    "volume": ((1, 5, 4, 5, 6), (6, 5, 2, 3, 2), {"stride": (1, 2, 1), "padding": 1}),
}


def with_gradients(x, weight, **options):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = getattr(F, f"conv{x.ndim - 2}d")(x, weight, **options)
    return y.detach(), *torch.autograd.grad(y, (x, weight), y.detach() % 3)


def check(image, weight, options, dtype=torch.float32, layout=lambda x: x):
    operands = layout(whole(*image, dtype=dtype)), layout(whole(*weight, seed=1, dtype=dtype))
    got = torch.compile(with_gradients)(*operands, **options)
    torch.testing.assert_close(got, with_gradients(*operands, **options), rtol=0, atol=0)
    return operands


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_exact_and_stay_inside_their_memory(name):
    with fenced_memory(at_end=len(name) % 2 == 0):
        operands = check(*CASES[name])
    assert not torch.explain(with_gradients)(*operands, **CASES[name][2]).fallbacks


@pytest.mark.parametrize("machine", MACHINES)
def test_every_vector_width(machine):
    with compiling_for(machine):
        check(*CASES["plain"])


def test_other_dtypes_and_layouts():
    check(*CASES["grouped"], dtype=torch.float64)
    check(*CASES["pointwise"], dtype=torch.bfloat16)
    check(*CASES["plain"], layout=lambda x: x.contiguous(memory_format=torch.channels_last))
    check(*CASES["projection"], layout=lambda x: x.mT.contiguous().mT)


def test_transposed():
    def upsample(x, weight):
        return F.conv_transpose2d(x, weight, stride=(2, 3), padding=1, output_padding=(1, 2))

    assert_compiles(upsample, whole(2, 6, 5, 4), whole(6, 9, 4, 2, seed=1), exact=True)


def test_sizes_share_code_but_strides_and_filters_do_not():
    compiled, weight = torch.compile(with_gradients), whole(6, 5, 3, 3, seed=1)
    for batch, side in ((2, 9), (3, 12), (5, 7), (4, 16), (2, 11)):
        arguments = whole(batch, 5, side, side + 1), weight
        assert_same(*[f(*arguments, stride=2, padding=1) for f in (compiled, with_gradients)])
    assert compilations(compiled) <= 3
    image = whole(2, 5, 9, 9)
    for weight, options in ((whole(6, 5, 3, 3), {"dilation": 2}), (whole(6, 5, 5, 5), {})):
        assert_same(*[f(image, weight, **options) for f in (compiled, with_gradients)])


def test_norm_activation_and_padding_are_fused_into_the_convolution():
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*[layer for block in layers for layer in block]).eval()
    model.requires_grad_(False)
    assert_compiles(model, noise(2, 16, 8, 8))
    kernels = torch.explain(model)(noise(2, 16, 8, 8)).kernels
    # The last activation goes with the copy back to eager mode's layout.
    assert ["dot" in each.name for each in kernels if "maximum" in each.loops] == [
        True,
        True,
        False,
    ]


def test_an_eager_kernel_gets_the_layout_that_it_has_in_eager_mode():
    def sort_pixels(x, weight):
        y = F.conv2d(x, weight).relu()
        return y.sort(-1).values, y.flatten(1), F.max_pool2d(y, 2), y.mean((2, 3))

    assert_compiles(sort_pixels, whole(2, 6, 6, 6), whole(8, 6, 3, 3, seed=1))


def test_a_write_through_numpy_reaches_the_next_call():
    x, weight = whole(1, 8, 5, 5), whole(16, 8, 3, 3, seed=1)
    compiled = torch.compile(lambda x: F.conv2d(x, weight))
    for step in range(5):
        weight.numpy()[...] = np.float32(step)
        assert torch.equal(compiled(x), F.conv2d(x, weight))


def test_verification_checks_generated_convolutions():
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=1).relu().flatten(2) @ x.new_ones(72, 9)

    assert_compiles(convolve, noise(2, 5, 9, 8), noise(20, 5, 3, 3, seed=1), verify=True)


def inverted_residual(stride, taps, weights):
    def block(x):
        y = F.conv2d(x, weights[0]).clamp(-6, 6)
        y = F.conv2d(y, weights[1], None, stride, taps // 2, 1, 24).relu()
        return F.conv2d(y, weights[2]) + x[..., ::stride, ::stride]

    return block


@pytest.mark.parametrize("machine", ["host", "AVX2 alone"])
@pytest.mark.parametrize(("stride", "taps", "batch"), [(1, 3, 1), (2, 3, 3), (2, 5, 1), (1, 5, 2)])
def test_a_depthwise_block_is_one_kernel(machine, stride, taps, batch):
    shapes = (24, 16, 1, 1), (24, 1, taps, taps), (16, 24, 1, 1)
    weights = [torch.nn.Parameter(whole(*shape), requires_grad=False) for shape in shapes]
    block, x = inverted_residual(stride, taps, weights), whole(batch, 16, 45, 301)
    with compiling_for(machine), fenced_memory(at_end=True):
        assert_compiles(block, x, exact=True)
        (graph,) = torch.explain(block)(x).compiled
    assert [len(step.parts) for step in graph.executable.steps if isinstance(step, Chain)] == [3]


def test_rows_that_would_overflow_a_small_stack_are_not_chained():
    shapes = (24, 16, 1, 1), (24, 1, 3, 3), (16, 24, 1, 1)
    weights = [torch.nn.Parameter(whole(*shape), requires_grad=False) for shape in shapes]
    block, x = inverted_residual(2, 3, weights), whole(1, 16, 45, 1300)
    assert_compiles(block, x, exact=True)
    (graph,) = torch.explain(block)(x).compiled
    assert not any(isinstance(step, Chain) for step in graph.executable.steps)


@pytest.mark.parametrize("twist", ["kept", "cleared", "in place"])
def test_a_chain_is_not_made_where_it_would_change_a_result(twist):
    shapes = (16, 16, 1, 1), (16, 1, 3, 3), (16, 16, 1, 1)
    first, second, third = (torch.nn.Parameter(whole(*x), requires_grad=False) for x in shapes)

    def block(x):
        y = F.conv2d(x, first).relu()
        if twist == "cleared":
            y[:, :, 3:5] = 0
        z = F.conv2d(F.conv2d(y, second, None, 1, int(twist != "cleared"), 1, 16), third)
        return x.add_(z) if twist == "in place" else (z, y * 2) if twist == "kept" else z

    assert_compiles(block, whole(1, 16, 40, 44).contiguous(memory_format=torch.channels_last))
