"""A custom operator as a node of a graph: its fake kernel is the shape rule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stridewise.eager.core.devices import CPU, META, Device
from stridewise.eager.core.dtypes import DType, Number
from stridewise.eager.core.layout import Layout, MemoryFormat
from stridewise.eager.core.primitive import CACHED_RULES, PRIMITIVES, Attrs, Primitive
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.core.writes import write
from stridewise.eager.custom.kernels import as_arrays, as_operands, below_dispatch
from stridewise.eager.custom.schema import Arguments
from stridewise.eager.custom.templates import Template, tensors_in
from stridewise.eager.pytree import derived, flatten
from stridewise.eager.runtime.backends import Backend, backend_of, steps_alike
from stridewise.eager.runtime.memory import Array

if TYPE_CHECKING:
    from stridewise.eager.custom.operators import CustomOperator

# What a graph can hold as a constant.
PLAIN_ARGUMENTS = Tensor | Number | str | DType | Device | Layout | MemoryFormat | None


class ValuesDecideShape(NotImplementedError):
    """Raised by a fake kernel that cannot know the size of its result."""


class CustomPrimitive(Primitive):
    """It is functional: its results are the operator's, then the new values of what it mutates."""

    mixes_devices = True

    def __init__(self, operator: CustomOperator) -> None:
        name = operator.name
        while name in PRIMITIVES:  # Compiled graphs may still hold an earlier definition.
            name += "_"
        super().__init__(name, "*tensors", rule=self._rule)
        self.operator = operator
        self._predict = functools.lru_cache(CACHED_RULES)(self._call_fake)

    def can_defer(self, arguments: Arguments) -> bool:
        if not all(isinstance(leaf, PLAIN_ARGUMENTS) for leaf in flatten(arguments, derived)):
            return False
        # A copy of a mutated tensor would hide the change from another argument that aliases it.
        storages = [tensor._storage for tensor in tensors_in(arguments)]
        if any(storages.count(each._storage) > 1 for each in self.operator.mutated(arguments)):
            return False
        return self._prediction(arguments) is not None

    def defer(self, arguments: Arguments) -> Any:
        prediction = self._prediction(arguments)
        assert prediction is not None
        returned = self(*tensors_in(arguments), call=Template(arguments))
        results = iter(returned if isinstance(returned, tuple) else (returned,))
        answer = prediction[0].filled(results)
        for target, value in zip(self.operator.mutated(arguments), results):
            write(target, value)
        return answer

    def run(
        self,
        backend: Backend,
        specs: Sequence[OperandSpec],
        arrays: Sequence[Array],
        attrs: Attrs,
        result: Any,
    ) -> Any:
        operator = self.operator
        arrays = [_laid_out(array, spec) for array, spec in zip(arrays, specs)]
        with below_dispatch():
            arguments = attrs["call"].filled(as_operands(specs, arrays))
            for name in operator.schema.mutated:
                copies = [tensor.clone() for tensor in tensors_in(arguments[name])]
                arguments[name] = Template(arguments[name]).filled(copies)
            returned = operator.call_kernel(arguments)
            return as_arrays(
                operator.name, backend, (returned, operator.mutated(arguments)), result
            )

    def _prediction(self, arguments: Arguments) -> tuple[Template, tuple[Spec, ...]] | None:
        specs = tuple([tensor._spec for tensor in tensors_in(arguments)])
        return self._predict(specs, Template(arguments))

    def _rule(self, *specs: Spec, call: Template) -> Spec | tuple[Spec, ...]:
        prediction = self._predict(specs, call)
        assert prediction is not None
        results = prediction[1]
        return results[0] if len(results) == 1 else results

    def _call_fake(
        self, specs: tuple[Spec, ...], call: Template
    ) -> tuple[Template, tuple[Spec, ...]] | None:
        """The form of the answer and the results' specs; None if only the real kernel knows."""
        if "meta" not in self.operator.kernels and not self.operator.schema.returns_nothing:
            return None
        device = next((spec.device for spec in specs if spec.device is not CPU), CPU)
        arguments = call.filled([own(None, spec.on(META)) for spec in specs])
        try:
            with below_dispatch(default_device=META):
                returned = self.operator.call_kernel(arguments, META)
        except ValuesDecideShape:
            return None
        results = tensors_in((returned, self.operator.mutated(arguments)))
        leaves = flatten(returned, derived)
        only_tensors = all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves)
        if not (results and only_tensors):
            return None
        dense = [each._spec if each._spec.is_dense else each._spec.new() for each in results]
        return Template(returned), tuple([spec.on(device) for spec in dense])


def _laid_out(array: Array, spec: OperandSpec) -> Array:
    """A graph may hold a value in any layout, but a user's kernel can rely on eager mode's."""
    assert isinstance(spec, Spec)
    if not spec.is_dense or steps_alike(array, spec):
        return array
    backend = backend_of(spec.device)
    copy = backend.allocate(spec)
    backend.assign(copy, array)
    return copy
