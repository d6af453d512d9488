"""The last stop of an operation: the device that holds the memory and runs the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.eager import memory
from stridewise.eager.devices import Device
from stridewise.eager.memory import Array
from stridewise.eager.spec import Spec


class Backend:
    """Kernels on NumPy arrays. Another device overrides `xp` and the handling of memory."""

    xp: Any = np  # The array library that kernels receive as their first argument.

    def allocate(self, spec: Spec) -> Array:
        """An uninitialised array with the spec's strides."""
        return memory.allocate(spec)

    def view(self, buffer: Array, spec: Spec, offset: int) -> Array:
        """A strided array over a flat array of bytes. The offset counts elements."""
        start = offset * spec.dtype.itemsize if spec.numel else 0
        return np.ndarray(spec.shape, spec.dtype.numpy, buffer, start, spec.byte_strides)

    def conform(self, result: Array, spec: Spec, operands: Sequence[Any]) -> Array:
        """Make a kernel's result what its shape rule promised: that layout, in its own memory."""
        result = self.xp.asarray(result)
        assert result.shape == spec.shape, f"a kernel returned {result.shape} for {spec}"
        fits = result.dtype == spec.dtype.numpy and all(
            size == 1 or got == wanted
            for size, got, wanted in zip(spec.shape, result.strides, spec.byte_strides)
        )
        if fits and result.flags.writeable and not self._aliases(result, operands):
            return result
        copy = self.allocate(spec)
        self.xp.copyto(copy, result, casting="unsafe")
        return copy

    def _aliases(self, result: Array, operands: Sequence[Any]) -> bool:
        if result.base is None:
            return any(result is operand for operand in operands)
        return any(self.xp.may_share_memory(result, operand) for operand in operands)


HOST = Backend()
BACKENDS: dict[str, Backend] = {"cpu": HOST}


def backend_of(device: Device) -> Backend:
    if device.type not in BACKENDS:
        raise RuntimeError(f"no backend is available for the device '{device}'")
    return BACKENDS[device.type]
