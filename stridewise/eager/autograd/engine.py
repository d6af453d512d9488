"""Walk the tape from newest to oldest. Nothing recurses, so a tape can be of any depth."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from stridewise.eager.autograd.history import gradient_edge, history_of
from stridewise.eager.autograd.modes import GradMode
from stridewise.eager.autograd.nodes import Edge, Leaf, Node, ResultHooks
from stridewise.eager.spec import Spec
from stridewise.eager.tensor import Tensor

Tensors = Tensor | Sequence[Tensor]
OptionalTensors = Tensor | Sequence[Tensor | None] | None


def backward(
    tensors: Tensors,
    grad_tensors: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or only of `inputs`."""
    seeds = _seeds(tensors, grad_tensors)
    targets = None if inputs is None else {_target(x): x for x in _nonempty(inputs)}
    with GradMode(create_graph):
        for (node, result), gradient in _walk(seeds, targets, retain_graph, create_graph):
            if targets is None:
                assert isinstance(node, Leaf)
                _accumulate(node.variable, gradient)
            elif isinstance(node, Leaf) or not _is_retained(node, result):
                _accumulate(targets[node, result], gradient)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Tensor, ...]:
    """Return the gradients of `outputs` with respect to `inputs`, leaving `.grad` alone."""
    if materialize_grads and allow_unused is False:
        raise ValueError("Expected allow_unused to be True or not passed when materialize_grads")
    seeds, variables = _seeds(outputs, grad_outputs), _nonempty(inputs)
    targets = [_target(variable) for variable in variables]
    with GradMode(create_graph):
        found = dict(_walk(seeds, targets, retain_graph, create_graph))
    for position, (target, variable) in enumerate(zip(targets, variables)):
        if target not in found and materialize_grads:
            found[target] = variable.new_zeros(variable.shape).requires_grad_(create_graph)
        elif target not in found and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {position} appears to not have been used in "
                "the graph. Set allow_unused=True if this is the desired behavior."
            )
    return tuple([found.get(target) for target in targets])  # type: ignore[misc]


def _walk(
    seeds: list[tuple[Edge, Tensor]],
    targets: Iterable[Edge] | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> Iterable[tuple[Edge, Tensor]]:
    """Yield the finished gradient of each target; with no targets, of each leaf."""
    wanted = None if targets is None else set(targets)
    useful = None if wanted is None else _nodes_leading_to(wanted, seeds)
    pending: dict[Node, list[Tensor | None]] = {}
    newest_first: list[tuple[int, Node]] = []

    def send(edge: Edge, gradient: Tensor) -> None:
        node, result = edge
        if node not in pending:
            pending[node] = [None] * len(node.result_specs)
            heapq.heappush(newest_first, (-node.tick, node))
        gradient, earlier = _conform(gradient, node.result_specs[result]), pending[node][result]
        pending[node][result] = gradient if earlier is None else earlier + gradient

    for seed in seeds:
        send(*seed)
    while newest_first:
        node = heapq.heappop(newest_first)[1]
        gradients = pending.pop(node)
        for result, gradient in enumerate(gradients):
            if gradient is not None:
                gradients[result] = gradient = _run_hooks(node, result, gradient)
                if isinstance(node, Leaf) if wanted is None else (node, result) in wanted:
                    yield (node, result), gradient
        needed = [edge is not None and (useful is None or edge[0] in useful) for edge in node.edges]
        if any(needed):
            for edge, is_needed, answer in zip(node.edges, needed, node.apply(gradients, needed)):
                if edge and is_needed and answer is not None:
                    send(edge, answer)
            if not (create_graph if retain_graph is None else retain_graph):
                node.release()


def _nodes_leading_to(targets: set[Edge], seeds: list[tuple[Edge, Tensor]]) -> set[Node]:
    useful = {node for node, _ in targets}
    oldest = min(node.tick for node in useful)
    reached, stack = set[Node](), [edge[0] for edge, _ in seeds]
    while stack:
        node = stack.pop()
        if node not in reached and node.tick > oldest:
            reached.add(node)
            stack.extend(edge[0] for edge in node.edges if edge)
    for node in sorted(reached, key=lambda node: node.tick):
        if any(edge and edge[0] in useful for edge in node.edges):
            useful.add(node)
    return useful


def _conform(gradient: Tensor, spec: Spec) -> Tensor:
    """Undo the broadcasting and promotion that the forward operation did."""
    if gradient._spec.shape != spec.shape:
        gradient = gradient.sum_to_size(spec.shape)
    if gradient.dtype is not spec.dtype or gradient.device is not spec.device:
        gradient = gradient.to(spec.device, spec.dtype)
    return gradient


def _hooks(node: Node, result: int) -> ResultHooks | None:
    if isinstance(node, Leaf):
        return history_of(node.variable).hooks
    return node.result_hooks.get(result) if node.result_hooks else None


def _is_retained(node: Node, result: int) -> bool:
    hooks = _hooks(node, result)
    return hooks is not None and hooks.retainer is not None


def _run_hooks(node: Node, result: int, gradient: Tensor) -> Tensor:
    hooks = _hooks(node, result)
    if hooks is None:
        return gradient
    for hook in list(hooks.transforms.values()):
        replacement = hook(gradient)
        if replacement is not None:
            if (replacement.shape, replacement.dtype) != (gradient.shape, gradient.dtype):
                raise RuntimeError("a hook has changed the size or the type of a gradient")
            gradient = replacement
    if hooks.retainer is not None and (tensor := hooks.retainer()) is not None:
        _accumulate(tensor, gradient)
    return gradient


def _accumulate(variable: Tensor, gradient: Tensor) -> None:
    history = history_of(variable)
    if history.grad is None:
        # Others may hold the gradient too, and `.grad` is laid out like its tensor.
        history.grad = gradient._clone_like(variable)
    elif gradient.requires_grad or history.grad.requires_grad:
        history.grad = history.grad + gradient
    else:
        history.grad.add_(gradient)
    for hook in list((history.after_accumulation or {}).values()):
        hook(variable)


def _seeds(outputs: Tensors, gradients: OptionalTensors) -> list[tuple[Edge, Tensor]]:
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    if gradients is None:
        gradients = [None] * len(outputs)
    gradients = [gradients] if isinstance(gradients, Tensor) else list(gradients)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(gradients)} gradients")
    seeds = []
    for position, (output, gradient) in enumerate(zip(outputs, gradients)):
        edge = gradient_edge(output)
        if edge is None:
            raise RuntimeError(
                f"element {position} of tensors does not require grad and does not have a grad_fn"
            )
        if gradient is None:
            if output.numel() != 1 or output.dtype.is_complex:
                raise RuntimeError("grad can be implicitly created only for real scalar outputs")
            gradient = output.new_ones(output.shape)
        elif gradient.shape != output.shape:
            raise RuntimeError(
                f"Mismatch in shape: grad_output[{position}] has shape {list(gradient.shape)} "
                f"and output[{position}] has shape {list(output.shape)}"
            )
        seeds.append((edge, gradient))
    return seeds


def _nonempty(inputs: Tensors) -> list[Tensor]:
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not tensors:
        raise RuntimeError("`inputs` cannot be empty")
    return tensors


def _target(variable: Tensor) -> Edge:
    edge = gradient_edge(variable)
    if edge is None:
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return edge
