"""Every operation of the graph IR, with all that a pass may ask about it.

A node names its operation, and `node.operation` is the record here. A new elementwise instruction
needs a record, a primitive that `lowers_to` it, and its code in each back end.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, Number

BOOLS = (dtypes.bool_,)
INTEGERS = (*dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED)
FLOATS = (dtypes.float32, dtypes.float64)
COMPUTED = BOOLS + INTEGERS + FLOATS
STORED = (*COMPUTED, *dtypes.HALVES, *dtypes.FLOAT8)  # Narrow floats are only moved and converted.


class Kind(enum.Enum):
    """How the elements of a result follow from those of the inputs."""

    SOURCE = enum.auto()  # There are no inputs.
    ELEMENTWISE = enum.auto()  # From those at the same position, in inputs of one shape.
    READ = enum.auto()  # They are the first input's, from other positions.
    WRITE = enum.auto()  # They are the first input's, with some replaced by the second's.
    REDUCTION = enum.auto()  # Each combines all those along `dims`, which are kept with size 1.
    SCAN = enum.auto()  # Each combines those along `dim` up to its own position, in order.
    PRODUCT = enum.auto()  # As a sum's do, from the products of two inputs that broadcast.
    SEGMENTED = enum.auto()  # Each row combines a run of its inputs' rows, whose bounds are data.
    DECODE = enum.auto()  # Row-major inputs hold them in a packed form, which products can read.
    OPAQUE = enum.auto()  # Only an eager kernel knows.


class Attribute(enum.Enum):
    """The type of an attribute. Indices are over the axes of `Node.viewed`."""

    NUMBER = enum.auto()  # A bool, an int or a float; None for undefined contents.
    FLAG = enum.auto()
    INTEGER = enum.auto()
    DIMS = enum.auto()  # A tuple of dimensions.
    SIZE = enum.auto()  # An integer, or a polynomial of symbols.
    SIZES = enum.auto()  # A tuple of those.
    INDEX = enum.auto()  # A polynomial of symbols and axes.
    MAP = enum.auto()  # An index for each dimension of the first input.
    KERNEL = enum.auto()  # An `EagerKernel`.


class Accuracy(enum.Enum):
    """How far two right results of an elementwise instruction can be apart."""

    EXACT = enum.auto()
    SIGN = enum.auto()  # Exact, but it reads its last operand's sign, and NaN has none.
    THRESHOLD = enum.auto()  # Exact, but either answer will do where the operands are close.
    ROUNDED = enum.auto()  # Correctly rounded.
    FUSABLE = enum.auto()  # Rounded, unless it is the first half of a fused multiply-add.
    CLOSE = enum.auto()  # Within a few units in the last place.
    ERRATIC = enum.auto()  # Close, but between two operands that are far apart it can do anything.
    MODULAR = enum.auto()  # Erratic, with its second operand as the period.


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """What all nodes of one name have in common."""

    name: str
    kind: Kind
    arity: int
    attrs: Mapping[str, Attribute] = dataclasses.field(default_factory=dict)
    is_variadic: bool = False  # It can have more inputs than `arity`.
    cost: int = 0  # Roughly the instructions for one element, where it is inlined into a loop.

    # The dtype rule. Operands are the inputs that are neither conditions nor indices.
    takes: tuple[DType, ...] = STORED  # Its operands all have one of these, and the same one.
    gives: DType | None = None  # The result's dtype, if it is not that of the operands.
    gives_any: bool = False  # Each node states its own.
    conditions: int = 0  # How many leading inputs are boolean, and choose among the others.
    indices_from: int | None = None  # The inputs from here on are int64 positions.

    is_pure: bool = True  # Equal nodes have equal values, so CSE may keep one for all.
    is_view: bool = False  # It computes nothing, and only says where to look in its input.
    forwards: bool = False  # Its elements are those of its one input, if perhaps in another dtype.
    is_borrowed: bool = False  # Its memory is another's, so it cannot be written or returned.
    is_in_memory: bool = False  # It cannot be inlined into its users, so it always has a buffer.
    is_in_place: bool = False  # That buffer is its first input's, which is gone afterwards.
    looks_up: bool = False  # It reads rows of its first input at random, so that is in memory.
    is_random: bool = False
    is_in_panels: bool = False  # A decoder of a matrix that is packed for products.
    combiner: str = ""  # The instruction with which a reduction or a scan joins two values.
    reduction: str = ""  # How a scatter that accumulates combines the values for one element.
    of_segments: str = ""  # The reduction that a segmented one applies to each segment.
    neutral: float = 0  # What changes nothing when it is joined, if the dtype reaches so far.
    accuracy: Accuracy = Accuracy.EXACT

    @property
    def is_computed(self) -> bool:
        """Whether each element is worked out anew where it is used, rather than passed on."""
        return not (self.is_in_memory or self.is_view or self.kind is Kind.WRITE)

    def identity(self, dtype: DType) -> Number:
        """The value that a reduction or a scan starts from."""
        if dtype.is_floating_point or math.isfinite(self.neutral):
            return self.neutral
        if dtype is dtypes.bool_:
            return self.neutral > 0
        return dtypes.iinfo(dtype).max if self.neutral > 0 else dtypes.iinfo(dtype).min


OPERATIONS: dict[str, Operation] = {}


def _define(names: str, kind: Kind, arity: int, **properties: Any) -> None:
    OPERATIONS.update({name: Operation(name, kind, arity, **properties) for name in names.split()})


def _instruction(
    names: str, arity: int, takes: tuple[DType, ...], cost: int, error: Accuracy, **more: Any
) -> None:
    _define(names, Kind.ELEMENTWISE, arity, takes=takes, cost=cost, accuracy=error, **more)


def _reduction(name: str, combiner: str, neutral: float) -> None:
    _define(name, Kind.REDUCTION, 1, takes=COMPUTED, combiner=combiner, neutral=neutral, **_REDUCES)


def _scan(name: str, combiner: str, neutral: float) -> None:
    _define(name, Kind.SCAN, 1, takes=COMPUTED, combiner=combiner, neutral=neutral, **_SCANS)


def _scatter(name: str, reduction: str) -> None:
    indexed: dict[str, Any] = {"attrs": _SCATTERED, "is_variadic": True, "indices_from": 2}
    _define(name, Kind.WRITE, 3, reduction=reduction, **indexed, **_IN_PLACE)


def _segmented(
    name: str, reduction: str, factors: int, takes: tuple[DType, ...], **attrs: Attribute
) -> None:
    parts: dict[str, Any] = {"attrs": {"dims": Attribute.DIMS, **attrs}, "indices_from": factors}
    parts["is_variadic"] = factors == 2
    _define(
        name,
        Kind.SEGMENTED,
        factors + 1,
        takes=takes,
        of_segments=reduction,
        is_in_memory=True,
        **parts,
    )


_STRIDED = {"strides": Attribute.SIZES, "offset": Attribute.SIZE}
_MAPPED = {"map": Attribute.MAP}
_SCATTERED = {**_MAPPED, "viewed": Attribute.SIZES, "accumulate": Attribute.FLAG}
_GIVEN: dict[str, Any] = {"gives_any": True, "is_in_memory": True}
_VIEW: dict[str, Any] = {"is_view": True, "forwards": True, "is_borrowed": True}
_IN_PLACE: dict[str, Any] = {"is_in_place": True, "is_in_memory": True}
_REDUCES: dict[str, Any] = {"attrs": {"dims": Attribute.DIMS}, "is_in_memory": True}
_SCANS: dict[str, Any] = {"attrs": {"dim": Attribute.INTEGER}, "is_in_memory": True}

# A tensor that is given with each call.
_define("input", Kind.SOURCE, 0, is_pure=False, is_borrowed=True, **_GIVEN)
# One number everywhere.
_define("constant", Kind.SOURCE, 0, attrs={"value": Attribute.NUMBER}, gives_any=True)
# An integer that is computed from each element's position.
_define("iota", Kind.SOURCE, 0, attrs={"index": Attribute.INDEX}, gives=dtypes.int64, cost=1)

# `as_strided x` is a view as the runtime describes it. It becomes a `view`, with an index map.
_define("as_strided", Kind.READ, 1, attrs=_STRIDED, **_VIEW)
_define("view", Kind.READ, 1, attrs=_MAPPED, **_VIEW)
# `gather x, i...` is `x[i...]`.
_define("gather", Kind.READ, 2, is_variadic=True, indices_from=1, cost=1)

# `take x, i` is a gather for sparse tensors. No one has to check its index, which is clamped.
_define("take", Kind.READ, 2, indices_from=1, cost=1, looks_up=True)
# `write x, v` is `x` with a view of it replaced by `v`. It becomes an `update`, with an index map,
# and that may become a `store`.
_define("write", Kind.WRITE, 2, attrs=_STRIDED)
_define("update", Kind.WRITE, 2, attrs=_MAPPED, cost=1)
_define("store", Kind.WRITE, 2, attrs=_MAPPED, **_IN_PLACE)
# `scatter x, v, i...` is `x` after `view(x)[i...] = v`, or after `+=`.
_scatter("scatter", "sum")
_scatter("scatter_prod", "prod")
_scatter("scatter_amax", "amax")
_scatter("scatter_amin", "amin")

_reduction("sum", "add", 0)
_reduction("prod", "mul", 1)
_reduction("amax", "maximum", -math.inf)
_reduction("amin", "minimum", math.inf)
# `dot a, b` is `sum(a * b)`: a GEMM, or a convolution.
_define("dot", Kind.PRODUCT, 2, takes=FLOATS, combiner="add", **_REDUCES)

_scan("cumsum", "add", -0.0)
_scan("cumprod", "mul", 1)
_scan("cummax", "maximum", -math.inf)
_scan("cummin", "minimum", math.inf)
# `recurrence a, b` is `s[0] = b[0]`, and then `s[i] = a[i] * s[i - 1] + b[i]`.
_define("recurrence", Kind.SCAN, 2, takes=FLOATS, combiner="add", neutral=-0.0, **_SCANS)

# `segment_sum x, starts` sums `x[starts[i] : starts[i + 1]]` for each `i`, and along any `dims`.
_segmented("segment_sum", "sum", 1, COMPUTED)
_segmented("segment_amax", "amax", 1, COMPUTED)
_segmented("segment_amin", "amin", 1, COMPUTED)
# `segment_dot a, b, starts` is that of `a * b`, which broadcast: a sparse matrix product. If it
# `checks`, its kernel raises for starts and indices that are out of bounds. If `b` is a `take`, a
# fourth input may promise `runs[i]` rows from `i` on, each with the indices of the last, plus one.
_segmented("segment_dot", "sum", 2, INTEGERS + FLOATS, checks=Attribute.FLAG)
# `unpack words, scales` is a matrix in panels: see `eager.ops.algebra.packed`. With a `group` of 0
# it is not quantized. With a `tile` it is 3x3 filters, and the second input has them transformed.
_PANELS = dict.fromkeys(("per_word", "group", "tile"), Attribute.INTEGER)
_define(
    "unpack", Kind.DECODE, 1, attrs=_PANELS, is_variadic=True, is_in_panels=True, gives_any=True
)
# `dequantize codes, scales, sums` has a scale for each `group` along its last dimension.
_GROUPS = dict.fromkeys(("group", "least"), Attribute.INTEGER)
_define("dequantize", Kind.DECODE, 3, attrs=_GROUPS, gives=dtypes.float32)

# `call a...` runs an eager kernel. That may be a user's, and need not give the same result twice.
_CALLS = {"kernel": Attribute.KERNEL}
_define("call", Kind.OPAQUE, 0, attrs=_CALLS, is_variadic=True, is_pure=False, **_GIVEN)
# `result c` is one of a call's results.
_define("result", Kind.OPAQUE, 1, attrs={"position": Attribute.INTEGER}, **_GIVEN)

# Names, arity, dtypes, cost and accuracy. Exported programs store these names, so none may change.
_instruction("convert", 1, STORED, 0, Accuracy.EXACT, gives_any=True, forwards=True)
_instruction("where", 3, COMPUTED, 1, Accuracy.EXACT, conditions=1)
_instruction("eq ne lt le gt ge", 2, COMPUTED, 1, Accuracy.THRESHOLD, gives=dtypes.bool_)
_instruction("signbit", 1, COMPUTED, 1, Accuracy.SIGN, gives=dtypes.bool_)
_instruction("copysign", 2, FLOATS, 1, Accuracy.SIGN)
_instruction("neg abs floor ceil trunc round", 1, COMPUTED, 1, Accuracy.EXACT)
_instruction("maximum minimum", 2, COMPUTED, 1, Accuracy.EXACT)
_instruction("add sub", 2, COMPUTED, 1, Accuracy.ROUNDED)
_instruction("mul", 2, COMPUTED, 1, Accuracy.FUSABLE)
_instruction("div", 2, FLOATS, 8, Accuracy.ROUNDED)
_instruction("sqrt", 1, FLOATS, 8, Accuracy.ROUNDED)
_instruction("floor_divide trunc_divide", 2, INTEGERS + FLOATS, 30, Accuracy.CLOSE)
_instruction("remainder fmod", 2, INTEGERS + FLOATS, 30, Accuracy.MODULAR)
_instruction("pow", 2, COMPUTED, 30, Accuracy.CLOSE)
_instruction("bitwise_not", 1, BOOLS + INTEGERS, 1, Accuracy.EXACT)
_instruction("bitwise_and bitwise_or bitwise_xor", 2, BOOLS + INTEGERS, 1, Accuracy.EXACT)
_instruction("bitwise_left_shift bitwise_right_shift", 2, INTEGERS, 2, Accuracy.EXACT)
_instruction("exp exp2 expm1 log log2 log1p tanh erf", 1, FLOATS, 16, Accuracy.CLOSE)
_instruction("log10 asin acos atan sinh cosh asinh acosh atanh", 1, FLOATS, 30, Accuracy.CLOSE)
_instruction("sin cos tan", 1, FLOATS, 30, Accuracy.ERRATIC)
_instruction("atan2 hypot", 2, FLOATS, 30, Accuracy.CLOSE)
_instruction("erfc", 1, FLOATS, 200, Accuracy.CLOSE)
_instruction("lgamma", 1, FLOATS, 200, Accuracy.ERRATIC)
_instruction("nextafter", 2, FLOATS, 200, Accuracy.EXACT)
# `philox seed, position` is the word at that position of the seed's stream.
_instruction("philox", 2, (dtypes.int64,), 200, Accuracy.EXACT, is_random=True)


def of_kind(kind: Kind) -> dict[str, Operation]:
    return {name: each for name, each in OPERATIONS.items() if each.kind is kind}


INSTRUCTIONS = of_kind(Kind.ELEMENTWISE)
DECODERS = of_kind(Kind.DECODE)
SCANS = of_kind(Kind.SCAN)
SCATTERS = {name: each for name, each in OPERATIONS.items() if each.reduction}
