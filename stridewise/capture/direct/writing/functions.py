"""A custom `Function` that a direct call leaves on the tape.

Its `forward` is in the graphs, as any other code is. Its node is built anew for each call, with
a context of its own, so its `backward` runs just as it would have.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.capture.direct.script import NotProved, listed
from stridewise.capture.direct.writing.results import Rebuilder
from stridewise.eager.autograd.function import Function, FunctionBackward, FunctionCtx
from stridewise.eager.autograd.nodes import Edge, Node
from stridewise.eager.autograd.saved import SavedForUser, SavedTensor
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.tensor import Tensor

NO_EDGE = "None"  # In an entry, for a gradient that no one can see.


class Outline(NamedTuple):
    """What the node has that is the same in every call."""

    function: type[Function]
    input_specs: tuple[Spec | None, ...]
    result_specs: tuple[Spec, ...]
    is_tensor_output: tuple[bool, ...]
    saved_results: tuple[int | None, ...]


def is_function(node: Node) -> bool:
    """Whether it is a custom `Function`'s, and has all that it was made with."""
    if type(node) is not FunctionBackward or type(node.ctx) is not FunctionCtx:
        return False
    return node.saved is not None and all(type(x.values) is SavedTensor for x in node.saved if x)


class FunctionWriter:
    def __init__(self, node: FunctionBackward, rebuilder: Rebuilder) -> None:
        """It builds what the context holds, which may be more tensors that require grad."""
        self._node, self._rebuilder, self._script = node, rebuilder, rebuilder.script
        self._saved = node.saved or []
        attributes = [(name, x) for name, x in vars(node.ctx).items() if name != "_node"]
        self._attributes = listed(": ".join(map(rebuilder.build, pair)) for pair in attributes)

    @property
    def edges(self) -> list[Edge]:
        """All that the node leads to, a second derivative's too."""
        return [x for x in (*self._node.edges, *[x and x.edge for x in self._saved]) if x]

    def write(self, name_of: Callable[[Edge], str], scope: str) -> str:
        node, script = self._node, self._script
        parts = node.input_specs, node.result_specs, node.is_tensor_output, node.saved_results
        outline = Outline(node.function, *map(tuple, parts))  # type: ignore[arg-type]
        key: Any = outline  # Equal for the nodes of calls that are alike.
        edges = listed(edge and name_of(edge) for edge in node.edges)
        saved = listed(each and self._saved_tensor(each, name_of) for each in self._saved)
        arguments = f"{{{self._attributes}}}", f"[{edges}]", f"[{saved}]", scope
        return script.compute(script.call(_node, script.constant(outline, key), *arguments))

    def _saved_tensor(self, saved: SavedForUser, name_of: Callable[[Edge], str]) -> str:
        values, edge = saved.values, saved.edge and name_of(saved.edge)
        if edge == NO_EDGE or values.current() is not values.alias:
            raise NotProved("a custom Function saves a leaf that the call has made or changed")
        alias, original = self._rebuilder.alias(values.alias), saved.original()
        name = None if original is None else self._rebuilder.name_of(original)
        age, is_operand = values.alias._version - values.version, values.original is not None
        return self._script.call(_saved, alias, age, name, is_operand, edge)


def _node(
    outline: Outline,
    attributes: dict[str, Any],
    edges: Sequence[Edge | None],
    saved: list[SavedForUser | None],
    scope: Any,
) -> FunctionBackward:
    ctx = FunctionCtx(())
    vars(ctx).update(attributes)
    node = FunctionBackward(outline.function, ctx, edges, (), ())
    node.input_specs, node.result_specs = [*outline.input_specs], outline.result_specs
    node.is_tensor_output, node.saved_results = (
        [*outline.is_tensor_output],
        [*outline.saved_results],
    )
    node.saved, node.scope = saved, scope
    return node


def _gone() -> None:
    """In place of a weak reference to a tensor that the call has dropped."""


def _saved(
    alias: Tensor, age: int, original: Tensor | None, is_operand: bool, edge: Edge | None
) -> SavedForUser:
    """`age` is how often the call wrote to it after it was saved."""
    saved = SavedForUser(alias, is_result=True)
    saved.edge, saved.values.version = edge, alias._version - age
    saved.original = _gone if original is None else weakref.ref(original)  # type: ignore[assignment]
    saved.values.original = saved.original if is_operand else None
    return saved
