"""Untyped storages, mapped files, and storages that move."""

import copy
import os
import pickle

import numpy as np
import pytest

import stridewise as sw
from tests.compiled import as_in_eager, assert_steps_agree, outcome, repeated


@pytest.fixture
def path(tmp_path):
    np.arange(16, dtype="float32").tofile(tmp_path / "floats")
    return str(tmp_path / "floats")


PROGRAMS = """
    torch.UntypedStorage([1, 2, 255]).tolist(), len(torch.UntypedStorage(5)), list(s.new())
    s.nbytes(), s.size(), s.element_size(), s.device.type, s.is_cuda, s.filename, s.get_device()
    s[4], s[-8], s[4:9].tolist(), len(s[7:3]), s[4:].data_ptr() - s.data_ptr()
    s[99]
    s[::2]
    s[4:8].fill_(0).nbytes(), x.tolist()
    s.__setitem__(slice(0, 2), 1), x.tolist()
    s.clone().fill_(0).tolist(), copy.copy(s).fill_(0)[0], copy.deepcopy(s)[4], x.tolist()
    s.copy_(x.flip(0).untyped_storage()) is s, x.tolist()
    s.copy_(torch.UntypedStorage(3))
    s.byteswap(torch.int16), x.tolist()
    s._cdata == x[1:].untyped_storage()._cdata != x.clone().untyped_storage()._cdata
    torch.is_storage(s), torch.is_storage(x), isinstance(s, torch.UntypedStorage), s.cpu() is s
    torch.asarray(s[4:], dtype=torch.uint8).view(torch.int32).add_(1).tolist(), x.tolist()
    torch.empty(0, dtype=torch.int16).set_(s).tolist()
    torch.empty(0, dtype=torch.int32).set_(s, 1, (2,), (1,)).zero_().tolist(), x.tolist()
    s.resize_(20).nbytes(), x.add_(1).tolist(), s[8]
    s.is_shared(), x.share_memory_() is x, s.is_shared(), x[1:].is_shared(), x.clone().is_shared()
    torch.UntypedStorage.from_buffer(b"abcd", byte_order="big", dtype=torch.int16).tolist()
    torch.UntypedStorage(4, device="meta").nbytes(), x.to("meta").untyped_storage().data_ptr()
    torch.UntypedStorage.from_file(path, False, 12)[4:].tolist()
    torch.UntypedStorage.from_file(path, False, 65)
    torch.UntypedStorage.from_file(path, False, 8).resize_(9)
    torch.UntypedStorage.from_file(path + "?", False, 1)
    torch.from_file(path, size=3).add_(1).tolist(), torch.from_file(path, size=3).tolist()
    torch.from_file(path, size=2, dtype=torch.int64).tolist(), torch.from_file(path).tolist()
"""


@pytest.mark.parametrize("program", PROGRAMS.strip().splitlines())
def test_storages_behave_as_pytorchs(program, path):
    def run(torch):
        x = torch.tensor([1, 258, 3], dtype=torch.int32)
        names = {"torch": torch, "x": x, "s": x.untyped_storage(), "path": path, "copy": copy}
        return outcome(eval, program.strip(), names)

    assert run(sw) == run(pytest.importorskip("torch"))


def test_a_shared_mapping_writes_and_extends_its_file(path):
    x = sw.from_file(path, shared=True, size=18)
    sw.compile(lambda x: x[15:].add_(1))(x)
    assert np.fromfile(path, "float32")[14:].tolist() == [14, 16, 1, 1]
    assert x.is_shared() and x.untyped_storage().filename == path


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it needs Linux's /proc")
def test_a_mapping_holds_no_descriptor_and_goes_with_its_last_tensor(path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return path in maps.read()

    x = sw.asarray(sw.UntypedStorage.from_file(path, False, 64)[4:8], dtype=sw.float32)
    opened = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
    assert x == 1 and is_mapped() and path not in opened
    del x
    assert not is_mapped()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_slices_that_overlap_see_each_others_writes_under_compile(path, is_mapped):
    def scenario(compile):
        whole = sw.from_file(path, size=16)
        storage = (whole if is_mapped else whole.clone()).untyped_storage()
        a, b = (sw.asarray(storage[at : at + 32], dtype=sw.float32) for at in (0, 16))
        del whole, storage

        def program(a, b):
            before = b * 2
            a.add_(1)
            return before, b + 0

        return repeated(compile(program), a, b)

    as_in_eager(scenario)()


def test_a_slice_that_nothing_overlaps_is_our_own_memory(path):
    storage = sw.UntypedStorage.from_file(path, False, 64)
    a, b = (sw.asarray(storage[at : at + 32], dtype=sw.float32) for at in (0, 32))
    del storage
    assert sw.compile(lambda a, b: a.add_(b).sum(), fullgraph=True)(a, b) == 120
    array = b.numpy()

    def program(b):
        before = b * 1
        array[:] = 0
        return before

    assert sw.compile(program)(b).sum() == 92


def test_misaligned_elements_of_a_mapping_are_copied(path):
    storage = sw.UntypedStorage.from_file(path, False, 64)
    x = sw.asarray(storage[2:10], dtype=sw.uint8).view(sw.int32)
    assert x.data_ptr() % 4 == 0 and x.tolist() == np.fromfile(path, "int32", 2, offset=2).tolist()


@pytest.mark.parametrize("size", [4, 100_000])
def test_views_and_saved_tensors_move_with_their_storage(size):
    x, weight = sw.ones(size), sw.ones(size, requires_grad=True)
    view, loss = x[1:], (x * weight).sum()
    assert view.all()
    x.share_memory_().data.fill_(3)
    loss.backward()
    assert view.is_shared() and view[0] == 3 and view.amax() == 3 and weight.grad[0] == 3
    assert not pickle.loads(pickle.dumps(x)).is_shared()


def test_a_compiled_step_follows_its_tensors_when_they_move():
    def prepare():
        state, calls = sw.arange(5000.0), iter(range(99))

        def run(step):
            if next(calls) == 4:
                state.share_memory_()
            return step(), state.numpy().sum()

        return lambda: state.mul_(0.5).add_(1).amax(), run

    assert assert_steps_agree(prepare, calls=9)


def test_memory_can_be_shared_inside_a_compiled_call():
    def program(x):
        y = (x * 2).share_memory_()
        return y.add_(1), y.is_shared()

    for y, is_shared in repeated(sw.compile(program), sw.ones(2)):
        assert y.tolist() == [3, 3] and y.is_shared() and is_shared


def test_a_tensor_that_its_storage_no_longer_holds_raises():
    x, double = sw.ones(1000), sw.compile(lambda x: x * 2)
    repeated(double, x)
    x.untyped_storage().resize_(0)
    for use in (sw.sum, double):
        with pytest.raises(RuntimeError, match="does not fit in its storage"):
            use(x)
    x.untyped_storage().resize_(4000)
    assert double(x.fill_(2)).sum() == 4000
