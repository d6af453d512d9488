"""The state of the emulated GPUs, and their memory."""

import bisect
import collections
import ctypes
import threading
import weakref

GPUS = 2
TOTAL_BYTES = 1 << 32
ALIGNMENT = 512
UNWRITTEN = 0xFF  # Fresh memory holds NaN, or -1.

libc = ctypes.CDLL(None)
libc.memalign.restype = ctypes.c_void_p
libc.memalign.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
libc.free.argtypes = (ctypes.c_void_p,)
IS_SANITIZED = hasattr(libc, "__asan_init")
# A kernel that writes past the end of a block spoils these bytes. The sanitizer has its own.
FENCE = b"" if IS_SANITIZED else b"\xa5" * 16384


class Fault(AssertionError):
    """Something that CuPy or a GPU would refuse, or would silently get wrong."""


def require(holds, message):
    if not holds:
        raise Fault(message)


class PerThread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}
        self.entered = collections.defaultdict(list)  # The streams of `with` blocks, by GPU.


class Machine:
    def __init__(self):
        self.local, self.lock = PerThread(), threading.RLock()
        self.is_reversed = False
        self.counts = collections.Counter()  # Of launches, graphs, copies and so on.
        self.live = weakref.WeakValueDictionary()  # Blocks, by their addresses.
        self.starts = []
        self.unused = collections.defaultdict(list)  # Addresses, by GPU and size.

    @property
    def capture(self):
        """The launches that the current stream is collecting, or None."""
        return getattr(self.local.streams.get(self.local.device), "_captured", None)

    def work(self, what):
        require(self.capture is None, f"{what} while a stream is being captured")
        self.counts[what] += 1

    def block_at(self, address):
        with self.lock:
            block = self.live.get(self.starts[bisect.bisect(self.starts, address) - 1])
        require(block and block.ptr <= address <= block.ptr + block.size, "a pointer is dangling")
        return block

    def release_unused(self):
        with self.lock:
            for key in [key for key in self.unused if key[0] == self.local.device]:
                for address in self.unused.pop(key):
                    self.starts.remove(address)
                    libc.free(address)


machine = Machine()


class BaseMemory:
    @property
    def __array_interface__(self):
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.ptr, False)}


class Memory(BaseMemory):
    """A block from the pool. As with CuPy's, one that is freed is the next to be handed out."""

    def __init__(self, size):
        machine.work("allocation")
        if size > TOTAL_BYTES:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")
        # An atomic operation on a narrow element takes the whole word.
        self.size, self.device_id = max(size + -size % 4, 4), machine.local.device
        with machine.lock:
            unused = machine.unused[self.device_id, self.size]
            if not unused:
                unused.append(libc.memalign(ALIGNMENT, self.size + len(FENCE)))
                bisect.insort(machine.starts, unused[-1])
            self.ptr = unused.pop()
            machine.live[self.ptr] = self
        ctypes.memset(self.ptr, UNWRITTEN, self.size)
        ctypes.memmove(self.ptr + self.size, FENCE, len(FENCE))
        weakref.finalize(self, _free, (self.device_id, self.size), self.ptr).atexit = False

    @property
    def is_intact(self):
        return ctypes.string_at(self.ptr + self.size, len(FENCE)) == FENCE


def _free(key, address):
    machine.unused[key].append(address)
