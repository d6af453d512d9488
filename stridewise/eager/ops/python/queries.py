"""What code that is written for every kind of tensor asks of one."""

from __future__ import annotations

from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import CHANNELS_LAST
from stridewise.eager.hints import Any, MemoryFormat, Sequence, Tensor


@operator(out=False)
def is_inference(input: Tensor) -> bool:
    """Never: `inference_mode` makes ordinary tensors."""
    return False


@operator(method=False, out=False, verbatim=True)
@never_trusted
def typename(obj: Any) -> str:
    """A tensor's `type()`, or the dotted name of a class, a function or an object's class."""
    if isinstance(obj, Tensor):
        return str(obj.type())
    named = obj if hasattr(obj, "__name__") else type(obj)
    name, module = getattr(named, "__qualname__", named.__name__), getattr(named, "__module__", "")
    return f"{module}.{name}" if module and module != "builtins" else str(name)


@method
@never_trusted
def const_data_ptr(input: Tensor) -> int:
    """`data_ptr`, for reading only."""
    return input.data_ptr()


@method
def dim_order(
    input: Tensor, *, ambiguity_check: bool | Sequence[MemoryFormat] = False
) -> tuple[int, ...]:
    """The dimensions as they lie in memory, outermost first.

    `ambiguity_check` raises if several orders fit, unless exactly one of the listed formats does.
    """
    shape, strides = input.shape, input.stride()
    orders = {MemoryFormat.contiguous_format: tuple(range(input.ndim))}
    if input.ndim in CHANNELS_LAST:
        orders[CHANNELS_LAST[input.ndim]] = (0, *range(2, input.ndim), 1)
    fitting = [each for each in orders if input.is_contiguous(each)]
    if ambiguity_check is not False:
        listed = [
            each for each in fitting if ambiguity_check is not True and each in ambiguity_check
        ]
        if len(listed) == 1:
            return orders[listed[0]]
        if 1 in shape or len(set(strides)) < len(strides):
            raise RuntimeError("the tensor does not have a unique dim order")
    if fitting and (len(fitting) == 1 or strides == input._spec.new().strides):
        return orders[fitting[0]]
    layout = input._spec.strides_in(MemoryFormat.preserve_format)
    return tuple(sorted(range(input.ndim), key=lambda dim: (-layout[dim], -shape[dim])))


@operator(out=False)
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@operator(name="get_device", method=False, out=False)
def _get_device(input: Tensor) -> int:
    """The index of the tensor's device, or -1 if it has none."""
    return input.get_device()
