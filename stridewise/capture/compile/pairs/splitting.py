"""A step with complex operands or results, as steps on reals. Its nodes hold pairs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.capture.compile.fourier import TRANSFORMS
from stridewise.capture.compile.pairs.formulas import FORMULAS, Complex
from stridewise.capture.compile.strided import interleaved, planes_of, split, written
from stridewise.capture.replay.steps import Step
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.spec import Spec, is_complex
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.aliasing.complex_numbers import COMPLEX, _view_as_complex, view_as_real
from stridewise.eager.ops.copying.joins import cat, stack
from stridewise.eager.ops.creation.factories import EMPTY
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node
from stridewise.passes.graph.reductions import TINY

# Adds the steps that a function of tensors takes, given nodes for them.
Trace = Callable[[Callable[..., Any], Sequence[Node]], list[Node]]
Operand = Complex | Tensor

LINEAR = {"sum", "flip", "roll", "cat", "constant_pad", "index"}  # Each plane goes by itself.
# Their decompositions hold for complex numbers too.
DECOMPOSED = {"reciprocal", "rsqrt", "sigmoid", "isnan", "isinf", "isfinite", "eye", "spaced"}
OTHERS = {"complex", "copy", "full", "empty", "write", "index_put", "matmul"}
SPLIT = {*FORMULAS, *LINEAR, *DECOMPOSED, *OTHERS}  # Any other primitive is called.


class Splitter:
    """Translates one step, whose primitive is among `SPLIT`, or is a generated transform."""

    def __init__(self, graph: Graph, trace: Trace, step: Step, operands: list[Node]) -> None:
        assert step.primitive is not None
        self.graph, self.trace, self.step, self.primitive = graph, trace, step, step.primitive
        self.operands, self.are_complex = operands, list(map(is_complex, step.specs))
        self.spec = step.results[0].spec

    def result(self) -> Node:
        primitive, attrs = self.primitive, self.step.attrs
        if primitive.name == "index_put":  # A pair is as any other dimension behind the indices.
            return self.trace(functools.partial(primitive, **attrs), self.operands)[0]
        if primitive.name == "matmul":
            return self._on_tensors(_product, self.operands)
        if primitive.name in DECOMPOSED:
            assert primitive.decomposition is not None
            # Interleaved anew, they show their planes to the steps inside.
            pairs = [
                interleaved(self.graph, split(self.graph, x), x.order[:-1]) for x in self.operands
            ]
            return self._on_tensors(functools.partial(primitive.decomposition, **attrs), pairs)
        planes = self._on_planes(self._formula, self.operands, self.are_complex, self.spec)
        if not self.spec.dtype.is_complex:
            return planes[0]
        order = index_maps.order_of(self.spec.shape, self.spec.strides)
        return interleaved(self.graph, planes, order)

    def write(self, memory: Node, view: Spec, strides: Sequence[int], offset: int) -> Node:
        """The target's memory afterwards. The strides and the offset count reals."""
        graph, source = self.graph, self.operands[1]
        is_alike = all(self.are_complex) and source.shape[:-1] == view.shape
        if is_alike and not (planes_of(source) or planes_of(memory)):
            return written(graph, memory, graph.convert(source, memory.dtype), strides, offset)
        convert = functools.partial(_converted, dtype=view.dtype)
        for part, plane in enumerate(
            self._on_planes(convert, [source], self.are_complex[1:], view)
        ):
            memory = written(graph, memory, plane, strides[: view.ndim], offset + part)
        return memory

    def _formula(self, *operands: Any) -> Operand:
        primitive, dtype = self.primitive, self.spec.dtype
        if isinstance(primitive, Elementwise):
            assert self.step.promoted is not None
            first = primitive.conditions
            promoted = [_converted(each, self.step.promoted) for each in operands[first:]]
            return FORMULAS[primitive.name](*operands[:first], *promoted)
        if primitive.name in LINEAR:
            planes = zip(*[_parts(x) if isinstance(x, Complex) else (x, x) for x in operands])
            return Complex(*[primitive(*plane, **self.step.attrs) for plane in planes])
        if primitive.name in TRANSFORMS:
            return TRANSFORMS[primitive.name](*operands, **self.step.attrs)
        if primitive is EMPTY:
            return Complex(*[EMPTY(like=self.spec.new(dtype=dtype.to_real()))] * 2)
        return Complex(*operands) if primitive.name == "complex" else _converted(operands[0], dtype)

    def _on_planes(
        self,
        formula: Callable[..., Operand],
        operands: Sequence[Node],
        are_complex: Sequence[bool],
        result: Spec,
    ) -> list[Node]:
        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            rest = iter(tensors)
            given = [Complex(next(rest), next(rest)) if x else next(rest) for x in are_complex]
            return tuple([part.expand(result.shape) for part in _parts(formula(*given))])

        planes = [split(self.graph, x) if both else [x] for x, both in zip(operands, are_complex)]
        return self.trace(function, [node for each in planes for node in each])

    def _on_tensors(self, function: Callable[..., Tensor], pairs: Sequence[Node]) -> Node:
        def on_pairs(*tensors: Tensor) -> Tensor:
            result = function(*map(_as_complex, tensors))
            return view_as_real(result) if result.dtype.is_complex else result

        return self.trace(on_pairs, pairs)[0]


def _as_complex(pairs: Tensor) -> Tensor:
    return _view_as_complex(pairs if pairs.stride(-1) == 1 else pairs.contiguous())


def _parts(value: Operand) -> tuple[Tensor, ...]:
    return (value.real, value.imag) if isinstance(value, Complex) else (value,)


def _converted(value: Operand, dtype: DType) -> Operand:
    if not dtype.is_complex:
        assert isinstance(value, Complex)
        return ~value.is_zero() if dtype is dtypes.bool_ else value.real.to(dtype)
    real, *imag = [part.to(dtype.to_real()) for part in _parts(value)]
    return Complex(real, imag[0] if imag else real.new_zeros(()))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """One real product does the work of four, and reads the larger factor's pairs in place."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if depth <= TINY:  # These are no products at all, but fused sums.
        return COMPLEX(a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real)
    if rows >= columns:
        blocks = stack([view_as_real(b), view_as_real(COMPLEX(-b.imag, b.real))], -3)
        pairs = view_as_real(a).flatten(-2) @ blocks.flatten(-2).flatten(-3, -2)
        return _view_as_complex(pairs.unflatten(-1, (columns, 2)))
    pairs = cat([a.real, a.imag], -2) @ view_as_real(b).flatten(-2)
    top, bottom = pairs[..., :rows, :], pairs[..., rows:, :]
    return COMPLEX(top[..., ::2] - bottom[..., 1::2], top[..., 1::2] + bottom[..., ::2])
