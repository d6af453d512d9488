"""The one way in which a tensor's values change."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager.autograd.history import inherit_producer
from stridewise.eager.capturing.reasons import Reason, used_elsewhere
from stridewise.eager.core import layout
from stridewise.eager.core.devices import META
from stridewise.eager.core.dtypes import Number, cast_number, castable, check_fits
from stridewise.eager.core.primitive import Attrs, Primitive, arrays_of, as_it_is, specs_of
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.state import PROFILE, local, recording
from stridewise.eager.core.storage import ACTIVE_RECORDERS
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.generated import primitives as generated
from stridewise.eager.runtime import profiling
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.derived import refuse_change_of_derived
from stridewise.eager.runtime.memory import on_host


class Write(Primitive):
    """Overwrite the first operand with the second, which is broadcast and converted."""

    mixes_devices = True

    def execute(self, operands: Sequence[Any], attrs: Attrs) -> Tensor:
        target: Tensor = operands[0]
        specs = specs_of(operands)
        _, is_large = self.plan(specs, attrs)
        if target._spec.device is META:
            return target
        begin_write(target)
        arrays = arrays_of(operands)
        is_large = is_large and target._spec.is_dense and type(specs[1]) is Spec
        if is_large and (launch := generated.kernel_for(as_it_is, self, specs, attrs, arrays)):
            launch(arrays)
        else:
            backend = backend_of(target.device)
            kernel = backend.in_place(self, (), self.kernel)
            local.state.quietly(kernel, backend.xp, *arrays, target.dtype)
        if target._storage.dependents:
            target._storage.expire_dependents()
        return target


def _write_rule(target: Spec, source: OperandSpec) -> Spec:
    if isinstance(source, Spec):
        if (shape := layout.broadcast_shapes(target.shape, source.shape)) != target.shape:
            raise shape_mismatch(target.shape, shape)
        if source.numel > 1 or target.numel:
            _refuse_expanded(target)
    return target


def _write_kernel(xp: Any, target: Any, source: Any, dtype: Any) -> None:
    if not hasattr(source, "dtype"):
        source = cast_number(source, dtype)
    xp.copyto(target, castable(on_host(source), dtype), casting="unsafe")


WRITE = Write("write", "target, source", rule=_write_rule, kernel=_write_kernel, lowers_to="write")


def write(target: Tensor, source: Tensor | Number) -> Tensor:
    """`target[...] = source`, with everything that autograd and capture need to know of it."""
    _refuse_read_only(target)
    if not isinstance(source, Tensor):
        WRITE.infer((target._spec, source.__class__), {})
        check_fits(source, target.dtype)
    WRITE(target, source)
    target._write_counter()[0] += 1
    return target


def update_directly(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> bool:
    """Leave a primitive's result in its first operand without a temporary, if that is possible.

    It is only when no dispatch key wants to see the operation.
    """
    state, target = local.state, operands[0]
    keys = state.included
    for operand in operands:
        if isinstance(operand, Tensor):
            keys |= operand._storage.keys
    if keys & state.allowed & ~PROFILE or target._spec.device is META:
        return False
    specs = specs_of(operands)
    spec, (result, is_large) = target._spec, primitive.plan(specs, attrs)
    if result.shape != spec.shape or result.dtype is not spec.dtype:
        return False
    backend = backend_of(spec.device)
    kernel = _generated_update(primitive, operands, attrs) if is_large and spec.is_dense else None
    if kernel is None:
        kernel = primitive.update_kernel(specs)
        if kernel is None or (kernel := backend.in_place(primitive, specs, kernel)) is None:
            return False
    _refuse_read_only(target)
    if not spec.is_dense:
        WRITE.infer((spec, result), {})
    begin_write(target)
    arrays = arrays_of(operands)
    if primitive.check is not None:
        primitive.check_values(backend, specs, arrays, attrs)
    if keys & PROFILE:
        with profiling.primitive_kernel(primitive, operands):
            state.quietly(kernel, backend.xp, *arrays, **attrs)
    else:
        state.quietly(kernel, backend.xp, *arrays, **attrs)
    end_write(target, 1)
    return True


def _generated_update(
    primitive: Primitive, operands: Sequence[Any], attrs: Attrs
) -> Callable[..., Any] | None:
    """A generated kernel, in the form of a primitive's `update`."""
    specs, arrays = specs_of(operands), arrays_of(operands)
    launch = generated.kernel_for(_in_place, primitive, specs, attrs, arrays)
    return launch and (lambda xp, *arrays, **attrs: launch(arrays))


def _in_place(primitive: Primitive, attrs: Attrs, *operands: Any) -> Tensor:
    return WRITE(operands[0], primitive(*operands, **attrs))


def update(primitive: Primitive, target: Tensor, *operands: Any, **attrs: Any) -> Tensor:
    """`target[...] = primitive(target, ...)`, at the cost of only the elements that change.

    The primitive's derivatives must not need the target's old values.
    """
    if update_directly(primitive, (target, *operands), attrs):
        return target
    state = local.state
    is_recorded = state.recorder is not None and state.level is None
    if is_recorded and layout.may_overlap_itself(target.shape, target.stride()):
        # Elements that are one in memory see each other's updates, which a copy would hide.
        for operand in (target, *operands):
            if isinstance(operand, Tensor):
                reason = f"{primitive.name} runs eagerly: its target overlaps itself"
                operand._storage.settle(Reason(reason, "use a contiguous tensor"))
        with recording(state, None):
            return update(primitive, target, *operands, **attrs)
    # A flush between the two would leave a stale copy to be written over other threads' updates.
    with contextlib.nullcontext() if state.recorder is None else state.recorder.writing:
        result = primitive(target, *operands, **attrs)
        inherit_producer(write(target, result), result)
    return target


def refuse_partial_overlap(target: Tensor, source: object) -> None:
    """PyTorch's result would depend on the order of its loop, so it refuses what it can detect."""
    if not isinstance(source, Tensor) or source._storage is not target._storage:
        return
    if not (target._spec.is_dense and source._spec.is_dense):
        return
    (start, end), (other_start, other_end) = _byte_range(target), _byte_range(source)
    identical = (start, end, target.stride()) == (other_start, other_end, source.stride())
    if max(start, other_start) < min(end, other_end) and not identical:
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor "
            "refer to a single memory location; clone() the input first"
        )


def shape_mismatch(target: Sequence[int], result: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        f"output with shape {list(target)} doesn't match the broadcast shape {list(result)}"
    )


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    itemsize = tensor.dtype.itemsize
    return tensor._offset * itemsize, (tensor._offset + tensor._spec.span) * itemsize


def _refuse_expanded(target: Spec) -> None:
    if target.numel and any(
        size > 1 and not step for size, step in zip(target.shape, target.strides)
    ):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location; clone() it first"
        )


def is_read_only(target: Tensor) -> bool:
    sharing = target._storage.sharing
    return sharing is not None and sharing.read_only


def _refuse_read_only(target: Tensor) -> None:
    if is_read_only(target):
        refuse_change_of_derived(target)
        raise RuntimeError("this tensor shares the memory of a read-only array; clone() it first")


def begin_write(target: Tensor) -> None:
    """Finish the deferred uses of the old values."""
    if ACTIVE_RECORDERS or target._storage.readers or target._storage.dependents:
        target._storage.settle_readers(used_elsewhere("a tensor is written outside the graph"))


def end_write(target: Tensor, count: int) -> None:
    """A kernel has done what counts as so many writes."""
    if target._storage.dependents:
        target._storage.expire_dependents()
    target._write_counter()[0] += count
