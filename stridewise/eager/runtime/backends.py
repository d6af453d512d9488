"""The last stop of an operation: the device that holds the memory and runs the kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.eager import upcalls
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.devices import Device
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.runtime import memory
from stridewise.eager.runtime.memory import Array

if TYPE_CHECKING:
    from stridewise.eager.core.primitive import Attrs, Primitive


class Backend:
    """Kernels on NumPy arrays. Another device has its own `xp` or handling of memory."""

    def __init__(self, xp: Any = np) -> None:
        self.xp = xp  # The array library that kernels receive as their first argument.
        # Replacements for primitives' kernels, by name. They are called as `Primitive.run` is.
        self.kernels: dict[str, Callable[..., Any]] = {}

    def selected(self) -> contextlib.AbstractContextManager[None]:
        """A context in which `xp` works on this device."""
        return contextlib.nullcontext()

    def allocate(self, spec: Spec) -> Array:
        """An uninitialised array with the spec's strides."""
        return memory.allocate(spec)

    def view(self, buffer: Array, spec: Spec, offset: int) -> Array:
        """A strided array over a flat array of bytes. The offset counts elements."""
        start = offset * spec.dtype.itemsize if spec.numel else 0
        if start + spec.span * spec.dtype.itemsize > len(buffer):  # NumPy trusts an empty buffer.
            raise RuntimeError(f"{spec} does not fit in its storage of {len(buffer)} bytes")
        return np.ndarray(spec.shape, spec.dtype.numpy, buffer, start, spec.byte_strides)

    def upload(self, array: Array) -> Array:
        """The values of any device's array, in one of this device's."""
        return memory.on_host(array)

    def assign(self, target: Array, source: Array) -> None:
        """Fill one of this device's arrays from any device's."""
        with self.selected():
            target[...] = self.upload(source)

    def compute(
        self,
        primitive: Primitive,
        specs: Sequence[OperandSpec],
        arrays: Sequence[Array],
        attrs: Attrs,
    ) -> Any:
        """Run a primitive's kernel."""
        return primitive.compute(self.xp, specs, arrays, attrs)

    def check(
        self,
        primitive: Primitive,
        specs: Sequence[OperandSpec],
        at: int,
        array: Array,
        attrs: Attrs,
    ) -> None:
        """Raise if the values of an operand are invalid."""
        assert primitive.check is not None
        primitive.check(self.xp, specs, at, array, **attrs)

    def in_place(
        self, primitive: Primitive, specs: Sequence[OperandSpec], kernel: Callable[..., Any]
    ) -> Callable[..., Any] | None:
        """What to run for a kernel that leaves its result in its first operand, if anything."""
        return None if primitive.name in self.kernels else kernel

    def conform(self, result: Array, spec: Spec, operands: Sequence[Any]) -> Array:
        """Make a kernel's result what its shape rule promised: that layout, in its own memory."""
        result = self.xp.asarray(result)
        assert result.shape == spec.shape, f"a kernel returned {result.shape} for {spec}"
        fits = result.dtype == spec.dtype.numpy and (
            result.strides == spec.byte_strides or steps_alike(result, spec)
        )
        if fits and result.flags.writeable and not self._aliases(result, operands):
            return result
        copy = self.allocate(spec)
        self.xp.copyto(copy, dtypes.castable(result, spec.dtype), casting="unsafe")
        return copy

    def _aliases(self, result: Array, operands: Sequence[Any]) -> bool:
        if result.base is None:
            return id(result) in map(id, operands)
        arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
        return any(self.xp.may_share_memory(result, array) for array in arrays)


def steps_alike(array: Array, spec: Spec) -> bool:
    """The stride of a dimension of size 1 is never used."""
    steps = zip(spec.shape, array.strides, spec.byte_strides)
    return all(size == 1 or got == wanted for size, got, wanted in steps)


HOST = Backend()
BACKENDS: dict[str, Backend] = {"cpu": HOST}
GPUS: dict[Device, Backend] = {}  # Each is set up when it is first used.


def backend_of(device: Device) -> Backend:
    return BACKENDS.get(device.type) or GPUS.get(device) or _set_up(device)


def _set_up(device: Device) -> Backend:
    if device.type != "cuda":
        raise devices.unavailable(device.type)
    return GPUS.setdefault(device, upcalls.cuda_backend(devices.resolve(device)))


def register(device_type: str, backend: Backend) -> None:
    """Let tensors live on a new type of device."""
    if device_type in devices.AVAILABLE_TYPES:
        raise RuntimeError(f"the device type '{device_type}' already has a backend")
    BACKENDS[device_type] = backend
    devices.KNOWN_TYPES.add(device_type)
    devices.AVAILABLE_TYPES.add(device_type)
