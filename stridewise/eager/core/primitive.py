"""Primitives, the few operations that everything else is written in, and their dispatcher.

A primitive is called as `primitive(*operands, **attrs)`. Operands are data: tensors and Python
numbers. Attributes are hashable, and with the operands' specs they decide the result's spec.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

from stridewise.eager.autograd.history import note_view
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.capturing.reasons import used_elsewhere
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import META
from stridewise.eager.core.dtypes import NUMBER_KINDS
from stridewise.eager.core.spec import OperandSpec, Spec, common_device, make_spec
from stridewise.eager.core.state import AUTOGRAD, CAPTURE, TRANSFORM, local
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.generated import primitives as generated
from stridewise.eager.runtime.backends import HOST, Backend, backend_of
from stridewise.eager.runtime.limits import check_dtypes
from stridewise.eager.runtime.memory import Array

Attrs = dict[str, Any]
Formula = Callable[..., Any]
# A handler gets the keys that remain, to pass on to `dispatch` when it has done its part.
Handler = Callable[["Primitive", int, Sequence[Any], Attrs], Any]
# The families of `func._rules`, where each has its batching rule.
Batching = Literal[
    "elementwise", "broadcasting", "rescale", "leading", "reduction", "like", "checked", "rows",
    "resampling", "pad", "systems", "matmul", "convolution", "index", "scatter", "search",
    "membership", "loop",
]  # fmt: skip

PRIMITIVES: dict[str, Primitive] = {}
HANDLERS: dict[int, Handler] = {}
CACHED_RULES = 1024
ABSURD_BYTES = 1 << 42


class Primitive:
    """One operation, whole: its shape rule, kernel and derivatives, and how it is compiled.

    schema: the operands' names, as in "x, *indices".
    rule: `(*operand specs, **attrs)` to the result's `Spec`, or a tuple of them. It raises every
        error that does not depend on values. None if the values decide the shape.
    kernel: `(xp, *arrays, **attrs)` to an array, or a tuple of them. Any layout and dtype will
        do: the result is converted to what the rule says.
    derivatives: a formula for each operand that has a gradient; see `autograd.formulas`.
    lowers_to: the operation of `ir.ops` that it becomes in a graph.
    decomposition: the same in simpler tensor operations. With neither, graphs call its kernel.
    batching: its family of rules for `vmap`. With none, its decomposition is batched.
    check: `(xp, operand specs, position, array, **attrs)`, which raises if the values of an
        operand are invalid. It is called for the operands that `checked` selects.
    may_fail: the kernel itself can raise on some values, so it must never be deferred.
    bounds: `(*operand specs, **attrs)` to the least and greatest value of an integer result.
    update: `(xp, *arrays, **attrs)`, a kernel that leaves the result in its first operand.
    """

    mixes_devices = False  # Its operands may be on a GPU and elsewhere at once.

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        rule: Callable[..., Any] | None,
        kernel: Callable[..., Any] | None = None,
        derivatives: Mapping[str, Formula] | None = None,
        lowers_to: str | None = None,
        decomposition: Callable[..., Any] | None = None,
        batching: Batching | None = None,
        check: Callable[..., None] | None = None,
        checked: slice = slice(0),
        may_fail: bool = False,
        bounds: Callable[..., tuple[int, int]] | None = None,
        update: Callable[..., Any] | None = None,
    ) -> None:
        assert name not in PRIMITIVES, f"two primitives are called {name}"
        PRIMITIVES[name] = self
        self.name = name
        self.operand_names = tuple(schema.replace(",", " ").split())
        self.rule: Formula | None = rule
        self.kernel: Formula = kernel or self._update_a_copy
        self.derivatives: Mapping[str, Formula] | None = derivatives
        self.update, self.decomposition = update, decomposition
        self.lowers_to, self.batching = lowers_to, batching
        self.check, self.checked, self.may_fail, self.bounds = check, checked, may_fail, bounds
        self._results: dict[tuple[Any, ...], Any] = {}
        self._plans: dict[tuple[Any, ...], tuple[Any, bool]] = {}

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, *operands: Any, **attrs: Any) -> Tensor:
        state = local.state
        keys = state.included
        for operand in operands:
            if isinstance(operand, Tensor):
                keys |= operand._storage.keys
        keys &= state.allowed
        if not keys:
            result: Tensor = self.execute(operands, attrs)
        elif keys == CAPTURE and state.recorder is not None:  # Where `dispatch` would end up.
            result = state.recorder.record(self, operands, attrs)
        else:
            result = self.dispatch(keys, operands, attrs)
        return result

    def several(self, *operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
        """Call a primitive that has several results."""
        return cast("tuple[Tensor, ...]", self(*operands, **attrs))

    def dispatch(self, keys: int, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Hand the operation to the highest of `keys`, or run it when none is left."""
        if not keys:
            return self.execute(operands, attrs)
        key = 1 << (keys.bit_length() - 1)
        return HANDLERS[key](self, keys ^ key, operands, attrs)

    def infer(self, specs: Sequence[OperandSpec], attrs: Attrs) -> Any:
        """The shape rule, remembered."""
        key = (dtypes._default, *specs, *attrs.items())
        result = self._results.get(key)
        if result is None:
            self._check_operand_types(specs)
            assert self.rule is not None
            result = self.rule(*specs, **attrs)
            self._check_result(result)
            if not isinstance(self, View):
                results = result if isinstance(result, tuple) else (result,)
                check_dtypes(self.name, (*specs, *results), attrs)
            if len(self._results) >= CACHED_RULES:
                self._results.clear()
            self._results[key] = result
        return result

    def plan(self, specs: Sequence[OperandSpec], attrs: Attrs) -> tuple[Any, bool]:
        """What `infer` says, and whether the call is large enough for a generated kernel."""
        key = (dtypes._default, *specs, *attrs.items())
        plan = self._plans.get(key)
        if plan is None:
            result = self.infer(specs, attrs)
            if len(self._plans) >= CACHED_RULES:
                self._plans.clear()
            plan = self._plans[key] = result, generated.is_large(self, specs, result)
        return plan

    def execute(self, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Run the kernel on the backend of the result's device."""
        specs = specs_of(operands)
        if self.rule is None:
            return self._execute_without_rule(specs, operands, attrs)
        result, is_large = self.plan(specs, attrs)
        device = result.device if type(result) is Spec else result[0].device
        if device is META:
            return map_results(lambda spec: own(None, spec), result)
        arrays = arrays_of(operands)
        if is_large and (kernel := generated.kernel_for(as_it_is, self, specs, attrs, arrays)):
            if self.check is not None:
                local.state.quietly(self.check_values, HOST, specs, arrays, attrs)
            return kernel.returned(kernel(arrays), operands)
        computed = local.state.quietly(self.run, backend_of(device), specs, arrays, attrs, result)
        return own(computed, result) if type(result) is Spec else tuple(map(own, computed, result))

    def run(
        self,
        backend: Backend,
        specs: Sequence[OperandSpec],
        arrays: Sequence[Array],
        attrs: Attrs,
        result: Any,
    ) -> Any:
        """From arrays to arrays that are laid out as `result`, the rule's answer, says."""
        if self.check is not None:
            self.check_values(backend, specs, arrays, attrs)
        if self.name in backend.kernels:
            return backend.kernels[self.name](specs, arrays, attrs, result)
        try:
            computed = backend.compute(self, specs, arrays, attrs)
        except MemoryError as error:
            raise RuntimeError(f"{self.name}: can't allocate memory: {error}") from None
        if type(result) is Spec:
            return backend.conform(computed, result, arrays)
        return [backend.conform(array, spec, arrays) for array, spec in zip(computed, result)]

    def compute(
        self, xp: Any, specs: Sequence[OperandSpec], arrays: Sequence[Array], attrs: Attrs
    ) -> Any:
        """Call the kernel. Subclasses prepare its arguments."""
        return self.kernel(xp, *arrays, **attrs)

    def update_kernel(self, specs: Sequence[OperandSpec]) -> Callable[..., Any] | None:
        """A kernel that writes into its first operand, if one exists for these operands."""
        return self.update

    def check_values(
        self, backend: Backend, specs: Sequence[OperandSpec], arrays: Sequence[Array], attrs: Attrs
    ) -> None:
        for position in self.positions_to_check(specs):
            backend.check(self, specs, position, arrays[position], attrs)

    def positions_to_check(self, specs: Sequence[OperandSpec]) -> range:
        """The operands whose values can make the operation fail."""
        return range(len(specs))[self.checked]

    def _update_a_copy(self, xp: Any, first: Array, *rest: Array, **attrs: Any) -> Array:
        assert self.update is not None
        copy = first.copy(order="K")
        self.update(xp, copy, *rest, **attrs)
        return copy

    def _execute_without_rule(
        self, specs: Sequence[OperandSpec], operands: Sequence[Any], attrs: Attrs
    ) -> Any:
        check_dtypes(self.name, specs, attrs)
        device = common_device(specs)
        if device is META:
            raise NotImplementedError(f"{self.name} needs values, and a meta tensor has none")
        backend, arrays = backend_of(device), arrays_of(operands)

        def adopt(array: Array) -> Tensor:
            spec = make_spec(array.shape, dtypes.from_numpy(array.dtype), device)
            return own(backend.conform(array, spec, arrays), spec)

        return map_results(adopt, local.state.quietly(backend.compute, self, specs, arrays, attrs))

    def _check_operand_types(self, specs: Sequence[OperandSpec]) -> None:
        for spec in specs:
            if isinstance(spec, type) and spec not in NUMBER_KINDS:
                raise TypeError(f"{self.name}() expected a Tensor or a number, not {spec.__name__}")
        on_gpu = (isinstance(spec, Spec) and spec.device.type == "cuda" for spec in specs)
        if any(on_gpu) and not self.mixes_devices:
            common_device(specs)

    def _check_result(self, result: Any) -> None:
        for spec in result if isinstance(result, tuple) else (result,):
            nbytes = spec.span * spec.dtype.itemsize
            if nbytes >= ABSURD_BYTES and spec.device is not META:
                raise RuntimeError(f"can't allocate memory: {spec.shape} needs {nbytes} bytes")


class Samplewise(Primitive):
    """A primitive of one operand `x`, which takes any further leading dimensions as a batch."""

    def __init__(self, name: str, *, derivative: Formula | None = None, **parts: Any) -> None:
        derivatives = None if derivative is None else {"x": derivative}
        super().__init__(name, "x", derivatives=derivatives, batching="leading", **parts)


class View(Primitive):
    """A primitive that only makes new metadata, so it has no kernel and is never recorded.

    Its rule returns the view's spec and how far the storage offset moves. Capture and function
    transforms need no more than that.
    """

    def __init__(self, name: str, *, rule: Formula, derivative: Formula) -> None:
        super().__init__(name, "x", rule=rule, derivatives={"x": derivative})

    def __call__(self, *operands: Any, **attrs: Any) -> Tensor:
        state = local.state
        keys = (state.included | operands[0]._storage.keys) & ~CAPTURE
        if not keys:
            return self.execute(operands, attrs)
        view: Tensor = self.dispatch(keys & state.allowed & ~TRANSFORM, operands, attrs)
        if keys & (AUTOGRAD | TRANSFORM):
            note_view(view, operands[0])
        return view

    def execute(self, operands: Sequence[Any], attrs: Attrs) -> Tensor:
        source: Tensor = operands[0]
        spec, step = self.infer((source._spec,), attrs)
        view = source._alias(spec, source._offset + step)
        view._base = source if source._base is None else source._base
        return view

    def _check_result(self, result: Any) -> None:
        """A view of any size costs nothing."""


def as_it_is(primitive: Primitive, attrs: Attrs, *operands: Any) -> Any:
    return primitive(*operands, **attrs)


def specs_of(operands: Sequence[Any]) -> list[OperandSpec]:
    specs: list[OperandSpec] = []
    for each in operands:  # For so few, a loop is quicker than a comprehension.
        if isinstance(each, Tensor):
            specs.append(each._spec)
        else:
            specs.append((each.value if type(each) is Varying else each).__class__)
    return specs


def arrays_of(operands: Sequence[Any]) -> list[Array]:
    arrays = []
    for each in operands:
        arrays.append(each._raw_array() if isinstance(each, Tensor) else each)
    return arrays


def map_results(function: Callable[[Any], Any], results: Any) -> Any:
    """Apply a function to one result, or to each of a tuple."""
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def _capture(primitive: Primitive, keys: int, operands: Sequence[Any], attrs: Attrs) -> Any:
    """Record the operation if this thread is capturing; otherwise, finish its operands."""
    recorder = local.state.recorder
    if recorder is not None:
        return recorder.record(primitive, operands, attrs)
    for operand in operands:
        if isinstance(operand, Tensor):
            operand._storage.settle(used_elsewhere("a tensor is used outside the compiled call"))
    return primitive.dispatch(keys, operands, attrs)


HANDLERS[CAPTURE] = _capture
