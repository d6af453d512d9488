"""Switches for cuBLAS. Those for TF32 are other names for `set_float32_matmul_precision`."""

from stridewise.cuda import is_available
from stridewise.eager.ops.python.settings import MATMUL_PRECISION, set_float32_matmul_precision

__all__ = ["is_built", "matmul"]


class _Matmul:
    # These two change nothing.
    allow_fp16_reduced_precision_reduction = True
    allow_bf16_reduced_precision_reduction = True

    _full_precision = "none"  # Which of its two names was given last.

    @property
    def allow_tf32(self) -> bool:
        return MATMUL_PRECISION.get() != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        self.fp32_precision = "tf32" if allowed else "ieee"

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else self._full_precision

    @fp32_precision.setter
    def fp32_precision(self, name: str) -> None:
        if name not in ("none", "ieee", "tf32"):
            raise RuntimeError(f"unknown precision {name!r}: expected 'none', 'ieee' or 'tf32'")
        set_float32_matmul_precision("high" if name == "tf32" else "highest")
        if name != "tf32":
            self._full_precision = name


matmul = _Matmul()


def is_built() -> bool:
    return is_available()
