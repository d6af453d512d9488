"""For `make gpu-check`: a workload for each kind of operation that the other suites lack."""

import math

import numpy as np

import stridewise
from benchmarks.sparse.workloads import SPARSE
from benchmarks.workloads.scaling_workloads import by_hand, sdpa, sdpa_backward
from benchmarks.workloads.training_workloads import Backward
from stridewise.bench.workloads import Workload


class QuantizedLayer(Workload):
    """PyTorch has no such layer, so it gets the floats that our codes stand for."""

    def bind(self, torch, arrays):
        x, weight = arrays
        layer = stridewise.nn.Sequential(stridewise.nn.Linear(*weight.T.shape, False, "cpu"))
        layer[0].weight.requires_grad_(False).copy_(stridewise.from_numpy(weight))
        stridewise.quantization.quantize_(layer, "int4")
        x = torch.tensor(x)
        if torch is stridewise:
            return self.define(torch, layer.to(x.device)), [x]
        rounded = torch.tensor(layer[0].weight.numpy())
        return self.define(torch, lambda x: x @ rounded.t()), [x]


def quantized_linear(torch, layer):
    return lambda x: torch.relu(layer(x))


def half_products(torch):
    def layer_and_scores(x, weight, bias):
        hidden = torch.nn.functional.linear(x, weight, bias)
        return hidden @ x.mT

    return layer_and_scores


def complex_filter(torch):
    def filtered_power(signal, phase):
        spectrum = torch.fft.fft(signal) * torch.polar(torch.ones_like(phase), phase)
        return (torch.fft.ifft(spectrum) + 0.5j).abs()

    return filtered_power


def scans(torch):
    return lambda x: ((x * x).cumsum(1), x.logcumsumexp(1), x.cummax(0).values)


def scatters(torch):
    def sums_and_peaks(values, places):
        target = values.new_zeros(len(values) // 8, values.shape[1])
        spread = places[:, None].expand_as(values)
        return target.index_add(0, places, values), target.scatter_reduce(0, spread, values, "amax")

    return sums_and_peaks


def small_matrices(torch):
    return lambda a, b: (torch.linalg.det(a), torch.linalg.inv(a) @ b)


def _rows_and_weight(random, rows, width):
    return [random.normal(rows, width), random.normal(width, width) / math.sqrt(width)]


def _halves(random, batch, rows, width):
    x, weight = _rows_and_weight(random, batch * rows, width)
    return [each.astype(np.float16) for each in (x.reshape(batch, rows, width), weight, weight[0])]


def _normal(count):
    return lambda random, *shape: [random.normal(*shape) for _ in range(count)]


def _updates(random, rows, width):
    return [random.normal(rows, width), random.generator.integers(rows // 8, size=rows)]


def _systems(random, count):
    matrices = random.uniform(-1, 1, count, 3, 3) + 4 * np.eye(3, dtype=np.float32)
    return [matrices, random.normal(count, 3, 1)]


HEADS = {"tiny": (1, 2, 19, 8), "large": (4, 8, 2048, 64)}

FEATURES = (
    QuantizedLayer(quantized_linear, _rows_and_weight, {"tiny": (3, 32), "large": (16, 2048)}),
    Workload(half_products, _halves, {"tiny": (2, 5, 8), "large": (8, 1024, 1024)}),
    Workload(complex_filter, _normal(2), {"tiny": (3, 16), "large": (8192, 1024)}),
    Workload(scans, _normal(1), {"tiny": (3, 37), "large": (4096, 2048)}),
    Workload(scatters, _updates, {"tiny": (40, 3), "large": (1 << 18, 64)}),
    Workload(small_matrices, _systems, {"tiny": (7,), "large": (1 << 18,)}),
    *(each for each in SPARSE if each.name in ("laplacian_product", "graph_convolution")),
    Workload(sdpa, _normal(3), HEADS),
    Workload(by_hand, _normal(3), HEADS),
    Backward(sdpa_backward, _normal(4), HEADS),
)
