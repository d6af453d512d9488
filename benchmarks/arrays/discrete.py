"""Dynamic programming, graphs and integers."""

import numpy as np

from benchmarks.arrays.kernel import kernel


@kernel(lambda rng, n: tuple(rng.integers(0, 4, (2, n), dtype=np.uint8)), tiny=(7,), usual=(180,))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                table[i, j] = table[i - 1, j - 1]
            else:
                table[i, j] = 1 + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
    return table


@kernel(lambda rng, n: (rng.integers(2, 50, n + 1),), tiny=(6,), usual=(55,))
def matrix_chain(sizes):
    n = len(sizes) - 1
    cost = np.zeros((n, n), dtype=np.int64)
    for length in range(1, n):
        for i in range(n - length):
            j = i + length
            best = 2**62
            for k in range(i, j):
                best = min(
                    best, cost[i, k] + cost[k + 1, j] + sizes[i] * sizes[k + 1] * sizes[j + 1]
                )
            cost[i, j] = best
    return cost


@kernel(lambda rng, n: (rng.integers(1, 1000, (n, n), dtype=np.int32),), tiny=(7,), usual=(280,))
def shortest_paths(distance):
    for k in range(distance.shape[0]):
        np.minimum(distance, np.add.outer(distance[:, k], distance[k, :]), out=distance)


@kernel(lambda rng, n: (rng.integers(0, 256, n, dtype=np.uint8),), tiny=(9,), usual=(12_000,))
def checksum(message):
    crc = 0xFFFFFFFF
    for byte in message:
        crc ^= int(byte)
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ 0xEDB88320
            else:
                crc >>= 1
    return crc ^ 0xFFFFFFFF


@kernel(lambda rng, n: tuple(rng.integers(0, 1000, (2, n, n))), tiny=(6,), usual=(1800,))
def blend_levels(first, second):
    return (np.clip(first, 16, 235) * 77 + second * 179 + 128) >> 8
