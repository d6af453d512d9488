"""Large composites as one kernel, where nothing needs to see the primitives that they call.

Such a function must follow from its arguments alone. It is traced once for each set of specs and
of other values, so a number that changes from call to call has to come in `Operands`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from stridewise.eager.autograd.history import requires_grad
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.overrides import PLAIN_TYPES
from stridewise.eager.core.primitive import arrays_of
from stridewise.eager.core.spec import Size, Spec
from stridewise.eager.core.state import AUTOGRAD, local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.writes import begin_write, end_write, is_read_only
from stridewise.eager.generated import primitives, table
from stridewise.eager.generated.table import Operation, Slot, map_arguments
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.generator import Generator

F = TypeVar("F", bound=Callable[..., Any])

# The operators that pass over memory several times, and whose numbers seldom change.
OPERATORS = frozenset({
    "addmm", "baddbmm", "linear",
    *(f"{name}{rank}d" for rank in (1, 2, 3) for name in (
        "conv", "conv_transpose", "max_pool", "avg_pool", "lp_pool", "adaptive_avg_pool",
        "adaptive_max_pool",
    )),
    "batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm",
    "alpha_dropout", "dropout",
    "celu", "elu", "glu", "hardshrink", "hardsigmoid", "log_softmax", "logsigmoid",
    "mish", "prelu", "selu", "softmax", "softplus", "softshrink", "softsign", "tanhshrink",
    "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "l1_loss", "mse_loss",
    "smooth_l1_loss",
    "all", "aminmax", "any", "count_nonzero", "logsumexp", "max", "mean", "min", "nanmean",
    "nansum", "std", "std_mean", "var", "var_mean",
    "cdist", "cosine_similarity", "norm", "normalize", "pairwise_distance", "vector_norm",
    "cross", "gather", "grid_sample", "index_select", "interpolate", "isclose", "pad",
    "take_along_dim", "tril", "triu",
})  # fmt: skip


class Operands(tuple[Any, ...]):
    """Numbers that are only ever operands of primitives, so one kernel serves all their values."""

    __slots__ = ()


class _Unsuitable(Exception):
    """An argument must be seen by the dispatcher, or cannot be part of a key."""


@trusted
def may_fuse(*arguments: Any) -> bool:
    """Whether one of a function's arguments is large, and this thread is in no mode."""
    state = local.state
    if state.included:  # First, since a capture's sizes may be symbolic.
        return False
    for each in arguments:
        spec = each._spec if isinstance(each, Tensor) else each
        if type(spec) is Spec and spec.numel >= primitives.LARGE:
            break
    else:
        return False
    is_in_a_mode = state.level or state.watcher or state.autocast is not None
    return table.is_enabled and spec.device is CPU and not is_in_a_mode and not HOST.kernels


def run_fused(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The function's result, or `NotImplemented` if nothing was done. Ask `may_fuse` first."""
    key: list[Any] = [function, dtypes._default, *kwargs]
    operands: list[Any] = []
    try:
        _describe((*args, *kwargs.values()), key, operands, local.state.allowed)
    except _Unsuitable:
        return NotImplemented
    kernel = table.kernel_for(
        tuple(key), lambda: Operation(function, *map_arguments(_as_slots, (args, kwargs)))
    )
    return NotImplemented if kernel is None else _launch(kernel, operands)


def fused(function: F) -> F:
    """Declare that a function may run as one kernel. Operators are listed in `OPERATORS`."""

    @functools.wraps(function)
    def fusing(*args: Any) -> Any:
        result = run_fused(function, args, {}) if may_fuse(*args) else NotImplemented
        return function(*args) if result is NotImplemented else result

    return cast(F, fusing)


def _launch(kernel: table.Kernel, operands: list[Any]) -> Any:
    values = arrays_of(operands)
    if not kernel.suits(values):
        return NotImplemented
    if not kernel.writes:
        return kernel.returned(kernel(values), operands)
    targets, allowed_keys = [operands[at] for at in kernel.writes], local.state.allowed
    if any(is_read_only(each) or each._storage.keys & allowed_keys for each in targets):
        return NotImplemented
    for each in targets:
        begin_write(each)
    arrays = kernel(values)
    for at, count in kernel.writes.items():
        end_write(operands[at], count)
    return kernel.returned(arrays, operands)


def _describe(values: Any, key: list[Any], operands: list[Any], allowed_keys: int) -> None:
    """Add what the values are to a key, and what changes from call to call to the operands."""
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            spec = value._spec
            if kind not in PLAIN_TYPES or spec.device is not CPU:
                raise _Unsuitable
            # A storage keeps its Autograd key when a weight is frozen, or a tensor detached.
            keys = value._storage.keys & allowed_keys
            if keys and (keys != AUTOGRAD or requires_grad(value)):
                raise _Unsuitable
            key.append(spec)
            operands.append(value)
        elif kind is Generator or (type(values) is Operands and kind in (int, float)):
            key.append(kind)
            operands.append(value)
        elif kind in (tuple, list, dict, Operands):
            key.append((kind, *value) if kind is dict else (kind, len(value)))
            _describe(value.values() if kind is dict else value, key, operands, allowed_keys)
        elif kind is float:
            key.append(value.hex())  # This tells 0.0 from -0.0, and NaN is itself.
        elif kind.__hash__ is None or (isinstance(value, tuple) and kind is not Size):
            raise _Unsuitable
        else:
            key.append((kind, value))


def _as_slots(value: Any) -> Any:
    """The value, with a slot for each operand that `_describe` finds."""
    if type(value) is Operands:
        numbers = [Slot(type(each)) if type(each) in (int, float) else each for each in value]
        return map_arguments(_as_slots, tuple(numbers))
    if isinstance(value, Tensor):
        return Slot(value._spec)
    return Slot(Generator) if type(value) is Generator else value
