"""A custom operator, and the route that a call of it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core import overrides
from stridewise.eager.core.devices import CPU, META, Device
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.transforms import lifted, released
from stridewise.eager.custom.deferral import CustomPrimitive
from stridewise.eager.custom.kernels import below_dispatch
from stridewise.eager.custom.schema import Arguments, Schema
from stridewise.eager.custom.templates import tensors_in
from stridewise.eager.runtime import profiling

# Kernels are filed under a device type, or one of these.
COMPOSITE = "composite"  # Tensor code that autograd and the compiler see through.
AUTOGRAD = "autograd"  # Takes the call when an argument requires grad.
ANY_DEVICE = "any device"

OPERATORS: dict[str, CustomOperator] = {}  # By "namespace::name" or "namespace::name.overload".


class CustomOperator:
    """One overload, such as `ops.mylib.triple.default`."""

    def __init__(self, name: str, schema: Schema) -> None:
        self.name = self.__name__ = name
        self.schema = schema
        self.kernels: dict[str, Callable[..., Any]] = {}
        self.derivative: Callable[[Arguments], Any] | None = None
        self.batching_rule: Callable[..., Any] | None = None
        self.forbids_aliases = False
        self._primitive: CustomPrimitive | None = None

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def set_kernel(self, key: str, kernel: Callable[..., Any] | None) -> None:
        if kernel is None:
            self.kernels.pop(key, None)
        else:
            self.kernels[key] = kernel
        self._primitive = None  # It remembers what the old fake kernel said.

    def accepts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        try:
            self.schema.bind(self.name, args, kwargs)
        except RuntimeError:
            return False
        return True

    def mutated(self, arguments: Arguments) -> list[Tensor]:
        return tensors_in([arguments[name] for name in arguments if name in self.schema.mutated])

    @never_trusted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if overriders := overrides.find_overriders(args, kwargs):
            return overrides.call_overriders(overriders, self, args, kwargs)
        arguments = self.schema.bind(self.name, args, kwargs)
        if any(lifted(each) is not None for each in tensors_in(arguments)):
            arguments = pytree.map_tensors(released, arguments, pytree.derived)
        tracked = any(map(is_tracked, tensors_in(arguments)))
        if tracked and any(map(is_tracked, self.mutated(arguments))):
            raise RuntimeError(f"{self.name} cannot mutate a tensor that requires grad")
        if tracked and self.derivative is not None:
            return self.derivative(arguments)
        if tracked and AUTOGRAD in self.kernels:
            return self.schema.call(self.kernels[AUTOGRAD], arguments)
        has_own_kernel = _device_of(arguments).type in self.kernels
        if tracked or (COMPOSITE in self.kernels and not has_own_kernel):
            return self.call_kernel(arguments)  # As ordinary tensor code.
        return self.run(arguments)

    def run(self, arguments: Arguments) -> Any:
        """The call below autograd: recorded if a graph can hold it, and otherwise made at once."""
        if (level := local.state.level) is not None:
            return level.call_operator(self, arguments)
        recorder = local.state.recorder
        if recorder is not None and _device_of(arguments) is not META:
            self._kernel_for(_device_of(arguments))  # Dead code must fail too.
            primitive = self._primitive = self._primitive or CustomPrimitive(self)
            if primitive.can_defer(arguments):
                return primitive.defer(arguments)
            reason = f"no fake kernel tells the result of {self.name} for these arguments"
            recorder.flush(Reason(reason, "give the operator one with register_fake"))
        mutated = self.mutated(arguments)
        versions = [tensor._version for tensor in mutated]
        for tensor in mutated:
            remedy = "an operator that returns new tensors can stay in the graph"
            tensor._storage.settle_readers(Reason(f"{self.name} mutates a tensor", remedy))
        with profiling.span(self.name), below_dispatch():
            returned = self.call_kernel(arguments)
        for tensor, version in zip(mutated, versions):
            if tensor._version == version:  # It was written through NumPy or a pointer.
                tensor._write_counter()[0] += 1
        return returned

    def call_kernel(self, arguments: Arguments, device: Device | None = None) -> Any:
        returned = self.schema.call(self._kernel_for(device or _device_of(arguments)), arguments)
        if self.forbids_aliases:
            inputs = {id(tensor._storage) for tensor in tensors_in(arguments)}
            outputs = [id(tensor._storage) for tensor in tensors_in(returned)]
            if len(set(outputs) - inputs) != len(outputs):
                raise RuntimeError(
                    f"a result of {self.name} aliases an argument or another result; clone() it"
                )
        return returned

    def _kernel_for(self, device: Device) -> Callable[..., Any]:
        if device is META and "meta" not in self.kernels and self.schema.returns_nothing:
            return lambda *args, **kwargs: None
        for key in (device.type, ANY_DEVICE, COMPOSITE):
            if key in self.kernels:
                return self.kernels[key]
        advice = "register_fake" if device is META else "register_kernel"
        raise NotImplementedError(f"{self.name} has no kernel for '{device.type}'; use {advice}")


def _device_of(arguments: Arguments) -> Device:
    """Any other device outranks the CPU. A factory is routed by its `device` argument."""
    found = [tensor.device for tensor in tensors_in(arguments)]
    if not found and arguments.get("device") is not None:
        return Device(arguments["device"])
    return next((device for device in found if device is not CPU), CPU)
