"""The inference suite's MiniLM and ResNet-50 in int8, with published weights and real inputs."""

import math

import numpy as np

from benchmarks.workloads import samples
from benchmarks.workloads.inference_workloads import INFERENCE, Deployed
from benchmarks.workloads.model_workloads import TINY
from stridewise.bench.workloads import Random

MINILM, RESNET50 = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet50.a1_in1k"
CALIBRATION_BATCHES = 8


class Quantized(Deployed):
    tolerance = 0.75  # It only catches a wrong result. The report shows every error.

    def options(self, engine):
        return {"int8": True} if engine.package == "stridewise" else {}

    def bind(self, torch, arrays, int8=False, **options):
        network, arguments = super().bind(torch, arrays, **options)
        if int8:
            torch.quantization.quantize_(network, weights="int8", activations="int8")
        return network, arguments

    def calibration(self, arrays):
        """The arguments that would be drawn after those that are measured."""
        random, dimensions = Random(), arrays[0].tolist()
        return [self.inputs(random, *dimensions) for _ in range(1 + CALIBRATION_BATCHES)][1:]

    def error(self, actual, expected):
        """The norm of the difference, over the norm of what is expected."""
        if actual.shape != expected.shape:
            return math.inf
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    def least_bytes(self, inputs, outputs):
        """A weight takes one byte."""
        return super().least_bytes(inputs, outputs) // 4


def _passages(random, batch, length, *_):
    opening, *prose, closing = samples.prose(MINILM)
    starts = random.generator.integers(len(prose) - length, size=batch)
    tokens = np.array([[opening, *prose[start : start + length - 2], closing] for start in starts])
    return [tokens, np.zeros_like(tokens), np.ones_like(tokens)]


def _published(name, repository, inputs, variants):
    (workload,) = (each for each in INFERENCE if each.name == name)
    sizes = {size: each for size, each in workload.dimensions.items() if size != TINY}
    return Quantized(
        workload.define, inputs, sizes, workload.network, repository, variants, label=name
    )


FUSED = dict.fromkeys(
    ("onnxruntime", "onnxruntime.dynamic", "onnxruntime.static"), ({"fused": True},)
)

QUANTIZED = (
    _published("minilm_query", MINILM, _passages, FUSED),
    _published("minilm_batch", MINILM, _passages, FUSED),
    _published("resnet50", RESNET50, samples.photographs, {}),
)
