"""Patterns of nodes, for the passes that look for more than one operation at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stridewise.ir.graph import Node

Test = Callable[[Node], bool]


class Pattern(NamedTuple):
    """A node with one of some operations and with such inputs. With no operations, any node."""

    ops: tuple[str, ...] = ()
    inputs: tuple[Pattern, ...] = ()
    name: str | None = None  # Wherever a name appears, it stands for the same node.
    test: Test | None = None


class Match(NamedTuple):
    """What a pattern has found."""

    pattern: Pattern
    named: dict[str, Node]
    inside: set[Node]  # The nodes whose operations it spells out.


def op(
    ops: str, *inputs: Pattern | str, name: str | None = None, test: Test | None = None
) -> Pattern:
    """A pattern for operations that are separated by spaces. An input may be just a name."""
    patterns = [Pattern(name=each) if isinstance(each, str) else each for each in inputs]
    return Pattern(tuple(ops.split()), tuple(patterns), name, test)


def first_match(patterns: Iterable[Pattern], node: Node, **named: Node) -> Match | None:
    """The first of some patterns that fits a node, given what some names stand for."""
    for pattern in patterns:
        if node.op in pattern.ops:  # Nearly every node fails here, before anything is allocated.
            found = Match(pattern, dict(named), set())
            if _fits(pattern, node, found.named, found.inside):
                return found
    return None


def _fits(pattern: Pattern, node: Node, named: dict[str, Node], inside: set[Node]) -> bool:
    if pattern.ops:
        if node.op not in pattern.ops or len(node.inputs) != len(pattern.inputs):
            return False
        inside.add(node)
    if pattern.name and named.setdefault(pattern.name, node) is not node:
        return False
    if pattern.test and not pattern.test(node):
        return False
    return all(_fits(*pair, named, inside) for pair in zip(pattern.inputs, node.inputs))
