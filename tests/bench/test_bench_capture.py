import pytest

import stridewise as torch
from benchmarks import capture


@pytest.mark.parametrize("graph", capture.GRAPHS)
def test_long_graphs_compute_what_eager_does(graph):
    x = torch.linspace(0, 1, 12, dtype=torch.float64).view(3, 4)
    torch.testing.assert_close(torch.compile(graph)(x, 60), graph(x, 60))


def test_each_tier_is_the_one_that_is_timed():
    compiled, x = torch.compile(capture.with_a_side_effect), torch.ones(2)
    for _ in range(4):
        compiled(iter(int, 1), capture.polynomial, x, 2)
    assert torch.stats(compiled).direct_calls == 0
    assert capture.per_call(rounds=1).count("direct") == 4
