"""The base class of layers and models."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from stridewise.eager import functions, upcalls
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.hints import DeviceLike, DType, MemoryFormat, Tensor
from stridewise.nn.modules.base.global_hooks import (
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_full_backward_hook,
    register_module_full_backward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from stridewise.nn.modules.base.hooks import Hooked
from stridewise.nn.modules.base.state import EXTRA_STATE, IncompatibleKeys, Stateful
from stridewise.nn.parameter import clear_gradients

__all__ = [
    "Module", "register_module_buffer_registration_hook",
    "register_module_forward_hook", "register_module_forward_pre_hook",
    "register_module_full_backward_hook", "register_module_full_backward_pre_hook",
    "register_module_module_registration_hook", "register_module_parameter_registration_hook",
]  # fmt: skip

# Libraries import these from here.
_EXTRA_STATE_KEY_SUFFIX = EXTRA_STATE
_IncompatibleKeys = IncompatibleKeys


def _missing_forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f'Module [{type(self).__name__}] has no "forward" method')


class Module(Stateful, Hooked):
    """Subclass it, assign parameters and other modules in `__init__`, and define `forward`."""

    training: bool
    forward: Callable[..., Any] = _missing_forward

    def __init__(self) -> None:
        Stateful.__init__(self)
        Hooked.__init__(self)
        self.training = True

    if TYPE_CHECKING:  # Members can have any name.

        def __getattr__(self, name: str) -> Any: ...

    def train(self, mode: bool = True) -> Self:
        """Choose between training and evaluation, for layers such as dropout and batch norm."""
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be a bool, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def to(self, *targets: Any, memory_format: MemoryFormat | None = None, **options: Any) -> Self:
        """Convert in place, as `Tensor.to` would. Integer tensors keep their dtype."""
        if functions.empty(0, device="cpu").to(*targets, **options).dtype.kind < Kind.FLOAT:
            raise TypeError("Module.to takes only floating-point or complex dtypes")

        def convert(tensor: Tensor) -> Tensor:
            plain = dtypes.QUANTIZED.get(tensor.dtype, tensor.dtype)
            goal = functions.empty(0, dtype=plain, device=tensor.device).to(*targets, **options)
            tensor = tensor.to(goal if tensor.dtype.kind >= Kind.FLOAT else goal.device)
            if memory_format is not None and tensor.ndim in (4, 5):
                return tensor.to(memory_format=memory_format)
            return tensor

        return self._apply(convert)

    def to_empty(self, *, device: DeviceLike, recurse: bool = True) -> Self:
        """Move to a device without copying values, as a model built on `meta` needs."""
        return self._apply(lambda tensor: functions.empty_like(tensor, device=device), recurse)

    def cpu(self) -> Self:
        return self.to("cpu")

    def share_memory(self) -> Self:
        """Move parameters, their gradients and buffers to memory that processes can share."""
        return self._apply(lambda tensor: tensor.share_memory_())

    def cuda(self, device: DeviceLike = None) -> Self:
        return self.to("cuda" if device is None else device)

    def type(self, dst_type: DType | str) -> Self:
        """Convert every tensor, integers too."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def float(self) -> Self:
        return self._convert_floats(dtypes.float32)

    def double(self) -> Self:
        return self._convert_floats(dtypes.float64)

    def half(self) -> Self:
        return self._convert_floats(dtypes.float16)

    def bfloat16(self) -> Self:
        return self._convert_floats(dtypes.bfloat16)

    def _convert_floats(self, dtype: DType) -> Self:
        return self._apply(lambda each: each.to(dtype) if each.dtype.is_floating_point else each)

    @no_grad()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters keep their identity, so optimizers and ties hold."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for parameter in self.parameters(recurse=False):
            for tensor in (parameter, parameter.grad):
                if tensor is not None and (converted := fn(tensor)) is not tensor:
                    tensor.data = converted
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def compile(self, **options: Any) -> None:
        """Compile `forward` in place, with the options of `stridewise.compile`."""
        self.forward = self._compiled_forward = upcalls.compile(self.forward, **options)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if state.pop("_compiled_forward", None):  # It is bound to this module, not to a copy.
            del state["forward"]
        return state

    def extra_repr(self) -> str:
        """Override this to show a layer's settings in its `repr`."""
        return ""

    def _get_name(self) -> str:
        return type(self).__name__

    def _describe_children(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        settings, children = self.extra_repr(), self._describe_children()
        if not children and "\n" not in settings:
            return f"{self._get_name()}({settings})"
        body = "\n".join([settings, *children] if settings else children)
        return f"{self._get_name()}(\n  " + body.replace("\n", "\n  ") + "\n)"
