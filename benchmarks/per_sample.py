"""Time per-sample gradients of an MLP against PyTorch's ways, each in a process of its own."""

import itertools
from typing import ClassVar

from benchmarks.harness import suite
from stridewise.bench.workloads import Workload, sized

HIDDEN_LAYERS = 2


def _network(torch):
    """Only its structure is used: the parameters are passed to every call."""
    nn = torch.nn
    hidden = [each for _ in range(HIDDEN_LAYERS) for each in (nn.Linear(1, 1), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(1, 1))


def per_sample_gradients(torch):
    model, func, functional = _network(torch), torch.func, torch.nn.functional
    names = [name for name, _ in model.named_parameters()]

    def loss(params, x, label):
        scores = func.functional_call(model, params, (x.unsqueeze(0),))
        return functional.cross_entropy(scores, label.unsqueeze(0))

    def gradients(x, labels, *params):
        found = func.vmap(func.grad(loss), (None, 0, 0))(dict(zip(names, params)), x, labels)
        return list(found.values())

    return gradients


def by_hand(torch):
    """No transform: one backward pass for the whole batch, and then outer products."""
    functional = torch.nn.functional

    def gradients(x, labels, *params):
        weights, biases = params[::2], params[1::2]
        inputs = [x]
        for weight, bias in zip(weights[:-1], biases):
            inputs.append(functional.linear(inputs[-1], weight, bias).relu())
        scores = functional.linear(inputs[-1], weights[-1], biases[-1])
        error = scores.softmax(1) - functional.one_hot(labels, scores.shape[1])
        found = []
        for layer in reversed(range(len(weights))):
            found += [error, error.unsqueeze(2) * inputs[layer].unsqueeze(1)]
            if layer:
                error = (error @ weights[layer]) * (inputs[layer] > 0)
        return found[::-1]

    return gradients


class PerSample(Workload):
    # PyTorch's time is the better of its transforms and the formulas written out. Ours is not.
    variants: ClassVar = {"torch": ({"is_manual": True},), "torch.compile": ({"is_manual": True},)}

    def bind(self, torch, arrays, is_manual=False):
        function, tensors = super().bind(torch, arrays)
        return by_hand(torch) if is_manual else function, tensors


def _inputs(random, batch, features, width, classes):
    sizes = itertools.pairwise([features, *[width] * HIDDEN_LAYERS, classes])
    layers = [(random.normal(out, fan) / fan**0.5, random.normal(out)) for fan, out in sizes]
    labels = random.generator.integers(classes, size=batch)
    return [random.normal(batch, features), labels, *itertools.chain(*layers)]


WORKLOADS = [
    PerSample(
        per_sample_gradients,
        _inputs,
        sized((4, 5, 6, 3), (64, 32, 64, 10), (128, 784, 256, 10)),
    )
]

if __name__ == "__main__":
    engines = ("compiled", "eager", "torch", "torch.compile")
    suite.main("per_sample", WORKLOADS, __doc__, engines=engines)
