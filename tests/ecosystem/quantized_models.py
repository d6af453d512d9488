"""A program that quantizes models of transformers, uses them as people do, and checks them."""

import copy
import pickle

import peft
import tokenizers
import torch
import transformers

from stridewise.quantization import quantize_
from tools.tiny_models import RECIPES, VOCABULARY, new_model

TOKENS = torch.arange(3, 17).view(2, 7)
GENERATORS = ("llama", "gpt2", "t5")
INPUTS = {
    "llama": {"input_ids": TOKENS, "use_cache": False},
    "gpt2": {"input_ids": TOKENS, "use_cache": False},
    "bert": {"input_ids": TOKENS},
    "t5": {"input_ids": TOKENS, "decoder_input_ids": TOKENS, "use_cache": False},
    "resnet": {"pixel_values": torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)},
}


def tiny(model_type):
    return new_model(model_type, RECIPES[0]).eval()


def generate(model):
    limits = {"min_new_tokens": 12, "max_new_tokens": 12}
    return model.generate(input_ids=TOKENS, attention_mask=torch.ones_like(TOKENS), **limits)


@torch.no_grad()
def forward(model_type):
    model, inputs = tiny(model_type), INPUTS[model_type]
    exact = model(**inputs)[0]
    quantize_(model, "int8", "int8")
    assert not [name for name, x in model.named_parameters() if x.ndim > 1], model_type
    assert model.dtype is torch.float32 and model.device.type == "cpu"
    expected = model(**inputs)[0]
    assert 0 < (expected - exact).norm() < 0.05 * exact.norm(), model_type
    assert torch.equal(pickle.loads(pickle.dumps(model))(**inputs)[0], expected)
    # An activation on the edge of two levels may go either way, so compare without rounding them.
    model = quantize_(tiny(model_type), "int4")
    compiled = torch.compile(model)
    for _ in range(4):
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert torch.stats(compiled).direct_calls, (model_type, torch.stats(compiled))


def generation(model_type):
    model = quantize_(tiny(model_type), "int4", "int8")
    compiled = torch.compile(model)
    assert torch.equal(generate(compiled), generate(model))
    assert torch.stats(compiled).direct_calls >= 6, (model_type, torch.stats(compiled))
    assert generate(copy.deepcopy(model).bfloat16()).shape == generate(model).shape


def pipeline():
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w5"))
    )
    model = quantize_(tiny("gpt2"), "int8", "int8")
    assert model.lm_head.quantized_weight is model.transformer.wte.quantized_weight
    assert "QuantizedConv1D(nf=" in repr(model)
    writer = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    [answer] = writer("w7", min_new_tokens=3, max_new_tokens=3)
    assert answer["generated_text"].count("w") == 4


def adapting(model_type, target):
    options = peft.LoraConfig(r=2, target_modules=[target], task_type="CAUSAL_LM")
    model = peft.get_peft_model(quantize_(tiny(model_type), "int4", "int8"), options)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.01)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(input_ids=TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    for is_safe in (False, True):
        try:
            copy.deepcopy(model).merge_and_unload(safe_merge=is_safe)
        except RuntimeError as error:
            assert "quantized layer's weight" in str(error)
        else:
            raise AssertionError("merging into quantized weights must be refused")


for model_type in INPUTS:
    forward(model_type)
for model_type in GENERATORS:
    generation(model_type)
pipeline()
adapting("llama", "v_proj")
adapting("gpt2", "c_attn")
