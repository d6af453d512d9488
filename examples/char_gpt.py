"""Train a small GPT on the characters of a text, and sample from it.

    python examples/char_gpt.py                 # On the help texts that come with Python.
    python examples/char_gpt.py book.txt --checkpoint book.ckpt

If the checkpoint exists the run resumes from it, and ends exactly as if it had never stopped.
"""

import argparse
import dataclasses
import math
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import Tensor, nn

try:
    from tqdm import tqdm
except ModuleNotFoundError as error:
    sys.exit(f'this example needs {error.name}: run pip install ".[examples]" in the checkout')

CHECKPOINT_INTERVAL = 100  # In steps.

Batch = tuple[Tensor, Tensor]


@dataclasses.dataclass(frozen=True)
class Config:
    alphabet: str
    steps: int
    context: int = 64
    width: int = 96
    heads: int = 4
    layers: int = 3
    dropout: float = 0.05
    batch_size: int = 16
    learning_rate: float = 4e-3


class SelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.project_in = nn.Linear(config.width, 3 * config.width)
        self.project_out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        query, key, value = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.project_in(x).split(width, dim=-1)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.project_out(mixed.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.attention = nn.Sequential(nn.LayerNorm(width), SelfAttention(config))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(x))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.characters = nn.Embedding(len(config.alphabet), config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, len(config.alphabet))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, codes: Tensor) -> Tensor:
        """For each character, the logits of the next."""
        length = codes.size(1)
        assert length <= self.config.context, f"{length} characters do not fit the context"
        x = self.characters(codes) + self.positions(torch.arange(length))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def encode(text: str, alphabet: str) -> Tensor:
    codes = {character: code for code, character in enumerate(alphabet)}
    return torch.tensor([codes[character] for character in text])


def random_batch(codes: Tensor, config: Config) -> Batch:
    """Stretches of the text, and the same stretches one character later."""
    starts = torch.randint(len(codes) - config.context, (config.batch_size, 1))
    positions = starts + torch.arange(config.context)
    return codes[positions], codes[positions + 1]


def prediction_loss(model: GPT, batch: Batch) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def train_step(model: GPT, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    """Compiled, this is one graph: the forward and backward passes, clipping and the update."""
    optimizer.zero_grad()
    loss = prediction_loss(model, batch)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    return loss.detach()


class Run:
    """A model in training, with everything that decides its next step."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.model = GPT(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), config.learning_rate)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.rate_factor)
        self.steps_done = 0

    def rate_factor(self, step: int) -> float:
        """Warm up over the first twentieth of the run, and decay along a cosine."""
        warm_up = min(1.0, 20 * (step + 1) / self.config.steps)
        return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / self.config.steps))

    def train(self, step: Callable[..., Tensor], codes: Tensor, checkpoint: Path | None) -> None:
        self.model.train()
        last = self.config.steps
        with tqdm(initial=self.steps_done, total=last, unit="step") as progress:
            while self.steps_done < last:
                loss = step(self.model, self.optimizer, random_batch(codes, self.config))
                self.scheduler.step()
                self.steps_done += 1
                is_due = self.steps_done % CHECKPOINT_INTERVAL == 0 or self.steps_done == last
                if checkpoint and is_due:
                    self.save(checkpoint)
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update()

    def save(self, path: Path) -> None:
        state = {
            "config": dataclasses.asdict(self.config),
            "steps_done": self.steps_done,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "random": torch.get_rng_state(),  # It decides the batches and the dropout.
        }
        torch.save(state, path)

    def resume(self, path: Path) -> None:
        state = torch.load(path)
        if not isinstance(state, dict) or "steps_done" not in state:
            raise ValueError("it was not saved by this example")
        for name, value in dataclasses.asdict(self.config).items():
            saved = state["config"][name]
            if saved != value:
                raise ValueError(f"it has {name}={saved!r}, and this run has {value!r}")
        self.steps_done = state["steps_done"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        torch.set_rng_state(state["random"])


@torch.no_grad()
def mean_loss(model: GPT, codes: Tensor, batches: int = 10) -> float:
    model.eval()
    losses = [prediction_loss(model, random_batch(codes, model.config)) for _ in range(batches)]
    return torch.stack(losses).mean().item()


@torch.no_grad()
def sample(model: GPT, prompt: str, count: int, temperature: float = 0.7) -> str:
    """The prompt, and `count` characters more."""
    model.eval()
    config = model.config
    codes = encode(prompt, config.alphabet)
    for _ in range(count):
        logits = model(codes[None, -config.context :])[0, -1]
        codes = torch.cat([codes, torch.multinomial((logits / temperature).softmax(-1), 1)])
    return "".join(config.alphabet[code] for code in codes.tolist())


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and to resume from")
    parser.add_argument("--sample", type=int, default=300, help="how many characters to write")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"the checkpoint's folder {args.checkpoint.parent} does not exist")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    text = read_text(args.text)
    config = Config(alphabet="".join(sorted(set(text))), steps=args.steps)
    held_out = len(text) // 10
    if held_out <= config.context:
        sys.exit(f"the text has {len(text)} characters, and needs {10 * (config.context + 1)}")
    codes = encode(text, config.alphabet)

    torch.manual_seed(args.seed)
    run = Run(config)
    if args.checkpoint and args.checkpoint.exists():
        try:
            run.resume(args.checkpoint)
        except (OSError, RuntimeError, ValueError) as error:
            sys.exit(f"cannot resume from {args.checkpoint}: {error}")
    step = torch.compile(train_step, fullgraph=True) if args.compile else train_step
    run.train(step, codes[:-held_out], args.checkpoint)

    print(f"loss on the held-out tenth: {mean_loss(run.model, codes[-held_out:]):.3f}\n")
    print(sample(run.model, text[0], args.sample))


if __name__ == "__main__":
    main()
