"""What all elementwise primitives share: broadcasting, type promotion and a fast path."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.dtypes import (
    NARROW_FLOATS,
    DType,
    Kind,
    cast_number,
    castable,
    computed_in,
)
from stridewise.eager.core.primitive import (
    CACHED_RULES,
    Attrs,
    Batching,
    Primitive,
    arrays_of,
    specs_of,
)
from stridewise.eager.core.spec import (
    OperandSpec,
    Spec,
    common_device,
    common_dtype,
    elementwise_layout,
    make_spec,
)
from stridewise.eager.core.state import CAPTURE, local
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.memory import Array

Plain = tuple[Callable[..., Any], Spec]  # What to call with the arrays, and the result's spec.
Kinds = frozenset[Kind]
ANY_KIND: Kinds = frozenset(Kind)
NUMERIC: Kinds = ANY_KIND - {Kind.BOOL}
REAL: Kinds = ANY_KIND - {Kind.COMPLEX}
REAL_NUMERIC: Kinds = REAL & NUMERIC
INTEGRAL: Kinds = frozenset({Kind.BOOL, Kind.INTEGER})
FLOATING: Kinds = frozenset({Kind.FLOAT})


class Promotion(enum.Enum):
    """How the result's dtype follows from the operands' common dtype."""

    SAME = enum.auto()
    TO_FLOAT = enum.auto()  # Integers are converted to the default float first.
    TO_BOOL = enum.auto()
    TO_REAL = enum.auto()  # Complex operands give a real result.


class Ufunc:
    """A kernel that is one function of the array library. Such a kernel can work in place."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, xp: Any, *arrays: Array, **options: Any) -> Array:
        return getattr(xp, self.name)(*arrays, **options)


class Elementwise(Primitive):
    """A primitive whose kernel gets broadcastable arrays of one dtype, never a half type.

    accepts: the kinds of dtype that it can be computed in.
    conditions: how many leading operands are boolean and take no part in promotion.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        promotion: Promotion = Promotion.SAME,
        accepts: Collection[Kind] = ANY_KIND,
        conditions: int = 0,
        batching: Batching = "elementwise",
        **parts: Any,
    ) -> None:
        super().__init__(name, schema, rule=self._rule, batching=batching, **parts)
        self.promotion, self.accepts, self.conditions = promotion, accepts, conditions
        self._promoted: dict[tuple[Any, ...], DType] = {}
        self._ufunc: Any = getattr(np, self.kernel.name) if type(self.kernel) is Ufunc else None
        self._ready: dict[tuple[Any, ...], Plain | None] = {}  # What `_plain_call` has said.

    def promoted(self, specs: Sequence[OperandSpec]) -> DType:
        """The dtype that the operands are converted to."""
        key = (dtypes._default, *specs)
        dtype = self._promoted.get(key)
        if dtype is None:
            dtype = common_dtype(specs[self.conditions :])
            if self.promotion is Promotion.TO_FLOAT and dtype.kind < Kind.FLOAT:
                dtype = dtypes.get_default_dtype()
            if len(self._promoted) >= CACHED_RULES:
                self._promoted.clear()
                self._ready.clear()
            self._promoted[key] = dtype
        return dtype

    def number_dtype(self, promoted: DType) -> DType:
        """What a Python number is rounded to: a half type only where it is compared with one."""
        return promoted if self.promotion is Promotion.TO_BOOL else computed_in(promoted)

    def positions_to_check(self, specs: Sequence[OperandSpec]) -> range:
        """Only integers can fail: floats have infinities and NaN."""
        is_integer = self.promoted(specs).kind is Kind.INTEGER
        return super().positions_to_check(specs) if is_integer else range(0)

    def compute(
        self, xp: Any, specs: Sequence[OperandSpec], arrays: Sequence[Array], attrs: Attrs
    ) -> Array:
        promoted = self.promoted(specs)
        prepared = list(arrays)
        for position in range(self.conditions, len(arrays)):
            value = arrays[position]
            if type(specs[position]) is not Spec:
                value = cast_number(value, self.number_dtype(promoted))
            elif value.dtype is not promoted.numpy:
                value = castable(value, promoted).astype(promoted.numpy)
            prepared[position] = value.astype("float32") if promoted in NARROW_FLOATS else value
        return self.kernel(xp, *prepared, **attrs)

    def update_kernel(self, specs: Sequence[OperandSpec]) -> Callable[..., Any] | None:
        if self._plain_call(tuple(specs)):
            return lambda xp, target, *rest: self._ufunc(target, *rest, out=target)
        if not (isinstance(self.kernel, Ufunc) and self._needs_no_conversion(specs)):
            return None
        dtype = self.promoted(specs)

        def update(xp: Any, target: Array, *rest: Array) -> None:
            others = [x if hasattr(x, "dtype") else cast_number(x, dtype) for x in rest]
            self.kernel(xp, target, *others, out=target)

        return update

    def binary_function(self) -> Callable[[Any, Any], Tensor]:
        """This primitive as a function of two operands, with a short way for plain CPU tensors.

        Small operations are all overhead, and most of a program's operations are binary.
        """
        ready = self._ready

        def call(a: Any, b: Any) -> Tensor:
            state = local.state
            if type(a) is Tensor and not (state.included | a._storage.keys) & state.allowed:
                if type(b) is Tensor:
                    if not b._storage.keys & state.allowed and (
                        plain := ready.get((a._spec, b._spec))
                    ):
                        result = state.quietly(plain[0], a._raw_array(), b._raw_array())
                        return own(np.asarray(result), plain[1])
                elif plain := ready.get((a._spec, type(b))):
                    return own(np.asarray(state.quietly(plain[0], a._raw_array(), b)), plain[1])
            elif state.recorder is not None and type(a) is Tensor:
                keys = state.included | a._storage.keys
                keys |= b._storage.keys if isinstance(b, Tensor) else 0
                if keys & state.allowed == CAPTURE:
                    recorded: Tensor = state.recorder.record(self, (a, b), {})
                    return recorded
            return self(a, b)

        return call

    def execute(self, operands: Sequence[Any], attrs: Attrs) -> Tensor:
        if self._ufunc and (plain := self._plain_call(tuple(specs_of(operands)))):
            return own(np.asarray(local.state.quietly(plain[0], *arrays_of(operands))), plain[1])
        result: Tensor = super().execute(operands, attrs)
        return result

    def _plain_call(self, specs: tuple[OperandSpec, ...]) -> Plain | None:
        """None unless what NumPy makes of the operands as they are is surely right."""
        try:
            return self._ready[specs]
        except KeyError:
            pass
        result, is_large = self.plan(specs, {})
        tensors = [spec for spec in specs if isinstance(spec, Spec)]
        is_plain = (
            isinstance(self._ufunc, np.ufunc)
            and self._needs_no_conversion(specs)
            and result.is_contiguous
            and result.device is CPU
            and not is_large
            and result.numel < 1 << 28  # The long way reports a failed allocation properly.
            and not self.positions_to_check(specs)
            and tensors
            # NumPy refuses to wrap an integer that does not fit.
            and (len(tensors) == len(specs) or self.promoted(specs).is_floating_point)
        )
        if not is_plain:
            return self._ready.setdefault(specs, None)
        is_in_order = all(spec.is_contiguous for spec in tensors)
        ufunc = self._ufunc if is_in_order else functools.partial(self._ufunc, order="C")
        return self._ready.setdefault(specs, (ufunc, result))

    def _needs_no_conversion(self, specs: Sequence[OperandSpec]) -> bool:
        dtype = self.promoted(specs)
        tensors = [spec for spec in specs if isinstance(spec, Spec)]
        return dtype not in NARROW_FLOATS and all(spec.dtype is dtype for spec in tensors)

    def _rule(self, *specs: OperandSpec, **attrs: Any) -> Spec:
        shape, strides = elementwise_layout(specs)
        dtype = self.promoted(specs)
        if dtype.kind not in self.accepts:
            raise NotImplementedError(f"{self.name} is not implemented for {dtype.name} tensors")
        if self.promotion is Promotion.TO_BOOL:
            dtype = dtypes.bool_
        elif self.promotion is Promotion.TO_REAL:
            dtype = dtype.to_real()
        return make_spec(shape, dtype, common_device(specs), strides)
