"""Find attention that is written by hand: matmul, scale and masks, softmax, matmul.

Its backward pass is found too, in the shape that the derivative formulas give it.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator

from stridewise.eager import dtypes
from stridewise.eager.ops.attention import LEAST_QUERIES, WIDEST_HEAD
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node
from stridewise.ir.symbolic import Index, hint

Users = dict[Node, list[Node]]


@dataclasses.dataclass(eq=False)
class Pattern:
    """`softmax(steps(query @ columns))`, and the products that use it or its gradient."""

    query: Node
    columns: Node  # The keys, transposed.
    steps: list[tuple[Node, int]]  # Each scaling or masking, and which input is the scores.
    weights: Node
    inside: set[Node]  # All that is as large as the scores, or follows from that alone.
    value: tuple[Node, bool] | None = None  # And whether it is given transposed.
    grad: tuple[Node, bool] | None = None
    # For each result of a matmul: what it is, and whether it is that transposed.
    products: dict[Node, tuple[str, bool]] = dataclasses.field(default_factory=dict)


def find_attention(graph: Graph) -> Iterator[Pattern]:
    """Those whose scores are needed for nothing else."""
    users, results = users_in(graph), set(graph.results())
    places = {node: at for at, node in enumerate(graph.nodes)}
    for pattern in find_weights(graph):
        _find_products(pattern, users)
        allowed = pattern.inside | {result.inputs[0] for result in pattern.products}
        is_closed = all(allowed.issuperset(users[node]) for node in pattern.inside)
        if is_closed and results.isdisjoint(pattern.inside) and _is_callable(pattern, places):
            yield pattern


def _is_callable(pattern: Pattern, places: dict[Node, int]) -> bool:
    """Whether values and gradients are equally wide, and exist before the products need them."""
    if pattern.value is None:
        return False
    value, grad = pattern.value, pattern.grad or pattern.value
    return _width(*value) == _width(*grad) and all(
        places[product] > max(places[value[0]], places[grad[0]] if role != "result" else 0)
        for product, (role, _) in pattern.products.items()
    )


def _width(matrix: Node, is_transposed: bool) -> Index:
    return matrix.shape[-2 if is_transposed else -1]


def users_in(graph: Graph) -> Users:
    users: Users = collections.defaultdict(list)
    for node in graph.nodes:
        for each in dict.fromkeys(node.inputs):
            users[each].append(node)
    return users


def find_weights(graph: Graph) -> Iterator[Pattern]:
    """Each softmax of a product. This works on a graph as it was captured, too."""
    for node in graph.nodes:
        inside = {node}
        if node.op in ("mul", "div") and (scores := _softmax_of(node, inside)):
            steps: list[tuple[Node, int]] = []
            while (position := _scores_among(scores)) is not None:
                steps.insert(0, (scores, position))
                scores = scores.inputs[position]
            if scores.callee == "matmul" and _suits_blocks(*scores.inputs[0].inputs):
                inside |= {scores, scores.inputs[0], *[step for step, _ in steps]}
                yield Pattern(
                    scores.inputs[0].inputs[0], scores.inputs[0].inputs[1], steps, node, inside
                )


def number_in(node: Node) -> float | None:
    while node.op in ("convert", "as_strided"):
        node = node.inputs[0]
    return node.attrs["value"] if node.op == "constant" else None


def is_scalar(node: Node) -> bool:
    """Whether it repeats one element, known only at run time."""
    return node.op in ("view", "as_strided") and node.inputs[0].numel == 1


def _suits_blocks(query: Node, columns: Node) -> bool:
    is_float = query.dtype in (dtypes.float32, dtypes.float64)
    is_long = min(hint(query.shape[-2]), hint(columns.shape[-1])) >= LEAST_QUERIES
    return is_float and is_long and _is_head(query.shape[-1])


def _is_head(width: object) -> bool:
    return isinstance(width, int) and 0 < width <= WIDEST_HEAD


def _softmax_of(node: Node, inside: set[Node]) -> Node | None:
    powers, scale = node.inputs
    total = _for_each_row(scale) if powers.op == "exp" else None
    if total is not None and node.op == "mul":
        inside.add(total)
        is_inverse = total.op == "div" and number_in(total.inputs[0]) == 1
        total = total.inputs[1] if is_inverse else None
    if total is None or not _reduces_rows(total, "sum", powers) or powers.inputs[0].op != "sub":
        return None
    scores, shift = powers.inputs[0].inputs
    peak = _for_each_row(shift)
    if peak is None or not _reduces_rows(peak, "amax", scores):
        return None
    inside |= {powers, scale, total, powers.inputs[0], shift, peak}
    return scores


def _for_each_row(node: Node) -> Node | None:
    """The column that a node repeats along its last dimension."""
    if node.op not in ("view", "as_strided") or node.inputs[0].shape != (*node.shape[:-1], 1):
        return None
    (source,) = node.inputs
    if node.op == "as_strided":
        return source if node.attrs == {"strides": source.strides, "offset": 0} else None
    at = index_maps.coordinates(node.shape)
    return source if node.attrs["map"] == (*at[:-1], 0) else None


def _reduces_rows(node: Node, op: str, source: Node) -> bool:
    return (node.op, node.inputs, node.attrs.get("dims")) == (op, (source,), (len(node.shape) - 1,))


def _scores_among(step: Node) -> int | None:
    """Which input holds the scores, if this node scales, masks or copies them."""
    numbers = [number_in(each) for each in step.inputs]
    if step.op == "convert":
        return 0 if step.inputs[0].dtype is step.dtype else None
    if step.op in ("mul", "div") and numbers[1] is not None:
        return 0 if 0 < numbers[1] < math.inf else None
    if step.op == "mul" and numbers[0] is not None:
        return 1 if 0 < numbers[0] < math.inf else None
    if step.op in ("mul", "div") and is_scalar(step.inputs[1]):
        return 0
    if step.op == "mul" and is_scalar(step.inputs[0]):
        return 1
    if step.op == "where" and (numbers[1] is None) != (numbers[2] is None):
        return 1 if numbers[1] is None else 2
    if step.op == "add":
        return next((at for at, each in enumerate(step.inputs) if _may_be_scores(each)), None)
    return None


def _may_be_scores(node: Node) -> bool:
    for _ in range(8):
        if node.callee == "matmul":
            return True
        if node.op not in ("convert", "mul", "div", "where", "add"):
            return False
        sizeable = [x for x in node.inputs if x.op not in ("constant", "view", "as_strided")]
        if not sizeable:
            return False
        node = sizeable[-1] if node.op == "where" else sizeable[0]
    return False


def _find_products(pattern: Pattern, users: Users) -> None:
    uses = list(_products_with(pattern.weights, pattern, users))
    for result, other, sums_keys, is_transposed in uses:
        if _is_head(_width(other, is_transposed)):
            role = "value" if sums_keys else "grad"
            if getattr(pattern, role) is None:
                setattr(pattern, role, (other, is_transposed))
                pattern.products[result] = "result" if sums_keys else "by_value", is_transposed
    by_scores = _gradient_of_scores(pattern, users)
    for result, other, sums_keys, is_transposed in _products_with(by_scores, pattern, users):
        wanted = (pattern.columns, True) if sums_keys else (pattern.query, False)
        if _is_same((other, is_transposed), wanted):
            pattern.products[result] = "by_query" if sums_keys else "by_key", is_transposed


def _products_with(
    square: Node | None, pattern: Pattern, users: Users
) -> Iterator[tuple[Node, Node, bool, bool]]:
    """Each matmul of a matrix of queries by keys: its result, the other factor, whether the keys
    are what is summed, and whether both of those are transposed."""
    if square is None:
        return
    turned = [user for user in users[square] if _is_same((user, True), (square, False))]
    pattern.inside.update(turned)
    for factor in (square, *turned):
        for call in users[factor]:
            if call.op != "call" or call.callee != "matmul" or len(users[call]) != 1:
                continue
            (result,), is_right = users[call], call.inputs[1] is factor
            if result.shape[:-2] == square.shape[:-2] and call.inputs[not is_right] is not factor:
                yield result, call.inputs[not is_right], (factor is square) != is_right, is_right


def _gradient_of_scores(pattern: Pattern, users: Users) -> Node | None:
    """`weights * (g - sum(g * weights))` for `g = grad @ value.mT`, back through the steps."""
    weights = pattern.weights
    for node in users[weights]:
        if node.op != "mul" or node.inputs[0] is not weights or node.inputs[1].op != "sub":
            continue
        by_weights, spread = node.inputs[1].inputs
        total = _for_each_row(spread)
        if total is None or by_weights.callee != "matmul" or total.op != "sum":
            continue
        terms, call = total.inputs[0], by_weights.inputs[0]
        grad, value = (call.inputs[0], False), (call.inputs[1], True)
        is_weighted = terms.op == "mul" and terms.inputs == (by_weights, weights)
        if not (is_weighted and _reduces_rows(total, "sum", terms) and _is_head(grad[0].shape[-1])):
            continue
        if _is_same(grad, pattern.grad or grad) and _is_same(value, pattern.value or value):
            pattern.grad, pattern.value = pattern.grad or grad, pattern.value or value
            pattern.inside |= {node, node.inputs[1], spread, total, terms, by_weights, call}
            return _back_through_steps(node, pattern, users)
    return None


def _back_through_steps(gradient: Node, pattern: Pattern, users: Users) -> Node | None:
    """Each scaling and each choice has its mirror image in the backward pass."""
    steps = [each for each in pattern.steps if each[0].op not in ("add", "convert")]
    while len(users[gradient]) == 1:
        (user,) = users[gradient]
        if steps and _mirrors(user, gradient, *steps[-1]):
            steps.pop()
        elif user.op != "convert" or user.dtype is not gradient.dtype:
            break
        pattern.inside.add(gradient := user)
    return None if steps else gradient


def _mirrors(user: Node, gradient: Node, step: Node, position: int) -> bool:
    if user.op != step.op:
        return False
    if step.op == "where":
        is_same_choice = user.inputs[0] is step.inputs[0] and user.inputs[position] is gradient
        return is_same_choice and number_in(user.inputs[3 - position]) == 0
    factor = step.inputs[1 - position]
    return user.inputs == (gradient, factor) or (user.op, user.inputs) == (
        "mul",
        (factor, gradient),
    )


def _is_same(first: tuple[Node, bool], second: tuple[Node, bool]) -> bool:
    """Whether two nodes, each perhaps transposed, are the same elements of one tensor."""

    def elements(node: Node, is_transposed: bool) -> object:
        shape = swapped(node.shape) if is_transposed else node.shape
        at = index_maps.coordinates(shape)
        at = swapped(at) if is_transposed else at
        if node.op == "view":
            return node.inputs[0], shape, index_maps.apply(node.attrs["map"], node.shape, at)
        return node, shape, at

    are_matrices = min(len(first[0].shape), len(second[0].shape)) > 1
    return are_matrices and elements(*first) == elements(*second)


def swapped(each: index_maps.Shape) -> index_maps.Shape:
    return (*each[:-2], each[-1], each[-2])
