"""The walker of nested containers."""

import collections
import dataclasses

import pytest

import stridewise as torch
from stridewise.eager import pytree

Point = collections.namedtuple("Point", "x y")


class Record(dict):
    pass


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@pytest.fixture
def with_pairs(monkeypatch):
    node = pytree.Node(lambda pair: vars(pair).values(), type, lambda new, kind: kind(*new), vars)
    monkeypatch.setitem(pytree.REGISTRY, Pair, node)


def test_unflatten_keeps_the_types_of_containers():
    ordered = collections.OrderedDict(a=2, b=1)
    ordered.move_to_end("a")
    tree = [ordered, Point(3, (4,)), collections.deque([5]), collections.defaultdict(list, c=6)]
    assert pytree.flatten(tree) == [1, 2, 3, 4, 5, 6]
    assert repr(pytree.unflatten(tree, range(1, 7))) == repr(tree)


@pytest.mark.parametrize(
    ("nodes", "leaves"),
    [
        (pytree.registered, [1, 2, {"a": 3}, (4,)]),
        (pytree.exact, [(1, 2), {"a": 3}, (4,)]),
        (pytree.derived, [1, 2, 3, 4]),
    ],
)
def test_what_counts_as_a_container(nodes, leaves):
    assert pytree.flatten([Point(1, 2), Record(a=3), torch.Size([4])], nodes) == leaves


def test_paths():
    paths = pytree.map_with_paths(lambda path, leaf: path, {"a": [0, {"b": 0}]})
    assert paths == {"a": [("a", 0), {"b": ("a", 1, "b")}]}


def test_a_prefix_is_matched_by_key_and_spread():
    assert pytree.aligned({"a": (0, 0), "b": 0}, {"b": 2, "a": 1}, is_prefix=True) == [1, 1, 2]


@pytest.mark.parametrize("other", [1, [1], [1, [2]], {0: 1, 1: 2}])
def test_other_structures_do_not_align(other):
    with pytest.raises(pytree.Mismatch):
        pytree.aligned([0, 0], other)


def test_transforms_see_into_a_registered_type(with_pairs):
    pair = Pair(torch.tensor(2.0), torch.tensor(3.0))
    gradient = torch.func.grad(lambda pair: pair.first * pair.second)(pair)
    assert (gradient.first.item(), gradient.second.item()) == (3, 2)
    add = torch.vmap(lambda pair: pair.first + pair.second, in_dims=(Pair(0, None),))
    assert add(Pair(torch.arange(2), 10)).tolist() == [10, 11]
