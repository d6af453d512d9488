"""Find attention that is written by hand: matmul, scale and masks, softmax, matmul.

Its backward pass is found too, in the shape that the derivative formulas give it.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator

from stridewise.eager.core import dtypes
from stridewise.eager.ops.neural.attention import LEAST_QUERIES, WIDEST_HEAD
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node
from stridewise.ir.symbolic import Index, hint
from stridewise.passes.matching import Match, Pattern, first_match, op

Users = dict[Node, list[Node]]


def number_in(node: Node) -> float | None:
    number: float | None = node.origin.number
    return number


def _is_scale(node: Node) -> bool:
    """Whether it is a positive number, or repeats one element that is known only at run time."""
    if (number := number_in(node)) is not None:
        return 0 < number < math.inf
    return node.operation.is_view and node.inputs[0].numel == 1


def _repeats_a_column(view: Node) -> bool:
    (source,) = view.inputs
    return source.shape == (*view.shape[:-1], 1) and view.attrs in (
        {"strides": source.strides, "offset": 0},
        {"map": (*index_maps.coordinates(view.shape)[:-1], 0)},
    )


def _may_be_scores(node: Node) -> bool:
    for _ in range(8):
        if node.callee == "matmul":
            return True
        sizeable = [x for x in node.inputs if x.op not in ("constant", "view", "as_strided")]
        if not sizeable or node.op not in ("convert", "mul", "div", "where", "add"):
            return False
        node = sizeable[-1] if node.operation.conditions else sizeable[0]
    return False


def _for_each_row(column: Pattern) -> Pattern:
    return op("view as_strided", column, test=_repeats_a_column)


def _along_rows(reduction: str, source: Pattern | str) -> Pattern:
    return op(reduction, source, test=lambda node: node.attrs["dims"] == (len(node.shape) - 1,))


def _matmul(left: str, right: str) -> Pattern:
    call = op("call", left, right, test=lambda node: node.callee == "matmul")
    return op("result", call, name="product")


ZERO = Pattern(test=lambda node: number_in(node) == 0)
ONE = Pattern(test=lambda node: number_in(node) == 1)
FILL = Pattern(name="fill", test=lambda node: number_in(node) is not None)
SCALE = Pattern(name="scale", test=_is_scale)
SCORES = Pattern(name="scores", test=_may_be_scores)

POWERS = op("exp", op("sub", "scores", _for_each_row(_along_rows("amax", "scores"))), name="powers")
SOFTMAX = (
    op("div", POWERS, _for_each_row(_along_rows("sum", "powers"))),
    op("mul", POWERS, _for_each_row(op("div", ONE, _along_rows("sum", "powers")))),
)
# `weights * (g - sum(g * weights))`, for `g = grad @ value.mT`.
MEAN = _for_each_row(_along_rows("sum", op("mul", "product", "weights")))
SOFTMAX_GRADIENT = op("mul", "weights", op("sub", _matmul("grad", "value"), MEAN))
QUERY_BY_KEYS = _matmul("query", "columns")

# What may come between that product and the softmax, and its mirror images in the backward pass.
SCALED_GRADIENT = (op("mul", "gradient", "scale"), op("mul", "scale", "gradient"))
STEPS: dict[Pattern, tuple[Pattern, ...]] = {
    op("convert", "scores", test=lambda node: node.is_copy): (),
    op("mul", "scores", SCALE): SCALED_GRADIENT,
    op("mul", SCALE, "scores"): SCALED_GRADIENT,
    op("div", "scores", SCALE): (op("div", "gradient", "scale"),),
    op("where", "shows", "scores", FILL): (op("where", "shows", "gradient", ZERO),),
    op("where", "hides", FILL, "scores"): (op("where", "hides", ZERO, "gradient"),),
    op("add", SCORES, "bias"): (),
    op("add", "bias", SCORES): (),
}


@dataclasses.dataclass(eq=False)
class Attention:
    """`softmax(steps(query @ columns))`, and the products that use it or its gradient."""

    query: Node
    columns: Node  # The keys, transposed.
    steps: list[Match]  # Each scaling or masking.
    weights: Node
    inside: set[Node]  # All that is as large as the scores, or follows from that alone.
    value: tuple[Node, bool] | None = None  # And whether it is given transposed.
    grad: tuple[Node, bool] | None = None
    # For each result of a matmul: what it is, and whether it is that transposed.
    products: dict[Node, tuple[str, bool]] = dataclasses.field(default_factory=dict)


def find_attention(graph: Graph) -> Iterator[Attention]:
    """Those whose scores are needed for nothing else."""
    users, results = users_in(graph), set(graph.results())
    places = {node: at for at, node in enumerate(graph.nodes)}
    for attention in find_weights(graph):
        _find_products(attention, users)
        allowed = attention.inside | {result.inputs[0] for result in attention.products}
        is_closed = all(allowed.issuperset(users[node]) for node in attention.inside)
        if is_closed and results.isdisjoint(attention.inside) and _is_callable(attention, places):
            yield attention


def _is_callable(attention: Attention, places: dict[Node, int]) -> bool:
    """Whether values and gradients are equally wide, and exist before the products need them."""
    if attention.value is None:
        return False
    value, grad = attention.value, attention.grad or attention.value
    return _width(*value) == _width(*grad) and all(
        places[product] > max(places[value[0]], places[grad[0]] if role != "result" else 0)
        for product, (role, _) in attention.products.items()
    )


def _width(matrix: Node, is_transposed: bool) -> Index:
    return matrix.shape[-2 if is_transposed else -1]


def users_in(graph: Graph) -> Users:
    users: Users = collections.defaultdict(list)
    for node in graph.nodes:
        for each in dict.fromkeys(node.inputs):
            users[each].append(node)
    return users


def find_weights(graph: Graph) -> Iterator[Attention]:
    """Each softmax of a product. This works on a graph as it was captured, too."""
    for node in graph.nodes:
        if not (softmax := first_match(SOFTMAX, node)):
            continue
        scores, steps = softmax.named["scores"], list[Match]()
        while step := first_match(STEPS, scores):
            steps.insert(0, step)
            scores = step.named["scores"]
        if product := first_match([QUERY_BY_KEYS], scores):
            query, columns = product.named["query"], product.named["columns"]
            inside = softmax.inside.union(product.inside, *[step.inside for step in steps])
            if _suits_blocks(query, columns):
                yield Attention(query, columns, steps, node, inside)


def _suits_blocks(query: Node, columns: Node) -> bool:
    is_float = query.dtype in (dtypes.float32, dtypes.float64)
    is_long = min(hint(query.shape[-2]), hint(columns.shape[-1])) >= LEAST_QUERIES
    return is_float and is_long and _is_head(query.shape[-1])


def _is_head(width: object) -> bool:
    return isinstance(width, int) and 0 < width <= WIDEST_HEAD


def _find_products(attention: Attention, users: Users) -> None:
    uses = list(_products_with(attention.weights, attention, users))
    for result, other, sums_keys, is_transposed in uses:
        if _is_head(_width(other, is_transposed)):
            role = "value" if sums_keys else "grad"
            if getattr(attention, role) is None:
                setattr(attention, role, (other, is_transposed))
                attention.products[result] = "result" if sums_keys else "by_value", is_transposed
    by_scores = _gradient_of_scores(attention, users)
    for result, other, sums_keys, is_transposed in _products_with(by_scores, attention, users):
        wanted = (attention.columns, True) if sums_keys else (attention.query, False)
        if _is_same((other, is_transposed), wanted):
            attention.products[result] = "by_query" if sums_keys else "by_key", is_transposed


def _products_with(
    square: Node | None, attention: Attention, users: Users
) -> Iterator[tuple[Node, Node, bool, bool]]:
    """Each matmul of a matrix of queries by keys: its result, the other factor, whether the keys
    are what is summed, and whether both of those are transposed."""
    if square is None:
        return
    turned = [user for user in users[square] if _is_same((user, True), (square, False))]
    attention.inside.update(turned)
    for factor in (square, *turned):
        for call in users[factor]:
            if call.callee != "matmul" or len(users[call]) != 1:
                continue
            (result,), is_right = users[call], call.inputs[1] is factor
            if result.shape[:-2] == square.shape[:-2] and call.inputs[not is_right] is not factor:
                yield result, call.inputs[not is_right], (factor is square) != is_right, is_right


def _gradient_of_scores(attention: Attention, users: Users) -> Node | None:
    """The softmax's gradient, back through the steps."""
    for node in users[attention.weights]:
        found = first_match([SOFTMAX_GRADIENT], node, weights=attention.weights)
        if found is None or not _is_head(found.named["grad"].shape[-1]):
            continue
        grad, value = (found.named["grad"], False), (found.named["value"], True)
        if _is_same(grad, attention.grad or grad) and _is_same(value, attention.value or value):
            attention.grad, attention.value = attention.grad or grad, attention.value or value
            attention.inside |= found.inside
            return _back_through_steps(node, attention, users)
    return None


def _back_through_steps(gradient: Node, attention: Attention, users: Users) -> Node | None:
    """Each scaling and each choice has its mirror image in the backward pass."""
    steps = [each for each in attention.steps if STEPS[each.pattern]]
    while len(users[gradient]) == 1:
        (user,) = users[gradient]
        if steps and _mirrors(user, gradient, steps[-1]):
            steps.pop()
        elif not user.is_copy:
            break
        attention.inside.add(gradient := user)
    return None if steps else gradient


def _mirrors(user: Node, gradient: Node, step: Match) -> Match | None:
    return first_match(STEPS[step.pattern], user, gradient=gradient, **step.named)


def _is_same(first: tuple[Node, bool], second: tuple[Node, bool]) -> bool:
    """Whether two nodes, each perhaps transposed, are the same elements of one tensor."""

    def elements(node: Node, is_transposed: bool) -> object:
        shape = swapped(node.shape) if is_transposed else node.shape
        at = index_maps.coordinates(shape)
        at = swapped(at) if is_transposed else at
        if node.operation.is_view:
            return node.inputs[0], shape, index_maps.apply(node.attrs["map"], node.shape, at)
        return node, shape, at

    are_matrices = min(len(first[0].shape), len(second[0].shape)) > 1
    return are_matrices and elements(*first) == elements(*second)


def swapped(each: index_maps.Shape) -> index_maps.Shape:
    return (*each[:-2], each[-1], each[-2])
