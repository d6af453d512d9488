"""Walk the tape from newest to oldest. Nothing recurses, so a tape can be of any depth."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from stridewise.eager import upcalls
from stridewise.eager.autograd import anomaly
from stridewise.eager.autograd.history import gradient_edge, history_of
from stridewise.eager.autograd.listeners import BackwardPass
from stridewise.eager.autograd.modes import GradMode, is_grad_enabled
from stridewise.eager.autograd.nodes import Edge, Gradients, Hooks, Leaf, Node, ResultHooks, Sums
from stridewise.eager.autograd.sums import GradientSum, gradient_layout
from stridewise.eager.capturing.effects import Access, note_gradient
from stridewise.eager.capturing.interrupts import recovers
from stridewise.eager.core.state import local
from stridewise.eager.core.storage import WRITING
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper, taped

Tensors = Tensor | Iterable[Tensor]
OptionalTensors = Tensor | Sequence[Tensor | None] | None
Seed = tuple[Edge, Tensor]


@recovers
def backward(
    tensors: Tensors,
    grad_tensors: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or only of `inputs`."""
    if local.state.level is not None and not local.state.level.allows_backward:
        raise RuntimeError(
            "backward() cannot be called inside a function transform; use func.grad or func.vjp"
        )
    seeds, targets = _seeds(tensors, grad_tensors), None
    if inputs is not None:
        variables = list(map(taped, _nonempty(inputs)))
        targets = [_target(variable) for variable in variables]
        for variable in variables:
            if not variable.is_leaf:
                variable.retain_grad()
    with BackwardPass() as running, GradMode(create_graph), Scopes() as scopes:
        for node, sums in _walk(seeds, targets, retain_graph, create_graph, running.awaited):
            scopes.enter_that_of(node)
            if isinstance(node, Leaf):
                _finish_leaf(node, sums[0])
                running.note(node.variable)


@recovers
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor, ...]:
    """Return the gradients of `outputs` with respect to `inputs`, leaving `.grad` alone."""
    if is_grads_batched:
        options = retain_graph, create_graph, only_inputs, allow_unused, False, materialize_grads
        return _for_each_vector(lambda seeds: grad(outputs, inputs, seeds, *options), grad_outputs)
    if materialize_grads and allow_unused is False:
        raise ValueError("Expected allow_unused to be True or not passed when materialize_grads")
    seeds, wholes = _seeds(outputs, grad_outputs), _nonempty(inputs)
    variables = list(map(taped, wholes))
    targets = [_target(variable) for variable in variables]
    found: dict[Edge, Tensor | None] = dict.fromkeys(targets)
    with GradMode(create_graph), Scopes() as scopes:
        for node, sums in _walk(seeds, targets, retain_graph, create_graph):
            scopes.enter_that_of(node)
            for result, total in enumerate(sums):
                if (node, result) in found:
                    found[node, result], total.is_private = total.value, False
    for position, (target, variable) in enumerate(zip(targets, variables)):
        if found[target] is None and materialize_grads:
            found[target] = variable.new_zeros(variable.shape).requires_grad_(create_graph)
        elif found[target] is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {position} appears to not have been used in "
                "the graph. Set allow_unused=True if this is the desired behavior."
            )
    return tuple([_of_whole(whole, found[target]) for whole, target in zip(wholes, targets)])


def _of_whole(whole: Tensor, gradient: Tensor | None) -> Any:
    if gradient is None or not isinstance(whole, Wrapper):
        return gradient
    return whole._gradient_of_whole(gradient)


def _for_each_vector(
    pull_back: Callable[[OptionalTensors], tuple[Tensor, ...]], batches: OptionalTensors
) -> tuple[Tensor, ...]:
    is_used: list[bool] = []

    def used_gradients(seeds: OptionalTensors) -> list[Tensor]:
        gradients = pull_back(seeds)
        is_used.extend(each is not None for each in gradients)
        return [each for each in gradients if each is not None]

    found = iter(upcalls.vmap(used_gradients)(batches))
    return tuple([next(found) if used else None for used in is_used])  # type: ignore[misc]


class Scopes(contextlib.ExitStack):
    """Keeps the walk in the scope of the compiled call whose nodes it is among."""

    def __init__(self) -> None:
        super().__init__()
        self._current: object = None
        self._is_captured_already = local.state.recorder is not None
        if (watcher := local.state.watcher) is not None:
            watcher.note_backward_pass()

    def enter_that_of(self, node: Node) -> None:
        if node.scope is self._current or self._is_captured_already or isinstance(node, Leaf):
            return
        self.close()
        self._current = node.scope
        if node.scope is not None:
            self.enter_context(node.scope())


def _walk(
    seeds: list[Seed],
    targets: Collection[Edge] | None,
    retain_graph: bool | None,
    create_graph: bool,
    awaited: Collection[int] = (),
) -> Iterator[tuple[Node, list[GradientSum]]]:
    """Yield each node with its results' finished gradients, and then send those further back.

    A leaf may be as old as an earlier step's tape. Those of the `awaited` variables, which are
    given by their ids, do not wait for their turn.
    """
    users = _users_of_leaves(seeds, awaited) if awaited else {}
    releases = not (create_graph if retain_graph is None else retain_graph)
    useful = None if targets is None else _nodes_leading_to(targets, seeds)
    pending: dict[Node, list[GradientSum]] = {}
    newest_first: list[tuple[float, int, Node]] = []
    arrivals = itertools.count()  # Two unfoldings of one node have the same ticks.

    def sum_at(edge: Edge | None) -> GradientSum | None:
        if edge is None or (useful is not None and edge[0] not in useful):
            return None
        node, result = edge
        if node not in pending:
            pending[node] = list(map(GradientSum, node.result_specs))
            heapq.heappush(newest_first, (-node.tick, next(arrivals), node))
        return pending[node][result]

    for edge, gradient in seeds:
        if total := sum_at(edge):
            total.add(gradient)
    while newest_first:
        node = heapq.heappop(newest_first)[-1]
        if (incoming := pending.pop(node, None)) is None:  # A leaf that did not wait.
            continue
        for result, hooks in node.hooked_results():
            _run_tensor_hooks(hooks, incoming[result])
        yield node, incoming
        if node.stands_for_others and (nodes := node.unfolded()):
            own = len(nodes[-1].result_specs)
            is_given = [total.value is not None for total in incoming]
            if any(is_given[:own]) or not any(is_given):
                pending[nodes[-1]] = incoming[:own]
                heapq.heappush(newest_first, (-nodes[-1].tick, next(arrivals), nodes[-1]))
            if useful is not None:
                _add_those_leading_on(nodes, useful)
            elif releases:
                node.release()
            for edge, total in zip(node.inner_results(nodes), incoming[own:]):
                if total.value is not None and (inner := sum_at(edge)) is not None:
                    inner.take_over(total)
            continue
        outgoing = list(map(sum_at, node.edges))
        if any(outgoing):
            if node.notes is None and not anomaly.Settings.enabled:
                node.propagate(incoming, outgoing)
            else:
                _propagate_watched(node, incoming, outgoing)
            for leaf in _leaves_done_with(node, users) if users else ():
                heapq.heappush(newest_first, (-math.inf, next(arrivals), leaf))
            if releases:
                node.release()


def _users_of_leaves(seeds: list[Seed], variables: Collection[int]) -> dict[Node, set[Node]]:
    users: dict[Node, set[Node]] = {}
    reached, stack = set[Node](), [edge[0] for edge, _ in seeds]
    while stack:
        if (node := stack.pop()) in reached:
            continue
        reached.add(node)
        for operand in (edge[0] for edge in node.edges if edge):
            stack.append(operand)
            if isinstance(operand, Leaf) and id(operand.variable) in variables:
                users.setdefault(operand, set()).add(node)
    return users


def _leaves_done_with(node: Node, users: dict[Node, set[Node]]) -> Iterator[Node]:
    """Those whose last user it is. One that is used by a node that unfolds is never among them."""
    for operand in (edge[0] for edge in node.edges if edge):
        if node in (left := users.get(operand, set())):
            left.remove(node)
            if not left:
                yield operand


def _nodes_leading_to(targets: Collection[Edge], seeds: list[Seed]) -> set[Node]:
    useful = {node for node, _ in targets}
    oldest = min(node.tick for node in useful)
    reached, stack = set[Node](), [edge[0] for edge, _ in seeds]
    while stack:
        node = stack.pop()
        if node not in reached and node.tick > oldest:
            reached.add(node)
            stack.extend(edge[0] for edge in node.edges if edge)
    _add_those_leading_on(sorted(reached, key=lambda node: node.tick), useful)
    return useful


def _add_those_leading_on(oldest_first: Iterable[Node], useful: set[Node]) -> None:
    for node in oldest_first:
        if any(edge and edge[0] in useful for edge in node.edges):
            useful.add(node)


def _propagate_watched(
    node: Node, incoming: list[GradientSum], outgoing: list[GradientSum | None]
) -> None:
    """`Node.propagate`, with the node's hooks and the checks for anomalies."""
    notes = node.take_notes()
    gradients = _run_node_hooks(notes.pre_hooks, _values(incoming))
    sums = [total and GradientSum(total.spec) for total in outgoing]
    if anomaly.Settings.enabled:
        with anomaly.blaming(node.name(), notes.metadata.get("traceback_")):
            node.send(gradients, sums)
            anomaly.refuse_nan(node.name(), _values(sums))
    else:
        node.send(gradients, sums)
    answers = _run_node_hooks(notes.hooks, _values(sums), gradients)
    for total, answer in zip(outgoing, answers):
        if total is not None and answer is not None:
            total.add(answer)


def _values(sums: Sums) -> Gradients:
    return [total.value if total else None for total in sums]


def _run_node_hooks(hooks: Hooks, gradients: Gradients, *context: Gradients) -> Gradients:
    for hook in list(hooks.values()):
        replacements = hook(tuple(gradients), *map(tuple, context))
        if replacements is None:
            continue
        if len(replacements) != len(gradients):
            raise RuntimeError(
                f"a hook returned {len(replacements)} gradients instead of {len(gradients)}"
            )
        for replacement, gradient in zip(replacements, gradients):
            if replacement is not None and gradient is not None:
                _check_replacement(replacement, gradient)
        gradients = replacements
    return gradients


def _run_tensor_hooks(hooks: ResultHooks, total: GradientSum) -> None:
    if total.value is None:
        return
    total.is_private = False
    for hook in list(hooks.transforms.values()):
        replacement = hook(total.value)
        if replacement is not None:
            _check_replacement(replacement, total.value)
            total.value = replacement
    if hooks.retainer is not None and (tensor := hooks.retainer()) is not None:
        history = history_of(tensor)
        history.grad = (
            total.value._clone_like(tensor._spec.new())
            if history.grad is None
            else history.grad + total.value
        )


def _check_replacement(new: object, old: Tensor) -> None:
    if not isinstance(new, Tensor):
        raise TypeError(f"a hook must return a Tensor or None, not {type(new).__name__}")
    if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        raise RuntimeError("a hook has changed the size, the type or the device of a gradient")


def _finish_leaf(leaf: Leaf, total: GradientSum) -> None:
    variable, notes, history = leaf.variable, leaf.notes, history_of(leaf.variable)
    if notes is not None:
        (total.value,), total.is_private = _run_node_hooks(notes.pre_hooks, [total.value]), False
    if total.value is None or not history.is_variable:
        return
    note_gradient(variable, Access.ACCUMULATE)
    with WRITING:  # Several threads may add to one `.grad`.
        if isinstance(history.grad, Wrapper):
            history.grad = _added_to_sparse(history.grad, total.value)
        elif history.grad is None:
            history.grad = total.writable(gradient_layout(variable._spec))
        elif is_grad_enabled() or local.state.level is not None:
            history.grad = history.grad + total.value
        else:
            history.grad.add_(total.value)
    for hook in list((history.after_accumulation or {}).values()):
        if hook(variable) is not None:
            raise RuntimeError("a post accumulate grad hook must return None")
    if notes is not None:
        _run_node_hooks(notes.hooks, [], [total.value])


def _added_to_sparse(earlier: Tensor, gradient: Tensor) -> Tensor:
    if (watcher := local.state.watcher) is not None:
        watcher.refuse("it adds to a sparse gradient")
    if not isinstance(gradient, Wrapper):
        return gradient + earlier
    return earlier + gradient if is_grad_enabled() else earlier.add_(gradient)


def _seeds(outputs: Tensors, gradients: OptionalTensors) -> list[Seed]:
    outputs = _listed(outputs)
    if gradients is None:
        gradients = [None] * len(outputs)
    gradients = [gradients] if isinstance(gradients, Tensor) else list(gradients)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(gradients)} gradients")
    seeds = []
    for position, (output, gradient) in enumerate(zip(outputs, gradients)):
        edge = gradient_edge(taped(output))
        if edge is None:
            raise RuntimeError(
                f"element {position} of tensors does not require grad and does not have a grad_fn"
            )
        seed = _seed(output, gradient)
        if isinstance(output, Wrapper):
            seed = output._gradient_of_part(seed)
        seeds.append((edge, seed.to_dense() if isinstance(seed, Wrapper) else seed))
    return seeds


def _seed(output: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        if output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if output.dtype.is_complex:
            raise RuntimeError("grad can be implicitly created only for real scalar outputs")
        return output.new_ones(output.shape)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"gradients can be either Tensors or None, not {type(gradient).__name__}")
    if gradient.shape != output.shape:
        raise RuntimeError(
            f"Mismatch in shape: a gradient has shape {list(gradient.shape)} and its output "
            f"{list(output.shape)}"
        )
    if gradient.dtype.is_complex != output.dtype.is_complex:
        raise RuntimeError(
            f"a {output.dtype.name} output cannot have a {gradient.dtype.name} gradient"
        )
    return gradient


def _listed(tensors: Tensors) -> list[Tensor]:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for tensor in listed:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only Tensors can be differentiated, not {type(tensor).__name__}")
    return listed


def _nonempty(inputs: Tensors) -> list[Tensor]:
    if not (tensors := _listed(inputs)):
        raise RuntimeError("`inputs` cannot be empty")
    return tensors


def _target(variable: Tensor) -> Edge:
    edge = gradient_edge(variable)
    if edge is None:
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return edge
