"""Convolution, pooling, padding and resizing, mostly with seeded random geometry."""

import math
import random

import numpy as np
import pytest

import stridewise
from stridewise.eager.ops.neural import convolution

SEEDS = pytest.mark.parametrize("seed", range(9))


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.rank = seed % 3 + 1

    def each(self, low, high):
        return tuple(self.randint(low, high) for _ in range(self.rank))

    def flag(self):
        return self.random() < 0.5

    def function(self, name, **options):
        return lambda F, *inputs: getattr(F, f"{name}{self.rank}d")(*inputs, **options)


@SEEDS
def test_convolution(agree, seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setattr(convolution, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(convolution, "TILE_LEAST_POSITIONS", draw.choice([2, 20, 2000]))
    groups, inputs, outputs = draw.randint(1, 3), draw.randint(1, 2), draw.randint(1, 2)
    options = {"stride": draw.each(1, 3), "dilation": draw.each(1, 2), "groups": groups}
    options["padding"] = draw.each(0, 2)
    x, kernel = (3, groups * inputs, *draw.each(5, 7)), draw.each(1, 3)
    bias = (groups * outputs,)
    agree(draw.function("conv", **options), x, (groups * outputs, inputs, *kernel), bias)
    limits = map(max, options["stride"], options["dilation"])
    options["output_padding"] = tuple(map(draw.randrange, limits))
    weight = (groups * inputs, outputs, *kernel)
    agree(draw.function("conv_transpose", **options), x, weight, bias, order=1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (
            lambda F, x, w: F.conv2d(x, w, padding="same", dilation=(1, 2)),
            [(2, 5, 5), (3, 2, 4, 2)],
        ),
        (lambda F, x, w: F.conv1d(x, w, padding="valid"), [(0, 2, 5), (3, 2, 2)]),
        (lambda F, x, w: F.conv2d(last(x), w), [(2, 3, 4, 4), (3, 3, 1, 1)]),
        (lambda F, x, w: F.conv2d(last(x)[:, :, 1:], w), [(2, 3, 4, 4), (3, 3, 2, 2)]),
        (lambda F, x: F.pad(last(x), (1, 1, 1, 1), "circular"), [(2, 3, 2, 2)]),
        (lambda F, x, w: F.conv_transpose2d(x, w, stride=2), [(2, 3, 3), (2, 3, 3, 3)]),
        (lambda F, x: F.max_pool2d(last(x), 2).relu_(), [(2, 3, 4, 4)]),
        (lambda F, x: F.avg_pool2d(last(x), 2, divisor_override=3), [(2, 3, 4, 4)]),
        (lambda F, x: F.max_pool1d(x, 20, return_indices=True), [(2, 3, 21)]),
        (lambda F, x: F.avg_pool1d(x, 20), [(2, 3, 21)]),
        (lambda F, x: F.max_pool1d(x, 11, 2, 5, return_indices=True), [(2, 30)]),
        (lambda F, x: F.avg_pool1d(x, 11, 2, 5), [(2, 30)]),
        (lambda F, x: F.lp_pool2d(x, 2, 2), [(2, 4, 5)]),
        (lambda F, x: F.lp_pool1d(x, 3, 2), [np.arange(1.0, 9).reshape(2, 4)]),
        (lambda F, x: F.lp_pool1d(x, math.inf, 2), [(2, 4)]),
        (lambda F, x: F.adaptive_avg_pool2d(x, 1), [(2, 3, 4, 4)]),
        (lambda F, x: F.adaptive_avg_pool2d(x, (None, 2)), [(3, 4, 4)]),
        (lambda F, x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), [(2, 4, 4)]),
        (lambda F, x: F.interpolate(last(x), scale_factor=2), [(2, 3, 2, 2)]),
        (lambda F, x: F.pixel_shuffle(x, 2), [(2, 8, 2, 3)]),
        (lambda F, x: F.pixel_unshuffle(last(x), 2), [(2, 2, 4, 6)]),
        (lambda F, x: F.channel_shuffle(x, 2), [(2, 6, 2)]),
    ],
)
def test_special_cases(agree, function, shapes):
    agree(function, *shapes)


def test_complex_convolution_has_the_right_derivatives():
    stridewise.manual_seed(0)
    shapes = (1, 2, 4), (2, 1, 2)
    inputs = [stridewise.randn(s, dtype=stridewise.cdouble, requires_grad=True) for s in shapes]

    def function(x, weight):
        return stridewise.conv1d(x, weight, stride=2, groups=2)

    assert stridewise.autograd.gradcheck(function, inputs)
    assert stridewise.autograd.gradgradcheck(function, inputs)


@SEEDS
def test_pooling(agree, seed):
    draw = Draw(seed)
    shape, kernel = (2, 2, *draw.each(5, 8)), draw.each(1, 3)
    options = {"kernel_size": kernel, "stride": draw.each(1, 4), "ceil_mode": draw.flag()}
    options["padding"] = tuple(draw.randint(0, size // 2) for size in kernel)
    agree(draw.function("avg_pool", **options, count_include_pad=draw.flag()), shape)
    # Ties, and windows with nothing but minus infinity or with several NaNs.
    maxima = draw.function("max_pool", **options, dilation=draw.each(1, 2), return_indices=True)
    values = np.random.default_rng(seed).choice([-math.inf, -math.inf, 0, 1], shape)
    agree(lambda F, x: (maxima(F, x)[0].exp(), maxima(F, x)[1]), values)
    agree(maxima, np.where(values == 1, math.nan, values), order=0)


@SEEDS
def test_adaptive_pooling(agree, seed):
    draw = Draw(seed)
    shape, size = (2, 2, *draw.each(1, 9)), draw.each(1, 6)
    agree(draw.function("adaptive_avg_pool", output_size=size), shape)
    agree(draw.function("adaptive_max_pool", output_size=size, return_indices=True), shape)


@SEEDS
def test_unfold_and_fold(agree, seed):
    draw = Draw(3 * seed + 1)
    size = draw.each(5, 8)
    geometry = draw.each(1, 3), draw.each(1, 2), draw.each(0, 3), draw.each(1, 3)
    agree(lambda F, x: F.unfold(x, *geometry), (2, 2, *size))
    agree(lambda F, x: F.fold(F.unfold(x, *geometry), size, *geometry), (2, *size))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(1, 2, 3, 0), (-1, 2, 1, -2), (0, 0, 0, 0)])
def test_pad(agree, mode, widths):
    agree(lambda F, x: F.pad(x, widths, mode), (2, 2, 4, 5))


@pytest.mark.sweep(one_in=2)
@SEEDS
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic", "smooth"])
def test_interpolate(agree, seed, mode):
    draw = Draw(3 * seed + 1 if mode in ("bicubic", "smooth") else seed)
    options = {"mode": mode}
    if mode == "linear":
        options["mode"] = ["linear", "bilinear", "trilinear"][draw.rank - 1]
    if mode == "smooth":
        options = {"mode": draw.choice(["bilinear", "bicubic"]), "antialias": True}
    if not mode.startswith("nearest"):
        options["align_corners"] = draw.flag()
    if draw.flag():
        options["size"] = draw.each(2, 12)
    else:
        options["scale_factor"] = draw.choice([0.5, 0.7, 1.05, 1.5, 2, 2.1])
        options["recompute_scale_factor"] = draw.flag()
    # For some of these PyTorch's gradient is not the adjoint of its own result.
    agree(lambda F, x: F.interpolate(x, **options), (1, 2, *draw.each(4, 8)), order=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
def test_interpolate_derivatives(agree, mode):
    agree(lambda F, x: F.interpolate(x, (7, 3), mode=mode), (2, 2, 3, 5))


@pytest.mark.parametrize("size", [(3, 4), (11, 8)])
def test_lanczos(agree, size):
    agree(
        lambda F, x: F.interpolate(x, size, mode="lanczos", antialias=True), (1, 2, 7, 8), order=1
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "bilinear"},
        {"mode": "bicubic"},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bicubic", "antialias": True},
        {"mode": "lanczos", "antialias": True},
    ],
)
def test_images_of_bytes_are_resized_to_the_same_bytes(options):
    torch = pytest.importorskip("torch")
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 37, 50), np.uint8)
    eager = stridewise.nn.functional.interpolate
    for size in [(37, 21), (74, 100), (1, 3), (36, 51), (90, 7), (16, 224)]:
        expected = torch.nn.functional.interpolate(torch.tensor(image), size, **options)
        for resize in [eager, stridewise.compile(eager)][: 2 if size == (90, 7) else 1]:
            got = resize(stridewise.tensor(image), size, **options)
            np.testing.assert_array_equal(got.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize("shape", [(1, 1, 5), (1, 1, 5, 5), (1, 1, 5, 70)])
def test_nearest_with_a_factor_that_only_doubles(agree, shape):
    agree(lambda F, x: F.interpolate(x, scale_factor=2.1), shape, order=0)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sample(agree, mode, padding_mode, aligned):
    def function(F, x, grid):
        return F.grid_sample(x, grid, mode, padding_mode, aligned)

    agree(function, (2, 2, 4, 5), (2, 3, 3, 2), order=1)
    if mode == "nearest" and padding_mode != "reflection":
        agree(function, (1, 1, 3, 3), [[[[math.nan, 0], [math.inf, 0]]]], order=0)
    if mode != "bicubic":
        agree(function, (1, 2, 2, 3, 4), (1, 2, 2, 2, 3), order=1)


@pytest.mark.parametrize("aligned", [False, True])
def test_affine_grid(agree, aligned):
    agree(lambda F, theta: F.affine_grid(theta, (2, 1, 3, 4), aligned), (2, 2, 3))
    agree(lambda F, theta: F.affine_grid(theta, (1, 1, 2, 1, 4), aligned), (1, 3, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x, w: F.conv2d(x, w[:, :1]),
        lambda F, x, w: F.conv2d(x, w.double()),
        lambda F, x, w: F.conv2d(x, w, w.flatten()[:2]),
        lambda F, x, w: F.conv2d(x, w, dilation=2),
        lambda F, x, w: F.conv2d(x, w, stride=0),
        lambda F, x, w: F.conv2d(x, w, padding=-1),
        lambda F, x, w: F.conv2d(x, w, stride=2, padding="same"),
        lambda F, x, w: F.conv2d(x[0, 0], w),
        lambda F, x, w: F.conv2d(x, w, stride=1.5),
        lambda F, x, w: F.conv_transpose2d(x, w[:2], output_padding=1),
        lambda F, x, w: F.max_pool2d(x, 5),
        lambda F, x, w: F.max_pool2d(x, 2, padding=2),
        lambda F, x, w: F.avg_pool2d(x, 2, divisor_override=0),
        lambda F, x, w: F.pad(x, (1,)),
        lambda F, x, w: F.pad(x, (4, 0, 0, 0), "reflect"),
        lambda F, x, w: F.pad(x, (1, 1), "reflect"),
        lambda F, x, w: F.interpolate(x),
        lambda F, x, w: F.interpolate(x, 2, align_corners=True),
        lambda F, x, w: F.interpolate(x, 2, mode="linear"),
        lambda F, x, w: F.interpolate(x, scale_factor=0.1),
        lambda F, x, w: F.interpolate(x, 2, mode="lanczos"),
        lambda F, x, w: F.pixel_shuffle(x, 2),
        lambda F, x, w: F.fold(x[0], 4, 2),
    ],
)
def test_bad_arguments(refuse, call):
    refuse(call, (1, 2, 4, 4), (3, 2, 3, 3))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize(
    "image",
    [
        lambda row: row.view(1, 1, -1),
        lambda row: row.view(1, 1, -1, 1),
        lambda row: row.view(1, 1, -1, 1, 1),
        lambda row: last(row.view(1, 1, -1, 1).repeat(1, 4, 1, 2)),
        lambda row: last(row.view(1, 1, -1, 1).repeat(1, 5, 1, 2))[:, :4],
    ],
)
def test_nearest_breaks_ties_as_pytorch_does(mode, dtype, image):
    torch = pytest.importorskip("torch")
    sizes = [(a, b) for a in (2, 6, 14, 26, 250) for b in (7, 41, 47, 83, 97, 141, 159, 165, 681)]
    factors = [(250, factor) for factor in (0.3, 0.35, 6 / 7, 1.001, 1.1, 12 / 7, 2.001)]

    def resized(library, resize, length, target):
        x = image(library.arange(length).to(getattr(library, dtype)))
        if isinstance(target, int):
            return resize(x, [target, *x.shape[3:]], mode=mode).tolist()
        return resize(x, None, [target] + [1.0] * (x.ndim - 3), mode).tolist()

    eager = stridewise.nn.functional.interpolate
    for at, case in enumerate(sizes + factors):
        expected = resized(torch, torch.nn.functional.interpolate, *case)
        assert resized(stridewise, eager, *case) == expected, case
        if at in (1, 5):
            assert resized(stridewise, stridewise.compile(eager), *case) == expected, case
