"""Patterns of nodes."""

from stridewise.eager.core import dtypes
from stridewise.ir.graph import Graph
from stridewise.passes.matching import Pattern, first_match, op


def nodes():
    graph = Graph()
    x, y = graph.input((3,), dtypes.float32), graph.input((3,), dtypes.float32)
    power = graph.elementwise("exp", x)
    return x, y, power, graph.elementwise("mul", power, y)


def test_a_match_has_the_named_nodes_and_those_that_are_spelled_out():
    x, y, power, product = nodes()
    wrong, right = op("add", "a", "b"), op("mul div", op("exp", "a", name="power"), "b")
    found = first_match([wrong, right], product)
    assert found == (right, {"a": x, "b": y, "power": power}, {power, product})


def test_a_name_stands_for_one_node():
    x, y, _, product = nodes()
    assert first_match([op("mul", op("exp", "a"), "a")], product) is None
    assert first_match([op("mul", "a", "b")], product, b=x) is None
    assert first_match([op("mul", "a", "b")], product, b=y)


def test_a_pattern_that_fails_binds_nothing_for_the_next():
    _, y, power, product = nodes()
    refused = op("mul", "a", Pattern(test=lambda node: False))
    found = first_match([refused, op("mul", "a"), op("mul", "b", "a")], product)
    assert found.named == {"a": y, "b": power}
