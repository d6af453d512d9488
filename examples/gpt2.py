"""Continue a prompt with GPT-2, eagerly and fused, and compare the two.

    python examples/gpt2.py "The meaning of life is"

The first run downloads distilgpt2 (353 MB) from Hugging Face.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import Tensor, nn

try:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    sys.exit(f'this example needs {error.name}: run pip install ".[examples]" in the checkout')


@dataclasses.dataclass(frozen=True)
class Config:
    """The names of the fields, and of the layers below, are those in GPT-2's published files."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        length, width = x.shape
        query, key, value = self.c_attn(x).view(length, 3, self.n_head, -1).permute(1, 2, 0, 3)
        keys, values = cache
        keys[:, positions] = key
        values[:, positions] = value
        # A mask over the whole cache, instead of a slice of it, gives every step the same shapes.
        visible = torch.arange(keys.size(1)) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(query, keys, values, attn_mask=visible)
        return self.c_proj(mixed.transpose(0, 1).reshape(length, width))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x), positions, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)

    def new_caches(self, length: int) -> list[Tensor]:
        """For each block, room for the keys and the values of `length` tokens."""
        heads = self.config.n_head
        return [torch.zeros(2, heads, length, self.config.n_embd // heads) for _ in self.h]

    def forward(self, tokens: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        """Add tokens to the caches, and return the logits of the one that follows them."""
        x = self.wte(tokens) + self.wpe(positions)
        for block, cache in zip(self.h, caches):
            x = block(x, positions, cache)
        return F.linear(self.ln_f(x[-1:]), self.wte.weight)


def decode(
    model: GPT2, tokens: Tensor, positions: Tensor, caches: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The likeliest next token, and its position."""
    return model(tokens, positions, caches).argmax(-1), positions[-1:] + 1


Decoder = Callable[..., tuple[Tensor, Tensor]]


@torch.no_grad()
def generate(model: GPT2, step: Decoder, prompt: list[int], count: int) -> list[int]:
    """The first step reads the whole prompt, and each later one reads a single token."""
    caches = model.new_caches(len(prompt) + count)
    tokens, positions = torch.tensor(prompt), torch.arange(len(prompt))
    generated = []
    for _ in range(count):
        tokens, positions = step(model, tokens, positions, caches)
        generated.append(int(tokens))
    return generated


def fetch(source: str, filename: str) -> Path:
    """A file of a model that is in a folder or on Hugging Face."""
    if not Path(source).is_dir():
        return Path(hf_hub_download(source, filename))
    path = Path(source, filename)
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    return path


def load_model(source: str) -> GPT2:
    settings = json.loads(fetch(source, "config.json").read_text())
    if settings.get("model_type") != "gpt2":
        raise ValueError(f"its model_type is {settings.get('model_type')!r}, not 'gpt2'")
    config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
    with torch.device("meta"):  # No time is spent on random weights that would be replaced.
        model = GPT2(config)
    stored = torch.load(fetch(source, "model.safetensors"))
    stored = {name.removeprefix("transformer."): weight for name, weight in stored.items()}
    # The file's linear layers are (in, out), and nn.Linear is (out, in).
    weights = {
        name: stored[name].t().contiguous() if ".c_" in name else stored[name]
        for name in model.state_dict()
    }
    model.load_state_dict(weights, assign=True)
    return model.eval()


def measure(name: str, model: GPT2, step: Decoder, prompt: list[int], count: int) -> list[int]:
    """Generate four times and print the speed, apart from the first run, which compiles."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        tokens = generate(model, step, prompt, count)
        seconds.append(time.perf_counter() - start)
    speed = count / statistics.median(seconds[1:])
    print(f"{name}: {speed:.1f} tokens/s (the first run took {seconds[0]:.2f} s)")
    return tokens


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder"
    )
    args = parser.parse_args(argv)
    if not args.prompt:
        parser.error("the prompt is empty; give some text to continue")
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    try:
        model = load_model(args.model)
        tokenizer = Tokenizer.from_file(str(fetch(args.model, "tokenizer.json")))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {args.model}: {error}")
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    prompt = tokenizer.encode(args.prompt).ids
    if len(prompt) + args.tokens > model.config.n_positions:
        parser.error(
            f"the prompt's {len(prompt)} tokens and {args.tokens} new ones are more than the "
            f"{model.config.n_positions} that the model can take"
        )

    eager = measure("eager", model, decode, prompt, args.tokens)
    fused = measure("fused", model, torch.compile(decode, fullgraph=True), prompt, args.tokens)
    if fused != eager:
        sys.exit(f"the tokens differ:\n  eager {eager}\n  fused {fused}")
    print(f"Both give the same {args.tokens} tokens:\n\n{tokenizer.decode(prompt + fused)}")


if __name__ == "__main__":
    main()
