"""Packed and quantized weights in files and in built objects."""

import shutil
from pathlib import Path

import pytest
import safetensors

import stridewise as torch
from stridewise import nn
from stridewise.export import Dim, _format, export
from stridewise.export._program import contents_of
from stridewise.export._verification import Invalid, verify
from stridewise.quantization import quantize_
from stridewise.testing import assert_close
from tests.compiled import noise
from tests.export.models import reloaded
from tests.export.native import Built

# It must never be written again: every later release has to run it as it is.
FILE = Path(__file__).with_name("version3.program")
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")


def network(weights=None, activations=None):
    model = nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Flatten(2), nn.Linear(64, 20)
    )
    with torch.no_grad():
        for seed, parameter in enumerate(model.eval().parameters()):
            parameter.copy_(noise(*parameter.shape, seed=seed) / 8)
    if weights:
        quantize_(model, weights, activations)
    return model


def exported(model):
    return export(model, (noise(3, 32, 8, 8),), dynamic_shapes=[{0: Dim("batch", max=64)}])


@needs_cc
@pytest.mark.parametrize("kind", [(), ("int8",), ("int8", "int8"), ("int4",), ("int4", "int8")])
def test_a_program_matches_in_python_and_in_c(kind, tmp_path):
    model = network(*kind)
    program = reloaded(exported(model))
    built, tolerance = Built(program, tmp_path), 2e-3 if kind[1:] else 1e-5
    for batch in (1, 5):
        x = noise(batch, 32, 8, 8)
        assert_close(program.module()(x), model(x), atol=tolerance, rtol=0)
        built.check([batch], [x], model(x), atol=tolerance, rtol=0)


def test_the_file_of_weights_has_one_form_of_each(tmp_path):
    def size(model, **options):
        torch.export.build(exported(model), tmp_path, options=options)
        return (tmp_path / "model.weights").stat().st_size

    plain = size(network(), freezing=False)
    assert plain < size(network(), winograd=False) < 1.1 * plain < 4 * plain < size(network())
    assert size(network("int4", "int8")) < plain / 5


def test_the_third_version_still_opens():
    with safetensors.safe_open(FILE, "numpy") as file:
        assert file.metadata()["version"] == _format.VERSIONS[2]
    x = noise(2, 32, 8, 8)
    result = torch.export.load(FILE).module()(x)
    assert_close(
        result[1, 7, :4], torch.tensor([-0.0953, 0.0796, -0.1042, -0.154]), atol=2e-3, rtol=0
    )
    assert_close(result, network()(x), atol=0.05, rtol=0)


@pytest.mark.parametrize("op", ["unpack", "dequantize"])
@pytest.mark.parametrize("group", [0, 6, 16, 1 << 20])
def test_a_decoder_that_would_read_outside_its_inputs_is_refused(op, group):
    contents = contents_of(torch.export.load(FILE))
    next(x for x in contents.cases[0].operations if x.op == op).attrs["group"] = group
    with pytest.raises(Invalid, match=op):
        verify(contents)
