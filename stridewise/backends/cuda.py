"""Switches for cuBLAS, which change nothing: float32 products are always computed in full."""

from types import SimpleNamespace

from stridewise.cuda import is_available

__all__ = ["is_built", "matmul"]

matmul = SimpleNamespace(
    allow_tf32=False,
    allow_fp16_reduced_precision_reduction=True,
    allow_bf16_reduced_precision_reduction=True,
    fp32_precision="none",
)


def is_built() -> bool:
    return is_available()
