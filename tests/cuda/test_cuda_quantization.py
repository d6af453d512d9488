"""Quantized models on a GPU."""

import copy

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.quantization import quantize_
from tests.compiled import assert_same, repeated

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("options", [("int8", None), ("int4", "int8")], ids=str)
def test_a_model_is_quantized_before_or_after_it_moves(options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 12), nn.Conv1d(8, 4, 3), nn.Linear(10, 5))
    ids = torch.arange(16).view(2, 8)
    on_gpu = quantize_(copy.deepcopy(model.requires_grad_(False)).cuda(), *options)
    expected = quantize_(model, *options)(ids)
    assert_same(on_gpu[1].weight.cpu(), model[1].weight, exact=True)
    for each in (on_gpu, torch.compile(model.cuda())):
        assert_same(repeated(each, ids.cuda())[-1].cpu(), expected)


def test_a_quantized_weight_is_lent_only_for_reading():
    weight = quantize_(nn.Linear(64, 8).cuda()).weight.detach()
    assert weight.__cuda_array_interface__["data"][1]
    with pytest.raises(RuntimeError, match="read-only"):
        weight.zero_()
