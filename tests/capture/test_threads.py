"""Threads keep every update that they would keep in eager mode."""

import itertools
import sys

import pytest

import stridewise as torch
from tests.cases.python_state import in_threads

CALLS = 150
ONES = torch.ones(1, 2000)


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def by_index(table, row):
    table[row] = table[row] + 1


def by_slice_of_columns(table, row):
    table.view(-1, 4)[:, int(row)] += 1


WRITES = {
    "by_index": by_index,
    "by_slice_of_columns": by_slice_of_columns,
    "index_add": lambda table, row: table.index_add_(0, row, ONES.to(table.dtype)),
    "index_reduce": lambda table, row: table.index_reduce_(0, row, table[row] + 1, "amax"),
    "scatter": lambda table, row: table.scatter_(0, row.expand(1, 2000), table[row] + 1),
}


@pytest.mark.parametrize("tier", ["direct", "replay", "mixed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", WRITES)
def test_writes_to_separate_parts_of_one_tensor(name, dtype, tier):
    table, write, log = torch.zeros(4, 2000, dtype=dtype), WRITES[name], itertools.count()
    direct = torch.compile(write)
    replayed = torch.compile(lambda table, row: (next(log), write(table, row)))
    callers = {"direct": [direct] * 4, "replay": [replayed] * 4, "mixed": [direct, replayed] * 2}
    in_threads(lambda k: [callers[tier][k](table, torch.tensor([k])) for _ in range(CALLS)], 4)
    assert (table == CALLS).all()


def test_backward_passes_in_every_tier_reach_one_gradient():
    weight, x = torch.zeros(100_000, requires_grad=True), torch.ones(100_000)
    log = itertools.count()

    def step():
        (weight * x).sum().backward()

    direct = torch.compile(step)
    for _ in range(5):  # Other threads can spoil every attempt to watch it.
        direct()
    weight.grad.zero_()
    before = torch.stats(direct).direct_calls
    callers = [step, direct, direct, torch.compile(lambda: (next(log), step()))]
    in_threads(lambda k: [callers[k]() for _ in range(CALLS)], 4)
    assert (weight.grad == 4 * CALLS).all() and before
