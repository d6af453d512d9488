"""How a program of the wide suite is declared, and how its results are compared."""

import dataclasses
import importlib
import math
from collections.abc import Callable

import numpy as np

from benchmarks.harness.report import TOLERANCE
from stridewise.bench.measures import relative_error
from stridewise.bench.workloads import Random, Workload

NEAR_TIES = 0.005  # The share of elements that rounding may put on the other side of a decision.
STANDARD_ERRORS = 6


@dataclasses.dataclass(frozen=True)
class Program(Workload):
    """`define` is the program itself. It takes the library, its network if any, and tensors."""

    network: Callable | None = None  # From the library to a module, which gets seeded weights.
    differentiated: int = 0  # So many leading arguments need a gradient.
    measures: tuple[Callable, ...] = ()  # The error of each result, if not `relative_error`.
    tolerance: float = TOLERANCE

    may_break = True  # Some of them look at values, so breaks are counted but are no fault.

    def bind(self, torch, arrays):
        tensors = [torch.tensor(array) for array in arrays]
        for tensor in tensors[: self.differentiated]:
            tensor.requires_grad_()
        networks = [self._seeded_network(torch, tensors[0].dtype)] if self.network else []
        body = self.define

        def call(*tensors):
            return body(torch, *networks, *tensors)

        return call, tensors

    def least_bytes(self, inputs, outputs):
        return 0  # Few of them are bound by memory, so none is set beside its ceiling.

    def _seeded_network(self, torch, dtype):
        network, random = self.network(torch), Random()
        weights = {
            name: torch.tensor(random.normal(*blank.shape) / math.sqrt(blank.shape[-1]))
            for name, blank in network.state_dict().items()
        }
        network.load_state_dict(weights)
        return network.to(dtype)

    def __reduce__(self):
        return _declared, (self.define.__module__, self.name)  # Its lambdas cannot be pickled.


def _declared(module, name):
    return getattr(importlib.import_module(module), name)


def program(inputs, *, tiny, usual, **options):
    """Declares a program. `inputs` takes a `Random` and the dimensions of one size."""
    return lambda body: Program(body, inputs, {"tiny": tiny, "usual": usual}, **options)


def integers(random, limit, *shape):
    return random.generator.integers(limit, size=shape)


def but_for_near_ties(actual, expected):
    """The relative error without the worst few, for what follows from comparing rounded values."""
    if actual.shape != expected.shape:
        return math.inf
    order = np.argsort(abs(actual - expected), axis=None)
    kept = order[: order.size - int(NEAR_TIES * order.size)]
    return relative_error(actual.ravel()[kept], expected.ravel()[kept])


def as_a_sample(actual, expected):
    """Each library has its own random numbers, so only their means can be compared."""
    if actual.shape != expected.shape:
        return math.inf
    allowed = STANDARD_ERRORS * expected.std() * math.sqrt(2 / expected.size)
    return 0.0 if abs(actual.mean() - expected.mean()) <= allowed else math.inf
