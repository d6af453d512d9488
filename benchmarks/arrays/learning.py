"""Neural networks and distances."""

import numpy as np

from benchmarks.arrays.kernel import kernel


def _normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


@kernel(lambda rng, batch, n: (_normal(rng, batch, n, n),), tiny=(2, 5), usual=(64, 256))
def softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _layers(rng, batch, n):
    first, second = _normal(rng, n, 2 * n) / n**0.5, _normal(rng, 2 * n, n) / n**0.5
    return _normal(rng, batch, n), first, _normal(rng, 2 * n), second, _normal(rng, n)


@kernel(_layers, tiny=(3, 5), usual=(512, 640))
def perceptron(x, w1, b1, w2, b2):
    hidden = np.maximum(x @ w1 + b1, np.float32(0))
    return np.tanh(hidden @ w2 + b2)


def _images(rng, batch, n, channels):
    return _normal(rng, batch, n, n, channels), _normal(rng, 3, 3, channels, 2 * channels)


@kernel(_images, tiny=(2, 5, 2), usual=(8, 30, 8))
def convolution(images, filters):
    batch, height, width, _ = images.shape
    size = filters.shape[0]
    out = np.empty((batch, height - size + 1, width - size + 1, filters.shape[3]), images.dtype)
    for y in range(out.shape[1]):
        for x in range(out.shape[2]):
            patch = images[:, y : y + size, x : x + size, :, None]
            out[:, y, x] = (patch * filters).sum(axis=(1, 2, 3))
    return out


@kernel(lambda rng, n, k: (rng.random((n, 8)), rng.random((k, 8))), tiny=(9, 3), usual=(10_000, 32))
def nearest_centre(points, centres):
    squares = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    return squares.argmin(axis=1), np.sqrt(squares.min(axis=1))
