"""The processors that can be named."""

from __future__ import annotations

import dataclasses

import llvmlite.binding as binding

from stridewise.codegen.cpu.target import Target, host
from stridewise.export._errors import ExportError
from stridewise.export._native.processors import checkable_features

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
SSE4 = "+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt"
AVX2 = f"{SSE4},+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
ICELAKE = f"{AVX512},+avx512vnni,+avx512vbmi,+avx512vbmi2"
# An object uses these features alone, since it has to check for them. The name only tunes the code.
FAMILIES = (
    (X86, "", 128, "x86-64"),
    (X86, SSE4, 128, "x86-64-v2"),
    (X86, AVX2, 256, "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3"),
    (X86, f"{AVX2},+avxvnni", 256, "alderlake"),
    (X86, AVX512, 512, "x86-64-v4 skylake-avx512"),
    (X86, f"{AVX512},+avx512vnni", 512, "cascadelake"),
    (X86, ICELAKE, 512, "icelake-server"),
    (X86, f"{ICELAKE},+avx512bf16", 512, "znver4 znver5"),
    (X86, f"{ICELAKE},+avx512bf16,+avx512fp16", 512, "sapphirerapids"),
    (ARM, "", 128, "aarch64 cortex-a53 cortex-a72"),
    (ARM, "+lse,+fullfp16,+dotprod", 128, "cortex-a76 neoverse-n1"),
)
TARGETS = {
    name: Target(triple, "generic" if name == "aarch64" else name, features, bits)
    for triple, features, bits, names in FAMILIES
    for name in names.split()
}


def target_named(cpu: str | None) -> Target:
    if cpu not in (None, "native", *TARGETS):
        raise ValueError(f"there is no CPU called {cpu!r}; choose one of {', '.join(TARGETS)}")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = TARGETS.get(cpu or "native") or host()
    if target.system == "windows":
        raise ExportError(
            "objects cannot be built for Windows; to build one for Linux, pass cpu=, "
            "such as 'x86-64-v3'"
        )
    features = ",".join(f"+{name}" for name in checkable_features(target))
    return dataclasses.replace(target, features=features, is_loaded=False)
