"""Compare random products, convolutions and attention, compiled and eager, with their gradients.

python -m tools.fuzz_products --count 500
"""

import math
import random
import sys
import warnings

import stridewise as torch
from stridewise.eager.ops.algebra import packed
from stridewise.nn import functional as F
from tools.fuzz_command import Verdict, check_seeds, seed_parser
from tools.fuzz_machines import MACHINES, compiling_for, fenced_memory

SIZES = (1, 2, 3, 5, 8, 13, 16, 17, 32, 47, 64, 70, 128, 150)
LAYOUTS = {
    "rows": lambda make, shape: make(shape),
    "reversed": lambda make, shape: make(shape[::-1]).permute(*reversed(range(len(shape)))),
    "columns": lambda make, shape: make((*shape[:-2], shape[-1], shape[-2])).mT,
    "gaps": lambda make, shape: make((*shape[:-1], 2 * shape[-1] + 1))[..., 1::2],
    "window": lambda make, shape: make((*shape[:-1], shape[-1] + 3))[..., 2:-1],
    "repeated": lambda make, shape: make((*shape[:-2], 1, shape[-1])).expand(shape),
}
EPILOGUES = (
    lambda y: y,
    lambda y: (y + y.new_ones(y.shape[-1])).relu(),
    lambda y: y * 2 - y.detach().flip(-1),
    lambda y: F.pad(y, (1, 2)),
    lambda y: y.mT.contiguous() + 1,
    lambda y: y - y.sum(-1, keepdim=True) / 64,
    lambda y: torch.cat([y[..., ::2], y.abs()], -1),
    lambda y: y.flatten()[1:],
)


def matmul(rng):
    rows, columns, depth = *rng.choices(SIZES, k=2), rng.choice((*SIZES, 600, 1300, 6151))
    batch = rng.choice(((), (), (3,), (2, 3)))
    shapes = (*batch, rows, depth), (*batch[rng.randint(0, 2) :], depth, columns)
    return torch.matmul, lambda more: [(*shapes[0][:-2], rows + more, depth), shapes[1]]


def convolution(rng):
    rank, groups = rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 1, 2, 7))
    inputs, outputs, batch = *rng.choices((1, 1, 3, 5, 16, 35), k=2), rng.randint(1, 3)
    taps, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    padding, sides = rng.choices(range(3), k=rank), rng.choices(range(7, 30 // rank), k=rank)
    convolve, weight = getattr(F, f"conv{rank}d"), (outputs * groups, inputs, *taps)
    return (
        lambda x, weight: convolve(x, weight, None, stride, padding, dilation, groups),
        lambda more: [(batch + more, inputs * groups, *[side + more for side in sides]), weight],
    )


def common_convolution(rng):
    """The kinds that have schedules of their own."""
    inputs, outputs, batch = *rng.choices((16, 20, 33, 64, 80), k=2), rng.randint(1, 2)
    sides, padding, taps = rng.choices(range(4, 20), k=2), rng.randint(0, 2), rng.choice((2, 3, 5))
    stride = rng.randint(1, 2)
    operation, weight = rng.choice((
        (lambda x, w: F.conv2d(x, w, padding=padding), (outputs, inputs, 3, 3)),
        (lambda x, w: F.conv2d(x, w, None, stride, 2, 1, inputs), (inputs, 1, taps, 3)),
        (lambda x, w: F.conv_transpose2d(x, w, stride=(taps, 2)), (inputs, outputs, taps, 2)),
    ))  # fmt: skip
    return operation, lambda more: [(batch, inputs, sides[0] + more, sides[1] + more), weight]


def separable(rng):
    """A product and a depthwise filter, and perhaps another product, on an image that is wide."""
    (inputs, channels, outputs), batch = rng.choices((16, 20, 35), k=3), rng.randint(1, 3)
    taps, stride, padding = rng.choice((2, 3, 5)), rng.randint(1, 3), rng.randint(0, 2)
    sides, ending, first = (
        (rng.randint(9, 33), rng.randint(40, 90)),
        rng.randrange(3),
        rng.choice((1, 3)),
    )
    shapes = (channels, 1, taps, 3), (outputs, channels, 1, 1)
    filters, project = (torch.nn.Parameter(torch.randint(-1, 2, x) * 1.0, False) for x in shapes)

    def block(x, expand):
        y = F.conv2d(x, expand, stride=first // 2 + 1).clamp(-4, 6)
        y = F.conv2d(y, filters.to(y.dtype), None, stride, padding, 1, channels).clamp(0, 6)
        z = F.conv2d(y, project.to(y.dtype)) if ending else y
        return z + y[:, :1] if ending == 2 else z

    sides = [side * (first // 2 + 1) for side in sides]
    return block, lambda more: [
        (batch + more // 2, inputs, *sides),
        (channels, inputs, first, first),
    ]


def quantized(rng):
    """A weight is drawn here. Each group of activations reaches 127, so that rounding is exact."""
    bits, group, groups = rng.choice((4, 8)), rng.choice((8, 24, 32, 64)), rng.choice((1, 2, 5))
    taps, rows, outputs = rng.choice(((), (), (1, 1), (3, 2))), *rng.choices(SIZES, k=2)
    channels, is_rounded = (
        group * (groups if taps or rng.random() < 0.8 else 50),
        rng.random() < 0.7,
    )
    depth, half = channels * math.prod(taps), 1 << bits - 1
    scales = torch.randint(-1, 2, (outputs, depth // group)) * 0.5
    weight = packed.pack(torch.randint(-half, half, (outputs, depth)), scales, bits)
    geometry = [rng.choices(values, k=2) for values in ((1, 2), (0, 1), (1, 1, 2))]

    def multiply(x):
        x = x.float().movedim(1, -1)
        x = torch.where(torch.arange(channels) % group == 1, 127, x).movedim(-1, 1)
        if taps:
            matrix, options = packed.unpacked(*weight, outputs, bits), map(tuple, geometry)
            return packed.packed_convolution(
                x, matrix, taps, *options, 1, is_rounded * group or None
            )
        x = packed.rounded_to_int8(x, group) if is_rounded else x
        return packed.packed_linear(x, *weight, outputs, bits)

    return multiply, lambda more: [(2, channels, 7, 6 + more) if taps else (rows + more, channels)]


def attention(rng):
    queries, keys, width, value_width = *rng.choices(SIZES, k=2), *rng.choices(SIZES[:-3], k=2)
    batch, is_causal, is_masked, by_hand = (rng.random() < 0.5 for _ in range(4))

    def attend(q, k, v, mask):
        mask = (mask > -2) | (torch.arange(k.size(-2)) == 0) if is_masked else None
        if not by_hand:
            causal = is_causal and not is_masked
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=0.02)
        scores = q @ k.mT / 50
        scores = scores.masked_fill(~mask, -math.inf) if is_masked else scores
        future = torch.ones(scores.shape[-2:]).triu(1).bool()
        return (scores.masked_fill(future, -math.inf) if is_causal else scores).softmax(-1) @ v

    def shapes(more):
        rows, columns = queries + more, keys + 2 * more
        matrices = (rows, width), (columns, width), (columns, value_width)
        return [*[(2, 3, *each) if batch else each for each in matrices], (rows, columns)]

    return attend, shapes


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind = rng.choice((matmul, convolution, common_convolution, separable, quantized, attention))
    (operation, shapes), epilogue = kind(rng), rng.choice(EPILOGUES)
    dtype = rng.choice((torch.float32, torch.float32, torch.float64, torch.bfloat16))
    if kind is attention:  # Its results are not exact, and rounding or a kink would magnify that.
        dtype, epilogue = torch.promote_types(dtype, torch.float32), rng.choice(EPILOGUES[2:6])
    layouts, differentiates = rng.choices([*LAYOUTS.values()], (4, 2, 3, 1, 1, 1), k=4), seed % 2
    is_frozen = rng.random() < 0.7 and not differentiates

    def program(*operands):
        leaves = [each.detach().requires_grad_(bool(differentiates)) for each in operands[:3]]
        result = epilogue(operation(*leaves, *operands[3:]))
        weights = (torch.arange(result.numel()) % 3 - 1).view(result.shape).to(dtype)
        gradients = torch.autograd.grad(result, leaves, weights) if differentiates else ()
        return result.detach(), *gradients

    def make(shape):
        return torch.randint(-3, 4, shape).to(dtype)

    # Whole numbers make products exact, in any order, until a softmax comes between them.
    tolerance = 1e-4 if kind is attention else 0
    # Or Winograd's transforms.
    is_transformed = is_frozen and kind in (convolution, common_convolution)
    slack = 2e-3 if is_transformed and dtype is torch.float32 else tolerance
    compiled = torch.compile(program, dynamic=rng.choice((None, None, True)))
    with compiling_for(rng.choice([*MACHINES][:-1])), fenced_memory(at_end=rng.random() < 0.7):
        for more in (0, 3, 8)[: rng.choice((1, 1, 3))]:
            operands = [layout(make, shape) for layout, shape in zip(layouts, shapes(more))]
            operands[1:] = [torch.nn.Parameter(x, False) if is_frozen else x for x in operands[1:]]
            got, expected = compiled(*operands), program(*operands)
            torch.testing.assert_close(got, expected, rtol=tolerance, atol=slack)
            assert [each.stride() for each in got] == [each.stride() for each in expected]


def verdict(options, seed):
    try:
        with warnings.catch_warnings(action="error"):  # Above all, that the compiler has failed.
            check(seed)
    except Exception as error:
        return Verdict(f"seed {seed}: {type(error).__name__}: {error}")
    return Verdict(None)


if __name__ == "__main__":
    sys.exit(check_seeds(verdict, seed_parser(__doc__, count=100).parse_args()))
