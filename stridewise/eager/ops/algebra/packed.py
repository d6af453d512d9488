"""Matrices that are packed for products, and the products of those that are quantized.

A matrix is cut into *panels* of 16 rows. A panel lists, for each step along the rows, a *word* of
each: one float, two bfloat16, four 8-bit codes or eight 4-bit ones. So a vector that is loaded from
a panel serves 16 outputs, and its lanes are what the processor's dot-product instructions take.

A quantized element is `code * scale`, with a bfloat16 scale for each *group* of neighbours in a
row. Codes are stored with half their range added. A word of 4-bit codes has its first four in the
low halves of its bytes. Checkpoints hold this layout, so it must not change.
"""

from __future__ import annotations

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, namespaced
from stridewise.eager.core.layout import Shape
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.algebra.products import MATMUL
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.neural.convolution import CONVOLUTION, Geometry
from stridewise.eager.ops.reduction.reductions import without_halves
from stridewise.eager.ops.shared.promotion import upcast

PANEL = 16
WORD_BYTES = 4
GROUPS = range(1, 1 << 16)  # The products of a longer one could overflow int32.
BLOCK_ELEMENTS = 1 << 18  # So many are unpacked at a time in eager mode.
LEAST_RANGE = 1e-30  # Of a group of activations, so that its reciprocal is finite.
EXACT_DEPTH = 1024  # So many products of int8 add up exactly in float32.


def pack(codes: Tensor, scales: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The words and the panels of scales, of signed codes `[N, K]` and scales `[N, K / group]`."""
    unsigned = (codes.to(dtypes.int16) + (1 << bits - 1)).to(dtypes.uint8)
    unsigned = unsigned.unflatten(1, (-1, 8 // bits, WORD_BYTES))
    words = unsigned[:, :, 0] if bits == 8 else unsigned[:, :, 0] | unsigned[:, :, 1] << 4
    return _in_panels(words), _in_panels(scales.to(dtypes.bfloat16))


def _in_panels(x: Tensor) -> Tensor:
    padded = constant_pad_nd(x, [0] * (2 * x.ndim - 1) + [-x.shape[0] % PANEL])
    return padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def unpack_array(xp: Any, words: Any, scales: Any = None, *, rows: int, per_word: int) -> Any:
    """Words are `[panels, steps, 16, elements]`, and scales `[panels, groups, 16]`."""
    values = words.swapaxes(1, 2)
    if scales is not None:
        codes = xp.concatenate([values & 15, values >> 4], -1) if per_word == 8 else values
        values = codes.astype("float32", order="C").reshape(len(words), PANEL, scales.shape[1], -1)
        values -= 8 if per_word == 8 else 128
        values *= without_halves(scales).swapaxes(1, 2)[..., None]
    return values.reshape(len(words) * PANEL, -1)[:rows]


def _unpack_rule(words: Spec, scales: Spec, *, rows: int, per_word: int) -> Spec:
    panels = -(-rows // PANEL)
    if not (
        (words.dtype, scales.dtype) == (dtypes.uint8, dtypes.bfloat16)
        and (words.ndim, scales.ndim) == (4, 3)
        and (words.shape[0], *words.shape[2:]) == (panels, PANEL, WORD_BYTES)
        and (scales.shape[0], scales.shape[2]) == (panels, PANEL)
        and words.numel
        and scales.numel
        and words.shape[1] % scales.shape[1] == 0
        and words.shape[1] // scales.shape[1] * per_word < GROUPS.stop
    ):
        given = " and ".join(f"{x.dtype.name}{list(x.shape)}" for x in (words, scales))
        raise RuntimeError(f"{given} are not the codes and scales of a matrix of {rows} rows")
    shape = rows, words.shape[1] * per_word
    return make_spec(shape, dtypes.float32, common_device([words, scales]))


UNPACK = Primitive(
    "unpack",
    "words, scales",
    rule=_unpack_rule,
    kernel=unpack_array,
    lowers_to="unpack",
    batching="loop",
)


@namespaced
def unpacked(words: Tensor, scales: Tensor, rows: int, bits: int) -> Tensor:
    """The float32 matrix. Compiled code never stores it, but reads the codes where it is used."""
    return UNPACK(words, scales, rows=rows, per_word=32 // bits)


def _product_rule(x: Spec, words: Spec, scales: Spec, **packing: int) -> Spec:
    rows, depth = _unpack_rule(words, scales, **packing).shape
    if x.shape[1] != depth or x.dtype is not dtypes.float32:
        given = f"{x.dtype.name}{list(x.shape)}"
        raise RuntimeError(f"{given} cannot be multiplied by a quantized {depth}x{rows} matrix")
    return make_spec((x.shape[0], rows), x.dtype, common_device([x, words, scales]))


def _product_by_blocks(xp: Any, x: Any, words: Any, scales: Any, rows: int, per_word: int) -> Any:
    result = xp.empty((len(x), rows), x.dtype)
    step = max(BLOCK_ELEMENTS // (x.shape[1] * PANEL), len(x) // PANEL, 1)
    for first in range(0, len(words), step):
        part, panels = result[:, first * PANEL : (first + step) * PANEL], slice(first, first + step)
        block = unpack_array(
            xp, words[panels], scales[panels], rows=part.shape[1], per_word=per_word
        )
        part[...] = x @ block.T
    return result


PACKED_PRODUCT = Primitive(
    "packed_product",
    "x, words, scales",
    rule=_product_rule,
    kernel=_product_by_blocks,
    derivatives={
        "x": lambda grad, words, scales, rows, per_word: MATMUL(
            grad, UNPACK(words, scales, rows=rows, per_word=per_word)
        )
    },
    decomposition=lambda x, *packed, **packing: MATMUL(x, UNPACK(*packed, **packing).t()),
)


@namespaced
def packed_linear(x: Tensor, words: Tensor, scales: Tensor, rows: int, bits: int) -> Tensor:
    """`x @ unpacked(...).T` in float32, with no float copy of the matrix in eager mode either."""
    matrix = upcast(x).flatten(0, -2) if x.ndim > 1 else upcast(x).unsqueeze(0)
    product = PACKED_PRODUCT(matrix, words, scales, rows=rows, per_word=32 // bits)
    return product.view(*x.shape[:-1], rows)


@namespaced
def packed_rows(ids: Tensor, words: Tensor, scales: Tensor, bits: int) -> Tensor:
    """`unpacked(...)[ids]`, unpacking no other row. The caller has checked the indices."""
    panel, lane = ids >> 4, ids & PANEL - 1
    codes, factors = words.transpose(1, 2)[panel, lane], scales.transpose(1, 2)[panel, lane]
    codes = stack([codes & 15, codes >> 4], -2) if bits == 4 else codes
    groups = codes.flatten(ids.ndim).unflatten(-1, (scales.shape[1], -1))
    return ((groups.float() - (1 << bits - 1)) * factors.float().unsqueeze(-1)).flatten(-2)


def dequantize_array(xp: Any, codes: Any, scales: Any, sums: Any, *, group: int, least: int) -> Any:
    return codes * xp.repeat(scales, group, -1)


# `sums` has each group's codes added up, and negated. Products need that to undo the offset of the
# other factor's codes. No code is below `least`.
DEQUANTIZE = Primitive(
    "dequantize_groups",
    "codes, scales, sums",
    rule=lambda codes, scales, sums, **_: make_spec(codes.shape, dtypes.float32, codes.device),
    kernel=dequantize_array,
    lowers_to="dequantize",
    batching="leading",
)


@namespaced
def rounded_to_int8(x: Tensor, group: int) -> Tensor:
    """`x` in float32, with 255 levels for each group of its last dimension.

    Compiled products of it and a packed matrix of the same group use integer instructions. The
    gradient passes straight through.
    """
    return _rounded(x, group, ())


def _rounded(x: Tensor, group: int, margins: Shape) -> Tensor:
    """With so many zeros around the dimensions before the last."""
    exact = upcast(x)
    groups = exact.detach().unflatten(-1, (x.shape[-1] // group, group))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_RANGE)
    # A group that is not finite has the scale to show for it, and any codes.
    codes = (groups * (127 / largest)).round().to(dtypes.int32)
    scales, sums = largest.squeeze(-1) * (1 / 127), -codes.sum(-1, dtype=dtypes.int32)
    parts = [_framed(each, margins) for each in (codes.to(dtypes.int8).flatten(-2), scales, sums)]
    rounded = DEQUANTIZE(*parts, group=group, least=-127)
    return rounded + _framed(exact - exact.detach(), margins) if is_tracked(exact) else rounded


def _framed(x: Tensor, margins: Shape) -> Tensor:
    if not any(margins):
        return x
    sizes = x.shape[1:-1]
    whole = x.new_zeros((x.shape[0], *[n + 2 * m for n, m in zip(sizes, margins)], x.shape[-1]))
    inside = whole
    for dim, (size, margin) in enumerate(zip(sizes, margins), 1):
        inside = inside.narrow(dim, margin, size)
    inside.copy_(x)
    return whole


@namespaced
def packed_convolution(
    x: Tensor,
    matrix: Tensor,
    taps: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    group: int | None = None,
) -> Tensor:
    """Convolve a batch with an `unpacked` matrix, whose rows run over taps and then channels.

    With a group, which must divide the channels, each pixel is `rounded_to_int8` first.
    """
    filters = matrix.unflatten(1, (*taps, -1)).movedim(-1, 1)
    if group is None:
        return CONVOLUTION(upcast(x), filters, geometry=Geometry(stride, padding, dilation, groups))
    pixels = _rounded(x.movedim(1, -1), group, padding)
    unpadded = Geometry(stride, (0,) * len(taps), dilation, groups)
    return CONVOLUTION(pixels.movedim(-1, 1), filters, geometry=unpadded)


def _integer_product_rule(a: Spec, b: Spec) -> Spec:
    for spec in (a, b):
        if spec.ndim != 2 or spec.dtype is not dtypes.int8:
            given = f"{spec.dtype.name}{list(spec.shape)}"
            raise RuntimeError(f"_int_mm() needs int8 matrices, but got {given}")
    return make_spec(MATMUL.infer((a, b), {}).shape, dtypes.int32, a.device)


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Quantized products with scales of one, each short enough to be exact."""
    total = a.new_zeros((a.shape[0], b.shape[1]), dtype=dtypes.int32)
    for start in range(0, a.shape[1], EXACT_DEPTH):
        parts = [each[:, start : start + EXACT_DEPTH] for each in (a, b.t())]
        left, right = (constant_pad_nd(x, [0, -x.shape[1] % WORD_BYTES]) for x in parts)
        ones = [x.new_ones((x.shape[0], 1), dtype=dtypes.float32) for x in (left, right)]
        sums = -left.sum(1, keepdim=True, dtype=dtypes.int32)
        rows = DEQUANTIZE(left, ones[0], sums, group=int(left.shape[1]), least=-128)
        total = total + packed_linear(rows, *pack(right, ones[1], 8), b.shape[1], 8).int()
    return total


INTEGER_PRODUCT = Primitive(
    "integer_product",
    "a, b",
    rule=_integer_product_rule,
    kernel=lambda xp, a, b: xp.matmul(a.astype("float64"), b.astype("float64")).astype("int64"),
    decomposition=_integer_product,
    batching="loop",
)


@function
def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two int8 matrices, added up exactly in int32."""
    return INTEGER_PRODUCT(input, mat2)
