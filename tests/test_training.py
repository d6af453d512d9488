"""Whole training runs, written once and run with Stridewise and with PyTorch."""

import functools
import io

import numpy as np
import pytest

import stridewise

VOCABULARY, LENGTH, WIDTH, BATCH, STEPS = 11, 6, 16, 8, 20
# How a training step is run.
WRAPPERS = {"eager": lambda step: step, "compiled": stridewise.compile}


def mlp(lib):
    nn = lib.nn
    model = nn.Sequential(nn.Linear(5, 32), nn.GELU(), nn.Linear(32, VOCABULARY))
    return model, lambda parameters: lib.optim.Adam(parameters, 0.01)


def cnn(lib):
    nn = lib.nn
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True),
        nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, stride=2), nn.Flatten(), nn.Linear(6, VOCABULARY),
    )  # fmt: skip
    return model, lambda parameters: lib.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.01)


def lstm(lib):
    class Model(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = lib.nn.Embedding(VOCABULARY, WIDTH)
            self.lstm = lib.nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
            self.head = lib.nn.Linear(WIDTH, VOCABULARY)

        def forward(self, tokens):
            return self.head(self.lstm(self.embed(tokens))[0])

    return Model(), lambda parameters: lib.optim.RMSprop(parameters, 0.003)


def gpt(lib):
    nn, F = lib.nn, lib.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.GELU("tanh"), nn.Linear(32, WIDTH)
            )

        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).view(BATCH, LENGTH, 3, 2, -1).permute(2, 0, 3, 1, 4)
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.mix(heads.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCABULARY, WIDTH)
            self.positions = nn.Parameter(lib.zeros(LENGTH, WIDTH))
            self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
            self.embed.weight = self.head.weight

        def forward(self, tokens):
            return self.head(self.blocks(self.embed(tokens) + self.positions))

    return Model(), lambda parameters: lib.optim.AdamW(parameters, 0.01, (0.9, 0.95))


def batch_for(architecture, lib, dtype):
    random = np.random.default_rng(0)
    if architecture in (lstm, gpt):
        tokens = lib.tensor(random.integers(VOCABULARY, size=(BATCH, LENGTH + 1)))
        return tokens[:, :-1], tokens[:, 1:]
    inputs = random.standard_normal((BATCH, 5) if architecture is mlp else (BATCH, 2, 8, 8))
    return lib.tensor(inputs.astype(dtype)), lib.tensor(random.integers(VOCABULARY, size=BATCH))


@functools.cache
def initial_weights(architecture):
    stridewise.manual_seed(0)
    return {name: each.numpy() for name, each in architecture(stridewise)[0].state_dict().items()}


class Run:
    def __init__(self, lib, architecture, dtype, wrap=WRAPPERS["eager"]):
        model, optimizer_for = architecture(lib)
        weights = initial_weights(architecture)
        model.to(getattr(lib, dtype)).load_state_dict({k: lib.tensor(weights[k]) for k in weights})
        optimizer = optimizer_for(model.parameters())
        self.scheduler = lib.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
        self.parts = model, optimizer, self.scheduler
        self.batch = batch_for(architecture, lib, dtype)

        def step(inputs, targets):
            optimizer.zero_grad()
            loss = lib.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
            loss.backward()
            lib.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        self.step = wrap(step)

    def losses(self, steps):
        losses = []
        for _ in range(steps):
            losses.append(self.step(*self.batch).item())
            self.scheduler.step()
        return losses


@pytest.mark.parametrize("mode", WRAPPERS)
@pytest.mark.parametrize(("dtype", "steps"), [("float64", STEPS), ("float32", 4)])
@pytest.mark.parametrize("architecture", [mlp, cnn, lstm, gpt])
@pytest.mark.sweep(one_in=3)
def test_losses_follow_pytorchs(architecture, dtype, steps, mode):
    expected = Run(pytest.importorskip("torch"), architecture, dtype).losses(steps)
    losses = Run(stridewise, architecture, dtype, WRAPPERS[mode]).losses(steps)
    assert losses == pytest.approx(expected, rel=1e-4 if dtype == "float32" else 1e-8)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("mode", WRAPPERS)
@pytest.mark.parametrize("architecture", [cnn, gpt])
def test_a_resumed_run_equals_an_uninterrupted_one(architecture, mode):
    first, second = (Run(stridewise, architecture, "float32", WRAPPERS[mode]) for _ in range(2))
    first.losses(3)
    file = io.BytesIO()
    stridewise.save([part.state_dict() for part in first.parts], file)
    file.seek(0)
    for part, state in zip(second.parts, stridewise.load(file)):
        part.load_state_dict(state)
    assert second.losses(3) == first.losses(3)
