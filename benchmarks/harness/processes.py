"""Processes in which an engine has its best case, and the machine to itself."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import time
from unittest import mock

# glibc keeps freed memory, on huge pages, so that no engine pays for page faults at each call.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**34),
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",  # The arenas of other threads cannot hold blocks above 64 MB.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# glibc returns freed memory at once, so that the resident size is what is in use.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def caches_in(folder):
    """The settings that put every compiler's cache in a folder."""
    names = ("STRIDEWISE_CACHE_DIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
    return dict.fromkeys(names, str(folder))


@contextlib.contextmanager
def spawned(environment):
    """Yields `run(function, *arguments)`, which calls the function in one lasting process."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:

        def run(function, *arguments):
            return pool.submit(_then_rest, function, *arguments).result()

        with mock.patch.dict(os.environ, environment):
            for name in HANDICAPS:
                os.environ.pop(name, None)
            run(os.getpid)  # The first task starts the process.
        yield run


def wait_until_idle():
    """Thread pools spin for a while after their work, which would slow the next engine."""
    pause = 0.01
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def _then_rest(function, *arguments):
    result = function(*arguments)
    wait_until_idle()
    return result
