"""Expressions and indices as lines of CUDA C. Each value is computed once in a scope."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from stridewise.eager.cuda import language
from stridewise.eager.cuda.language import TYPES
from stridewise.ir import symbolic
from stridewise.ir.loops import Access, Buffer, Expr, Lookup
from stridewise.ir.symbolic import Atom, Division, Index, Quotient, Symbol


class Evaluator:
    """`known` has the text for each axis, expression and atom that is in scope."""

    def __init__(self, index_type: str) -> None:
        self.index_type = index_type
        self.pointers: dict[Buffer, str] = {}
        self.origins: dict[Buffer, int] = {}  # The element that each pointer points to.
        self.lines: list[str] = []
        self.known: collections.ChainMap[Any, str] = collections.ChainMap()
        self.symbols: dict[Symbol, str] = {}  # Those that the lines use.
        self._counts: collections.Counter[str] = collections.Counter()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self.known.maps) + text)

    @contextlib.contextmanager
    def block(self, opening: str | None) -> Iterator[None]:
        """A scope in braces, after a loop's or a branch's opening. With none, nothing at all."""
        if opening is None:
            yield
            return
        self.line(f"{opening} {{".lstrip())
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line("}")

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def define(self, stem: str, text: str, kind: str | None = None) -> str:
        """Give a value a name. It is an index unless a type is given."""
        name = self.fresh(stem)
        self.line(f"const {kind or self.index_type} {name} = {text};")
        return name

    def value(self, expr: Expr) -> str:
        """A name or a constant."""
        if expr.op == "constant":
            return language.constant(expr.detail, expr.dtype)
        if expr not in self.known:
            self.known[expr] = self._RULES.get(expr.op, Evaluator._instruction)(self, expr)
        return self.known[expr]

    def element(self, access: Access) -> str:
        buffer, address = access
        return f"{self.pointers[buffer]}[{self.index(address - self.origins[buffer])}]"

    def index(self, index: Index) -> str:
        terms = [
            (sorted(map(self._atom, term)), factor)
            for term, factor in sorted(symbolic.terms_of(index).items())
        ]
        text = ""
        # Equal kernels must give equal text, whichever of their atoms was made first.
        for names, factor in sorted(terms, key=lambda t: (not t[0], -abs(t[1]), t[0])):
            number = [str(abs(factor))] if abs(factor) != 1 or not names else []
            text += f" {'-' if factor < 0 else '+'} {' * '.join(number + names)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def operand(self, index: Index) -> str:
        """An index, in brackets if it needs them."""
        text = self.index(index)
        return text if text.isalnum() else f"({text})"

    def _named(self, expr: Expr, formula: str) -> str:
        return self.define("v", formula, TYPES[expr.dtype])

    def _instruction(self, expr: Expr) -> str:
        operands = map(self.value, expr.operands)
        return self._named(expr, language.apply(expr.op, expr.operands[-1].dtype, *operands))

    def _convert(self, expr: Expr) -> str:
        (source,) = expr.operands
        return self._named(expr, language.convert(self.value(source), source.dtype, expr.dtype))

    def _guarded(self, expr: Expr) -> str:
        """Each side has a branch of its own, since its loads may be valid only there."""
        holds = " && ".join(f"{self.index(each)} >= 0" for each in expr.indices)
        name = self.fresh("v")
        self.line(f"{TYPES[expr.dtype]} {name};")
        for opening, side in zip((f"if ({holds})", "else"), expr.operands):
            with self.block(opening):
                self.line(f"{name} = {self.value(side)};")
        return name

    _RULES: ClassVar[dict[str, Callable[[Evaluator, Expr], str]]] = {
        "load": lambda self, expr: self._named(expr, self.element(expr.access)),
        "index": lambda self, expr: self._named(expr, self.index(expr.indices[0])),
        "guarded": _guarded,
        "convert": _convert,
    }

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self.symbols.setdefault(atom, f"n{len(self.symbols)}")
        if atom not in self.known:
            assert isinstance(atom, (Lookup, Division)), "an axis is used outside its loop"
            text = self._lookup(atom) if isinstance(atom, Lookup) else self._division(atom)
            self.known[atom] = self.define("k", text)
        return self.known[atom]

    def _lookup(self, atom: Lookup) -> str:
        value, size = self.value(atom.value), self.index(atom.size)
        return f"sw::clamp_index<{self.index_type}>({value}, {size})"

    def _division(self, atom: Division) -> str:
        dividend, divisor = self.operand(atom.dividend), self.operand(atom.divisor)
        if symbolic.is_nonnegative(atom.dividend):
            return f"{dividend} {'/' if isinstance(atom, Quotient) else '%'} {divisor}"
        name = "floor_divide" if isinstance(atom, Quotient) else "remainder"
        return f"sw::{name}<{self.index_type}>({dividend}, {divisor})"
