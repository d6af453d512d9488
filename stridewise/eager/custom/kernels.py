"""Running a user's kernel, which works on tensors, where the dispatcher has only arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stridewise.eager.core import overrides
from stridewise.eager.core.devices import Device
from stridewise.eager.core.primitive import PRIMITIVES, Attrs, View
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.state import AUTOGRAD, PROFILE, ThreadState, local
from stridewise.eager.core.writes import WRITE
from stridewise.eager.custom.templates import tensors_in
from stridewise.eager.runtime import sharing
from stridewise.eager.runtime.backends import BACKENDS, HOST, Backend
from stridewise.eager.runtime.memory import Array


@contextlib.contextmanager
def below_dispatch(default_device: Device | None = None) -> Iterator[None]:
    """Run tensor operations at once and off the tape, even from inside another kernel."""
    outer, inner = local.state, ThreadState()
    inner.included = outer.included & PROFILE
    inner.allowed &= ~AUTOGRAD
    inner.default_device = default_device
    local.state = inner
    try:
        with overrides.suspended():
            yield
    finally:
        local.state = outer


def as_operands(specs: Sequence[OperandSpec], arrays: Sequence[Array]) -> list[Any]:
    """Tensors over a kernel's arrays, which are not the kernel's to change."""
    return [
        sharing.borrow(array, read_only=True, device=spec.device)
        if isinstance(spec, Spec)
        else array
        for spec, array in zip(specs, arrays)
    ]


def as_arrays(name: str, backend: Backend, returned: Any, result: Any) -> Any:
    """What a kernel returned, as `Primitive.run` must: laid out as the rule says."""
    tensors, specs = tensors_in(returned), (result,) if isinstance(result, Spec) else result
    got = [(each._spec.shape, each.dtype) for each in tensors]
    if got != (promised := [(spec.shape, spec.dtype) for spec in specs]):
        raise RuntimeError(f"the kernel of {name} returned {got}, but {promised} was promised")
    arrays = [backend.allocate(spec) for spec in specs]
    for array, tensor in zip(arrays, tensors):
        # Always a copy: the kernel may keep what it returns, and the caller may overwrite it.
        tensor._storage.settle(f"{name} returned a tensor")
        backend.assign(array, tensor._raw_array())
    return arrays[0] if isinstance(result, Spec) else arrays


def replace_builtin(name: str, device_type: str, kernel: Callable[..., Any]) -> Callable[[], Any]:
    """Give a primitive another kernel on one backend. The result undoes that."""
    backend, primitive = BACKENDS.get(device_type, HOST), PRIMITIVES.get(name)
    if backend is HOST:
        raise NotImplementedError(
            f"a built-in kernel can be replaced only on your own backend, not {device_type!r}"
        )
    if primitive is None or primitive.rule is None or isinstance(primitive, (View, type(WRITE))):
        raise NotImplementedError(
            f"{name} has no kernel that can be replaced; a profile shows the kernels that it runs"
        )

    def run(
        specs: Sequence[OperandSpec], arrays: Sequence[Array], attrs: Attrs, result: Any
    ) -> Any:
        with below_dispatch():
            return as_arrays(name, backend, kernel(*as_operands(specs, arrays), **attrs), result)

    backend.kernels[name] = run
    return lambda: backend.kernels.pop(name, None)
