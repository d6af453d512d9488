"""Quantized tensors in our files and in PyTorch's."""

import io
import warnings
from pathlib import Path

import pytest

import stridewise
from stridewise.eager.ops.quantized.tensor import QuantizedTensor
from tests.eager.scenarios import observed
from tests.quantized import examples, parts


def example(lib):
    """What `version2.safetensors` holds. That file must never be written again."""
    x, q, c, f = examples(lib)
    wide = lib.quantize_per_tensor(x, 1e-6, -7, lib.qint32)
    return [q, q, q[1], q.t(), c, c[:, 1:], c[1], f, wide, q[:0], lib.qint8, lib.per_tensor_affine]


def check(loaded, lib):
    expected = example(lib)
    assert observed(parts(loaded[:-2]), lib) == observed(parts(expected[:-2]), lib)
    assert loaded[-2:] == expected[-2:] and loaded[0] is loaded[1]
    loaded[2].fill_(0)
    assert loaded[0][1, 0].item() == 0


def saved(lib, value, **options):
    file = io.BytesIO()
    lib.save(value, file, **options)
    return io.BytesIO(file.getvalue())


@pytest.fixture
def torch():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch deprecates its quantized tensors.
        yield pytest.importorskip("torch")


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_round_trip(format, mmap, tmp_path):
    stridewise.save(example(stridewise), tmp_path / "file", format=format)
    check(stridewise.load(tmp_path / "file", mmap=mmap), stridewise)


def test_a_file_of_version_2_still_opens():
    check(stridewise.load(Path(__file__).with_name("version2.safetensors")), stridewise)


def test_only_what_is_quantized_needs_version_2():
    x, q, *_ = examples(stridewise)
    assert b'version":"1"' in saved(stridewise, [x, stridewise.int8]).getvalue()
    for value in (q, stridewise.qint8, stridewise.per_tensor_affine):
        assert b'version":"2"' in saved(stridewise, [value]).getvalue()


def test_pytorch_reads_ours(torch):
    value = example(stridewise)
    value[0].note = "kept"
    loaded = torch.load(saved(stridewise, value, format="pytorch"))
    check(loaded, torch)
    assert loaded[0].note == "kept"


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("weights_only", [True, False])
def test_we_read_pytorchs(torch, is_zip, weights_only):
    value = example(torch)
    value[0].note = "kept"
    file = saved(torch, value, _use_new_zipfile_serialization=is_zip)
    loaded = stridewise.load(file, weights_only=weights_only)
    check(loaded, stridewise)
    assert loaded[0].note == "kept"


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@pytest.mark.parametrize("axis", [1, 2, -1])
def test_a_grid_that_does_not_fit_is_refused(format, axis):
    c = examples(stridewise)[2]
    broken = QuantizedTensor(c._levels, c._grid._replace(axis=axis))
    with pytest.raises(RuntimeError, match=r"cannot load .* quantized tensor"):
        stridewise.load(saved(stridewise, broken, format=format))


def test_channels_that_share_one_stored_scale(torch):
    scales, zeros = torch.ones(1, dtype=torch.float64).expand(2), torch.tensor([1, 2])
    c = torch.quantize_per_channel(torch.ones(2, 3), scales, zeros, 0, torch.qint8)
    assert stridewise.load(saved(torch, c))[:, 1].dequantize().tolist() == [1, 1]
