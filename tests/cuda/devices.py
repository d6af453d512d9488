"""Which GPU the tests use: the emulator, unless `STRIDEWISE_TEST_GPU` is set."""

import contextlib
import os
import shutil

import pytest

import stridewise as torch
from tests.cuda import emulator

IS_REAL = bool(os.environ.get("STRIDEWISE_TEST_GPU"))
# A real GPU has its own order.
ORDERS = {"forward": contextlib.nullcontext} | ({} if IS_REAL else {"reverse": emulator.in_reverse})

emulated_only = pytest.mark.emulated_only


def chosen_gpu():
    """A context in which "cuda" works."""
    if IS_REAL:
        torch.cuda.init()  # Fails, rather than skips, if there is none.
        return contextlib.nullcontext()
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    return emulator.installed()


def moved(value, device, storages=None):
    """Tensors, alone or in containers, on a device. They keep their strides and their aliasing."""
    storages = {} if storages is None else storages
    if isinstance(value, dict):
        return {key: moved(item, device, storages) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [moved(item, device, storages) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, torch.Tensor):
        return value
    storage, plain = value.untyped_storage(), value.detach()
    if storage not in storages:
        whole = plain.as_strided((storage.nbytes() // value.itemsize,), (1,), 0)
        storages[storage] = whole.to(device, copy=True)
    view = storages[storage].as_strided(value.shape, value.stride(), value.storage_offset())
    return view.detach().requires_grad_(value.requires_grad)
