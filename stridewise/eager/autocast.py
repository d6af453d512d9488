"""Mixed precision: some operators convert their floating-point arguments before they run.

The operator that the user called decides. Autocast is off inside it, so a composite's precision
does not depend on what it is written in.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from stridewise.eager import dtypes
from stridewise.eager.dtypes import DType
from stridewise.eager.state import ThreadState, local
from stridewise.eager.tensor import Tensor

# The threads that have autocast on. While it is empty, operators need not look at their own.
AUTOCASTING: set[ThreadState] = set()

IN_LOW_PRECISION = frozenset((
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "linear", "vecdot", "prelu",
    "scaled_dot_product_attention", "tensordot", "inner", "multi_dot",
))  # fmt: skip
# These leave autocast on inside, so that only their matrix products, if any, are converted.
BY_PARTS = frozenset(("einsum", "matrix_power", "multi_head_attention_forward"))
IN_FLOAT32 = frozenset((
    # Losses.
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "cross_entropy", "ctc_loss", "hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss",
    "margin_ranking_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "nll_loss",
    "poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss", "triplet_margin_loss",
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


def switch(dtype: DType | None) -> DType | None:
    """Set this thread's low precision, or None for no autocast. Returns the earlier setting."""
    state = local.state
    before, state.autocast = state.autocast, dtype
    if dtype is None:
        AUTOCASTING.discard(state)
    else:
        AUTOCASTING.add(state)
    return before


@contextlib.contextmanager
def setting(dtype: DType | None) -> Iterator[None]:
    """`switch` for the length of a block."""
    before = switch(dtype)
    try:
        yield
    finally:
        switch(before)


def call(name: str, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator on a thread that has autocast on."""
    low = switch(None)
    try:
        dtype = low if name in IN_LOW_PRECISION else None
        if name in IN_FLOAT32 or (name == "pad" and _repeats_edges(*args, **kwargs)):
            dtype = dtypes.float32
        if dtype is None or kwargs.get("out") is not None:
            return operator(*args, **kwargs)
        return operator(*converted(args, dtype), **converted(kwargs, dtype))
    finally:
        switch(low)


def _repeats_edges(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    """The paddings that PyTorch does in float32."""
    return mode == "replicate" or (mode == "reflect" and len(pad) < 6)


def converted(value: Any, dtype: DType) -> Any:
    """Convert the tensors in a value, except those in float64, which is never an accident."""
    if isinstance(value, Tensor):
        is_eligible = value.dtype.is_floating_point and value.dtype is not dtypes.float64
        return value.to(dtype) if is_eligible and value.is_cpu else value
    if type(value) in (list, tuple):
        return type(value)([converted(item, dtype) for item in value])
    if type(value) is dict:
        return {key: converted(item, dtype) for key, item in value.items()}
    return value
