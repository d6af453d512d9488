"""What code generation needs to know of a processor."""

from __future__ import annotations

import dataclasses
import functools
import os

import llvmlite.binding as binding

# What code may be held to, and the prefixes of the features that this turns off.
BEYOND = {"avx512": (), "avx2": ("avx512", "avx10", "avxvnni", "evex", "amx")}


@dataclasses.dataclass(frozen=True)
class Target:
    """The processor that code is generated for."""

    triple: str
    cpu: str
    features: str
    vector_bits: int
    is_loaded: bool = True  # Its code runs in this process, and does not go into a file.

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_masks_in_vectors(self) -> bool:
        """It has masked loads, but no registers for their masks."""
        return self.has("avx") and not self.has("avx512f")

    @property
    def registers(self) -> int:
        """How many vectors it holds."""
        return 16 if self.triple.startswith("x86") and self.vector_bits < 512 else 32

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.vector_bits == 512 and self.has("avx512bf16")

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    limit = os.environ.get("STRIDEWISE_CPU_CAPABILITY", "avx512").lower()
    if limit not in BEYOND:
        raise ValueError(f"STRIDEWISE_CPU_CAPABILITY must be one of {list(BEYOND)}, not {limit!r}")
    features.update({name: False for name in features if name.startswith(BEYOND[limit])})
    bits = 512 if features.get("avx512bw") else 256 if features.get("avx2") else 128
    return Target(
        binding.get_process_triple(), binding.get_host_cpu_name(), features.flatten(), bits
    )
