"""A graph from the text that `printer` makes of it. A line is one of these:

    symbol n hint=32 least=2 most=4096                      a size that is given with each call
    %1: float32[3, n] in order (1, 0) = view %0 [j, i]      a node; `i`, `j`... are its dimensions
    %2 = call %1 cumsum dim=1 -> float32[3, 32]             an eager kernel, and its results
    %0 <- %4                                                the value that an input ends up with
    return %3 in order (1, 0), %5

A node can have any name, and may end with the user's line, as in `# model.py:41`. The parts of a
line are expressions in Python's syntax. They are read from their syntax trees, and never run.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Mapping
from typing import Any

from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.primitive import PRIMITIVES
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.ops.index.gathers import Bounds
from stridewise.eager.ops.neural.convolution import Geometry
from stridewise.ir import index_maps
from stridewise.ir.graph import EagerKernel, Graph, Node, usual_specs
from stridewise.ir.index_maps import Shape
from stridewise.ir.ops import OPERATIONS, Attribute
from stridewise.ir.printer import axis_names
from stridewise.ir.symbolic import Index, Quotient, Remainder, Symbol, hint, is_nonnegative

STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ORDER = r"(?: in order (?P<order>\([^)]*\)))?"
COMMENTED = re.compile(rf"(?P<code>(?:{STRING}|[^#])*)(?:# (?P<file>.+):(?P<line>\d+)|#.*)?")
SYMBOL = re.compile(r"symbol (?P<name>\w+) (?P<details>.*)")
NODE = re.compile(
    rf"(?P<name>%\w+)(?:: (?P<type>\w+\[.*?\]){ORDER})? = "
    r"(?P<op>\w+)(?: (?P<inputs>%\w+(?:, %\w+)*))? ?(?P<details>.*)"
)
KERNEL = re.compile(r"(?P<name>[\w:.]+)(?P<specs>\(.*?\))?(?P<attrs> \w+=.*)? -> (?P<results>.*)")
WRITE = re.compile(r"(?P<target>%\w+) <- (?P<value>%\w+)")
OUTPUT = re.compile(rf"(?P<name>%\w+){ORDER}")

ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
DIVISIONS = {ast.FloorDiv: Quotient.of, ast.Mod: Remainder.of}  # As written, not simplified.
DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
NAMED_VALUES: dict[str, Any] = {
    "nan": math.nan,
    "inf": math.inf,
    "undefined": None,
    **{kind.__name__: kind for kind in dtypes.NUMBER_KINDS},
    **{f"{root}.{name}": DTYPES[name] for name in DTYPES for root in ("stridewise", "torch")},
    **{str(each): each for each in Bounds},
}
RECORDS = {"Geometry": Geometry}


class ParseError(ValueError):
    """A text is not a graph. Whether a graph makes sense is for `verifier` to say."""


def parse_graph(text: str) -> Graph:
    parser = Parser()
    for number, line in enumerate(text.splitlines(), 1):
        try:
            parser.read(line.strip())
        except (SyntaxError, ValueError, TypeError, RuntimeError) as error:
            problem = error.msg if isinstance(error, SyntaxError) else error
            raise ParseError(f"line {number}: {problem}\n    {line.strip()}") from None
    if not parser.has_returned:
        raise ParseError(f"line {len(text.splitlines())}: the graph ends without `return`")
    return parser.graph


class Parser:
    """Builds a graph line by line."""

    def __init__(self) -> None:
        self.graph, self.has_returned = Graph(), False
        self._nodes: dict[str, Node] = {}
        self._symbols: dict[str, Index] = {}

    def read(self, line: str) -> None:
        parts = _matched(COMMENTED, line, "a line")
        if not (code := parts["code"].strip()):
            return
        if self.has_returned:
            raise ValueError("nothing can follow `return`")
        self.graph.source = SourceLine(parts["file"], int(parts["line"])) if parts["file"] else None
        keyword, _, rest = code.partition(" ")
        if keyword == "return":
            self._return(re.split(r", (?=%)", rest) if rest else [])
        elif found := SYMBOL.fullmatch(code):
            symbol = Symbol(found["name"], **_keywords(found["details"]))
            _define(self._symbols, symbol.name, symbol.index)
        elif found := WRITE.fullmatch(code):
            self.graph.writes[self._node(found["target"])] = self._node(found["value"])
        else:
            found = _matched(NODE, code, "`%name: dtype[sizes] = operation inputs attributes`")
            _define(self._nodes, found["name"], self._add(found))

    def _node(self, name: str) -> Node:
        node: Node = _known(self._nodes, name, "node")
        return node

    def _return(self, outputs: list[str]) -> None:
        for output in outputs:
            found = _matched(OUTPUT, output, "a node")
            node = self._node(found["name"])
            self.graph.outputs.append((node, _order(found) or node.order))
        self.has_returned = True

    def _add(self, found: re.Match[str]) -> Node:
        op, graph = found["op"], self.graph
        kinds = _known(OPERATIONS, op, "operation").attrs
        inputs = [self._node(name) for name in re.findall(r"%\w+", found["inputs"] or "")]
        if len(inputs) < OPERATIONS[op].arity:
            raise ValueError(f"{op} needs {OPERATIONS[op].arity} inputs")
        if Attribute.KERNEL in kinds.values():
            kernel = _kernel(found["details"], inputs)
            if not (kernel.results or inputs):
                raise ValueError("a call needs an input or a result")
            dtype = (kernel.results or inputs)[0].dtype
            return graph.add(op, inputs, (), dtype, unique=True, kernel=kernel)
        if not found["type"]:
            raise ValueError(f"{op} needs a type, as in `{found['name']}: float32[2, 3]`")
        dtype, shape = _type(_tree(found["type"]), self._symbols)
        node = graph.add(op, inputs, shape, dtype, _order(found), unique=True)
        self._read_attributes(node, found["details"])
        if op == "input":
            graph.inputs.append(node)
        return node

    def _read_attributes(self, node: Node, text: str) -> None:
        """The first attribute can go without its name."""
        kinds, (unnamed, trees) = node.operation.attrs, _arguments(text)
        names = [*list(kinds)[: len(unnamed)], *trees]
        if sorted(names) != sorted(kinds) or len(unnamed) > len(kinds):
            raise ValueError(f"{node.op} takes these attributes: {', '.join(kinds) or 'none'}")
        trees.update(zip(kinds, unnamed))
        # Backwards, since a map goes by the shape that a later attribute can give.
        for name, kind in reversed(list(kinds.items())):
            if kind in (Attribute.SIZE, Attribute.SIZES):
                value = _indices(trees[name], self._symbols)
            elif kind in (Attribute.INDEX, Attribute.MAP):
                axes = axis_names(node.viewed, self._symbols)
                scope = {letter: axis.index for axis, letter in axes.items()} | self._symbols
                value = _indices(trees[name], scope)
            else:
                value = _value(trees[name])
            is_bracketed = kind is Attribute.INDEX and isinstance(value, tuple) and len(value) == 1
            node.attrs = {name: value[0] if is_bracketed else value, **node.attrs}


def _kernel(text: str, inputs: list[Node]) -> EagerKernel:
    found = _matched(KERNEL, text, "`primitive attributes -> results`")
    primitive = _known(PRIMITIVES, found["name"], "primitive")
    specs = _value(_tree(f"[{found['specs'][1:-1]}]")) if found["specs"] else usual_specs(inputs)
    returned = _value(_tree(found["results"]))
    several = isinstance(returned, tuple)
    results = returned if several else (returned,)
    if len(specs) != len(inputs) or not all(isinstance(each, Spec) for each in results):
        raise ValueError("a call needs a type for each input and each result")
    return EagerKernel(primitive, tuple(specs), _keywords(found["attrs"] or ""), results, several)


def _type(tree: ast.expr, symbols: Mapping[str, Index]) -> tuple[DType, Shape]:
    if not isinstance(tree, ast.Subscript):
        raise ValueError(f"expected a type, not `{ast.unparse(tree)}`")
    sizes = _indices(tree.slice, symbols)
    dtype = _known(DTYPES, ast.unparse(tree.value), "dtype")
    return dtype, sizes if isinstance(sizes, tuple) else (sizes,)


def _order(found: re.Match[str]) -> index_maps.Order | None:
    return tuple(map(operator.index, _value(_tree(found["order"])))) if found["order"] else None


def _indices(tree: ast.expr, scope: Mapping[str, Index]) -> Any:
    """One index, or a tuple of them."""
    if isinstance(tree, (ast.Tuple, ast.List)):
        return tuple([_index(each, scope) for each in tree.elts])
    return _index(tree, scope)


def _index(tree: ast.expr, scope: Mapping[str, Index]) -> Any:
    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return _known(scope, name, "size or dimension")
        case ast.UnaryOp(ast.USub(), operand):
            return -_index(operand, scope)
        case ast.BinOp(left, sign, right) if type(sign) in ARITHMETIC:
            return ARITHMETIC[type(sign)](_index(left, scope), _index(right, scope))
        case ast.BinOp(left, sign, right) if type(sign) in DIVISIONS:
            divisor = _index(right, scope)
            if is_nonnegative(-divisor):
                raise ValueError("a divisor must be positive")
            return DIVISIONS[type(sign)](_index(left, scope), divisor)
    raise ValueError(f"expected an index, not `{ast.unparse(tree)}`")


def _value(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(value):
            return value
        case ast.Name() | ast.Attribute():
            return _known(NAMED_VALUES, ast.unparse(tree), "value")
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.List(items):
            return list(map(_value, items))
        case ast.Subscript():
            return _spec(tree)
        case ast.Call(callee, [], keywords):
            fields = {str(each.arg): _value(each.value) for each in keywords}
            if isinstance(callee, ast.Subscript):
                return _spec(callee, **fields)
            return _known(RECORDS, ast.unparse(callee), "kind of value")(**fields)
    raise ValueError(f"expected a value, not `{ast.unparse(tree)}`")


def _spec(tree: ast.expr, strides: tuple[int, ...] | None = None, device: str = "cpu") -> Spec:
    dtype, shape = _type(tree, {})
    return make_spec(list(map(hint, shape)), dtype, Device(device), strides)


def _tree(text: str) -> ast.expr:
    """Python has no empty subscript, which is how a scalar's type is written."""
    text = re.sub(rf"({STRING})|(?<=\w)\[\]", lambda found: found[1] or "[()]", text)
    return ast.parse(text, mode="eval").body


def _arguments(text: str) -> tuple[list[ast.expr], dict[str, ast.expr]]:
    """The unnamed and the named values in `a name=b other=c`."""
    listed = re.sub(rf"({STRING})|(?<!,) (?=\w+=)", lambda found: found[1] or ", ", text.strip())
    match _tree(f"attributes({listed})"):
        case ast.Call(ast.Name(), unnamed, named):
            return unnamed, {str(each.arg): each.value for each in named}
    raise ValueError(f"expected attributes, not `{text}`")


def _keywords(text: str) -> dict[str, Any]:
    unnamed, trees = _arguments(text)
    if unnamed:
        raise ValueError(f"expected `name=value`, not `{ast.unparse(unnamed[0])}`")
    return {name: _value(tree) for name, tree in trees.items()}


def _matched(pattern: re.Pattern[str], text: str, expected: str) -> re.Match[str]:
    if (found := pattern.fullmatch(text)) is None:
        raise ValueError(f"expected {expected}")
    return found


def _known(table: Mapping[str, Any], name: str, noun: str) -> Any:
    if name not in table:
        raise ValueError(f"unknown {noun} `{name}`")
    return table[name]


def _define(table: dict[str, Any], name: str, value: object) -> None:
    if name in table:
        raise ValueError(f"`{name}` is defined twice")
    table[name] = value
