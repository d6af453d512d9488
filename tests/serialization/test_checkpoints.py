import argparse
import collections
import io
import math
import os
import pickle
import random
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import stridewise

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


def example(lib):
    """What `version1.safetensors` holds. That file must never be written again."""
    grid = lib.arange(12.0).view(3, 4)
    tied = lib.nn.Parameter(lib.ones(2))
    state = collections.OrderedDict(weight=lib.full((), 2.5))
    state._metadata = {"": {"version": 2}}
    return {
        "dtypes": [lib.arange(3).to(getattr(lib, name)) for name in DTYPES.split()],
        "views": (grid, grid.T, grid[1:, ::2], grid[2, 1:].expand(2, 3)),
        "tied": [tied, tied],
        "others": [lib.zeros(0, 3), lib.ones(2, device="meta"), lib.ones(2, 3).T, state],
        "numbers": [None, True, 1, 1.0, -0.0, math.nan, -math.inf, 2**100, 1 - 2j],
        "numpy": [np.float64(0.1), np.bool_(True), np.arange(6, dtype="uint32").reshape(2, 3).T],
        "text": ["é\n", b"\x00\xff", np.array(["a", "bc"])],
        "metadata": [lib.bfloat16, lib.Size([2, 3]), lib.device("cuda:1")],
        "containers": [(), {3}, collections.Counter([5, 5]), argparse.Namespace(rate=0.1)],
        7: {(1, "key"): {"tuple": []}},
    }


def described(value):
    """A form in which types, NaN and layouts can be compared."""
    if isinstance(value, stridewise.Tensor):
        values = None if value.is_meta else value.tolist()
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, values
    if isinstance(value, dict):
        items = [(key, described(item)) for key, item in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, (list, tuple)):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def check_example(loaded):
    assert described(loaded) == described(example(stridewise))
    assert loaded["tied"][0] is loaded["tied"][1]
    loaded["views"][0].zero_()
    assert not any(view.any() for view in loaded["views"])


def saved(value, lib=stridewise, **options):
    file = io.BytesIO()
    lib.save(value, file, **options)
    return file.getvalue()


def load(data, **options):
    return stridewise.load(io.BytesIO(data), **options)


def edited(data, old, new):
    """A safetensors file with some text of its header replaced."""
    end = 8 + int.from_bytes(data[:8], "little")
    assert old in data[:end]
    header = data[8:end].replace(old, new)
    return len(header).to_bytes(8, "little") + header + data[end:]


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(f"archive/{name}", contents)
    return file.getvalue()


def test_everything_survives_a_round_trip(tmp_path):
    stridewise.save(example(stridewise), tmp_path / "all.pt")
    check_example(stridewise.load(tmp_path / "all.pt", weights_only=True))


def test_a_file_of_version_1_still_opens():
    check_example(stridewise.load(Path(__file__).with_name("version1.safetensors")))


def test_one_stream_holds_several_checkpoints():
    file = io.BytesIO(saved(collections.defaultdict(list, a=[1])) + saved(stridewise.ones(1)))
    assert stridewise.load(file)["new"] == [] and stridewise.load(file).tolist() == [1]


def test_a_slice_is_saved_without_the_rest():
    large = stridewise.arange(10**6).view(1000, 1000)
    for part in (large[500, :9], large[:9, 500], [large[7, 3:5], large[7, 4:9]]):
        assert len(saved(part)) < 1000
        stridewise.testing.assert_close(load(saved(part)), part)


def test_views_of_different_dtypes_stay_aligned():
    floats = stridewise.arange(4.0)
    octets, tail = load(saved([floats.view(stridewise.uint8)[3:], floats[2:]]))
    assert tail.tolist() == [2, 3] and not octets.zero_().any() and not tail.any()


def test_map_location():
    data = saved(stridewise.ones(2))
    assert (
        load(data, map_location="meta").is_meta and load(data, map_location={"cpu": "meta"}).is_meta
    )
    assert load(data, map_location=lambda storage, location: storage).tolist() == [1, 1]


def test_safetensors_and_we_read_each_other(tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    path, state = tmp_path / "file", stridewise.nn.BatchNorm1d(2).state_dict()
    stridewise.save(example(stridewise), path)
    assert safetensors.load_file(path)["views.0"].shape == (3, 4)
    stridewise.save(state, path)
    safetensors.save_file(safetensors.load_file(path), path, {"format": "np"})
    stridewise.testing.assert_close(stridewise.load(path), dict(state))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [stridewise.nn.ReLU()]}, r"obj\[1\]\['a'\]\[0\], of type ReLU.*state_dict"),
        (np.array([print]), "ndarray"),
        (collections.namedtuple("Pair", "a b")(1, 2), "Pair"),
    ],
)
def test_an_unsupported_value_is_refused_before_writing(value, message):
    file = io.BytesIO()
    with pytest.raises(TypeError, match=message):
        stridewise.save([stridewise.ones(1), value], file, format="safetensors")
    assert not file.getvalue()


def test_a_cycle_needs_a_pickle():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(TypeError, match="contains itself"):
        saved(cycle, format="safetensors")
    again = load(saved(cycle))
    assert again[0] is again


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch, format):
    path, link = tmp_path / "file", tmp_path / "link"
    stridewise.save("old", path)
    path.chmod(0o600)
    link.symlink_to(path)

    def interrupt(descriptor):
        assert stridewise.load(path) == "old"
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        stridewise.save("lost", path, format=format)
    assert stridewise.load(path) == "old" and len(os.listdir(tmp_path)) == 2
    stridewise.save("new", link)
    assert stridewise.load(path) == "new" and path.stat().st_mode & 0o777 == 0o600


SMALL = saved({"x": stridewise.ones(4), "y": np.ones(1, "int64")})
REPEATED_COPIES = b"c_codecs\nencode\nq\0V" + b"x" * 9999 + b"\nN\x86q\1" + b"h\0h\1R" * 99 + b"."
TENSOR_ON_NONE = b"ctorch._utils\n_rebuild_tensor_v2\n(NK\0))tR."


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (SMALL[:40], "truncated"),
        (SMALL[:-1], "truncated"),
        (b"<html>Not found</html>", "not a checkpoint"),
        (pickle.dumps(list(range(9))), "bare pickle"),
        (edited(SMALL, b'version":"1"', b'version":"4"'), "format version 4"),
        (edited(SMALL, b'"shape":[4]', b'"shape":[4000000000000]'), "needs 16000000000000 bytes"),
        (edited(SMALL, b"[8,24]", b"[0,16]"), "overlaps"),
        (edited(SMALL, b"F32", b"F6_E2M3"), "unsupported dtype"),
        (edited(SMALL, b'strides\\":[1]', b'strides\\":[2]'), "beyond its data"),
        (edited(SMALL, b'strides\\":[1]', b'strides\\":[-1]'), "non-negative"),
        (edited(SMALL, b'offset\\":0', b'offset\\":1'), "beyond its data"),
        (edited(SMALL, b"<i8", b"O"), "array of objects"),
        (edited(SMALL, b'{\\"tensor\\":0}', b"[" * 10**5), "nested too deeply"),
        (zipped({"notes.txt": b""}), "not a PyTorch checkpoint"),
        (zipped({"data.pkl": bytes(10**6)})[:-30], "truncated"),
        (zipped({"data.pkl": bytes(10**6)}, zipfile.ZIP_DEFLATED), "zip bomb"),
        (zipped({"data.pkl": b"}N" + b"q\0h\0\x86" * 99 + b"Ns."}), "key of over"),
        (zipped({"data.pkl": b"ctorch\nfloat32\nN}\x86b."}), "sets the state of a DType"),
        (zipped({"data.pkl": REPEATED_COPIES}), "over and over"),
        (zipped({"data.pkl": TENSOR_ON_NONE}), "not a storage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_an_error_that_names_the_cause(data, message):
    with pytest.raises(RuntimeError, match=message):
        load(data)


def test_no_code_from_a_file_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        load(zipped({"data.pkl": pickle.dumps(MakesFolder())}))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_pytorchs_files_load(protocol):
    torch = pytest.importorskip("torch")
    check_example(load(saved(example(torch), torch, pickle_protocol=protocol)))
    assert load(saved(torch.nn.Buffer(torch.ones(1)), torch)).tolist() == [1]
    with pytest.raises(RuntimeError, match="lazily conjugated"):
        load(saved(torch.tensor([1 + 2j]).conj(), torch))
    with pytest.raises(pickle.UnpicklingError, match=r"ReLU.*state_dict"):
        load(saved(torch.nn.ReLU(), torch))


def members_of(value):
    archive = zipfile.ZipFile(io.BytesIO(saved(value, pytest.importorskip("torch"))))
    return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def test_a_pytorch_file_cannot_reach_beyond_its_data():
    members = members_of(pytest.importorskip("torch").ones(9))
    with pytest.raises(RuntimeError, match="should have 36 bytes"):
        load(zipped(members | {"data/0": bytes(8)}))
    with pytest.raises(RuntimeError, match="beyond its data"):
        load(
            zipped(members | {"data.pkl": members["data.pkl"].replace(b"K\x01\x85", b"K\x02\x85")})
        )


def test_damage_anywhere_gives_a_value_or_a_clear_error():
    members, ours = members_of(example(pytest.importorskip("torch"))), saved(example(stridewise))
    choose = random.Random(0)

    def damaged(data):
        at = choose.randrange(len(data))
        return data[:at] + bytes([choose.choice(data)]) + data[at + 1 :]

    refused = 0
    for _ in range(100):
        theirs = zipped(members | {"data.pkl": damaged(members["data.pkl"])})
        for data in (damaged(ours), theirs, damaged(zipped(members))):
            try:
                load(data)
            except (RuntimeError, pickle.UnpicklingError):
                refused += 1
    assert refused > 100


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def test_every_flipped_bit_is_noticed():
    data = saved({"x": stridewise.ones(2), "none": stridewise.ones(0, 2), "y": np.ones(1), "n": 7})
    for at in range(len(data)):
        for bit in range(8):
            with pytest.raises(RuntimeError, match="cannot load the file"):
                load(flipped(data, at, bit))


def test_a_checksum_says_what_is_damaged():
    with pytest.raises(RuntimeError, match="the data of 'x' does not match its checksum"):
        load(flipped(SMALL, len(SMALL) - 1))
    with pytest.raises(RuntimeError, match="its header does not match its checksum"):
        load(edited(saved({"step": 1234567}), b"1234567", b"1234566"))


def test_checksums_survive_another_writer(tmp_path):
    safetensors, path = pytest.importorskip("safetensors.numpy"), tmp_path / "file"
    stridewise.save(example(stridewise), path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() | {"author": "someone"}
    safetensors.save_file(safetensors.load_file(path), path, metadata)
    check_example(stridewise.load(path))


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_a_tensor_that_changes_while_it_is_saved_is_an_error(format):
    weight = stridewise.ones(4)

    class Meddling(io.BytesIO):
        def write(self, data):
            weight.add_(1)
            return super().write(data)

    with pytest.raises(RuntimeError, match="changed while it was being saved"):
        stridewise.save(weight, Meddling(), format=format)


def test_pytorchs_files_may_lack_checksums():
    torch = pytest.importorskip("torch")
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(example(torch), torch)
    finally:
        torch.serialization.set_crc32_options(True)
    check_example(load(data))
    with pytest.raises(RuntimeError, match="truncated"):
        load(data[:-30])


def test_pytorchs_checksums_are_checked():
    torch = pytest.importorskip("torch")
    values = np.arange(9, dtype="int32").tobytes()
    data, crc = saved(torch.arange(9).int(), torch), zlib.crc32(values).to_bytes(4, "little")
    for damaged in (flipped(data, data.index(values)), data.replace(crc, bytes(4))):
        with pytest.raises(RuntimeError, match=r"damaged.*CRC"):
            load(damaged)
