"""The check that a processor has every instruction that an object's kernels may use."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.codegen.cpu.llvm import I1, I32, I64, VOID, Function, Value, Variable
from stridewise.codegen.cpu.target import Target
from stridewise.eager.runtime.platform import AT_HWCAP, HWCAP_BITS

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x80000000  # The first leaf of the second range.


class Flag(NamedTuple):
    """Where `cpuid` reports a feature."""

    leaf: int
    subleaf: int
    register: int
    bit: int


def _flags(leaf: int, subleaf: int, register: int, bits: dict[str, int]) -> dict[str, Flag]:
    return {name: Flag(leaf, subleaf, register, bit) for name, bit in bits.items()}


# By LLVM's names. An object uses no feature that is not here.
X86_FLAGS = {
    **_flags(1, 0, ECX, {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20}),
    **_flags(1, 0, ECX, {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29}),
    **_flags(7, 0, EBX, {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}),
    **_flags(7, 0, EBX, {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
    **_flags(7, 0, ECX, {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11}),
    **_flags(7, 0, EDX, {"avx512fp16": 23}),
    **_flags(7, 1, EAX, {"avxvnni": 4, "avx512bf16": 5}),
    **_flags(EXTENDED + 1, 0, ECX, {"lzcnt": 5}),
}
SAVES_REGISTERS = Flag(1, 0, ECX, 27)  # Without it, `xgetbv` is itself an illegal instruction.
SAVED_STATES = {"avx": 0x06, "avx512f": 0xE6}  # What the system must keep across a switch.

# Machine code, since llvmlite can assemble only for the processor that it runs on.
CPUID, XGETBV = "read.cpuid", "read.xcr0"
_ROUTINES = {
    f"void @{CPUID}(i32, i32, ptr)": (
        "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
        "0fa2"  # cpuid
        "418900 41895804 41894808 4189500c"  # Store eax, ebx, ecx and edx at r8.
        "5b c3"  # pop rbx; ret
    ),
    f"i32 @{XGETBV}()": "31c9 0f01d0 c3",  # xor ecx, ecx; xgetbv; ret
}


def checkable_features(target: Target) -> list[str]:
    """Those of a target's features that `is_supported` asks for."""
    return [name for name in (X86_FLAGS if target.is_x86 else HWCAP_BITS) if target.has(name)]


def routines(target: Target) -> str:
    """A module that defines what `is_supported` calls."""
    definitions = []
    for signature, text in _ROUTINES.items() if target.is_x86 else ():
        code = bytes.fromhex(text)
        literal = "".join(f"\\{byte:02X}" for byte in code)
        prologue = f'prologue [{len(code)} x i8] c"{literal}"'
        definitions.append(f"define {signature} naked nounwind {prologue} {{ unreachable }}")
    return "\n".join(definitions)


def is_supported(function: Function, target: Target) -> Value:
    """Whether the processor that runs `function` can run a target's code."""
    features = checkable_features(target)
    if target.is_x86:
        return _x86_has(function, features, target.system)
    if target.system == "apple":  # Every Mac has them all.
        return function.constant(I1, True)
    needed = sum(1 << HWCAP_BITS[name] for name in features)
    return (function.call(I64, "getauxval", function.constant(I64, AT_HWCAP)) & needed).eq(needed)


def _x86_has(function: Function, features: list[str], system: str) -> Value:
    states = max([bits for name, bits in SAVED_STATES.items() if name in features], default=0)
    if system == "apple":  # macOS begins to keep AVX-512's registers when a thread first uses them.
        states &= SAVED_STATES["avx"]
    masks: dict[tuple[int, int, int], int] = {}
    for flag in [X86_FLAGS[name] for name in features] + [SAVES_REGISTERS] * bool(states):
        masks[flag[:3]] = masks.get(flag[:3], 0) | 1 << flag.bit
    holds = function.constant(I1, True)
    for (leaf, subleaf, register), mask in masks.items():
        # Past the last leaf of a range, a processor answers with another leaf's bits.
        holds &= _cpuid(function, leaf & EXTENDED, 0, EAX).compare("uge", leaf)
        holds &= (_cpuid(function, leaf, subleaf, register) & mask).eq(mask)
    if not states:
        return holds
    saved = Variable(function.constant(I32, 0))
    with function.when(holds):
        saved.set(function.call(I32, XGETBV))
    return (saved.get() & states).eq(states)


def _cpuid(function: Function, leaf: int, subleaf: int, register: int) -> Value:
    registers = function.stack(I32, 4)
    function.call(VOID, CPUID, *(function.constant(I32, x) for x in (leaf, subleaf)), registers)
    return registers.offset(register, I32).load(I32)
