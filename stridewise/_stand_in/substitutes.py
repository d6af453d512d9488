"""What libraries call of PyTorch's internals on their ordinary paths, and what that is here."""

from __future__ import annotations

import dataclasses
import enum
import importlib.metadata
import typing
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

from stridewise import compiler, library, version
from stridewise._stand_in import SITE
from stridewise._stand_in.foreach import FOREACH
from stridewise.eager import functions, pytree
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.core import autocast, overrides
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.layout import MemoryFormat
from stridewise.eager.core.spec import Size
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.custom.operators import OPERATORS
from stridewise.eager.ops.creation.distributions import _sample_dirichlet

(_DISTRIBUTION,) = importlib.metadata.distributions(name="torch", path=[SITE])
_VERSION = version._Version(_DISTRIBUTION.version)
_refused_libraries: list[str] = []


def _ignored(*args: Any, **kwargs: Any) -> None:
    """A hint, or a registration, for machinery that is not here."""


def _unchanged(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function


def _never(*args: Any) -> bool:
    return False


def _graph_break(msg: str = "") -> None:
    if compiler.is_dynamo_compiling() and (recorder := local.state.recorder) is not None:
        recorder.flush(Reason("the program asks for a graph break", "take that call out"))


def _load_library(path: str) -> NoReturn:
    """It fails as a library that cannot be loaded does, which packages are prepared for."""
    _refused_libraries.append(path)
    raise OSError(f"{path} is built against PyTorch's C++, so Stridewise cannot load it")


def _register_fake(op: Any, func: Any = None, /, **options: Any) -> Callable[..., Any]:
    """A package may go on to describe the operators that its library would have defined."""
    if _refused_libraries and isinstance(op, str) and op not in OPERATORS:
        return func or _unchanged
    registered: Callable[..., Any] = library.register_fake(op, func, lib=options.get("lib"))
    return registered


def _cast(value: Any, device_type: str, dtype: DType) -> Any:
    """Convert the tensors that autocast would."""
    return pytree.map_tensors(lambda x: autocast.converted(x, None, dtype, device_type)[0], value)


def _parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """What the arguments of `Tensor.to` ask for: device, dtype, non_blocking, memory_format."""
    given = [*args, *kwargs.values()]
    for like in [each for each in given if isinstance(each, Tensor)]:
        given += [like.device, like.dtype]

    def first(*kinds: type) -> Any:
        return next((each for each in given if type(each) in kinds), None)

    device = first(Device, str, int)
    device = None if device is None else Device(device)
    return device, first(DType), bool(first(bool)), first(MemoryFormat)


class Placement:
    """How a tensor would be spread over devices. Libraries make tables of these on import."""


@dataclasses.dataclass(frozen=True)
class Shard(Placement):
    dim: int


@dataclasses.dataclass(frozen=True)
class Replicate(Placement):
    pass


@dataclasses.dataclass(frozen=True)
class Partial(Placement):
    reduce_op: str = "sum"


_PLACEMENTS = {each.__name__: each for each in (Placement, Shard, Replicate, Partial)}
_DispatchKey = enum.Flag("_DispatchKey", "CPU CUDA Meta AutocastCPU AutocastCUDA AutocastXPU")
_BROADCASTING_LIST = list  # TorchScript's name for "an int, or so many of them".

SUBSTITUTES: dict[str, dict[str, Any]] = {
    "torch": {
        "__version__": _VERSION,
        "_sample_dirichlet": lambda input: _sample_dirichlet(input.detach()),
        "_shape_as_tensor": lambda input: functions.tensor(input.shape),
        "legacy_contiguous_format": MemoryFormat.contiguous_format,
        **FOREACH,
    },
    "torch.amp.autocast_mode": {"_cast": _cast},
    "torch.version": {"__version__": _VERSION, "git_version": "unknown", "xpu": None},
    "torch.torch_version": {"TorchVersion": version._Version, "__version__": _VERSION},
    "torch.types": {
        "Device": Device | str | int | None,
        "Number": int | float | bool,
        "_device": Device,
        "_dtype": DType,
        "_size": Size | list[int] | tuple[int, ...],
        "Tensor": Tensor,
    },
    "torch._C": {
        "DispatchKey": _DispatchKey,
        "DispatchKeySet": _DispatchKey,
        "DisableTorchFunctionSubclass": overrides.suspended,
        "_get_tracing_state": _ignored,
        "_log_api_usage_once": _ignored,
    },
    "torch._C._nn": {"_parse_to": _parse_to},
    "torch._dynamo": {
        "allow_in_graph": compiler.allow_in_graph,
        "assume_constant_result": compiler.assume_constant_result,
        "disable": compiler.disable,
        "graph_break": _graph_break,
        "is_compiling": compiler.is_compiling,
        "mark_dynamic": _ignored,
        "mark_static": _ignored,
        "mark_static_address": _ignored,
        "maybe_mark_dynamic": _ignored,
        "reset": compiler.reset,
    },
    # It lets `vmap` index by a batched number, which ours does anyway.
    "torch._dynamo._trace_wrapped_higher_order_op": {"TransformGetItemToIndex": nullcontext},
    # Programs may set any switch of PyTorch's compilers, and none has an effect.
    "torch._dynamo.config": {"cache_size_limit": 8, "recompile_limit": 8, "suppress_errors": False},
    "torch._inductor.config": {"cpp": SimpleNamespace(), "triton": SimpleNamespace()},
    "torch._dynamo.utils": {"is_compile_supported": lambda device_type: True},
    "torch.distributed._tensor": _PLACEMENTS,
    "torch.distributed.tensor": _PLACEMENTS,
    "torch.distributed.tensor.placement_types": _PLACEMENTS,
    "torch.fx": {"wrap": _unchanged},
    "torch.jit.annotations": {
        **{name: getattr(typing, name) for name in ("Any", "Dict", "List", "Optional", "Tuple")},
        **{f"BroadcastingList{length}": _BROADCASTING_LIST for length in (1, 2, 3)},
    },
    "torch.library": {"register_fake": _register_fake},
    "torch.onnx": {"is_in_onnx_export": _never, "register_custom_op_symbolic": _ignored},
    "torch.onnx.symbolic_helper": {"parse_args": lambda *kinds: _unchanged},
    "torch.ops": {"load_library": _load_library},
}
