"""The model suite: whole networks, in inference and in training."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

import stridewise
from benchmarks.workloads import deployed_networks, networks
from stridewise import nn
from stridewise.bench.workloads import Random, Workload

TINY, USUAL, ODD = "tiny", "usual", "odd"
LEARNING_RATE = 0.1
# With the usual epsilon, a gradient that is only rounding error would take a whole step.
ADAMW = {"lr": 1e-3, "eps": 1e-5, "betas": (0.9, 0.999), "weight_decay": 0.01}
# Where the published weights of GPT-2 and BERT are named otherwise than our layers.
RENAMED = {
    r"^embeddings\.LayerNorm": "norm",
    r"^(transformer|embeddings|encoder)\.|attention\.self\.": "",
    r"attention\.output\.dense": "mix",
    r"attention\.output\.LayerNorm": "mix_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "down_norm",
}


@dataclasses.dataclass(frozen=True)
class Model(Workload):
    """Inference. `define(torch, network)` gives the function.

    The dimensions are a batch size, a length or an image's side, and the network's own. The arrays
    are the dimensions, the function's arguments, and the network's weights.
    """

    network: Callable
    pretrained: str | None = None  # Its weights serve every size but the tiny one.
    variants: Mapping = dataclasses.field(default_factory=dict)  # Further options, by engine.
    skipped_engines: tuple[str, ...] = ()

    def arrays(self, size):
        dimensions, random = self.dimensions[size], Random()
        blanks = self._skeleton(stridewise, dimensions).state_dict()
        if self.pretrained and size != TINY:
            weights = published_weights(self.pretrained, blanks)
        else:
            weights = [_random_weight(random, *each) for each in blanks.items()]
        return [np.array(dimensions), *self.inputs(random, *dimensions), *weights]

    def split(self, arrays):
        """The dimensions, the arguments, and the weights by name."""
        dimensions, *rest = arrays
        names = self._skeleton(stridewise, dimensions.tolist()).state_dict()
        return dimensions.tolist(), rest[: -len(names)], dict(zip(names, rest[-len(names) :]))

    def load(self, torch, arrays):
        """The network, and the function's arguments."""
        dimensions, arguments, weights = self.split(arrays)
        network = self._skeleton(torch, dimensions)
        tensors = {name: torch.tensor(weight) for name, weight in weights.items()}
        network.load_state_dict(tensors, assign=True)
        return network, [torch.tensor(array) for array in arguments]

    def bind(self, torch, arrays, channels_last=False, **options):
        network, arguments = self.load(torch, arrays)
        if channels_last:
            network.to(memory_format=torch.channels_last)
            arguments = [each.contiguous(memory_format=torch.channels_last) for each in arguments]
        return self.define(torch, self.ready(network), **options), arguments

    def ready(self, network):
        return network.eval().requires_grad_(False)

    def least_bytes(self, inputs, outputs):
        """Further outputs are caches, which are among the inputs."""
        return super().least_bytes(inputs, outputs[:1])

    def flops(self, arrays):
        """Of products and convolutions, with one more of each for each operand's gradient."""
        network, arguments = self.load(stridewise, arrays)
        counts = []

        def count(module, arguments, result):
            if isinstance(module, (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)):
                gradients = arguments[0].requires_grad + result.requires_grad
                places = arguments[0] if isinstance(module, nn.ConvTranspose2d) else result
                counts.append((1 + gradients) * places.numel() * module.weight[0].numel())
            elif hasattr(module, "multiply_adds"):
                counts.append((1 + 2 * result.requires_grad) * module.multiply_adds(*arguments))

        for module in network.modules():
            module.register_forward_hook(count)
        self.define(stridewise, self.ready(network))(*arguments)
        return 2 * sum(counts)

    def _skeleton(self, torch, dimensions):
        with torch.device("meta"):
            return self.network(torch, *dimensions[2:])


@dataclasses.dataclass(frozen=True)
class Training(Model):
    """A whole step: forward, backward and the optimizer. It returns the loss and the weights."""

    moments: int = 0  # How many numbers the optimizer keeps for each weight.

    def ready(self, network):
        return network.train()

    def least_bytes(self, inputs, outputs):
        moments = 2 * self.moments * sum(array.nbytes for array in outputs)
        return Workload.least_bytes(self, inputs, outputs) + moments


class InBfloat16(Model):
    """Weights and arguments are rounded beforehand, except for the reference."""

    tolerance = 0.05

    def options(self, engine):
        return {"bfloat16": True}

    def bind(self, torch, arrays, bfloat16=False):
        network, (x,) = super().bind(torch, arrays)
        if bfloat16:
            network, x = network.bfloat16(), x.bfloat16()
        return lambda x: network(x).float(), [x]

    def least_bytes(self, inputs, outputs):
        return super().least_bytes(inputs, outputs) // 2


def published_weights(repository, blanks):
    from huggingface_hub import hf_hub_download

    stored = stridewise.load(hf_hub_download(repository, "model.safetensors"))
    for published, ours in RENAMED.items():
        stored = {re.sub(published, ours, name): weight for name, weight in stored.items()}
    # GPT-2's linear layers are stored as (in, out), and nn.Linear is (out, in).
    return [
        (stored[name].t().contiguous() if ".c_" in name else stored[name]).numpy()
        for name in blanks
    ]


def _random_weight(random, name, blank):
    if not blank.is_floating_point():
        return np.zeros(blank.shape, np.int64)
    if blank.ndim > 1:
        return random.normal(*blank.shape) / math.sqrt(blank[0].numel())
    is_scale = name.endswith(("weight", "running_var"))
    return random.uniform(*((0.5, 1.5) if is_scale else (-0.1, 0.1)), *blank.shape)


def _training_step(network, loss_of, optimizer):
    parameters = list(network.parameters())

    def step(x, targets):
        loss = loss_of(network(x), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), *parameters

    return step


def mlp_training(torch, network, **options):
    optimizer = torch.optim.SGD(network.parameters(), LEARNING_RATE, **options)
    return _training_step(network, torch.nn.functional.cross_entropy, optimizer)


def block_training(torch, network, **options):
    optimizer = torch.optim.AdamW(network.parameters(), **ADAMW, **options)
    return _training_step(network, torch.nn.functional.mse_loss, optimizer)


def mobile_block_training(torch, network):
    optimizer = torch.optim.SGD(network.parameters(), LEARNING_RATE)
    return _training_step(network, torch.nn.functional.mse_loss, optimizer)


def mlp_bfloat16(torch, network):
    return network


def block_inference(torch, network):
    return network


def block_token(torch, network):
    def step(x, position, *cache):
        return network(x, cache, position), *cache

    return step


def small_cnn(torch, network):
    return network


def unrolled_lstm(torch, network):
    return network


def gpt2_prefill(torch, network):
    def prefill(tokens, *caches):
        return network(tokens, list(zip(caches[::2], caches[1::2]))), *caches

    return prefill


def gpt2_decode(torch, network):
    def decode(token, position, *caches):
        return network(token, list(zip(caches[::2], caches[1::2])), position), *caches

    return decode


def resnet18(torch, network):
    return network


def _examples(random, batch, _, features, width, depth, classes):
    return [random.normal(batch, features), random.generator.integers(classes, size=batch)]


def _features(random, batch, _, features, *widths):
    return [random.normal(batch, features)]


def _maps_and_targets(random, batch, side, channels, *_):
    return list(random.normal(2, batch, channels, side, side))


def _sequences(random, batch, length, width, heads):
    return [random.normal(batch, length, width)]


def _sequences_and_targets(random, *dimensions):
    return _sequences(random, *dimensions) + _sequences(random, *dimensions)


def _caches(random, batch, length, width, heads, depth=1):
    return [random.normal(batch, heads, length, width // heads) for _ in range(2 * depth)]


def _activation_and_cache(random, batch, length, width, heads):
    x, position = random.normal(batch, 1, width), np.array([length - 2])
    return [x, position, *_caches(random, batch, length, width, heads)]


def _prompt(random, batch, length, width, heads, depth, words, positions):
    tokens = random.generator.integers(words, size=(batch, length))
    return [tokens, *_caches(random, batch, 2 * length, width, heads, depth)]


def _token_and_caches(random, batch, length, width, heads, depth, words, positions):
    token, position = random.generator.integers(words, size=(batch, 1)), np.array([length - 2])
    return [token, position, *_caches(random, batch, length, width, heads, depth)]


def images(random, batch, side, *_):
    return [random.normal(batch, 3, side, side)]


def _steps_and_state(random, batch, length, features, width):
    return [random.normal(length, batch, features), *random.normal(2, batch, width)]


def three_sizes(tiny, usual, odd):
    return {TINY: tiny, USUAL: usual, ODD: odd}


TINY_GPT2, DISTILGPT2, RESNET18 = (
    (20, 2, 2, 37, 16),
    (768, 12, 6, 50_257, 1024),
    (64, 4, 2, 1000, 7),
)
OPTIMIZERS = {"torch": ({"foreach": True}, {"fused": True}), "torch.compile": ({"fused": True},)}
# Compilers choose their own, and JAX's is this one.
LAYOUTS = dict.fromkeys(("torch", "eager"), ({"channels_last": True},))

MODELS = (
    Training(
        mlp_training,
        _examples,
        three_sizes((5, 1, 19, 21, 2, 3), (128, 1, 784, 512, 2, 10), (75, 1, 301, 437, 3, 13)),
        networks.mlp,
        variants=OPTIMIZERS,
    ),
    Model(
        block_inference,
        _sequences,
        three_sizes((2, 7, 20, 2), (4, 256, 384, 6), (3, 197, 360, 5)),
        networks.block,
    ),
    Model(
        block_token,
        _activation_and_cache,
        three_sizes((2, 7, 20, 2), (1, 512, 384, 6), (3, 333, 360, 5)),
        networks.block,
    ),
    Training(
        block_training,
        _sequences_and_targets,
        three_sizes((2, 7, 20, 2), (4, 256, 384, 6), (3, 197, 360, 5)),
        networks.block,
        variants=OPTIMIZERS,
        moments=2,
    ),
    Model(
        small_cnn,
        images,
        three_sizes((2, 7, 5, 2, 1, 3, 3), (16, 32, 32, 3, 1, 10, 3), (7, 37, 20, 3, 1, 13, 3)),
        networks.resnet,
        variants=LAYOUTS,
    ),
    Model(
        unrolled_lstm,
        _steps_and_state,
        three_sizes((3, 4, 7, 9), (16, 32, 128, 256), (5, 27, 101, 203)),
        networks.lstm,
        variants={"jax.jit": ({"unroll": True},)},
    ),
    Model(
        gpt2_prefill,
        _prompt,
        three_sizes((2, 7, *TINY_GPT2), (1, 128, *DISTILGPT2), (2, 37, *DISTILGPT2)),
        networks.gpt2,
        "distilbert/distilgpt2",
    ),
    Model(
        gpt2_decode,
        _token_and_caches,
        three_sizes((2, 7, *TINY_GPT2), (1, 256, *DISTILGPT2), (3, 101, *DISTILGPT2)),
        networks.gpt2,
        "distilbert/distilgpt2",
    ),
    Model(
        resnet18,
        images,
        three_sizes((2, 19, 3, 2, 2, 5, 7), (1, 224, *RESNET18), (3, 157, *RESNET18)),
        networks.resnet,
        "timm/resnet18.a1_in1k",
        LAYOUTS,
    ),
)

# These have no version in JAX.
FURTHER_MODELS = (
    Training(
        mobile_block_training,
        _maps_and_targets,
        three_sizes((2, 7, 3, 3, 2, 1), (16, 28, 32, 32, 6, 1), (7, 37, 20, 20, 5, 1)),
        deployed_networks.inverted_residual,
        variants=LAYOUTS,
        skipped_engines=("jax.jit",),
    ),
    InBfloat16(
        mlp_bfloat16,
        _features,
        three_sizes(
            (5, 1, 19, 21, 2, 3), (256, 1, 1024, 2048, 2, 1024), (75, 1, 301, 1437, 3, 213)
        ),
        networks.mlp,
        skipped_engines=("jax.jit",),
    ),
)
