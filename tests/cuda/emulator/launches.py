"""The stand-in's NVRTC, which is g++, and its kernels, which check what they are given."""

import atexit
import ctypes
import dataclasses
import functools
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.cuda.emulator.arrays import ndarray
from tests.cuda.emulator.driver import by_name
from tests.cuda.emulator.machine import IS_SANITIZED, machine, require

HERE = Path(__file__).parent
CHECKS = ("-fsanitize=alignment",)
if IS_SANITIZED:
    CHECKS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
OPTIONS = ("-O0", "-ffp-contract=off", "-fno-exceptions", "-fno-strict-aliasing", "-w", *CHECKS)
KERNEL_NAME = re.compile(r"__global__ void (?:__launch_bounds__\([\d, ]+\)\s)?(\w+)\(")


class NVRTCError(RuntimeError):
    pass


@dataclasses.dataclass
class Program:
    source: str
    code: bytes = b""
    log: str = ""


@functools.cache
def _folder():
    folder = tempfile.mkdtemp(prefix="emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(source, *options):
    """The library's path, and the compiler's complaints if there is none."""
    library = Path(tempfile.mkdtemp(dir=_folder())) / "library.so"
    command = ["g++", "-std=c++17", "-pipe", "-shared", "-fPIC", *options, "-o", library]
    result = subprocess.run([*command, "-xc++", "-"], input=source, capture_output=True, text=True)
    return library, result.returncode and result.stderr


@functools.cache
def _scheduler():
    path, complaints = _build((HERE / "scheduler.cpp").read_text(), "-O1", "-fcf-protection=none")
    assert not complaints, complaints
    launch = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL).emulator_launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_int, ctypes.c_bool)
    return launch


def getVersion():
    return 0, int(IS_SANITIZED)  # No real version, so no cache confuses its code with NVRTC's.


def createProgram(src, name, headers, include_names):
    return Program(src)


def compileProgram(prog, options):
    require("--fmad=false" in options, "only code without fused multiply-adds is emulated")
    machine.counts["compilation"] += 1
    exports = [f"EXPORT({name})" for name in KERNEL_NAME.findall(prog.source)]
    source = "\n".join([(HERE / "cuda.h").read_text(), prog.source, *exports])
    # Linking to no library is much quicker. Those that kernels need are loaded for all.
    linking = () if IS_SANITIZED else ("-nostdlib",)
    path, complaints = _build(source, *OPTIONS, *linking)
    if complaints:
        prog.log = complaints
        raise NVRTCError("NVRTC_ERROR_COMPILATION (6)")
    prog.code = path.read_bytes()
    shutil.rmtree(path.parent)


def getCUBIN(prog):
    return prog.code[:-1]  # As CuPy does.


def getPTX(prog):
    return b"// The emulator has no PTX.\0"


def getProgramLog(prog):
    return prog.log


def destroyProgram(prog):
    pass


NVRTC = by_name(NVRTCError, getVersion, createProgram, compileProgram, destroyProgram)
NVRTC |= by_name(getCUBIN, getPTX, getProgramLog)


def is_whole_elf(image):
    """Whether both tables of headers, with which such a file ends, lie inside it."""
    programs, sections, *sizes = struct.unpack_from("<32xQQ6x4H", image)
    ends = programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]
    return image.startswith(b"\x7fELF") and max(ends) <= len(image)


class RawModule:
    def __init__(self, *, path=None):
        require(is_whole_elf(Path(path).read_bytes()), "the cubin is cut short")
        _scheduler()
        for name in ("libm.so.6", "libgcc_s.so.1"):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(path)

    def get_function(self, name):
        return RawKernel(self._library, name)


class RawKernel:
    def __init__(self, library, name):
        table = (ctypes.c_int * 3 * 512)()
        count = library[f"describe_{name}"](table)
        self.name, self._parameters = name, [tuple(each) for each in table[:count]]
        self._call = ctypes.cast(library[f"call_{name}"], ctypes.c_void_p)

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        require(type(blocks) is type(threads) is int, "a grid's sizes must be ints")
        require(0 < blocks < 2**31, f"{self.name} is launched with {blocks} blocks")
        require(0 < threads <= 1024 and threads % 32 == 0, f"a block has {threads} threads")
        require(type(args) is tuple, "the arguments must be a tuple")
        count = len(self._parameters)
        require(len(args) == count, f"{self.name} takes {count} arguments, not {len(args)}")
        require(8 * count <= 4096, "the parameters exceed 4 KiB")
        slots = [self._slot(at, each) for at, each in enumerate(args)]
        launch = functools.partial(self._run, blocks, threads, slots)
        if machine.capture is None:
            launch()
        else:
            machine.capture.append(launch)

    def _slot(self, at, argument):
        """CuPy passes an array as its address, and a NumPy scalar at its own width."""
        is_pointer, size, is_float = self._parameters[at]
        where = f"argument {at} of {self.name}"
        if isinstance(argument, ndarray):
            require(
                is_pointer and size == argument.itemsize, f"{where} is an array of another type"
            )
            argument = np.uint64(argument.data.ptr)
        require(isinstance(argument, np.generic), f"{where} has no definite width")
        if is_pointer:
            require(argument.dtype == np.uint64, f"{where} is not an address")
        else:
            kind = (argument.itemsize, argument.dtype.kind == "f")
            require(kind == (size, is_float), f"{where} is {argument.dtype}, which does not fit")
        return argument.tobytes().ljust(8, b"\0")

    def _run(self, blocks, threads, slots):
        machine.work("launch")
        pointers = [slot for slot, parameter in zip(slots, self._parameters) if parameter[0]]
        memory = [machine.block_at(int.from_bytes(slot, "little")) for slot in pointers]
        is_local = all(block.device_id == machine.local.device for block in memory)
        require(is_local, f"{self.name} is given another device's memory")
        with machine.lock:
            fault = _scheduler()(self._call, b"".join(slots), blocks, threads, machine.is_reversed)
        require(not fault, f"in {self.name}, {fault and fault.decode()}")
        require(all(block.is_intact for block in memory), f"{self.name} writes out of bounds")
