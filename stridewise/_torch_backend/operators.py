"""Which of our operators each ATen operator is.

PyTorch's functions take their parameters from ATen's schemas, and ours take theirs from PyTorch, so
most are simply our function of the same name. The rest only rearrange arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import stridewise
import stridewise.nn.functional as F
from stridewise._torch_backend import attention, layers
from stridewise._torch_backend.fallbacks import Unsupported
from stridewise.eager.core.declare import FUNCTIONS
from stridewise.eager.core.tensor import Tensor

Function = Callable[..., Any]

METHODS = (
    "copy_",
    "expand",
    "new_empty",
    "new_empty_strided",
    "new_full",
    "new_ones",
    "new_zeros",
    "repeat",
    "unfold",
)
FUNCTIONALS = (
    "celu", "channel_shuffle", "gelu", "glu", "hardshrink",
    "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "pixel_shuffle",
    "pixel_unshuffle", "silu", "softplus", "softshrink", "threshold",
)  # fmt: skip
ADAPTERS: dict[str, Function] = {
    **{name: getattr(Tensor, name) for name in METHODS},
    **{name: getattr(F, name) for name in FUNCTIONALS},
    # Our layout may differ from PyTorch's, and nothing is written through a functional view.
    "view": Tensor.reshape,
    "_unsafe_view": Tensor.reshape,
    "alias": Tensor.detach,
    "lift_fresh_copy": Tensor.clone,
    "prims.convert_element_type": Tensor.to,
    "sym_size": Tensor.size,
    "sym_numel": Tensor.numel,
    "_unsafe_index_put": Tensor.index_put,
    "convolution": stridewise.convolution,
    "native_layer_norm": stridewise.native_layer_norm,
    "_scaled_dot_product_flash_attention_for_cpu": attention.forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.backward,
    "_native_multi_head_attention": layers.multi_head_attention,
    "_transformer_encoder_layer_fwd": layers.encoder_layer,
    "linalg_vector_norm": stridewise.linalg.vector_norm,
    "block_diag": lambda blocks: stridewise.block_diag(*blocks),
}


def counterpart(operator: Any) -> Function | None:
    """Our function for one overload of an ATen operator, if we have one."""
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    overload = str(operator).removeprefix("aten.")  # Other namespaces stay in the name.
    name = overload.rpartition(".")[0]
    return ADAPTERS.get(overload) or ADAPTERS.get(name) or FUNCTIONS.get(name)


def adapts(*names: str) -> Callable[[Function], Function]:
    """Register a function under the names of operators, or of single overloads."""

    def register(function: Function) -> Function:
        ADAPTERS.update(dict.fromkeys(names, function))
        return function

    return register


@adapts("view.dtype")
def _reinterpret(x: Tensor, dtype: Any) -> Tensor:
    raise Unsupported("it reads the bytes of one dtype as another")


@adapts("slice")
def sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@adapts("index", "_unsafe_index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@adapts("_to_copy")
def _to_copy(x: Tensor, layout: Any = None, pin_memory: Any = None, **options: Any) -> Tensor:
    return x.to(**{name: each for name, each in options.items() if each is not None}, copy=True)


@adapts("copy")
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return stridewise.empty_like(x).copy_(source)


@adapts("embedding")
def _embedding(weight: Tensor, indices: Tensor, *only_for_gradients: Any) -> Tensor:
    return stridewise.embedding(weight, indices)


@adapts("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.softmax(dim, stridewise.float32 if half_to_float else None)


@adapts("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.log_softmax(dim, stridewise.float32 if half_to_float else None)


@adapts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    result = F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    return result, x.new_empty(0), x.new_empty(0)


def gradients(
    function: Function, grad: Tensor, operands: Sequence[Any], wanted: Sequence[bool] | None = None
) -> list[Tensor | None]:
    """A backward operator, from our own derivatives. What they do not need is dead code."""
    wanted = wanted or [True] * len(operands)
    leaves = [x.detach().requires_grad_() if wants else x for x, wants in zip(operands, wanted)]
    with stridewise.enable_grad():
        chosen = [leaf for leaf, wants in zip(leaves, wanted) if wants]
        found = iter(stridewise.autograd.grad(function(*leaves), chosen, grad))
    return [next(found) if wants else None for wants in wanted]


def _input_gradient(forward: Function, grad: Tensor, x: Tensor, *settings: Any) -> Tensor | None:
    return gradients(lambda x: forward(x, *settings), grad, [x])[0]


def _adaptive_pool_gradient(
    pool: Function, rank: int, grad: Tensor, x: Tensor, *indices: Tensor
) -> Tensor | None:
    return _input_gradient(pool, grad, x, grad.shape[-rank:])


def _max_pool_gradient(pool: Function, grad: Tensor, x: Tensor, *settings: Any) -> Tensor | None:
    """Finding the maxima again is quicker than scattering by the indices, which come last."""
    return _input_gradient(pool, grad, x, *settings[:-1])


def _adapt_pools(rank: int) -> None:
    mean, greatest, adaptive_mean, adaptive_greatest = (
        getattr(F, f"{kind}_pool{rank}d") for kind in ("avg", "max", "adaptive_avg", "adaptive_max")
    )
    pools = {
        f"avg_pool{rank}d": (mean, partial(_input_gradient, mean)),
        f"max_pool{rank}d_with_indices": (
            partial(greatest, return_indices=True),
            partial(_max_pool_gradient, greatest),
        ),
        f"_adaptive_avg_pool{rank}d": (
            adaptive_mean,
            partial(_adaptive_pool_gradient, adaptive_mean, rank),
        ),
        f"adaptive_max_pool{rank}d": (
            partial(adaptive_greatest, return_indices=True),
            partial(_adaptive_pool_gradient, adaptive_greatest, rank),
        ),
    }
    for name, (forward, backward) in pools.items():
        ADAPTERS.update({name: forward, f"{name}_backward": backward})


_adapt_pools(2)
_adapt_pools(3)


@adapts("convolution_backward")
def _convolution_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any
) -> list[Tensor | None]:
    *geometry, wanted = settings
    operands = x, weight, grad.new_zeros(grad.size(1))
    return gradients(lambda *each: stridewise.convolution(*each, *geometry), grad, operands, wanted)
