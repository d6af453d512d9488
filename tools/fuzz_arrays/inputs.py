"""The arrays that programs are called with. A failure's script includes this function."""

import numpy as np


def array(rng, shape, dtype, layout="C", has_nan=False):
    room = tuple(2 * size + 1 for size in shape) if layout == "sliced" else shape
    kind = np.dtype(dtype).kind
    values = rng.integers(0 if kind in "ub" else -8, 2 if kind == "b" else 9, room)
    if kind in "fc":
        values = values / 4 + (0.25j * rng.integers(-8, 9, room) if kind == "c" else 0)
    values = np.array(values, dtype, order="F" if layout == "F" else "C")
    if layout == "extreme":
        values[values > 5], values[values < -5] = np.iinfo(dtype).max, np.iinfo(dtype).min
    if has_nan:
        values[values == 1] = np.nan
    if layout == "sliced":
        return values[(slice(1, None, 2),) * len(shape) + (...,)]
    return values[..., ::-1] if layout == "reversed" and shape else values
