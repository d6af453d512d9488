"""Converting, copying, saving and loading quantized models."""

import copy
import io
import pickle
from pathlib import Path

import pytest

import stridewise as torch
from stridewise import nn, quantization
from stridewise.quantization import quantize_
from tests.compiled import assert_same, noise, repeated

IDS = torch.tensor([[0, 18, 5], [17, 5, 16]])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Model(nn.Module):
    def __init__(self, middle=nn.Linear):
        super().__init__()
        self.table, self.conv = nn.Embedding(19, 40), nn.Conv1d(40, 12, 2)
        self.middle, self.head = middle(12, 40), nn.Linear(40, 19, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.middle(self.conv(self.table(ids).mT).mT))


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def assert_is_copy(duplicate, model):
    assert_same(duplicate(IDS), model(IDS), exact=True)
    assert duplicate.head.quantized_weight is duplicate.table.quantized_weight
    assert duplicate.head.quantized_weight is not model.head.quantized_weight
    assert type(duplicate.middle) is type(model.middle)


@pytest.mark.parametrize("middle", [nn.Linear, Doubled])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.load(saved(model), weights_only=False),
    ],
    ids=["deepcopy", "pickle", "save"],
)
def test_copies(middle, duplicate):
    model = quantize_(Model(middle), "int4", "int8")
    assert_is_copy(duplicate(model), model)


def test_a_whole_model_loads_with_permission_for_public_classes():
    model = quantize_(Model(), "int4", "int8")
    classes = [getattr(quantization, name) for name in quantization.__all__ if name[0] == "Q"]
    with torch.serialization.safe_globals([Model, *classes]):
        assert_is_copy(torch.load(saved(model)), model)


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@pytest.mark.parametrize("way", ["copy", "assign", "meta", "to_empty"])
def test_a_state_dict_loads_into_a_freshly_quantized_model(format, way):
    model = quantize_(Model(), "int4", "int8")
    with torch.device("cpu" if way in ("copy", "assign") else "meta"):
        fresh = quantize_(Model(), "int4", "int8")
    if way == "to_empty":
        fresh.to_empty(device="cpu")
    state = torch.load(saved(model.state_dict(), format=format))
    fresh.load_state_dict(state, assign=way in ("assign", "meta"))
    assert_is_copy(fresh, model)


@pytest.mark.parametrize("assign", [False, True])
def test_compiled_calls_follow_a_load(assign):
    model, other = (quantize_(Model(), "int8") for _ in range(2))
    compiled = torch.compile(model)
    with torch.no_grad():
        repeated(compiled, IDS)
        model.load_state_dict(other.state_dict(), assign=assign)
        assert_same(compiled(IDS), other(IDS))


@pytest.mark.parametrize(
    ("layer", "options", "described"),
    [
        ((64, 4), {"weights": "int4"}, r"int4 weights of shape \[4, 64\] in groups of 32"),
        ((64, 4), {"group_size": 16}, "in groups of 16"),
        ((63, 5), {}, r"shape \[5, 63\]"),  # Its words and scales would fit.
    ],
)
def test_a_checkpoint_of_another_format_is_refused(layer, options, described):
    model = quantize_(nn.Linear(64, 4, bias=False))
    before = copy.deepcopy(model.state_dict())
    other = quantize_(nn.Linear(*layer, bias=False), **options)
    with pytest.raises(RuntimeError, match=f"{described}.*the model has int8 weights"):
        model.load_state_dict(other.state_dict())
    assert_same(model.state_dict(), before, exact=True)


def test_a_checkpoint_whose_scales_were_converted_is_refused():
    model = quantize_(nn.Linear(8, 4))
    state = {k: v.half() if v.is_floating_point() else v for k, v in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"`scales` must stay \w+\.bfloat16"):
        model.load_state_dict(state)


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda model: model.half(), torch.float16),
        (lambda model: model.to(torch.bfloat16), torch.bfloat16),
        (lambda model: model.type(torch.float64), torch.float64),
        (lambda model: model.to(memory_format=torch.channels_last), torch.float32),
        (lambda model: model.share_memory(), torch.float32),
    ],
)
def test_conversions_keep_the_codes_and_scales(convert, dtype):
    layer = quantize_(nn.Conv2d(8, 4, 3), "int4")
    before = copy.deepcopy(layer.quantized_weight.state_dict())
    convert(layer)
    assert_same(layer.quantized_weight.state_dict(), before, exact=True)
    assert layer.weight.dtype is layer(noise(8, 4, 4, dtype=dtype)).dtype is dtype


def test_share_memory():
    assert all(each.is_shared() for each in quantize_(Model()).share_memory().buffers())


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_the_stored_layout_is_pinned(weights):
    """The file has state dicts with their weights and results. It is never written again."""
    stored = torch.load(Path(__file__).with_name("version1.safetensors"))[weights]
    model = quantize_(Model(), weights)
    model.load_state_dict(stored["state"])
    assert_same(
        {name: model.get_submodule(name).weight for name in stored["weights"]},
        stored["weights"],
        exact=True,
    )
    assert_same(model(IDS).detach(), stored["result"])
