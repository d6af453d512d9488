"""The stand-in's devices, streams, events, graphs and pointers. Only NCCL's work is put off."""

import ctypes
import itertools
import time
import weakref

from tests.cuda.emulator.machine import (
    ALIGNMENT,
    GPUS,
    TOTAL_BYTES,
    BaseMemory,
    Memory,
    machine,
    require,
)

STREAMS = weakref.WeakValueDictionary()  # By their handles.


class CUDARuntimeError(RuntimeError):
    pass


def getDeviceCount():
    return GPUS


def getDevice():
    return machine.local.device


def setDevice(device):
    require(type(device) is int and 0 <= device < GPUS, f"there is no device {device!r}")
    machine.local.device = device


def getDeviceProperties(device):
    numbers = {"major": 8, "minor": 0, "totalGlobalMem": TOTAL_BYTES, "multiProcessorCount": 1}
    return {"name": b"Emulator", **numbers}


def memGetInfo():
    return TOTAL_BYTES - MemoryPool().total_bytes(), TOTAL_BYTES


class Device:
    compute_capability = "80"

    def __init__(self, device=None):
        self.id = getDevice() if device is None else device

    def __enter__(self):
        self._outer = getDevice()
        setDevice(self.id)
        return self

    def __exit__(self, *exception):
        setDevice(self._outer)

    def synchronize(self):
        machine.work("synchronization")


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = machine.block_at(ptr).device_id if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        require(type(offset) is int, "a pointer moves by an int")
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_host_async(self, mem, size, stream=None):
        machine.work("upload")
        require(self.ptr + size <= self.mem.ptr + self.mem.size, "a copy overruns its block")
        ctypes.memmove(self.ptr, mem, size)


def alloc(size):
    return MemoryPointer(Memory(size), 0)


class MemoryPool:
    def used_bytes(self):
        blocks = [each for each in machine.live.values() if each.device_id == getDevice()]
        return sum(_rounded(block.size) for block in blocks)

    def total_bytes(self):
        unused = [
            (key[1], len(each)) for key, each in machine.unused.items() if key[0] == getDevice()
        ]
        return self.used_bytes() + sum(_rounded(size) * count for size, count in unused)

    def free_all_blocks(self, stream=None):
        machine.release_unused()


def _rounded(size):
    return size + -size % ALIGNMENT


def get_default_memory_pool():
    return MemoryPool()


class Graph:
    def __init__(self, launches):
        self._launches = launches

    def launch(self, stream=None):
        machine.work("graph launch")
        for launch in self._launches:
            launch()


def _is_finished(queue, mark):
    """Go on with a stream's deferred work, as far as a mark."""
    while mark in queue and next(queue[0], True):
        queue.pop(0)
    return mark not in queue


class Stream:
    done = property(
        lambda self: not self._deferred or _is_finished(self._deferred, self._deferred[-1])
    )
    _handles = itertools.count(3)  # 1 and 2 name the default streams.

    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(self._handles), getDevice())
        self._captured = None
        self._deferred = []  # NCCL's work: generators, which yield False while they wait.
        STREAMS[self.ptr] = self

    def use(self):
        require(self.device_id in (-1, getDevice()), "the stream is another device's")
        machine.local.streams[getDevice()] = self
        return self

    def __enter__(self):
        machine.local.entered[getDevice()].append(self)
        return self.use()

    def __exit__(self, *exception):
        """Back to the enclosing block's stream, and not to one that `use` had chosen."""
        entered = machine.local.entered[getDevice()]
        entered.pop()
        (entered[-1] if entered else Stream.null).use()

    def synchronize(self):
        machine.work("synchronization")

    def wait_event(self, event):
        require(isinstance(event, Event), "a stream waits for an event")

    def begin_capture(self, mode=None):
        require(self.ptr and self._captured is None, "this stream cannot begin a capture")
        machine.work("capture")
        self._captured = []

    def end_capture(self):
        launches, self._captured = self._captured, None
        return Graph(launches)


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return machine.local.streams.get(getDevice() if device_id < 0 else device_id, Stream.null)


class Event:
    done = property(lambda self: _is_finished(self._queue, self._mark))

    def __init__(self, block=False, disable_timing=False):
        self._is_timed, self._device, self._time = not disable_timing, getDevice(), None
        self._queue, self._mark = [], None

    def record(self, stream=None):
        self._queue = (stream or get_current_stream())._deferred
        self._mark = self._queue[-1] if self._queue else None
        require(self._device == getDevice(), "the event is another device's")
        self._time = time.perf_counter()

    def synchronize(self):
        machine.work("synchronization")


def get_elapsed_time(start_event, end_event):
    require(start_event._is_timed and end_event._is_timed, "the events have no timing")
    return 1000 * (end_event._time - start_event._time)


def by_name(*members):
    return {member.__name__: member for member in members}


RUNTIME = by_name(
    CUDARuntimeError, getDeviceCount, getDevice, setDevice, getDeviceProperties, memGetInfo
)
CUDA = by_name(Device, UnownedMemory, MemoryPointer, MemoryPool, Graph, Stream, Event)
CUDA |= by_name(alloc, get_current_stream, get_elapsed_time)
