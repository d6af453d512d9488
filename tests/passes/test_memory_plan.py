"""Which temporaries share bytes."""

import itertools
import random

import pytest

from stridewise.codegen.buffers import Placement
from stridewise.eager.core import dtypes
from stridewise.eager.runtime.memory import ALIGNMENT
from stridewise.ir.loops import Buffer
from stridewise.ir.symbolic import Symbol, evaluate, symbols_in
from stridewise.passes.loops.memory_plan import plan_memory


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_share_bytes_only_if_never_live_together(seed):
    choose = random.Random(seed)
    nbytes = {name: choose.randint(1, 1000) for name in range(30)}
    steps = [choose.sample(range(start, start + 6), 3) for start in range(27)]
    offsets, size = plan_memory(steps, nbytes)
    uses = {name: [at for at, step in enumerate(steps) if name in step] for name in offsets}
    assert offsets.keys() == {name for step in steps for name in step} & nbytes.keys()
    assert all(start % ALIGNMENT == 0 and start + nbytes[b] <= size for b, start in offsets.items())
    for a, b in itertools.permutations(offsets, 2):
        if uses[a][0] <= uses[b][0] <= uses[a][-1]:
            assert offsets[a] + nbytes[a] <= offsets[b] or offsets[b] + nbytes[b] <= offsets[a]


def test_a_chain_needs_two_temporaries_however_long():
    steps = list(itertools.pairwise(range(100)))
    assert plan_memory(steps, dict.fromkeys(range(100), 1024))[1] == 2048


def test_nearby_sizes_share_a_plan_that_has_room_for_each():
    n, m, choose = Symbol("n", 32).index, Symbol("m", 32).index, random.Random(0)
    shapes = [(n, 700), (n, n), (n + m, 90), (m // 3, 500), (77,)] * 4
    buffers = [Buffer(shape, dtypes.float32, ()) for shape in shapes]
    uses = {at: buffers[at : at + 3] for at in range(len(buffers) - 2)}
    placement, plans = Placement([], [], uses, []), set()
    growing = [(length, length) for length in range(2, 400)]
    for values in [*growing, *[choose.sample(range(2, 400), 2) for _ in range(100)]]:
        sizes = dict(zip(symbols_in([n, m]), values))
        plan = placement.plan(sizes)
        plans |= {plan} if values in growing else set()
        for live in uses.values():
            spans = sorted((plan.places[b][1], evaluate(b.nbytes, sizes)) for b in live)
            limits = [start for start, _ in spans[1:]] + [plan.arena_bytes]
            assert all(start + size <= limit for (start, size), limit in zip(spans, limits))
    assert len(plans) < 40
