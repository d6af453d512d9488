import copy
import io
import pickle
import pickletools

import ml_dtypes
import numpy as np
import pytest

import stridewise as sw
from stridewise.eager.core import dtypes
from tests.eager.scenarios import as_in_pytorch, outcome


class Tagged(sw.Tensor):
    __slots__ = ("slot",)


def is_shared(tensor):
    return tensor._storage.sharing.is_live()


@as_in_pytorch
def test_numpy_reads_and_writes_a_tensor(lib):
    x = lib.arange(6.0).view(2, 3)
    np.asarray(x.t())[2, 1] = -1
    np.asarray(x, dtype="float64")[0, 0] = -2
    tracked = outcome(np.asarray, lib.ones(1, requires_grad=True))
    return (
        x,
        tracked,
        np.abs(x),
        np.array([x[0], x[1]]).tolist(),
        np.float32(2) * x,
        float(np.sqrt(x[1, 1])),
    )


@pytest.mark.parametrize(
    "expose", [sw.Tensor.numpy, np.asarray, np.from_dlpack, sw.from_dlpack, sw.to_dlpack]
)
def test_memory_is_shared_for_as_long_as_it_can_be_reached(expose):
    x = sw.ones(4)
    outside = expose(x[1:])
    if isinstance(outside, np.ndarray):
        outside = memoryview(outside[1:].T)
    assert is_shared(x)
    del outside
    assert not is_shared(x)


def test_borrowed_memory_is_shared_while_any_array_remains():
    whole = np.ones(4)
    x = sw.from_numpy(whole[1:])
    assert is_shared(x)
    del whole
    assert not is_shared(x) and x.tolist() == [1, 1, 1]
    assert is_shared(sw.frombuffer(bytearray(4), dtype=sw.int32))


@pytest.mark.parametrize("share", [sw.from_numpy, sw.as_tensor, sw.asarray, sw.from_dlpack])
def test_a_read_only_array_is_never_written(share):
    array = np.arange(3.0)
    array.flags.writeable = False
    x = share(array)
    writes = [
        lambda: x.add_(1),
        lambda: x[1:].zero_(),
        lambda: x.data.copy_(x + 1),
        lambda: x.__setitem__([0], 5.0),
        lambda: sw.add(x, 1, out=x),
        lambda: x.storage().__setitem__(0, 5),
        lambda: x.numpy().fill(5),
        lambda: sw.to_dlpack(x),
    ]
    for write in writes:
        with pytest.raises((RuntimeError, ValueError, BufferError), match="read-only"):
            write()
    assert array.tolist() == x.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.arange(3.0)[::-1], "negative stride"),
        (np.arange(3, dtype=">i4"), "byte order"),
        (np.arange(13, dtype="u1")[1:].view("i4"), "aligned"),
        (np.arange(3, dtype="longdouble"), "supported are"),
    ],
)
def test_awkward_arrays_are_copied_or_refused(array, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sw.from_numpy(array)
    assert sw.tensor(array, dtype=sw.float64).tolist() == array.tolist()


def test_bfloat16_crosses_to_numpy():
    array = sw.tensor([1.5, -2], dtype=sw.bfloat16).numpy()
    assert array.dtype == ml_dtypes.bfloat16 and sw.from_numpy(array).tolist() == [1.5, -2]


@pytest.mark.parametrize("name", [dtype.name for dtype in dtypes.ALL])
@pytest.mark.parametrize("by_capsule", [False, True])
def test_dlpack_shares_memory_both_ways(name, by_capsule):
    torch = pytest.importorskip("torch")
    for source, target in ((sw, torch), (torch, sw)):
        given = source.arange(12).view(3, 4).to(getattr(source, name)).t()[1:, ::2]
        taken = target.from_dlpack(source.utils.dlpack.to_dlpack(given) if by_capsule else given)
        taken[0, 0] = new = 0 if name == "bool" else 16
        assert taken.dtype is getattr(target, name) and taken.stride() == given.stride()
        assert taken.tolist() == given.tolist() and given[0, 0] == new


def test_dlpack_refusals():
    capsule = sw.to_dlpack(sw.ones(2))
    sw.from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="only once"):
        sw.from_dlpack(capsule)
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(sw.ones(2, requires_grad=True))
    with pytest.raises(ValueError, match="negative stride"):
        sw.from_dlpack(np.arange(3)[::-1])


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
def test_duplicates_keep_sharing_subclass_and_attributes(duplicate):
    base = sw.arange(6.0).view(2, 3)
    tagged = Tagged([1.0]).requires_grad_()
    tagged.note, tagged.slot, tagged.itself = ["a"], 2, tagged
    whole, part, twin, meta = duplicate([base, base.t()[1:], tagged, base.to("meta")])
    part.zero_()
    assert whole.tolist() == [[0, 0, 0], [3, 0, 0]] and base.sum() == 15
    assert (part.stride(), part.storage_offset()) == ((1, 3), 1)
    assert type(twin) is Tagged and twin.requires_grad and twin.itself is twin
    assert (twin.note, twin.slot) == (["a"], 2) and twin.note is not tagged.note
    assert meta.is_meta and meta.shape == (2, 3)


@as_in_pytorch
def test_copies_and_gradients(lib):
    leaves = [lib.ones(2, requires_grad=True), lib.nn.Parameter(lib.ones(2))]
    for leaf in leaves:
        (leaf * 3).sum().backward()
    x = lib.zeros(2)
    copy.copy(x).add_(1)
    twins = [duplicate(leaf) for leaf in leaves for duplicate in (copy.deepcopy, pickled)]
    odd = [lib.ones(0, 2), lib.tensor(1j), lib.ones(1, dtype=lib.bfloat16).expand(3)]
    return (
        x,
        [(twin, twin.grad) for twin in twins],
        outcome(copy.deepcopy, leaves[0] * 2),
        pickled(odd),
    )


CONSTANTS = [sw.bfloat16, sw.device("cuda:1"), sw.Size([2]), sw.strided, sw.channels_last]


def test_a_pickle_names_only_the_stable_reconstructors():
    data = pickle.dumps([sw.ones(2), *CONSTANTS], protocol=3)
    named = {
        name for code, name, _ in pickletools.genops(io.BytesIO(data)) if code.name == "GLOBAL"
    }
    assert named == {f"stridewise._pickling rebuild_{x}" for x in ("tensor", "storage", "constant")}
    assert pickle.loads(data)[1:] == copy.deepcopy(CONSTANTS) == CONSTANTS


# int16 [1, 2, 3] from its second element on, as the first release pickles it.
STORED = (
    b"cstridewise._pickling\nrebuild_tensor\n(cstridewise._pickling\nrebuild_storage\n"
    b"(C\x06\x01\x00\x02\x00\x03\x00Vcpu\ntRVint16\n(I2\nt(I1\ntI1\nI00\nNtR."
)


def test_a_stored_pickle_still_opens_and_is_checked():
    assert pickle.loads(STORED).tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="corrupt"):
        pickle.loads(STORED.replace(b"(I2\n", b"(I3\n"))
