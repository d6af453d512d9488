"""Which loops are better rolled. Unrolled trips fuse with each other, and use frozen weights."""

from __future__ import annotations

from stridewise.codegen.cpu.kernels import has_code
from stridewise.ir.graph import Node
from stridewise.ir.ops import Kind
from stridewise.ir.repeats import Loop
from stridewise.ir.symbolic import hint
from stridewise.passes.graph.partition import nbytes
from stridewise.passes.graph.products import CONVOLUTIONS, is_generated
from stridewise.passes.graph.writes import MOST_FIELDS

LEAST_FUSED = 1024  # Elements. For fewer, a pass over memory costs nothing.
MOST_FUSED = 600  # Nodes. So many stay unrolled if they fuse,
FUSED_BODY = 96  # and beyond that, a body has about so many.
FIELD_BODY = 32  # Nodes.
LEAST_WITH_PRODUCTS = 12  # Trips, to pay for packing the factors on each call.
MOST_LAYERS = 128
MOST_PACKED = 1 << 24  # Bytes of invariant inputs.
MOST_CHANNELS = 4  # A convolution with more wants its image channels-last from one to the next.
FREE_COPY = 1 << 16  # Bytes.


def trips_per_body(loop: Loop) -> int:
    """How many of its trips one body should hold; 0 if it should stay unrolled."""
    body = loop.body
    calls = [node for node in body.nodes if node.is_call]
    if not all(is_generated(x) or has_code(x.attrs["kernel"]) for x in calls):
        return 0
    products = list(filter(is_generated, calls))
    if _copies_too_much(loop) or (products and not _shares_factors(loop, products)):
        return 0
    if not (loop.carried or calls) and loop.count <= MOST_FIELDS and len(body.nodes) <= FIELD_BODY:
        return 0  # They may be the fields of a record, which share one pass over memory.
    if not _trips_fuse(loop):
        return 1
    return 0 if len(body.nodes) * loop.count <= MOST_FUSED else FUSED_BODY // len(body.nodes) or 1


def _trips_fuse(loop: Loop) -> bool:
    """Whether each element goes through all the trips by itself."""
    carried, rest = loop.body.inputs[: len(loop.carried)], loop.body.nodes[len(loop.body.inputs) :]
    moving = {*carried}
    for node in rest:
        if node.operation.is_in_memory:
            return False
        if not moving.isdisjoint(node.inputs):
            if node.operation.kind is Kind.READ or hint(node.numel) != _numel_of_values(node):
                return False
            moving.add(node)
    return any(hint(node.numel) >= LEAST_FUSED for node in carried)


def _numel_of_values(node: Node) -> int:
    return hint(node.inputs[-1].numel)


def _copies_too_much(loop: Loop) -> bool:
    """What the body writes is copied on the way in and out, though it may touch only a little."""
    body = loop.body
    computed = sum(nbytes(x) for x in body.nodes if x.operation.kind is Kind.ELEMENTWISE)
    written = sum(nbytes(x.inputs[1]) for x in body.nodes if x.operation.kind is Kind.WRITE)
    return sum(map(nbytes, body.writes)) > 16 * loop.count * (computed + written) + FREE_COPY


def _shares_factors(loop: Loop, products: list[Node]) -> bool:
    """The steps of a recurrence do. The layers of a model do not, and are compiled as pieces."""
    first_fed, inputs = len(loop.carried), loop.body.inputs
    fed, invariant = inputs[first_fed : first_fed + loop.fed], inputs[first_fed + loop.fed :]
    shared = [x for product in products if (x := product.inputs[1].origin) in invariant]
    are_layers = any(each.shape for each in fed) and 3 * len(shared) < len(products)
    images = [each.inputs[0] for each in products if each.callee in CONVOLUTIONS]
    return (
        loop.count >= (MOST_LAYERS if are_layers else LEAST_WITH_PRODUCTS)
        and sum(map(nbytes, set(invariant))) <= MOST_PACKED
        and all(hint(image.shape[1]) <= MOST_CHANNELS for image in images)
    )
