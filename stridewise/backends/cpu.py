"""What programs ask about the processor."""

import importlib

__all__ = ["get_cpu_capability"]


def get_cpu_capability() -> str:
    """Its widest vector instructions: "AVX512", "AVX2" or "DEFAULT"."""
    has = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return "AVX512" if has.get("AVX512_SKX") else "AVX2" if has.get("AVX2") else "DEFAULT"
