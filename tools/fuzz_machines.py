"""Other machines to run compiled code on: narrower vectors, and memory between guard pages."""

import collections
import contextlib
import ctypes
import dataclasses
import math
import mmap
import sys
from unittest import mock

import numpy as np

from stridewise.codegen.cpu import executable, kernels, prefetch, schedule, stored
from stridewise.codegen.cpu.target import BEYOND, host
from stridewise.eager.core.primitive import PRIMITIVES
from stridewise.eager.generated import primitives, table
from stridewise.eager.runtime import memory
from stridewise.passes.freezing import preparations
from stridewise.passes.pieces import cutting

# Vector bits, and the prefixes of the features that are turned off.
MACHINES = {
    "host": (None, ()),
    "16 lanes": (512, ()),
    "8 lanes": (256, ()),
    "4 lanes": (128, ()),
    "no AVX-512": (256, ("avx512", "avx10", "evex", "amx")),
    "no VNNI": (None, ("avx512vnni", "avxvnni", "avx512bf16")),
    "AVX2 alone": (256, BEYOND["avx2"]),
    "no AVX": (128, ("avx", "evex", "amx", "fma", "f16c", "vaes", "vpclmulqdq", "xop")),
}


def target_named(name):
    """A processor whose code runs on this one."""
    bits, lacking = MACHINES[name]
    features = [
        f"-{feature[1:]}" if feature[1:].startswith(lacking) else feature
        for feature in host().features.split(",")
    ]
    return dataclasses.replace(
        host(), vector_bits=bits or host().vector_bits, features=",".join(features)
    )


def compiling_for(name):
    return mock.patch.object(executable, "host", return_value=target_named(name))


def _without_stored_graphs():
    """Their keys know nothing of what is patched here."""
    return mock.patch.object(stored, "key_for", return_value=None)


@contextlib.contextmanager
def in_pieces():
    """Cut every graph wherever it can be, as if it were long and repeated itself."""
    with mock.patch.multiple(cutting, LONG=0, MOST_DISTINCT=math.inf), _without_stored_graphs():
        yield


@contextlib.contextmanager
def as_if_huge():
    """Schedule small tensors as those beyond the cache are: streamed out, and prefetched."""
    with (
        mock.patch.object(schedule, "STREAMING_BYTES", 64),
        mock.patch.object(prefetch, "LARGE_BYTES", 64),
        mock.patch.object(kernels, "_cache", collections.OrderedDict()),
        _without_stored_graphs(),
    ):
        yield


def _forbid(page):
    span = ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        return ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_ulong()))
    return ctypes.CDLL(None).mprotect(*span, 0) == 0


@contextlib.contextmanager
def fenced_memory(at_end):
    """Start or end each new tensor at a page that kills the process when it is touched."""

    def take(nbytes):
        page = mmap.PAGESIZE
        end = page + -(-nbytes // page) * page
        block = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
        assert all(_forbid(block.ctypes.data + start) for start in (0, end))
        return block, end - nbytes if at_end else page

    with (
        mock.patch.object(memory, "ALIGNED_FROM", 1),
        mock.patch.object(memory._cache, "take", take),
        mock.patch.object(preparations, "new_block", take),
        mock.patch.object(schedule, "STREAMING_BYTES", 2**80),  # It needs aligned memory.
        _without_stored_graphs(),
    ):
        yield


@contextlib.contextmanager
def everything_large():
    """Eager mode generates every operation that it can, however small."""

    def forget_sizes():
        for primitive in PRIMITIVES.values():
            primitive._plans.clear()
            getattr(primitive, "_ready", {}).clear()

    limits = dict.fromkeys(("LARGE", "LARGE_STREAM", "LARGE_IN_HALVES"), 1)
    forget_sizes()
    try:
        with mock.patch.multiple(primitives, **limits), table.use_generated_kernels(True):
            yield
    finally:
        forget_sizes()
