"""Forward mode: each tensor carries a tangent, which the reverse-mode formulas move on.

A primitive's formulas are a linear function of its results' gradients. The transpose of that
function takes the operands' tangents to the results', and reverse mode is how to transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd import formulas
from stridewise.eager.autograd.function import Function, packed_like
from stridewise.eager.capturing.trust import trusted_transform
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import Attrs, Primitive, specs_of
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import released
from stridewise.eager.core.writes import write
from stridewise.eager.custom.operators import CustomOperator
from stridewise.eager.custom.schema import Arguments
from stridewise.func import _calls as calls
from stridewise.func._contexts import LooseContext, context_after
from stridewise.func._levels import Layer, Level, as_tuple, view_of, without_overlap
from stridewise.func._reverse import Tape, require_inexact

Tangents = Sequence[Tensor | None]  # None stands for zeros.


class Dual(Layer):
    """A root and its tangent, which has the same strides, so that a view applies to both."""

    __slots__ = ("tangent",)

    def __init__(self, level: Level, root: Tensor) -> None:
        super().__init__(level, root)
        self.tangent: Tensor | None = None

    def set_tangent(self, values: Tensor | int) -> None:
        """Always a copy: `x + 1` has the tangent of `x`, but a write to one spares the other."""
        spec = self.root._spec
        if isinstance(values, Tensor) and spec.is_dense:
            self.tangent = values.expand(spec.shape)._clone_like(spec)
        else:
            self.tangent = self.root.new_zeros(spec.span).as_strided(spec.shape, spec.strides)
            self.tangent.copy_(values)

    def tangent_of(self, tensor: Tensor) -> Tensor | None:
        if self.tangent is None:
            return None
        spec, size = tensor._spec, tensor.itemsize
        offset = tensor._offset - self.root._offset * self.root.itemsize // size
        if not spec.numel:
            offset = 0
        elif offset < 0 or (offset + spec.span) * size > self.tangent._storage.nbytes():
            raise RuntimeError("jvp: a view reaches outside the primal, where it has no tangent")
        return view_of(self.tangent, spec, offset)

    def is_differentiated(self, by_tape: bool) -> bool:
        has_tangent = self.tangent is not None and self.is_running()
        return has_tangent or super().is_differentiated(by_tape)


class ForwardLevel(Level):
    transform = "jvp"
    layer: type[Dual] = Dual

    def dual(self, primal: Tensor, tangent: Tensor | None) -> Tensor:
        layer = self.layer(self, primal)
        if tangent is not None and primal.dtype.kind >= Kind.FLOAT:
            layer.set_tangent(tangent)
        return layer.tensor()

    def tangent_of(self, value: Any) -> Tensor | None:
        layer: Dual | None = self.layer_of(value)
        return None if layer is None else layer.tangent_of(value)

    def is_concerned(self, value: object) -> bool:
        layer = self.layer_of(value)
        return layer is not None and (layer.tangent is not None or super().is_concerned(value))

    def compute(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        tangents = [*map(self.tangent_of, operands)] if primitive.derivatives else []
        if all(tangent is None for tangent in tangents):
            return super().compute(primitive, operands, attrs)
        push = _scale if _is_diagonal(primitive, operands) else _transpose
        results, moved = push(primitive, [*map(self.lower, operands)], tangents, attrs)
        return packed_like(results, [*map(self.dual, as_tuple(results), moved)])

    def store(self, target: Tensor, source: Any) -> None:
        layer: Dual | None = self.layer_of(target)
        moved = self.tangent_of(source) if target.dtype.kind >= Kind.FLOAT else None
        if layer is None and moved is not None:
            raise self.captured_error()
        super().store(target, source)
        if layer is not None and layer.tangent is None and moved is not None:
            layer.set_tangent(0)
        if (tangent := self.tangent_of(target)) is not None:
            write(tangent, 0 if moved is None else moved)

    def forward(self, function: type[Function], args: Sequence[Any]) -> Any:
        if all(self.tangent_of(arg) is None for arg in args):
            return super().forward(function, args)
        inner = self.lower_tree(list(args))
        returned = function.apply(*inner)
        ctx = context_after(function, inner, returned)
        results = self.push_through(function, ctx, args, inner, as_tuple(returned))
        return packed_like(returned, results)

    def push_through(
        self,
        function: type[Function],
        ctx: LooseContext,
        args: Sequence[Any],
        inner: Sequence[Any],
        outputs: Sequence[Any],
    ) -> list[Any]:
        """Lift the outputs of a call on `inner`, the lowered `args`, with what its `jvp` gives."""
        tangents = [*map(self.tangent_of, args)]
        ctx.saved_tensors = tuple(ctx._for_forward)
        if ctx._materializes_grads:
            tangents = [
                x.new_zeros(x.shape) if tangent is None and _has_tangents(x) else tangent
                for x, tangent in zip(inner, tangents)
            ]
        moved = as_tuple(function.jvp(ctx, *tangents))
        if len(moved) != len(outputs):
            raise RuntimeError(
                f"{function.__name__}.jvp returned {len(moved)} tangents for {len(outputs)} outputs"
            )
        dirty = {id(x): arg for x, arg in zip(inner, args) if any(x is y for y in ctx._dirty)}
        results = []
        for output, tangent in zip(outputs, moved):
            if id(output) in dirty:  # Its tangent has been changed in place too.
                results.append(dirty[id(output)])
            elif isinstance(output, Tensor):
                is_constant = any(output is each for each in ctx._non_differentiable)
                results.append(self.dual(without_overlap(output), None if is_constant else tangent))
            else:
                results.append(output)
        return results

    def operate(self, operator: CustomOperator, arguments: Arguments) -> Any:
        if any(self.tangent_of(each) is not None for each in pytree.flatten(arguments)):
            raise NotImplementedError(f"jvp: the custom operator {operator.name} has no formula")
        return super().operate(operator, arguments)


def _has_tangents(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype.kind >= Kind.FLOAT


def _is_diagonal(primitive: Primitive, operands: Sequence[Any]) -> bool:
    """Whether each formula only multiplies by a real number for each element."""
    return (
        isinstance(primitive, Elementwise)
        and not primitive.promoted(specs_of(operands)).is_complex
        and not any("," in names for names in primitive.derivatives or ())
    )


def _scale(
    primitive: Primitive, primals: Sequence[Any], tangents: Tangents, attrs: Attrs
) -> tuple[Tensor, Tangents]:
    """A diagonal matrix is its own transpose, so each formula takes a tangent as it is."""
    out = primitive(*primals, **attrs)
    derivation = formulas.derivation_of(
        primitive, tuple([tangent is not None for tangent in tangents])
    )
    known = {"out": out, **attrs}
    for name, place in derivation.places.items():
        known[name], known[f"{name}_spec"] = primals[place], specs_of(primals)[place]
    total = None
    for formula, parameters, (position,), _ in derivation.rules if _has_tangents(out) else ():
        tangent = tangents[position]
        assert tangent is not None
        known["grad"] = tangent.to(out.dtype).expand(out.shape)
        term = formula(*[known[name] for name in parameters])
        total = term if total is None else total + term
    return out, [total]


def _transpose(
    primitive: Primitive, primals: Sequence[Any], tangents: Tangents, attrs: Attrs
) -> tuple[Any, Tangents]:
    first, second = Tape(), Tape()
    moving = [at for at, tangent in enumerate(tangents) if tangent is not None]
    variables = first.variables([primals[at] for at in moving])
    operands = [dict(zip(moving, variables)).get(at, each) for at, each in enumerate(primals)]
    returned = first.run(lambda: primitive(*operands, **attrs))
    results = pytree.map_tensors(released, returned)
    # The formulas are linear, so it does not matter where they are differentiated.
    probes = second.variables([each.new_zeros(each.shape) for each in as_tuple(results)])
    gradients = second.run(first.pull_back, as_tuple(returned), variables, probes)
    return results, second.pull_back(gradients, probes, [tangents[at] for at in moving])


def push_forward(
    transform: str,
    func: calls.Function,
    selection: calls.Selection,
    kwargs: dict[str, Any],
    tangents: Sequence[Tensor],
    has_aux: bool,
) -> tuple[Any, Tangents, Any]:
    """The function's output, a tangent for each of its leaves, and the auxiliary output."""
    level = ForwardLevel()
    primals = require_inexact(transform, "primals", selection.values)
    duals = [level.dual(without_overlap(released(x)), t) for x, t in zip(primals, tangents)]
    args = selection.replaced(pytree.unflatten(selection.values, duals), level.lift_tree)
    returned = level.run(lambda: func(*args, **kwargs))
    output, aux = calls.split_aux(transform, returned, has_aux)
    moved = [*map(level.tangent_of, calls.tensors_of(transform, "the outputs", output))]
    return pytree.map_tensors(released, output), moved, pytree.map_tensors(released, aux)


def or_zeros(tangents: Tangents, output: Any) -> list[Tensor]:
    return [
        like.new_zeros(like.shape) if tangent is None else tangent
        for tangent, like in zip(tangents, pytree.flatten(output))
    ]


@trusted_transform
def jvp(
    func: calls.Function,
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> Any:
    """`func(*primals)`, and the product of its Jacobian there and `tangents`.

    With `strict`, an output that does not depend on the primals is an error. With `has_aux`,
    `func` returns `(output, aux)`, and `aux` is a third result.
    """
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: expected primals to be a tuple, not {type(primals).__name__}")
    calls.tensors_of("jvp", "the primals", primals)
    directions = calls.tensors_like("jvp", "tangents", tangents, primals)
    selection = calls.Selection(primals, tuple(range(len(primals))))
    output, moved, aux = push_forward("jvp", func, selection, {}, directions, has_aux)
    if strict and any(tangent is None for tangent in moved):
        raise RuntimeError("jvp: with strict=True, an output must not be independent of the inputs")
    product = pytree.unflatten(output, or_zeros(moved, output))
    return (output, product, aux) if has_aux else (output, product)
