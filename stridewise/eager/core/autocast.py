"""Mixed precision: some operators convert their floating-point arguments before they run.

The operator that the user called decides. Autocast is off inside it, so a composite's precision
does not depend on what it is written in.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.state import ThreadState, local
from stridewise.eager.core.tensor import Tensor

Precisions = Mapping[str, DType]  # The low precision of each type of device that has one.

# The threads that have autocast on. While it is empty, operators need not look at their own.
AUTOCASTING: set[ThreadState] = set()

IN_LOW_PRECISION = frozenset((
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "linear", "vecdot", "prelu",
    "scaled_dot_product_attention", "tensordot", "inner", "multi_dot",
))  # fmt: skip
# These leave autocast on inside, so that only their matrix products, if any, are converted.
BY_PARTS = frozenset(("einsum", "matrix_power", "multi_head_attention_forward"))
LOSSES = frozenset((
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "cross_entropy", "ctc_loss", "hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss",
    "margin_ranking_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "nll_loss",
    "poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss", "triplet_margin_loss",
))  # fmt: skip
IN_FLOAT32_ON_CUDA = LOSSES | frozenset((
    "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "pow",
    "reciprocal", "rsqrt", "sinh", "softplus", "tan", "softmax", "softmin", "log_softmax",
    "sum", "prod", "cumsum", "cumprod", "logsumexp", "norm", "normalize", "renorm", "layer_norm",
    "group_norm", "dist", "pdist", "cdist", "cosine_similarity", "interpolate",
))  # fmt: skip
IN_FLOAT32_ON_CPU = LOSSES | frozenset((
    # Linear algebra.
    "cholesky", "cholesky_ex", "cholesky_inverse", "cholesky_solve", "cond", "eig", "eigh",
    "eigvals", "eigvalsh", "inv", "inv_ex", "inverse", "lstsq", "lu_solve", "matrix_rank",
    "pinverse", "qr", "solve", "svd", "svdvals", "tensorinv", "tensorsolve", "trace",
    "triangular_solve",
    # Fourier transforms.
    *[kind + dims for kind in ("fft", "ifft", "rfft", "irfft") for dims in ("", "2", "n")],
    "hfft", "ihfft",
    # Others.
    "adaptive_avg_pool3d", "adaptive_max_pool3d", "avg_pool3d", "max_pool3d", "max_unpool2d",
    "max_unpool3d", "cdist", "grid_sample", "nanquantile", "polar", "prod", "quantile",
    "view_as_complex",
))  # fmt: skip


@trusted
def low_precision(device_type: str) -> DType | None:
    """This thread's, if it has autocast on for a type of device."""
    return (local.state.autocast or {}).get(device_type)


@trusted
def changed(device_type: str, dtype: DType | None) -> Precisions | None:
    """This thread's setting, with another precision, or with none, for one type of device."""
    wanted = {**(local.state.autocast or {}), device_type: dtype}
    return _interned(frozenset((kind, low) for kind, low in wanted.items() if low is not None))


@functools.cache
def _interned(items: frozenset[tuple[str, DType]]) -> Precisions | None:
    """Equal settings are one object, since guards compare them by identity."""
    return dict(items) or None


@trusted
def switch(precisions: Precisions | None) -> Precisions | None:
    """Change this thread's setting, where None is no autocast. Returns the earlier one."""
    state = local.state
    before, state.autocast = state.autocast, precisions
    if precisions is None:
        AUTOCASTING.discard(state)
    else:
        AUTOCASTING.add(state)
    return before


@contextlib.contextmanager
def setting(precisions: Precisions | None) -> Iterator[None]:
    """`switch` for the length of a block."""
    before = switch(precisions)
    try:
        yield
    finally:
        switch(before)


def call(name: str, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator on a thread that has autocast on."""
    precisions = switch(None)
    try:
        for device_type, low in (precisions or {}).items() if kwargs.get("out") is None else ():
            if name in IN_LOW_PRECISION:
                args, kwargs = converted(args, kwargs, low, device_type)
            elif _needs_float32(name, device_type, args, kwargs):
                args, kwargs = converted(args, kwargs, dtypes.float32, device_type)
        return operator(*args, **kwargs)
    finally:
        switch(precisions)


def _needs_float32(name: str, device_type: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if device_type == "cuda":
        return name in IN_FLOAT32_ON_CUDA
    return name in IN_FLOAT32_ON_CPU or (name == "pad" and _repeats_edges(*args, **kwargs))


def _repeats_edges(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    """The paddings that PyTorch does in float32."""
    return mode == "replicate" or (mode == "reflect" and len(pad) < 6)


def converted(args: Any, kwargs: Any, dtype: DType, device_type: str) -> tuple[Any, Any]:
    """Convert the arguments' tensors on one type of device. One in float64 is never an accident."""

    def convert(tensor: Tensor) -> Tensor:
        is_eligible = tensor.dtype.is_floating_point and tensor.dtype is not dtypes.float64
        return tensor.to(dtype) if is_eligible and tensor.device.type == device_type else tensor

    args = pytree.map_tensors(convert, args, pytree.exact)
    return args, kwargs and pytree.map_tensors(convert, kwargs, pytree.exact)
