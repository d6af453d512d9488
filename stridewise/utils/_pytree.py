"""PyTorch's interface to pytrees. What is registered here, `vmap` and `grad` take apart too."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stridewise.eager import pytree

PyTree = Any
Context = Any
IsLeaf = Callable[[Any], bool] | None
KeyPath = tuple[Any, ...]

SUPPORTED_NODES: Mapping[type, pytree.Node] = pytree.REGISTRY
_keyed: dict[type, Callable[[Any], tuple[list[tuple[Any, Any]], Context]]] = {}


@dataclasses.dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, sequence: Any) -> Any:
        return sequence[self.idx]


@dataclasses.dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, owner: Any) -> Any:
        return getattr(owner, self.name)


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """The structure of a tree, without its leaves. The type of a leaf is None."""

    type: Any
    context: Context = dataclasses.field(hash=False)
    children_specs: list[TreeSpec] = dataclasses.field(hash=False)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    @property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(each.num_leaves for each in self.children_specs)

    @property
    def num_nodes(self) -> int:
        return 1 + sum(each.num_nodes for each in self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    def child(self, index: int) -> TreeSpec:
        return self.children_specs[index]

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"the structure has {self.num_leaves} leaves, not {len(leaves)}")
        return self._filled(iter(leaves))

    def _filled(self, leaves: Iterator[Any]) -> PyTree:
        if self.is_leaf():
            return next(leaves)
        node = pytree.REGISTRY.get(self.type, pytree.NAMED_TUPLE)
        return node.unflatten([each._filled(leaves) for each in self.children_specs], self.context)

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """The subtrees that stand where this structure has its leaves."""
        if self.is_leaf():
            return [tree]
        node = pytree.registered(tree)
        is_dict = self.type in _DICTS and type(tree) in _DICTS  # Their order does not matter.
        if is_dict:
            keys = self.context[1] if self.type is collections.defaultdict else self.context
            children = [tree[key] for key in keys] if tree.keys() == set(keys) else None
        elif node is not None and (_type_of(tree), node.context(tree)) == (self.type, self.context):
            children = list(node.children(tree))
        else:
            children = None
        if children is None or len(children) != self.num_children:
            raise ValueError(f"a {type(tree).__name__} does not have the structure {self}")
        pairs = zip(self.children_specs, children)
        return [subtree for spec, child in pairs for subtree in spec.flatten_up_to(child)]


_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def treespec_leaf() -> TreeSpec:
    return TreeSpec(None, None, [])


def register_pytree_node(
    cls: type,
    flatten_fn: Callable[[Any], tuple[Iterable[Any], Context]],
    unflatten_fn: Callable[[list[Any], Context], Any],
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable[[Context], Any] | None = None,
    from_dumpable_context: Callable[[Any], Context] | None = None,
    flatten_with_keys_fn: Callable[[Any], tuple[list[tuple[Any, Any]], Context]] | None = None,
) -> None:
    """Make a class a container. Structures are not stored, so the options for that are unused."""
    if cls in pytree.REGISTRY:
        raise ValueError(f"{cls} is already registered as a pytree node")
    children, context = (lambda tree: flatten_fn(tree)[0]), (lambda tree: flatten_fn(tree)[1])
    pytree.REGISTRY[cls] = pytree.Node(children, context, unflatten_fn)
    if flatten_with_keys_fn is not None:
        _keyed[cls] = flatten_with_keys_fn


def register_dataclass(cls: type) -> None:
    """Make a dataclass a container. A field that is None is part of the structure, and no leaf."""
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(tree: Any) -> tuple[list[Any], Context]:
        present = [name for name in names if getattr(tree, name) is not None]
        absent = [name for name in names if name not in present]
        return [getattr(tree, name) for name in present], [present, absent]

    def with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], Context]:
        values, context = flatten(tree)
        return list(zip(map(GetAttrKey, context[0]), values)), context

    def unflatten(values: list[Any], context: Context) -> Any:
        return cls(**dict(zip(context[0], values)), **dict.fromkeys(context[1]))

    register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


def tree_is_leaf(tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return _nodes(is_leaf)(tree) is None


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return pytree.flatten(tree, _nodes(is_leaf))


def tree_iter(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator[Any]:
    return iter(tree_leaves(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    return tree_leaves((args, kwargs))


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    node = _nodes(is_leaf)(tree)
    if node is None:
        return treespec_leaf()
    children = [tree_structure(child, is_leaf) for child in node.children(tree)]
    return TreeSpec(_type_of(tree), node.context(tree), children)


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    return tree_leaves(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"tree_unflatten takes leaves and then a TreeSpec, not {type(treespec)}")
    return treespec.unflatten(leaves)


def tree_map(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    if not rests:
        return pytree.map_leaves(func, tree, _nodes(is_leaf))
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *[spec.flatten_up_to(rest) for rest in rests]))


def tree_map_(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """For the sake of what `func` does. It returns `tree` itself."""
    tree_map(func, tree, *rests, is_leaf=is_leaf)
    return tree


def map_only(kind: Any, /) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """Make a function leave alone all but some types, or what a predicate accepts."""
    is_chosen = _predicate(kind)
    return lambda func: functools.wraps(func)(lambda x: func(x) if is_chosen(x) else x)


def tree_map_only(kind: Any, /, func: Any, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    is_chosen = _predicate(kind)
    return tree_map(lambda leaf: func(leaf) if is_chosen(leaf) else leaf, tree, is_leaf=is_leaf)


def tree_map_only_(kind: Any, /, func: Any, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    tree_map_only(kind, func, tree, is_leaf)
    return tree


def tree_all(pred: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(map(pred, tree_leaves(tree, is_leaf)))


def tree_all_only(kind: Any, /, pred: Any, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(map(pred, filter(_predicate(kind), tree_leaves(tree, is_leaf))))


def tree_any_only(kind: Any, /, pred: Any, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(map(pred, filter(_predicate(kind), tree_leaves(tree, is_leaf))))


def tree_leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    node = _nodes(is_leaf)(tree)
    if node is None:
        return [((), tree)]
    return [
        ((key, *path), leaf)
        for key, child in _with_keys(node, tree)
        for path, leaf in tree_leaves_with_path(child, is_leaf)
    ]


def tree_flatten_with_path(
    tree: PyTree, is_leaf: IsLeaf = None
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    pairs, spec = tree_flatten_with_path(tree, is_leaf)
    others = [spec.flatten_up_to(rest) for rest in rests]
    return spec.unflatten([func(*pair, *more) for pair, *more in zip(pairs, *others)])


def keystr(kp: KeyPath) -> str:
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    return functools.reduce(lambda found, key: key.get(found), kp, obj)


# Libraries register their own mappings with these.


def _dict_flatten(mapping: Any) -> tuple[list[Any], Context]:
    return list(mapping.values()), list(mapping.keys())


def _dict_flatten_with_keys(mapping: Any) -> tuple[list[tuple[Any, Any]], Context]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping.keys())


def _dict_unflatten(values: Iterable[Any], context: Context) -> dict[Any, Any]:
    return dict(zip(context, values))


def _nodes(is_leaf: IsLeaf) -> pytree.Nodes:
    if is_leaf is None:
        return pytree.registered
    return lambda value: None if is_leaf(value) else pytree.registered(value)


def _type_of(container: Any) -> Any:
    return type(container) if type(container) in pytree.REGISTRY else collections.namedtuple


def _predicate(kind: Any) -> Callable[[Any], Any]:
    is_function = callable(kind) and not isinstance(kind, type)
    return kind if is_function else lambda value: isinstance(value, kind)


def _with_keys(node: pytree.Node, tree: Any) -> Iterable[tuple[Any, Any]]:
    if type(tree) in _keyed:
        return _keyed[type(tree)](tree)[0]
    if node is pytree.NAMED_TUPLE:
        return zip(map(GetAttrKey, tree._fields), tree)
    if node.keys is not None:
        return zip(map(MappingKey, node.keys(tree)), node.children(tree))
    return [(SequenceKey(at), child) for at, child in enumerate(node.children(tree))]
