"""PyTorch's formats in both directions, and objects that only a pickle can hold."""

import argparse
import collections
import dataclasses
import enum
import io
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import stridewise
from stridewise import nn, serialization
from stridewise.eager.core import dtypes
from tests.serialization.test_checkpoints import check_example, example, load, saved, zipped

torch = pytest.importorskip("torch")


class Mode(str, enum.Enum):  # noqa: UP042
    FAST = "fast"


@dataclasses.dataclass
class Settings:
    mode: Mode
    weight: object = None


class Tagged(stridewise.Tensor):
    pass


Pair = collections.namedtuple("Pair", "a b")


def network(lib):
    layers = lib.nn.Conv1d(2, 4, 2), lib.nn.BatchNorm1d(4), lib.nn.ReLU(), lib.nn.Linear(4, 4)
    return lib.nn.Sequential(*layers, lib.nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_everything_survives_pytorchs_format(protocol):
    data = saved(example(stridewise), format="pytorch", pickle_protocol=protocol)
    check_example(load(data))
    check_example(load(data, weights_only=False))
    check_example(load(saved(torch.load(io.BytesIO(data), weights_only=False), torch)))


def test_pytorch_reads_plain_content_without_trusting_it(tmp_path):
    grid, tied = stridewise.arange(1.0, 13).view(3, 4), nn.Parameter(stridewise.ones(2))
    tied.note = "kept"
    value = {
        "dtypes": [grid.to(dtype) for dtype in dtypes.ALL],
        "views": [grid[1:, ::2], grid, grid.view(stridewise.int32), grid[3:]],
        "tied": [tied, tied],
        "state": nn.BatchNorm1d(2).state_dict(),
        "others": [stridewise.strided, stridewise.uint16, grid.shape, grid.device],
    }
    stridewise.save(value, tmp_path / "file", format="pytorch")
    for mmap in (False, True):
        got = torch.load(tmp_path / "file", weights_only=True, mmap=mmap)
        for theirs, ours in zip(got["dtypes"] + got["views"], value["dtypes"] + value["views"]):
            assert theirs.dtype is getattr(torch, ours.dtype.name)
            assert (theirs.tolist(), theirs.stride()) == (ours.tolist(), ours.stride())
        assert got["views"][1].data_ptr() % 64 == 0
        got["views"][1].zero_()
        assert not got["views"][0].any() and not got["views"][2].any()
        first, second = got["tied"]
        assert first is second and type(first) is torch.nn.Parameter and first.note == "kept"
        torch.nn.BatchNorm1d(2).load_state_dict(got["state"])
        assert got["others"] == [torch.strided, torch.uint16, (3, 4), torch.device("cpu")]


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_every_dtype_survives(format):
    tensors = [stridewise.arange(1.0, 7).to(dtype) for dtype in dtypes.ALL]
    for got, expected in zip(load(saved(tensors, format=format)), tensors):
        assert got.dtype is expected.dtype and got.tolist() == expected.tolist()


def test_members_too_large_for_a_plain_zip_stay_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    stridewise.save([stridewise.arange(999.0)] * 2, tmp_path / "file", format="pytorch")
    for lib in (torch, stridewise):
        values = lib.load(tmp_path / "file", mmap=True)[1]
        assert values[998] == 998 and values.data_ptr() % 64 == 0


def test_the_default_format_can_be_changed(monkeypatch):
    assert saved(1)[8:9] == b"{"
    monkeypatch.setattr(serialization.defaults, "format", "pytorch")
    assert torch.load(io.BytesIO(saved(1))) == 1 and saved(1, format="safetensors")[8:9] == b"{"
    with pytest.raises(ValueError, match="format must be"):
        saved(1, format="zip")


def test_what_cannot_be_pickled_is_refused_before_writing():
    file = io.BytesIO()
    with pytest.raises(pickle.PicklingError):
        stridewise.save([stridewise.ones(1), lambda: 0], file)
    assert not file.getvalue()


@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_load_only_with_permission(protocol):
    value = Settings(Mode.FAST, Pair(stridewise.ones(2), collections.deque([1])))
    data, needed = saved(value, pickle_protocol=protocol), [Settings, Mode, Pair, collections.deque]
    names = sorted(f"{each.__module__}.{each.__name__}" for each in needed)
    assert serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)) == names
    with serialization.safe_globals(needed):
        assert not serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        allowed = load(data)
    for got in (allowed, load(data, weights_only=False)):
        assert got.mode is Mode.FAST and got.weight.a.tolist() == [1, 1] and got.weight.b[0] == 1
    for options in ({}, {"weights_only": True}):
        with pytest.raises(pickle.UnpicklingError, match=r"Settings.*safe_globals"):
            load(data, **options)
    with serialization.safe_globals([Settings]), pytest.raises(pickle.UnpicklingError):
        load(data)


def test_permissions_are_added_listed_and_cleared():
    data = zipped({"data.pkl": b"cgone\nMode\nVfast\n\x85R."})
    serialization.add_safe_globals([Pair, (Mode, "gone.Mode")])
    try:
        with serialization.safe_globals([Pair, Settings]):
            pass
        assert set(serialization.get_safe_globals()) == {Pair, (Mode, "gone.Mode")}
        assert load(data) is Mode.FAST
    finally:
        serialization.clear_safe_globals()
    assert serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)) == ["gone.Mode"]
    assert not serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved([1])))
    with pytest.raises(TypeError, match="expected a class"):
        serialization.add_safe_globals(["Pair"])


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"cmy\nSettings\n}Vmode\nK\1sb.", "sets the state of a type"),
        (b"cmy\nReLU\n)R)R.", "calls a ReLU"),
    ],
)
def test_a_permission_covers_only_making_instances(pickled, message):
    allowed = [(Settings, "my.Settings"), (nn.ReLU, "my.ReLU")]
    with serialization.safe_globals(allowed), pytest.raises(RuntimeError, match=message):
        load(zipped({"data.pkl": pickled}))


def test_the_states_of_random_generators_survive():
    days = np.array(["2020-01-02"], "M8[D]")
    value = [random.Random(0).getstate(), np.random.RandomState(0).get_state(), days, days.dtype]
    data = saved([*value, argparse.Namespace(a=bytearray(b"a"))], format="pytorch")
    with serialization.safe_globals([np.ndarray, np.dtype, np.dtypes.UInt32DType]):
        *got, arguments = load(data)
    np.testing.assert_equal(got, value)
    assert got[2].dtype == days.dtype and arguments.a == b"a"


def test_subclasses_and_attributes_survive():
    tagged, plain = stridewise.ones(2).as_subclass(Tagged), stridewise.ones(2, requires_grad=True)
    tagged.tag, plain.tag = "a", "b"
    with serialization.safe_globals([Tagged]):
        tagged, plain = load(saved([tagged, plain]))
    assert type(tagged) is Tagged and tagged.tag == "a" and tagged.tolist() == [1, 1]
    assert type(plain) is stridewise.Tensor and plain.tag == "b" and plain.requires_grad


def test_a_storage_is_saved_with_its_tensors():
    x = stridewise.arange(3).byte()
    storage, tensor = load(saved([x.untyped_storage(), x]))
    storage[0] = 7
    assert stridewise.is_storage(storage) and tensor.tolist() == [7, 1, 2]


def test_a_whole_module_and_its_optimizer_survive():
    model, x = network(stridewise).eval(), stridewise.linspace(0, 1, 20).view(2, 2, 5)
    data = saved([model, stridewise.optim.SGD(model.parameters(), 0.1)])
    again, optimizer = load(data, weights_only=False)
    assert stridewise.equal(again(x), model(x))
    assert optimizer.param_groups[0]["params"][0] is again[0].weight
    with serialization.safe_globals([nn.Linear]):
        assert stridewise.equal(load(saved(model[3])).weight, model[3].weight)


def test_pytorchs_modules_become_ours_without_importing_it(tmp_path):
    torch.manual_seed(0)
    model, x = network(torch).eval(), torch.randn(2, 2, 5)
    torch.save([model, x, model(x).detach(), torch.relu], tmp_path / "file")
    program = (
        "import sys, stridewise as sw;"
        "model, x, y, relu = sw.load(sys.argv[1], weights_only=False);"
        "sw.testing.assert_close(model(x), y); assert relu is sw.relu; model(x).sum().backward();"
        "model.load_state_dict(model.state_dict()); assert 'torch' not in sys.modules"
    )
    root = os.path.dirname(os.path.dirname(stridewise.__file__))
    subprocess.run([sys.executable, "-c", program, tmp_path / "file"], cwd=root, check=True)
    with serialization.safe_globals([nn.Linear]):
        assert type(load(saved(model[3], torch))) is nn.Linear
    with pytest.raises(pickle.UnpicklingError, match="which Stridewise lacks"):
        load(zipped({"data.pkl": b"ctorch.ao.nn.quantized\nLinear\n."}), weights_only=False)


def test_the_format_of_old_pytorch_loads():
    data = saved(example(torch), torch, _use_new_zipfile_serialization=False)
    check_example(load(data))
    check_example(load(data, weights_only=False, encoding="latin1"))
    assert load(data, map_location="meta")["views"][0].is_meta
    assert not serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    for length in range(9, len(data), 97):
        with pytest.raises(RuntimeError, match="cannot load"):
            load(data[:length])
