"""The inference suite: six networks of the kinds that are deployed on CPUs."""

import dataclasses

import numpy as np

import stridewise
from benchmarks.workloads import deployed_networks
from benchmarks.workloads.model_workloads import Model, images, three_sizes


@dataclasses.dataclass(frozen=True)
class Deployed(Model):
    """As most users run a network: the module itself, in `eval()` and under `no_grad()`."""

    label: str = ""
    no_grad = True

    @property
    def name(self):
        return self.label

    def ready(self, network):
        return network.eval()

    def flops(self, arrays):
        with stridewise.no_grad():
            return super().flops(arrays)

    def least_bytes(self, inputs, outputs):
        """Of an embedding, at most one row is read for each token."""
        _, (tokens, *_), weights = self.split(inputs)
        unread = [table[tokens.size :] for name, table in weights.items() if "embeddings" in name]
        return super().least_bytes(inputs, outputs) - sum(rows.nbytes for rows in unread)


def _itself(torch, network):
    return network


def _padded_tokens(random, batch, length, width, heads, depth, words, positions):
    lengths = np.linspace(length, length / 2, batch)[:, None]
    is_token = (np.arange(length) < lengths).astype(np.int64)
    tokens = random.generator.integers(words, size=(batch, length)) * is_token
    return [tokens, np.zeros_like(tokens), is_token]


def _encoder(label, usual, odd):
    sizes = three_sizes((2, 7, 20, 2, 2, 37, 16), usual, odd)
    variants = {"frozen": ({"max_autotune": True},), "onnxruntime": ({"fused": True},)}
    network = deployed_networks.bert
    return Deployed(_itself, _padded_tokens, sizes, network, variants=variants, label=label)


def _convolutional(label, network, *sizes):
    variants = dict.fromkeys(("torch", "frozen"), ({"channels_last": True},))
    return Deployed(_itself, images, three_sizes(*sizes), network, variants=variants, label=label)


MINILM, BERT_BASE = (384, 12, 6, 30_522, 512), (768, 12, 12, 30_522, 512)
RESNET50, MOBILENET_V2 = (64, 1000, 3, 4, 6, 3), (7, 1280, 1000)

INFERENCE = (
    _encoder("minilm_query", (1, 14, *MINILM), (1, 23, *MINILM)),
    _encoder("minilm_batch", (8, 100, *MINILM), (5, 67, *MINILM)),
    _encoder("bert_base", (1, 128, *BERT_BASE), (3, 53, *BERT_BASE)),
    _convolutional(
        "resnet50",
        deployed_networks.bottleneck_resnet,
        (2, 19, 3, 5, 2, 1),
        (1, 224, *RESNET50),
        (2, 171, *RESNET50),
    ),
    _convolutional(
        "mobilenet_v2",
        deployed_networks.mobilenet_v2,
        (2, 19, 2, 21, 5),
        (1, 224, *MOBILENET_V2),
        (3, 157, *MOBILENET_V2),
    ),
    _convolutional(
        "unet", deployed_networks.unet, (2, 12, 3, 2, 2), (1, 256, 32, 4, 2), (2, 152, 20, 3, 5)
    ),
)
