"""Code for machines that this one is not: it is emitted and read, but not run."""

import re
import struct

import llvmlite.binding as binding
import pytest

import stridewise as torch
from stridewise import _compile, nn
from stridewise.capture.events import CompilerWarning
from stridewise.codegen.cpu import jit, target
from stridewise.codegen.cpu.llvm import Module
from stridewise.codegen.cpu.running.pool import define_pool
from stridewise.codegen.cpu.target import Target
from stridewise.export import ExportError
from stridewise.export._native import interface, targets
from stridewise.nn import functional as F
from tests.compiled import assert_same, noise

MAC = Target("arm64-apple-darwin23.0.0", "apple-m1", "+dotprod,+fullfp16,+lse", 128)
WINDOWS = Target("x86_64-pc-windows-msvc-elf", "x86-64", "", 128)
# All are in macOS's libSystem.
C_LIBRARY = """
    aligned_alloc bzero clock_gettime fclose fgetc fopen fread free lgamma_r memcpy memmove memset
    sched_yield pthread_attr_destroy pthread_attr_init pthread_attr_setstacksize
    pthread_cond_broadcast pthread_cond_init pthread_cond_wait pthread_create pthread_detach
    pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock
"""


def mach_o_symbols(code):
    """The names that an object offers, and those that it needs."""
    at, (commands,) = 32, struct.unpack_from("<I", code, 16)
    for _ in range(commands):
        kind, size, *fields = struct.unpack_from("<6I", code, at)
        if kind == 2:  # The symbol table.
            break
        at += size
    table, count, strings, _ = fields
    found = {0x0F: set(), 0x01: set()}
    for start, kind in struct.iter_unpack("<IB11x", code[table : table + 16 * count]):
        name = code[strings + start : code.index(0, strings + start)].decode()
        found.get(kind, set()).add(name.removeprefix("_"))
    return found.values()


def test_an_object_for_a_mac_needs_only_its_c_library(tmp_path, monkeypatch):
    class Model(nn.Conv2d):
        def forward(self, x):
            tokens = super().forward(x).lgamma().half().float().flatten(2)
            return F.scaled_dot_product_attention(tokens, tokens, tokens).sort().values

    program = torch.export.export(Model(3, 8, 3), (noise(1, 3, 6, 6),))
    monkeypatch.setattr(targets, "host", lambda: MAC)
    torch.export.build(program, tmp_path)
    code = (tmp_path / "model.o").read_bytes()
    assert struct.unpack_from("<4I", code) == (0xFEEDFACF, 0x0100000C, 0, 1)  # An arm64 object.
    offered, needed = mach_o_symbols(code)
    assert offered == {f"model_{name}" for name in interface.FUNCTIONS}
    assert {"lgamma_r", "pthread_create"} <= needed <= set(C_LIBRARY.split())


def test_on_arm_the_pool_orders_its_memory():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    define_pool(module := Module(MAC))
    words = set(re.findall(r"^\t(\w+)", jit.assembly(str(module), MAC), re.MULTILINE))
    assert {"ldar", "stlr", "ldaddal", "swpal"} <= words
    assert words.isdisjoint({"ldapr", "ldapur", "ldadd", "ldadda", "ldaddl", "swp", "swpa", "swpl"})


def test_no_object_is_built_for_windows(tmp_path, monkeypatch):
    program = torch.export.export(torch.neg, (noise(3),))
    monkeypatch.setattr(targets, "host", lambda: WINDOWS)
    with pytest.raises(ExportError, match="cannot be built for Windows"):
        torch.export.build(program, tmp_path)


@pytest.mark.parametrize(
    "triple",
    ["riscv64-unknown-linux-gnu", "i686-pc-linux-gnu", "x86_64-unknown-freebsd14.0"],
)
def test_an_unknown_machine_gets_a_warning_and_eager_mode(triple, monkeypatch):
    monkeypatch.setattr(target, "TRIPLE", triple)
    monkeypatch.setattr(jit, "object_code", None)
    for function in (lambda x: x.exp().sum(), nn.Linear(3, 2)):
        with pytest.warns(CompilerWarning, match=f"runs eagerly: .*{triple}"):
            compiled = torch.compile(function)
        assert_same(compiled(noise(3)), function(noise(3)), exact=True)
        assert torch.stats(compiled).graphs_compiled == 0
    with torch.use_generated_kernels(True), pytest.warns(match=f"keeps to NumPy: .*{triple}"):
        assert _compile._generate(None) is None
    with pytest.raises(RuntimeError, match=triple):
        target.host.__wrapped__()
