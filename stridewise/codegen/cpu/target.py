"""What code generation needs to know of a processor."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys

import llvmlite.binding as binding

from stridewise.eager.runtime import platform

# What code may be held to, and the prefixes of the features that this turns off.
BEYOND = {"avx512": (), "avx2": ("avx512", "avx10", "avxvnni", "evex", "amx")}
ARCHITECTURES = {"x86_64": "x86-64", "aarch64": "generic", "arm64": "generic"}  # Their oldest CPUs.
# Asked for once: a fork in the middle of a call of LLVM would leave llvmlite's lock held.
TRIPLE: str = binding.get_process_triple()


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
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def system(self) -> str:
        return next(word for word in self.triple.split("-") if word in platform.SYSTEM_CALLS)

    @property
    def calls(self) -> platform.SystemCalls:
        return platform.SYSTEM_CALLS[self.system]

    @property
    def baseline(self) -> Target:
        """What every processor of its architecture can run."""
        cpu = ARCHITECTURES[self.triple.partition("-")[0]]
        return dataclasses.replace(self, cpu=cpu, features="", vector_bits=128)

    @property
    def has_masks_in_vectors(self) -> bool:
        """It has masked loads, but no registers for their masks."""
        return self.has("avx") and not self.has("avx512f")

    @property
    def registers(self) -> int:
        """How many vectors it holds."""
        return 16 if self.is_x86 and self.vector_bits < 512 else 32

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.vector_bits == 512 and self.has("avx512bf16")

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86


def why_no_code() -> str | None:
    """Why code cannot be generated for this machine, if it cannot. LLVM would abort the process."""
    architecture, *words = TRIPLE.split("-")
    is_known = architecture in ARCHITECTURES and not platform.SYSTEM_CALLS.keys().isdisjoint(words)
    is_windows_on_arm = "windows" in words and architecture != "x86_64"
    if is_known and not is_windows_on_arm and sys.maxsize > 2**32:
        return None
    return f"Stridewise cannot generate code for this machine ({TRIPLE})"


@functools.cache
def host() -> Target:
    if reason := why_no_code():
        raise RuntimeError(reason)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, features = TRIPLE, binding.get_host_cpu_features()
    if not triple.startswith("x86"):
        features.update(platform.arm_features())
    elif "windows" in triple:
        triple += "-elf"  # With Windows' calling convention, in the format that LLVM loads best.
    limit = os.environ.get("STRIDEWISE_CPU_CAPABILITY", "avx512").lower()
    if limit not in BEYOND:
        raise ValueError(f"STRIDEWISE_CPU_CAPABILITY must be one of {list(BEYOND)}, not {limit!r}")
    features.update({name: False for name in features if name.startswith(BEYOND[limit])})
    bits = 512 if features.get("avx512bw") else 256 if features.get("avx2") else 128
    return Target(triple, binding.get_host_cpu_name(), features.flatten(), bits)
