"""Small models of each common kind, and how to compare a program with them."""

import io
import math

import stridewise as torch
from stridewise import nn
from stridewise.export import Dim
from stridewise.nn import functional as F


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 3)).eval()


def cnn():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    model(torch.randn(4, 2, 8, 8) + 1)  # So that the running statistics matter.
    return model.eval()


class Transformer(nn.Module):
    """One block of a GPT, with tied embeddings."""

    def __init__(self, words=11, width=8, longest=40):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(longest, width)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        batch, length = tokens.shape
        assert length <= self.places.num_embeddings, f"{length} is too long"
        x = self.words(tokens) + self.places(torch.arange(length))
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.view(batch, length, 2, -1).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1 / math.sqrt(k.size(-1)))
        return self.head(x + y.transpose(1, 2).reshape(x.shape))


class Cache(nn.Module):
    """It keeps state between calls, both in place and by assignment."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(5, 3))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, row, position):
        self.rows[position] = row
        self.calls = self.calls + 1
        return self.rows.sum(0) / self.calls


def tokens(*shape):
    return torch.randint(0, 11, shape)


# For each: the model, a maker of inputs, the example's shape, its dynamic sizes, other shapes.
MODELS = {
    "mlp": (mlp, torch.randn, (4, 6), {0: Dim("batch")}, [(1, 6), (2, 6), (37, 6)]),
    "cnn": (
        cnn,
        torch.randn,
        (2, 2, 12, 12),
        {0: Dim("batch", min=2), 3: Dim("width", min=8, max=500)},
        [(3, 2, 12, 9), (2, 2, 12, 34)],
    ),
    "transformer": (
        Transformer,
        tokens,
        (2, 5),
        {1: Dim("length", max=40)},
        [(2, 1), (2, 8), (2, 40)],
    ),
}


def saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def reloaded(program):
    return torch.export.load(io.BytesIO(saved(program)))
