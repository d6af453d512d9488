"""What a model's own Python does with the sizes that it reads.

Samples cannot find `if x.shape[0] == 17`. So in one more call, each size that is known to vary is
handed out as a `SymInt`, which reports every comparison, and every use that it cannot follow.
The operators get plain integers all the same.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import stridewise
from stridewise.eager import pytree
from stridewise.eager.capturing.source import SourceLine, is_ours, user_line
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor
from stridewise.ir import symbolic
from stridewise.ir.fitting import quotient
from stridewise.ir.symbolic import Index

# Every way to ask for a size.
READERS = (
    *[(Tensor, name) for name in ("shape", "size", "numel", "nelement", "nbytes", "__len__")],
    *[(Tensor, name) for name in ("stride", "storage_offset")],
    (stridewise, "numel"),
)
_replacing_readers = threading.RLock()


class SizeWatch:
    """While entered, notes the sizes that this thread's user code reads.

    Given `expected`, an expression for each read of an earlier call, it also watches their use.
    """

    def __init__(self, expected: Sequence[Index] = ()) -> None:
        self.expected = expected
        self.reads: list[int] = []
        self.guards: dict[Index, SourceLine] = {}  # The call relied on each not being negative.
        self.quotients: list[Index] = []
        self.escapes: list[str] = []

    def __enter__(self) -> Self:
        _replacing_readers.acquire()
        self._thread = threading.get_ident()
        self._originals = [vars(owner).get(name) for owner, name in READERS]
        for owner, name in READERS:
            old = getattr(owner, name)
            is_property = isinstance(old, property)
            new = self._reader(name, old.fget if is_property else old)
            setattr(owner, name, property(new) if is_property else new)
        return self

    def __exit__(self, *exception: object) -> None:
        for (owner, name), original in zip(READERS, self._originals):
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        _replacing_readers.release()

    def _reader(self, name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def read(*args: Any, **kwargs: Any) -> Any:
            value = plain(*args, **kwargs)
            if is_ours(sys._getframe(1)) or threading.get_ident() != self._thread:
                return value
            if isinstance(value, tuple):
                sizes = tuple(map(self._read, value))
                return WatchedShape(sizes) if SymInt in map(type, sizes) else value
            size = self._read(value)
            if name == "__len__" and type(size) is SymInt:  # Python makes it a plain int.
                self.escapes.append(f"{user_line()} takes len() instead of .shape[0]")
                return value
            return size

        return read

    def _read(self, value: int) -> Any:
        self.reads.append(value)
        is_known = len(self.reads) <= len(self.expected)
        return self.size(value, self.expected[len(self.reads) - 1]) if is_known else value

    def size(self, value: int, index: Index) -> Any:
        return value if isinstance(index, int) else SymInt(value, index, self)

    def rely_on(self, *nonnegative: Index) -> None:
        for each in nonnegative:
            self.guards.setdefault(each, user_line())


def unwrap(value: Any) -> Any:
    """The value with plain integers in it."""
    return pytree.map_leaves(_plain, value, pytree.exact)


def _plain(leaf: Any) -> Any:
    if type(leaf) in (Size, WatchedShape):
        return Size(map(_plain, leaf))
    return leaf.value if type(leaf) is SymInt else leaf


def _call_with_integers(
    self: object, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
) -> Any:
    return func(*unwrap(tuple(args)), **unwrap(kwargs or {}))


class WatchedShape(Size):
    __slots__ = ()
    __torch_function__ = _call_with_integers


class SymInt:
    """Acts as an int. It is not one, because C code reads an int's value without telling anyone."""

    __slots__ = ("value", "index", "watch")
    __class__ = int  # type: ignore[assignment]
    __torch_function__ = _call_with_integers

    def __init__(self, value: int, index: Index, watch: SizeWatch) -> None:
        self.value, self.index, self.watch = value, index, watch

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __bool__(self) -> bool:
        return bool(self._follow("ne", self, 0))

    def __neg__(self) -> Any:
        return self._follow("mul", self, -1)

    def __abs__(self) -> Any:
        return self if self._follow("ge", self, 0) else -self

    def __pos__(self) -> Self:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        self._escape(f"its attribute {name}")
        return attribute

    def _escape(self, how: str) -> None:
        """Called by the method that is called by the code in question."""
        if not is_ours(sys._getframe(2)):
            self.watch.escapes.append(f"{user_line()} uses {how}")

    def _follow(self, name: str, *operands: Any) -> Any:
        """The result of an operator, or None if that is not a size or a comparison of sizes."""
        if not all(isinstance(each, int) for each in operands):
            is_infinite = any(type(each) is float and math.isinf(each) for each in operands)
            is_decided = is_infinite and name in COMPARISONS
            return getattr(operator, name)(*unwrap(operands)) if is_decided else None
        (x, y), (a, b) = unwrap(operands), [getattr(n, "index", None) or int(n) for n in operands]
        value = getattr(operator, name)(x, y)
        if name in COMPARISONS:
            self.watch.rely_on(*_conditions(name, x - y, a - b))
            return value
        if name in ("add", "sub", "mul"):
            return self.watch.size(value, getattr(operator, name)(a, b))
        if name == "pow" and isinstance(b, int) and 0 <= b < 8:
            return self.watch.size(value, symbolic.product([a] * b))
        if name in ("floordiv", "mod") and y > 0:
            whole = quotient(a, b) if isinstance(b, int) else a // b
            if isinstance(b, int) or whole * b == a:
                self.watch.quotients.append(whole)
                return self.watch.size(value, whole if name == "floordiv" else a - whole * b)
        return None


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "pow", "truediv")
BITWISE = ("and_", "or_", "xor", "lshift", "rshift")


def _conditions(comparison: str, value: int, difference: Index) -> list[Index]:
    """What must not be negative for `difference` to compare with 0 as its present `value` does."""
    if comparison in ("lt", "ge"):
        return [difference if value >= 0 else -difference - 1]
    if comparison in ("le", "gt"):
        return [-difference if value <= 0 else difference - 1]
    if value == 0:
        return [difference, -difference]
    return [difference - 1 if value > 0 else -difference - 1]


def _binary(name: str, is_reflected: bool) -> Callable[[SymInt, Any], Any]:
    def method(self: SymInt, other: Any) -> Any:
        if isinstance(other, Tensor | None | str) and name not in ("mul", "mod"):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        result = self._follow(name, *operands)
        if result is not None:
            return result
        if not isinstance(other, Tensor):
            self._escape(f"it in {name.rstrip('_')}() with {unwrap(other)!r:.20}")
        return getattr(operator, name)(*unwrap(operands))

    return method


def _conversion(convert: Callable[..., Any], how: str) -> Callable[..., Any]:
    def method(self: SymInt, *others: Any) -> Any:
        self._escape(how)
        return convert(self.value, *others)

    return method


for _name in (*COMPARISONS, *ARITHMETIC, *BITWISE):
    setattr(SymInt, f"__{_name.rstrip('_')}__", _binary(_name, False))
    if _name not in COMPARISONS:
        setattr(SymInt, f"__r{_name.rstrip('_')}__", _binary(_name, True))
for _name, _convert, _how in (
    ("index", int, "it as a plain int, as range() does"),
    ("int", int, "int() of it"),
    ("float", float, "it as a float"),
    ("round", round, "round() of it"),
    ("invert", operator.invert, "its bits"),
    ("hash", hash, "it as a key"),
):
    setattr(SymInt, f"__{_name}__", _conversion(_convert, _how))
