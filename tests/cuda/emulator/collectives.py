"""The stand-in's NCCL. Ranks leave files for each other, in a folder that the identifier names.

As with the real one, a call only queues work on a stream: no result exists until that is done.
"""

import atexit
import collections
import functools
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.cuda.emulator import driver
from tests.cuda.emulator.blas import memory_at
from tests.cuda.emulator.machine import machine, require

TYPES = {"INT8": 0, "UINT8": 1, "INT32": 2, "INT64": 4, "FLOAT32": 7, "FLOAT64": 8}
OPERATIONS = {"SUM": 0, "PROD": 1, "MAX": 2, "MIN": 3}
DTYPES = {number: np.dtype(name.lower()) for name, number in TYPES.items()}
UFUNCS = (np.add, np.multiply, np.maximum, np.minimum)

_groups = []  # The calls of each group that is open.


class NcclError(RuntimeError):
    pass


def get_unique_id():
    folder = tempfile.mkdtemp(prefix="nccl-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder.encode() + b"\0"


def groupStart():
    _groups.append([])


def groupEnd():
    if calls := _groups.pop():
        (stream,) = {stream for stream, _ in calls}
        _enqueue(stream, _together([work for _, work in calls]))


def _together(works):
    while works := [work for work in works if not next(work, True)]:
        yield False


def _enqueue(stream, work):
    if _groups:
        _groups[-1].append((stream, work))
        return
    machine.work("collective")
    queue = driver.STREAMS[stream]
    require(queue.device_id == driver.getDevice(), "the stream is another device's")
    queue._deferred.append(work)


def _array(address, count, datatype):
    return memory_at(address, (count,), DTYPES[datatype])


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        require(type(commId) is bytes and 0 <= rank < ndev, "a bad identifier or rank")
        self._folder, self._size, self._rank = Path(commId[:-1].decode()), ndev, rank
        self._device, self._counts = driver.getDevice(), collections.Counter()

    def _file(self, sender, receiver, role):
        require(self._folder and self._device == driver.getDevice(), "it is not usable here")
        self._counts[sender, receiver, role] += 1
        return self._folder / f"{sender}-{receiver}-{self._counts[sender, receiver, role]}"

    def _exchange(self, stream, call, given, receivers, senders, finish):
        """Files are numbered now, so that calls are matched in their order."""
        going = [self._file(self._rank, each, "sent") for each in receivers]
        coming = [self._file(each, self._rank, "received") for each in senders]

        def work():
            for path in going:
                path.with_suffix(".draft").write_bytes(pickle.dumps((call, given)))
                path.with_suffix(".draft").rename(path)
            while not all(path.exists() for path in coming):
                yield False
            messages = [pickle.loads(path.read_bytes()) for path in coming]
            require(all(theirs == call for theirs, _ in messages), "the ranks' calls differ")
            with driver.Device(self._device):
                finish([data for _, data in messages])

        _enqueue(stream, work())

    def _among_all(self, stream, call, given, target, combine):
        def finish(parts):
            if target is not None:
                _array(*target)[:] = combine(parts)

        self._exchange(stream, call, given, range(self._size), range(self._size), finish)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        given, target = _array(sendbuf, count, datatype), (recvbuf, count, datatype)
        combine = functools.partial(functools.reduce, UFUNCS[op])
        self._among_all(stream, ("allReduce", count, datatype, op), given, target, combine)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        given = _array(sendbuf, count, datatype)
        target = (recvbuf, count, datatype) if root == self._rank else None
        combine = functools.partial(functools.reduce, UFUNCS[op])
        self._among_all(stream, ("reduce", count, datatype, op, root), given, target, combine)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        given, call = _array(sendbuff, count, datatype), ("broadcast", count, datatype, root)
        self._among_all(stream, call, given, (recvbuff, count, datatype), lambda x: x[root])

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        def combine(parts):
            return functools.reduce(UFUNCS[op], parts).reshape(self._size, -1)[self._rank]

        given = _array(sendbuf, recvcount * self._size, datatype)
        call = "reduceScatter", recvcount, datatype, op
        self._among_all(stream, call, given, (recvbuf, recvcount, datatype), combine)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        given, target = _array(sendbuf, count, datatype), (recvbuf, count * self._size, datatype)
        self._among_all(stream, ("allGather", count, datatype), given, target, np.concatenate)

    def send(self, sendbuf, count, datatype, peer, stream):
        given = _array(sendbuf, count, datatype)
        self._exchange(stream, (count, datatype), given, [peer], [], lambda parts: None)

    def recv(self, recvbuf, count, datatype, peer, stream):
        def finish(parts):
            _array(recvbuf, count, datatype)[:] = parts[0]

        self._exchange(stream, (count, datatype), None, [], [peer], finish)

    def check_async_error(self):
        pass

    def destroy(self):
        self._folder = None


NCCL = driver.by_name(NcclCommunicator, NcclError, get_unique_id, groupStart, groupEnd)
NCCL |= {f"NCCL_{name}": number for name, number in (TYPES | OPERATIONS).items()}
NCCL |= {"available": True}
