import pytest

from examples import graph_network


@pytest.mark.parametrize("mode", [[], ["--no-compile"]], ids=["compiled", "eager"])
def test_it_finds_the_communities(mode):
    assert graph_network.main(["--nodes=2000", "--steps=40", *mode]) > 0.9
