"""Thirty matrix products. Dimensions are any batch sizes, and then rows, depth and columns."""

import dataclasses
import math

import numpy as np

from stridewise.bench.workloads import Workload


@dataclasses.dataclass(frozen=True)
class Product(Workload):
    label: str
    transposed: tuple[bool, bool] = (False, False)  # Which operands are stored column by column.
    dtype: type = np.float32

    @property
    def name(self):
        return self.label

    def arrays(self, size):
        operands = zip(super().arrays(size), self.transposed)
        return [np.array(x.mT if flip else x, self.dtype, order="C") for x, flip in operands]

    def bind(self, library, arrays):
        place = np.array if library is np else library.tensor
        return self.define(library), self._as_multiplied(map(place, arrays))

    def flops(self, arrays):
        a, b = self._as_multiplied(arrays)
        return 2 * math.prod(a.shape) * b.shape[-1]

    def _as_multiplied(self, stored):
        return [x.mT if flip else x for x, flip in zip(stored, self.transposed)]


def _define(library):
    return lambda a, b: a @ b


def _operands(random, *dimensions):
    *batch, rows, depth, columns = dimensions
    return [random.normal(*batch, rows, depth), random.normal(*batch, depth, columns)]


def _products(label, *shapes, **settings):
    dimensions = {"x".join(map(str, shape)): shape for shape in shapes}
    return Product(_define, _operands, dimensions, label, **settings)


PRODUCTS = (
    _products("square", *((side,) * 3 for side in (64, 128, 256, 512, 1024, 2048))),
    _products("skinny", (8, 1024, 1024), (32, 768, 3072), (4096, 512, 16), (64, 8192, 64)),
    _products("shallow", (1024, 16, 1024)),
    _products("vector", (1, 768, 3072), (2048, 2048, 1), (1, 4096, 4096)),
    _products("odd", (67, 131, 45), (257, 255, 259), (1001, 503, 777), (13, 1777, 911)),
    _products(
        "b_transposed", (1, 768, 3072), (128, 768, 2304), (511, 383, 1021), transposed=(False, True)
    ),
    _products("a_transposed", (784, 128, 512), (384, 1024, 1536), transposed=(True, False)),
    _products("both_transposed", (500, 600, 700), transposed=(True, True)),
    _products("batched", (24, 256, 64, 256), (512, 16, 32, 16), (7, 197, 197, 72)),
    _products("float64", (512, 512, 512), (301, 703, 199), (1, 1024, 2048), dtype=np.float64),
)
