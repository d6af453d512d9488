"""A program that fine-tunes a tiny Llama in its folder, on whatever `torch` is.

It saves what it saw to the file that its argument names.
"""

import sys

import numpy as np
import torch

if torch.__name__ == "torch":
    from tools.oracle import import_torchvision

    import_torchvision()

import peft
import transformers

from tools.tiny_models import noise

ROWS = np.random.default_rng(0).integers(3, 64, (16, 8))
DATA = [{"input_ids": row, "labels": row} for row in ROWS.tolist()]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


def filled(model, part=""):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if part in name:
                weight.copy_(noise(name, weight.shape) * 0.1 + (weight.ndim == 1))
    return model


def llama(**settings):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, **settings)
    return filled(transformers.LlamaForCausalLM(config))


def trainer(model, folder, batch_size=16, data=DATA):
    """By default a batch is all the data, since a seed shuffles differently in the two."""
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
    )
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(ROWS)).logits.float().numpy()


seen = {"untrained": logits(llama())}

run = trainer(llama(), "full")
seen["losses"] = [run.train().training_loss, run.evaluate()["eval_loss"]]
seen["trained"] = logits(transformers.AutoModelForCausalLM.from_pretrained("full/checkpoint-4"))

seen["streamed"] = trainer(llama(), "streamed", 4, Stream()).train().training_loss

for name, checkpoint in (("unbroken", None), ("resumed", "unbroken/checkpoint-2")):
    run = trainer(llama(attention_dropout=0.2), name, batch_size=3)
    run.train(resume_from_checkpoint=checkpoint)
    seen[name] = logits(run.model)

lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
adapted = filled(peft.get_peft_model(llama(), lora), "lora_A")
trainer(adapted, "lora").train()
adapted.save_pretrained("adapter")
seen["adapted"] = logits(adapted)
seen["merged"] = logits(peft.PeftModel.from_pretrained(llama(), "adapter").merge_and_unload())

for dtype in (torch.bfloat16, torch.float16):
    llama().to(dtype).save_pretrained("half")
    half = transformers.AutoModelForCausalLM.from_pretrained("half", dtype="auto", device_map="cpu")
    assert half.dtype == dtype
    seen[str(dtype)] = logits(half.float())

np.savez(sys.argv[1], **seen)
