"""A program that hands compiled models to transformers, accelerate and peft, and checks them."""

import inspect

import accelerate
import peft
import torch
import transformers

from tools.tiny_models import RECIPES, new_model

TOKENS = torch.arange(3, 17).view(2, 7)
DATA = [{"input_ids": row, "labels": row, "unused": 0} for row in TOKENS.tolist()]
STEPS = 12


def tiny(model_type="llama"):
    return new_model(model_type, RECIPES[0])


def in_place(model):
    model.compile()
    return model


def by_assignment(model):
    model.forward = torch.compile(model.forward)
    return model


def generate(model):
    limits = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    return model.generate(input_ids=TOKENS, attention_mask=torch.ones_like(TOKENS), **limits)


def generation(model_type, compile):
    model = tiny(model_type)
    expected, signature = generate(model), inspect.signature(model.forward)
    compiled = compile(model)
    assert inspect.signature(compiled.forward) == signature
    assert torch.equal(generate(compiled), expected)
    has_encoder = model.config.is_encoder_decoder and compiled is not model
    stats = torch.stats(compiled)
    assert stats.calls == STEPS + has_encoder and stats.direct_calls >= STEPS // 2, stats


def trained(model):
    options = {"max_steps": 4, "learning_rate": 0.01, "use_cpu": True, "report_to": []}
    arguments = transformers.TrainingArguments("run", **options)
    return transformers.Trainer(model, arguments, train_dataset=DATA).train().training_loss


def training():
    compiled, expected = torch.compile(tiny()), trained(tiny())
    torch.testing.assert_close(trained(compiled), expected, atol=1e-4, rtol=0)
    assert torch.stats(compiled).calls == 4
    saved = transformers.AutoModelForCausalLM.from_pretrained("run/checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), compiled.state_dict())
    assert saved.config.architectures == ["LlamaForCausalLM"]


def adapted(model):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def adapting():
    expected = generate(adapted(tiny()))
    inner, outer = torch.compile(tiny()), torch.compile(adapted(tiny()))
    assert torch.equal(generate(adapted(inner)), expected) and torch.stats(inner).calls == STEPS
    assert torch.equal(generate(outer), expected)
    torch.testing.assert_close(outer(TOKENS).logits, adapted(tiny())(TOKENS).logits)


def accelerating():
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    compiled = torch.compile(tiny())
    actual, expected = (accelerator.prepare(each)(TOKENS).logits for each in (compiled, tiny()))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)
    assert torch.stats(compiled).calls
    unwrapped = accelerator.unwrap_model(compiled, keep_fp32_wrapper=False)
    torch.testing.assert_close(unwrapped(TOKENS).logits, tiny()(TOKENS).logits)


generation("t5", torch.compile)
for way in (torch.compile, in_place, by_assignment):
    generation("llama", way)
training()
accelerating()
adapting()
