"""Checkpoints that are mapped, by `load` and by the safetensors package."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import stridewise
from tests.compiled import repeated
from tests.serialization.test_checkpoints import check_example, edited, example, flipped, saved

safetensors = pytest.importorskip("safetensors.numpy")


def save_with_pytorch(state, path):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_dlpack(tensor) for name, tensor in state.items()}, path)


WRITERS = {
    "ours": stridewise.save,
    "zip": lambda state, path: stridewise.save(state, path, format="pytorch"),
    "plain": lambda state, path: safetensors.save_file({"w": state["w"].numpy()}, path),
    "pytorch": save_with_pytorch,
}


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_everything_can_be_mapped(tmp_path, format):
    stridewise.save(example(stridewise), tmp_path / "file", format=format)
    check_example(stridewise.load(tmp_path / "file", mmap=True))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_mapped_tensor_is_never_copied_and_never_changes_its_file(tmp_path, writer):
    path, weight = tmp_path / "file", stridewise.ones(1500, 1111)
    WRITERS[writer]({"w": weight}, path)
    before, total = path.read_bytes(), stridewise.compile(lambda w: w.sum())
    repeated(total, weight)
    tracemalloc.start()
    try:
        mapped = stridewise.load(path, mmap=True)["w"]
        assert repeated(total, mapped) == [weight.numel()] * 4
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 4
    finally:
        tracemalloc.stop()
    assert stridewise.compile(lambda w: w.add_(1).amin(), fullgraph=True)(mapped) == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_a_mapped_file_can_be_saved_over(tmp_path, format):
    path, values = tmp_path / "file", stridewise.arange(5000)
    stridewise.save(values, path, format=format)
    mapped = stridewise.load(path, mmap=True)
    stridewise.save(mapped[1:], path, format=format)
    assert stridewise.equal(stridewise.load(path), values[1:])
    stridewise.save(None, path, format=format)
    assert stridewise.equal(mapped, values)


def test_a_mapping_checks_the_header_but_not_the_data(tmp_path):
    path, data = tmp_path / "file", saved({"step": 1234567, "x": stridewise.zeros(1).byte()})
    path.write_bytes(flipped(data, len(data) - 1))
    assert stridewise.load(path, mmap=True)["x"] == 1
    for damaged in (edited(data, b"1234567", b"1234566"), data[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(RuntimeError, match=r"checksum|truncated"):
            stridewise.load(path, mmap=True)


def test_misaligned_data_is_copied(tmp_path):
    path, x = tmp_path / "file", stridewise.arange(4.0).double()
    path.write_bytes(edited(saved([x.view(stridewise.uint8), x[1:]]), b'{"__meta', b'{ "__meta'))
    octets, tail = stridewise.load(path, mmap=True)
    assert tail.data_ptr() % 8 == 0 and tail.tolist() == [1, 2, 3]
    assert not octets.zero_().any() and not tail.any()


WITH_SAFETENSORS = """
import sys, torch, safetensors, safetensors.torch as st

path = sys.argv[1]
names = "bool uint16 uint64 int32 bfloat16 float64 complex64 float8_e4m3fn float8_e5m2".split()
state = {name: torch.arange(6.0).view(2, 3).to(getattr(torch, name)) for name in names}
state["none"] = torch.ones(0, 2)
st.save_file(state, path)
mapped = st.load_file(path)
with safetensors.safe_open(path, framework="pt") as file:
    assert file.get_slice("int32")[:, 1:].tolist() == [[1, 2], [4, 5]]
for loaded in (mapped, st.load(st.save(state)), torch.load(path)):
    for name, tensor in state.items():
        assert loaded[name].dtype is tensor.dtype and loaded[name].tolist() == tensor.tolist()
assert torch.compile(lambda x: x.add_(1).sum(), fullgraph=True)(mapped["float64"]) == 21
assert st.load_file(path)["float64"].sum() == 15
"""


def test_the_safetensors_package_works_on_us(tmp_path):
    (tmp_path / "program.py").write_text(WITH_SAFETENSORS)
    command = ["-m", "stridewise", "run", tmp_path / "program.py", tmp_path / "file"]
    root = os.path.dirname(os.path.dirname(stridewise.__file__))
    subprocess.run([sys.executable, *command], cwd=root, check=True)
    assert np.fromfile(tmp_path / "file", "u1")[8] == ord("{")
