"""Programs that between them take every kind of loop and of memory access.

Each takes two matrices of one shape. On small whole numbers, each is exact.
"""

import stridewise as torch
from stridewise.nn import functional as F
from tests.compiled import assert_compiles, whole


def strides(x, y):
    flat = x.view(-1)
    short = [flat[start::step] * 2 for step in (2, 3, 4, 7) for start in [(len(flat) - 1) % step]]
    return short, x.flip(1) + y, x.flip(0, 1) > y, x[:, :1] * y[:1]


def strided_writes(x, y):
    x.view(-1)[1::2] = 1
    y[:, ::3] += x[:, ::3]
    y.diagonal().neg_()
    x[-1] = y[0]


def transposes(x, y):
    turned = y.view(x.shape[::-1]).t()
    return x + turned, x * (turned > 0), x.double().t().contiguous(), x.t().reshape(-1) + y.view(-1)


def joins(x, y):
    padded = F.pad(x, (2, 1, 1, 0), value=3)
    return padded, torch.cat([x, y], 1) * 2, torch.stack([x, y], -1), x.roll(3, 1) + y.roll(1, 0)


def stencil(x, y):
    out = y.clone()
    out[1:-1, 1:-1] = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    return out


def rows(x, y):
    centred = x * y - (x * y).amax(1, keepdim=True)
    return centred + centred.sum(1, keepdim=True), x.argmin(1), (y > 3).any(1)


def columns(x, y):
    return (x * y).sum(0), y.amin(0), x - x.amax(0), (x < 4).all(0), x.sum()


def lookups(x, y):
    index = y.long() % x.shape[1]
    added = torch.zeros_like(x).scatter_add(1, index, y)
    picked = x[y[:, 0].long() % len(x)]
    return x.gather(1, index), picked, added, y.index_add(0, index[:, 0] % len(x), x)


PROGRAMS = (strides, strided_writes, transposes, joins, stencil, rows, columns, lookups)


def check(program, shape, dtype=torch.float32):
    arguments = [whole(*shape, seed=seed, dtype=dtype) for seed in (1, 2)]
    assert_compiles(program, *arguments, exact=True)
