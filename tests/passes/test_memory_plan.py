"""Which temporaries share bytes."""

import itertools
import random

import pytest

from stridewise.eager.runtime.memory import ALIGNMENT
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
