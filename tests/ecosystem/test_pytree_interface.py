"""`utils._pytree`, against PyTorch's."""

import collections
import dataclasses

import pytest

import stridewise
from stridewise.utils import _pytree as ours
from tests.compiled import outcome

theirs = pytest.importorskip("torch.utils._pytree")

Point = collections.namedtuple("Point", "x y")


class Bag(dict):
    pass


@dataclasses.dataclass
class Pair:
    first: object
    second: object


for module in (ours, theirs):
    module.register_pytree_node(
        Bag,
        module._dict_flatten,
        lambda values, keys: Bag(zip(keys, values)),
        flatten_with_keys_fn=module._dict_flatten_with_keys,
    )
    module.register_dataclass(Pair)

TREES = [
    1,
    None,
    [],
    [1, (2.5, None), {"b": 3, "a": [4]}],
    {"a": 1, "b": 2},
    {"b": 1, "a": 2},
    collections.OrderedDict(b=1, a=(2, 3)),
    collections.defaultdict(list, a=[1], b=2),
    collections.deque([1, 2], maxlen=3),
    Point(1, [2, "text"]),
    (1, 2),
    [1, 2],
    Bag(a=1, b=Bag(c=2)),
    Pair(1, [2]),
    Pair(None, 1),
    {1, 2},
]
CALLS = [
    "p.tree_flatten(tree)[0], p.tree_leaves(tree), list(p.tree_iter(tree)), p.tree_is_leaf(tree)",
    "p.tree_leaves(tree, lambda x: isinstance(x, tuple)), p.arg_tree_leaves(tree, more=tree)",
    "p.tree_unflatten(*p.tree_flatten(tree)), p.tree_map(str, tree), p.tree_map_(str, tree)",
    "p.tree_unflatten([0, 0], p.tree_structure(tree))",
    "p.tree_map(str, tree, is_leaf=lambda x: isinstance(x, list))",
    "p.tree_map_only(int, hex, tree), p.tree_map_only((int, float), str, tree)",
    "p.tree_map_only(int | float, str, tree), p.tree_map_only(lambda x: x == 2, str, tree)",
    "p.tree_map(p.map_only(int)(hex), tree)",
    "p.tree_all(bool, tree), p.tree_any(bool, tree)",
    "p.tree_all_only(int, lambda x: x > 1, tree), p.tree_any_only(int, lambda x: x > 3, tree)",
    "[(p.keystr(path), p.key_get(tree, path)) for path, _ in p.tree_flatten_with_path(tree)[0]]",
    "p.tree_map_with_path(lambda path, a, b: (p.keystr(path), a, b), tree, tree)",
    "(s := p.tree_structure(tree)).num_leaves, s.num_nodes, s.num_children, s.type, s.is_leaf()",
    "[p.tree_structure(tree) == p.tree_structure(other) for other in TREES]",
    "hash(p.tree_structure(tree)) == hash(p.tree_structure(p.tree_map(str, tree)))",
    "[outcome(p.tree_map, lambda *both: both, tree, other) for other in TREES]",
    "outcome(p.tree_unflatten, [1], [1])",
    "outcome(p.register_pytree_node, list, None, None)",
]


@pytest.mark.parametrize("call", CALLS)
def test_it_gives_what_pytorch_gives(call):
    for tree in TREES:
        got, expected = (
            outcome(eval, call, {"p": module, "tree": tree, "TREES": TREES, "outcome": outcome})
            for module in (ours, theirs)
        )
        assert repr(got) == repr(expected), tree


def test_transforms_take_registered_classes_apart():
    pair = Pair(stridewise.tensor(2.0), stridewise.tensor(3.0))
    gradient = stridewise.func.grad(lambda pair: pair.first * pair.second)(pair)
    assert ours.tree_map(float, gradient) == Pair(3, 2)
