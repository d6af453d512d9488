"""Cutting a program down to the statements that its failure needs."""

import ast
import functools
from collections.abc import Callable, Iterator

UNWRAPPED = (ast.With, ast.For, ast.If, ast.Try)


def shrink(source: str, fails: Callable[[str], bool]) -> str:
    """Drop each statement, or put its body in its place, for as long as the program still fails."""
    tree = ast.parse(source)

    @functools.cache
    def is_failing_program(text: str) -> bool:
        try:
            return fails(text)
        except SyntaxError:  # As when a `nonlocal` has lost its variable.
            return False

    while True:
        before = ast.unparse(tree)
        for block in _blocks(tree):
            for at in reversed(range(len(block))):  # What uses a name goes before what defines it.
                _simplify(block, at, lambda: is_failing_program(ast.unparse(tree)))
        if ast.unparse(tree) == before:
            return before


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Outer blocks come first, and what has been dropped from them meanwhile is not entered."""
    block = getattr(node, "body", [])
    yield block
    for statement in block:
        yield from _blocks(statement)


def _simplify(block: list[ast.stmt], at: int, still_fails: Callable[[], bool]) -> None:
    statement, original = block[at], block.copy()
    if isinstance(statement, ast.Pass) and len(block) == 1:
        return
    for replacement in [[], statement.body] if isinstance(statement, UNWRAPPED) else [[]]:
        block[:] = [*original[:at], *replacement, *original[at + 1 :]] or [ast.Pass()]
        if still_fails():
            return
    block[:] = original
