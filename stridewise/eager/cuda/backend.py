"""One GPU as a backend: its memory is CuPy's, and `kernels` says what runs each primitive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core.devices import Device
from stridewise.eager.core.primitive import Attrs, Primitive, map_results
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.cuda import attention, handwritten, kernels, runtime
from stridewise.eager.cuda.memory import OutOfMemoryError, Usage
from stridewise.eager.runtime.backends import HOST, Backend, steps_alike
from stridewise.eager.runtime.memory import Array, is_on_gpu, on_host

VECTOR_BYTES = 16  # Every storage of ours is aligned to the widest load.


class CudaBackend(Backend):
    def __init__(self, device: Device) -> None:
        super().__init__(runtime.library())
        self.device = device
        self.usage = Usage(self.xp.get_default_memory_pool())

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        try:
            with self.xp.cuda.Device(self.device.index):
                yield
        except MemoryError as error:
            raise OutOfMemoryError(f"CUDA out of memory on {self.device}: {error}") from None

    def allocate(self, spec: Spec) -> Array:
        nbytes = spec.span * spec.dtype.itemsize
        with self.selected():
            memory = self.xp.cuda.alloc(nbytes)
            self.usage.note(nbytes)
            return self.xp.ndarray(spec.shape, spec.dtype.numpy, memory, spec.byte_strides)

    def view(self, buffer: Array, spec: Spec, offset: int) -> Array:
        start = buffer.data + (offset * spec.dtype.itemsize if spec.numel else 0)
        return self.xp.ndarray(spec.shape, spec.dtype.numpy, start, spec.byte_strides)

    def upload(self, array: Array) -> Array:
        """The values on this GPU. A number stays one."""
        if not (isinstance(array, np.ndarray) or is_on_gpu(array)):
            return array
        if is_on_gpu(array) and array.device.id == self.device.index:
            return array
        values = np.asarray(on_host(array), order="C")
        with self.selected():
            uploaded = self.xp.empty(values.shape, values.dtype)
            uploaded.set(values)
        return uploaded

    def conform(self, result: Array, spec: Spec, operands: Sequence[Any]) -> Array:
        result = result if is_on_gpu(result) else self.upload(np.asarray(result))
        assert result.shape == spec.shape, f"a kernel returned {result.shape} for {spec}"
        fits = result.dtype == spec.dtype.numpy and steps_alike(result, spec)
        is_own = not any(is_on_gpu(x) and x.data.mem is result.data.mem for x in operands)
        with self.selected():
            if fits and is_own and spec.numel and result.data.ptr % VECTOR_BYTES == 0:
                self.usage.note(result.nbytes)
                return result
            copy = self.allocate(spec)
            kernels.write(self.xp, copy, result, spec.dtype)
        return copy

    def compute(
        self,
        primitive: Primitive,
        specs: Sequence[OperandSpec],
        arrays: Sequence[Array],
        attrs: Attrs,
    ) -> Any:
        result = primitive.rule and primitive.infer(specs, attrs)
        if primitive.name == "empty" or (isinstance(result, Spec) and not result.numel):
            return map_results(self.allocate, result)
        on_gpu = kernels.gpu_form(primitive, specs)
        if on_gpu is None:
            return HOST.compute(primitive, specs, list(map(on_host, arrays)), attrs)
        with self.selected():
            operands = list(map(self.upload, arrays))
            if code := attention.kernel_for(primitive.name, specs, attrs):
                results = map_results(self.allocate, result)  # It writes any layout.
                handwritten.attend(self.xp, code, operands, results, attrs)
                return results
            return on_gpu.compute(self.xp, specs, operands, attrs)

    def check(
        self,
        primitive: Primitive,
        specs: Sequence[OperandSpec],
        at: int,
        array: Array,
        attrs: Attrs,
    ) -> None:
        """This waits for the GPU. Without it, CuPy would wrap an index that is out of range."""
        if is_on_gpu(array) and array.size and array.dtype.kind != "V":
            with self.selected():
                super().check(primitive, specs, at, array, attrs)
        else:
            HOST.check(primitive, specs, at, on_host(array), attrs)

    def in_place(
        self, primitive: Primitive, specs: Sequence[OperandSpec], kernel: Callable[..., Any]
    ) -> Callable[..., Any] | None:
        on_gpu = kernels.in_place_form(primitive, specs, kernel)
        if on_gpu is None:
            return None

        def update(xp: Any, target: Array, *rest: Any, **attrs: Any) -> None:
            if target.size:
                with self.selected():
                    on_gpu(xp, target, *map(self.upload, rest), **attrs)

        return update
