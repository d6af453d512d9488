"""Ask a Hugging Face chat model a question, in float32 or quantized. PyTorch is not needed.

    python examples/chat.py "What is the capital of France?"
    python examples/chat.py --weights int8 --compile "Why is the sky blue?"

The first run downloads SmolLM2 (270 MB).
"""

import argparse
import sys

import stridewise

stridewise.install_as_torch()  # Before anything imports `torch`.

try:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
except ModuleNotFoundError as error:
    sys.exit(f'this example needs {error.name}: run pip install ".[transformers]" in the checkout')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    parser.add_argument("--compile", action="store_true", help="compile the model's forward pass")
    parser.add_argument(
        "--weights", choices=["int8", "int4"], help="quantize the model, with int8 activations"
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on Hugging Face, or a folder",
    )
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        chat = [{"role": "user", "content": args.question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    except (OSError, ValueError) as error:
        sys.exit(f"cannot chat with the model {args.model}: {error}")
    if args.weights:
        stridewise.quantization.quantize_(model, args.weights, activations="int8")
    if args.compile:
        model.compile()
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    main()
