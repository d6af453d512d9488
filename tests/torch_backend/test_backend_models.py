"""Whole networks, with small random weights."""

import copy

import pytest

from benchmarks.workloads import networks

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

nn, F = torch.nn, torch.nn.functional
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


class Encoder(nn.Module):
    """As BERT is: padded tokens, a mask for them, and a pooled result."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(23, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, tokens):
        hidden = self.layer(self.words(tokens), src_key_padding_mask=tokens == 0)
        return self.head(F.normalize(hidden[:, 0]).tanh())


def padded_tokens():
    return torch.randint(1, 23, (3, 7)).tril(3)


MODELS = {
    "encoder": (Encoder, padded_tokens),
    "resnet": (lambda: networks.resnet(torch, 4, 2, 1, 5, 7), lambda: torch.randn(3, 3, 20, 20)),
}


@pytest.mark.parametrize(("build", "batch"), MODELS.values(), ids=MODELS)
def test_inference_matches(compile, fallbacks, build, batch):
    model = build().eval()
    compiled = compile(model, fullgraph=True)
    with torch.inference_mode():
        for x in (batch(), batch()):
            assert_close(compiled(x), model(x), **CLOSE)
    assert not fallbacks


@pytest.mark.parametrize(("build", "batch"), MODELS.values(), ids=MODELS)
def test_training_matches(compile, fallbacks, build, batch):
    ours = build()
    theirs, compiled = copy.deepcopy(ours), compile(ours, fullgraph=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (ours, theirs)]
    for _ in range(3):
        x, labels = batch(), torch.randint(5, (3,))
        for model, optimizer in zip((compiled, theirs), optimizers):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
        assert_close(*([p.grad for p in each.parameters()] for each in (ours, theirs)), **CLOSE)
    assert_close(ours.state_dict(), theirs.state_dict(), **CLOSE)
    assert not fallbacks


def test_a_language_model_fills_its_cache_and_decodes(compile, fallbacks):
    model = networks.gpt2(torch, 16, 2, 1, 23, 12).eval()

    def generate(model):
        caches = [(torch.zeros(2, 2, 9, 8), torch.zeros(2, 2, 9, 8))]
        logits = [model(torch.arange(10).view(2, 5), caches)]
        for position in range(5, 9):
            token = logits[-1].argmax(-1, keepdim=True)
            logits.append(model(token, caches, torch.tensor([position])))
        return logits, caches

    with torch.no_grad():
        assert_close(generate(compile(model, dynamic=False)), generate(model), **CLOSE)
    assert not fallbacks


ATTENTIONS = {
    "causal": lambda: {"is_causal": True, "scale": 0.3},
    "a query that sees no key": lambda: {"attn_mask": torch.ones(5, 7, dtype=torch.bool).tril(-1)},
    "a bias": lambda: {"attn_mask": torch.randn(2, 1, 5, 7)},
}


@pytest.mark.parametrize("options", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_and_its_gradients_match(compile, fallbacks, options):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True, **settings)

    settings, upstream = options(), torch.randn(2, 4, 5, 8)
    shapes = (2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)
    operands = [torch.randn(shape).transpose(1, 2).requires_grad_() for shape in shapes]
    ours, theirs = compile(attend)(*operands), attend(*operands)
    assert_close(ours, theirs, check_stride=True, **CLOSE)
    assert_close(*(torch.autograd.grad(y, operands, upstream) for y in (ours, theirs)), **CLOSE)
    assert not fallbacks


LAYERS = {
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
    "dilated": lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4, padding_mode="reflect"),
    "pools": lambda: nn.Sequential(
        nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d((5, 4)), nn.AdaptiveMaxPool2d(3), nn.SiLU()
    ),
    "resized": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Upsample(9, mode="bilinear")),
}


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_layers_and_their_gradients_match(compile, fallbacks, build):
    layer, x = build(), torch.randn(2, 4, 6, 7, requires_grad=True)
    results = compile(layer)(x), layer(x)
    upstream, leaves = torch.randn(results[1].shape), [x, *layer.parameters()]
    assert_close(*results, **CLOSE)
    assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in results), **CLOSE)
    assert not fallbacks


@pytest.mark.parametrize("average", [False, True])
def test_the_fast_paths_of_transformer_layers_match(compile, fallbacks, average):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=average).eval()
    x, future = torch.randn(3, 5, 8), torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(5) > torch.tensor([[4], [2], [0]])

    def run(x):
        masks = {"attn_mask": future} if average else {"key_padding_mask": padding}
        return layer(x, future, padding), layer.self_attn(
            x, x, x, **masks, average_attn_weights=average
        )

    with torch.no_grad():
        assert_close(compile(run)(x), run(x), **CLOSE)
    assert not fallbacks


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_gives_the_statistic_that_pytorch_would(compile, fallbacks, queries):
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    operands = torch.randn(2, 2, queries, 8), *torch.randn(2, 2, 2, 7, 8)
    mask = torch.randn(2, 1, queries, 7)
    mask[0, 0, 0] = -torch.inf
    ours = compile(lambda *each: attend(*each, attn_mask=mask))(*operands)
    assert_close(ours, attend(*operands, attn_mask=mask), **CLOSE)
    assert not fallbacks


def test_training_takes_batches_of_changing_sizes(compile, fallbacks):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU())

    def loss_of(x, target):
        return F.mse_loss(model(x).narrow(-1, -2, 2), target)

    compiled, leaves = compile(loss_of, dynamic=True, fullgraph=True), list(model.parameters())
    for batch, length in [(4, 7), (5, 9), (8, 6)]:
        inputs = torch.randn(batch, 2, length), torch.randn(batch, 3, 2)
        ours, theirs = compiled(*inputs), loss_of(*inputs)
        assert_close(*((y, torch.autograd.grad(y, leaves)) for y in (ours, theirs)), **CLOSE)
    assert not fallbacks
