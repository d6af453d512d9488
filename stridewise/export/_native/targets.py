"""The processors that can be named."""

from __future__ import annotations

import dataclasses

import llvmlite.binding as binding

from stridewise.codegen.cpu.target import Target, host

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# LLVM knows each name's features, but will not tell. These are the ones that our schedules ask for.
FAMILIES = (
    (X86, "", 128, "x86-64 x86-64-v2"),
    (X86, AVX2, 256, "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3"),
    (X86, f"{AVX2},+avxvnni", 256, "alderlake"),
    (X86, AVX512, 512, "x86-64-v4 skylake-avx512"),
    (X86, f"{AVX512},+avx512vnni", 512, "cascadelake icelake-server"),
    (X86, f"{AVX512},+avx512vnni,+avx512bf16", 512, "sapphirerapids znver4 znver5"),
    (ARM, "+neon", 128, "aarch64 cortex-a53 cortex-a72"),
    (ARM, "+neon,+dotprod", 128, "cortex-a76 neoverse-n1"),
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
    return dataclasses.replace(TARGETS.get(cpu or "native", host()), is_loaded=False)
