"""From recorded steps to a graph.

What eager kernels do on the quiet becomes explicit here: broadcasting, type promotion, and
computing half types in float32.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.fourier import is_generated_transform
from stridewise.capture.compile.pairs.splitting import SPLIT, Splitter
from stridewise.capture.compile.small_matrices import UNROLLED, is_small_algebra
from stridewise.capture.compile.strided import interleaved, strided, written
from stridewise.capture.replay.reals import has_complex, in_reals, real_spec
from stridewise.capture.replay.rematerialization import RECALL
from stridewise.capture.replay.steps import Step, Use, Version, steps_behind
from stridewise.capture.replay.tracer import Tracer
from stridewise.eager.capturing.symbols import computed
from stridewise.eager.core import autocast, dtypes, layout
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.dtypes import DType, cast_number, computed_in
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.layout import Shape, Strides
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, is_complex, make_spec
from stridewise.eager.core.state import local, recording
from stridewise.eager.core.tensor import own
from stridewise.eager.core.writes import WRITE
from stridewise.ir import index_maps
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.index_maps import Order
from stridewise.ir.ops import OPERATIONS, SCANS, Kind, Operation
from stridewise.ir.symbolic import hint

NUMBER_DTYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}

# Translates steps, of whose results at least the given ones are wanted.
AddSteps = Callable[["Translator", Sequence[Step], Collection[Version]], None]


class Window(NamedTuple):
    """The part of an input's storage that a trace touches."""

    number: int  # Which input.
    spec: Spec
    start: int  # From where the storage was first seen.
    is_first_seen: bool  # It is just the tensor that was first seen.


class Translation(NamedTuple):
    """A graph whose inputs are the windows, and then the numbers at `variables`."""

    graph: Graph
    windows: list[Window]
    variables: list[int]
    constants: list[int]  # The positions of the numbers that the graph has built in.


def is_fusible(primitive: Primitive) -> bool:
    return bool(primitive.lowers_to or primitive.decomposition) or primitive is RECALL


def is_called(step: Step) -> bool:
    """Whether a step becomes a `call`, and not simpler nodes."""
    assert step.primitive is not None
    if has_complex(step) and step.primitive is not RECALL:
        return step.primitive.name not in SPLIT
    return not (is_fusible(step.primitive) or is_small_algebra(step))


def add_each(translator: Translator, steps: Sequence[Step], wanted: Collection[Version]) -> None:
    for step in steps:
        translator.graph.source = step.source
        translator.add(step)


def translate(
    outputs: Sequence[Version],
    writes: Sequence[Version],
    numbers: Sequence[Any],
    varying: Collection[int],
    add: AddSteps = add_each,
) -> Translation:
    steps, graph = steps_behind([*outputs, *writes]), Graph()
    translator = Translator(graph, numbers)
    windows = _windows(steps)
    for step, (_, spec, start, _) in windows.items():
        graph.source = step.source
        translator.enter(step, graph.input(spec.shape, spec.dtype, order_of(spec)), start)
    used = [step.numbers_before + at for step in steps for at in range(step.count_numbers())]
    for at in filter(varying.__contains__, used):
        translator.variables[at] = graph.input((), NUMBER_DTYPES[numbers[at].__class__])
    add(translator, [step for step in steps if not step.is_input], {*outputs, *writes})
    graph.nodes = list(dict.fromkeys(graph.inputs + graph.nodes))  # A loop may have added inputs.
    graph.outputs = [(translator.values[x], order_of(real_spec(x.spec))) for x in outputs]
    for version in writes:
        assert version.origin is not None
        graph.writes[translator.values[version.origin.results[0]]] = translator.values[version]
    constants = [at for at in used if at not in translator.variables]
    return Translation(graph, list(windows.values()), list(translator.variables), constants)


def order_of(spec: Spec) -> Order:
    return index_maps.order_of(spec.shape, spec.strides)


def _windows(steps: Sequence[Step]) -> dict[Step, Window]:
    uses: dict[Step, list[Use]] = {step: [] for step in steps if step.is_input}
    for use in (each for step in steps for each in step.operands if isinstance(each, Use)):
        if use.version and use.version.origin:
            uses[use.version.origin].append(in_reals(use))
    windows = {}
    for step, seen in uses.items():
        start = min(use.offset for use in seen)
        length = max(use.offset + use.spec.span for use in seen) - start
        whole = (use.spec for use in seen if use.spec.is_dense and use.spec.span == length)
        spec = next(whole, None) or seen[0].spec.new((length,))
        is_first_seen = spec is step.results[0].spec and not start
        windows[step] = Window(step.inputs_before, spec, start, is_first_seen)
    return windows


class Translator:
    """Adds steps to a graph. The last methods are named after what a primitive `lowers_to`."""

    written_out: Mapping[str, Callable[..., Any]] = {}  # Tensor code in the place of some calls.

    def __init__(self, graph: Graph, numbers: Sequence[Any], device: Device = CPU) -> None:
        self.graph, self.numbers = graph, numbers
        self.device = device  # Of the latest step that names another than the CPU.
        self.values: dict[Version, Node] = {}
        self.starts: dict[Step | None, int] = {None: 0}
        self.variables: dict[int, Node] = {}
        self.depth = 0  # How many rolled loops its graph is inside.

    def enter(self, step: Step, node: Node, start: int) -> None:
        """Let a node stand for an input's storage, from an element on."""
        self.values[step.results[0]], self.starts[step] = node, start

    def add(self, step: Step) -> None:
        primitive = step.primitive
        if primitive is None:
            return
        specs = [real_spec(version.spec) for version in step.results]
        operands = self._operands(step)
        self.device = self.device if step.device in (None, CPU) else step.device
        if primitive is WRITE:
            self.values[step.results[0]] = self._write(step, operands)
            return
        if not any(spec.numel for spec in specs):
            results = [self._filled(None, spec) for spec in specs]
        elif primitive is RECALL:
            results = self._recall(step.attrs["method"].graph, operands)
        elif is_generated_transform(step):
            results = [Splitter(self.graph, self.traced, step, operands).result()]
        elif is_called(step) or (primitive.lowers_to in SCANS and self.device is not CPU):
            results = self._call(step, primitive, operands)
        elif has_complex(step):
            results = [Splitter(self.graph, self.traced, step, operands).result()]
        elif is_small_algebra(step):
            unrolled = functools.partial(UNROLLED[primitive.name], **step.attrs)
            results = self.traced(unrolled, operands)
        elif isinstance(primitive, Elementwise):
            results = [self._elementwise(step, primitive, operands)]
        elif primitive.lowers_to is None:
            results = self._decomposed(primitive, operands, step.attrs)
        elif primitive.lowers_to in SCANS:
            results = [self._scan(primitive.lowers_to, specs[0], operands, step.attrs["dim"])]
        elif (operation := OPERATIONS[primitive.lowers_to]).kind is Kind.SEGMENTED:
            results = [self._segmented(operation.name, specs[0], operands, step.attrs)]
        elif operation.combiner:
            results = [self._reduction(operation, operands[0], specs[0], step.attrs["dims"])]
        else:
            results = [getattr(self, f"_{operation.name}")(specs[0], *operands, **step.attrs)]
        for version, node, spec in zip(step.results, results, specs, strict=True):
            self.values[version] = self._as(node, spec)

    def _operands(self, step: Step) -> list[Node]:
        positions = itertools.count(step.numbers_before)
        return [self._operand(each, positions) for each in step.operands]

    def _operand(self, operand: Use | type, positions: Iterator[int]) -> Node:
        if isinstance(operand, Use):
            return self.read(operand)
        if operand is complex:
            return interleaved(self.graph, [self._number(next(positions)) for _ in range(2)], ())
        return self._number(next(positions))

    def _number(self, position: int) -> Node:
        value = self.numbers[position]
        # Not shared yet: a size that happens to equal another number must not make a new structure.
        return self.variables.get(position) or self.graph.add(
            "constant", (), (), NUMBER_DTYPES[value.__class__], unique=True, value=value
        )

    def read(self, use: Use) -> Node:
        use = in_reals(use)
        if use.version is None or not use.spec.numel:
            return self._filled(None, use.spec)
        offset = use.offset - self.starts[use.version.origin]
        return self._strided(self.values[use.version], use.spec.shape, use.spec.strides, offset)

    def _strided(self, source: Node, shape: Shape, strides: Strides, offset: int = 0) -> Node:
        return strided(self.graph, source, shape, strides, offset)

    def _broadcast(self, node: Node, shape: Shape) -> Node:
        spec = spec_of(node)
        return self._strided(node, shape, layout.broadcast_strides(spec.shape, spec.strides, shape))

    def _converted(self, node: Node, *chain: DType) -> Node:
        for dtype in chain:
            node = self.graph.convert(node, dtype)
        return node

    def _as(self, node: Node, spec: Spec) -> Node:
        """The value with a spec's dtype and layout, which the strides of later views rely on."""
        assert node.shape == spec.shape, (
            f"a result has shape {node.shape}, but its rule says {spec}"
        )
        fits = node.dtype is spec.dtype and node.order == order_of(spec)
        return node if fits and not node.operation.is_borrowed else self._convert(spec, node)

    def _filled(self, value: Any, spec: Spec) -> Node:
        return self.graph.constant(value, spec.shape, spec.dtype, order_of(spec))

    def _elementwise(self, step: Step, primitive: Elementwise, operands: list[Node]) -> Node:
        spec, promoted = step.results[0].spec, step.promoted
        assert promoted is not None
        for at in range(primitive.conditions, len(operands)):
            is_tensor = isinstance(step.operands[at], Use)
            first = promoted if is_tensor else primitive.number_dtype(promoted)
            operands[at] = self._converted(operands[at], first, computed_in(promoted))
        operands = [self._broadcast(operand, spec.shape) for operand in operands]
        if primitive.lowers_to:
            return self.graph.elementwise(primitive.lowers_to, *operands, order=order_of(spec))
        return self._decomposed(primitive, operands, step.attrs)[0]

    def _reduction(self, op: Operation, source: Node, spec: Spec, dims: tuple[int, ...]) -> Node:
        if not source.numel:
            return self._filled(op.identity(spec.dtype), spec)
        reduced = self.graph.reduce(op.name, self._converted(source, computed_in(spec.dtype)), dims)
        return self._strided(reduced, spec.shape, spec.strides)

    def _scan(self, op: str, spec: Spec, operands: list[Node], dim: int) -> Node:
        if spec.shape[dim] == 1:
            return self._convert(spec, operands[-1])
        operands = [self._converted(each, computed_in(spec.dtype)) for each in operands]
        return self.graph.add(op, operands, spec.shape, operands[0].dtype, order_of(spec), dim=dim)

    def _decomposed(
        self, primitive: Primitive, operands: list[Node], attrs: dict[str, Any]
    ) -> list[Node]:
        assert primitive.decomposition is not None
        return self.traced(functools.partial(primitive.decomposition, **attrs), operands)

    def traced(self, function: Callable[..., Any], operands: Sequence[Node]) -> list[Node]:
        """Run tensor code on stand-ins for some nodes, and add its steps."""
        tracer = Tracer(Step())
        stand_ins = [own(None, spec_of(operand)) for operand in operands]
        uses = [Use(*tracer.use_input(stand_in)) for stand_in in stand_ins]
        with recording(local.state, tracer), autocast.setting(None):
            returned = function(*stand_ins)
        results = [
            Use(x._storage.version, x._spec, x._offset)
            if x._storage.version
            else Use(*tracer.use_input(x))
            for x in (returned if isinstance(returned, tuple) else (returned,))
        ]
        inner = Translator(self.graph, tracer.numbers, self.device)
        inner.written_out = self.written_out
        for use, operand in zip(uses, operands):
            if use.version is not None:
                inner.values[use.version], inner.starts[use.version.origin] = operand, 0
        for step in steps_behind(use.version for use in results if use.version):
            inner.add(step)
        return [inner.read(use) for use in results]

    def _call(self, step: Step, primitive: Primitive, operands: list[Node]) -> list[Node]:
        if function := self.written_out.get(primitive.name):
            return self.traced(functools.partial(function, **step.attrs), operands)
        specs = [version.spec for version in step.results]
        kernel = EagerKernel(primitive, tuple(step.specs), step.attrs, tuple(specs), step.several)
        call = self.graph.add("call", operands, (), specs[0].dtype, kernel=kernel)
        return [
            self.graph.add(
                "result", [call], spec.shape, spec.dtype, order_of(spec), position=position
            )
            for position, spec in enumerate(map(real_spec, specs))
        ]

    def _recall(self, recipe: Graph, kept: list[Node]) -> list[Node]:
        copies = dict(zip(recipe.inputs, kept))
        self.graph.include(recipe.nodes, copies)
        return [copies[node] for node, _ in recipe.outputs]

    def _write(self, step: Step, operands: list[Node]) -> Node:
        target = step.operands[0]
        assert isinstance(target, Use) and target.version is not None
        _, spec, offset = in_reals(target)
        memory, offset = self.values[target.version], offset - self.starts[target.version.origin]
        if any(map(is_complex, step.specs)):
            splitter = Splitter(self.graph, self.traced, step, operands)
            return splitter.write(memory, target.spec, spec.strides, offset)
        value = self._broadcast(self._converted(operands[1], spec.dtype), spec.shape)
        return written(self.graph, memory, value, spec.strides, offset)

    def _convert(self, spec: Spec, source: Node, like: Spec | None = None) -> Node:
        return self.graph.add("convert", [source], spec.shape, spec.dtype, order_of(spec))

    def _constant(self, spec: Spec, value: Node | None = None, *, like: Spec) -> Node:
        if value is None:
            return self._filled(None, spec)
        if value.number is not None:
            return self._filled(computed(_rounded, value.number, spec.dtype), spec)
        return self._broadcast(self._converted(value, spec.dtype), spec.shape)

    def _iota(self, spec: Spec, like: Spec) -> Node:
        return self.graph.iota(spec.shape)

    def _philox(self, spec: Spec, seed: Node, start: Node, like: Spec) -> Node:
        graph, shape = self.graph, spec.shape
        positions = graph.elementwise("add", graph.iota(shape), self._broadcast(start, shape))
        seeds = self._broadcast(seed, shape)
        return graph.elementwise("philox", seeds, positions, order=positions.order)

    def _update(self, spec: Spec, *parts: Node, dim: int) -> Node:
        """A concatenation writes each part in its place."""
        whole, start = self._filled(None, spec), 0
        for part in parts:
            if part.numel:
                whole = written(self.graph, whole, part, spec.strides, start * spec.strides[dim])
                start += hint(part.shape[dim])
        return whole

    def _as_strided(self, spec: Spec, source: Node, dims: tuple[int, ...]) -> Node:
        """A flip. Unlike a tensor, a node can have negative strides."""
        strides = spec_of(source).strides
        last = sum((spec.shape[dim] - 1) * strides[dim] for dim in dims)
        flipped = tuple([-step if dim in dims else step for dim, step in enumerate(strides)])
        return self._strided(source, spec.shape, flipped, last)

    def _unpack(self, spec: Spec, words: Node, scales: Node, rows: int, per_word: int) -> Node:
        group = int(spec.shape[1] // hint(scales.shape[1]))
        attrs: dict[str, Any] = {"per_word": per_word, "group": group, "tile": 0}
        return self.graph.add("unpack", [words, scales], spec.shape, spec.dtype, **attrs)

    def _dequantize(self, spec: Spec, *operands: Node, **attrs: Any) -> Node:
        return self.graph.add("dequantize", operands, spec.shape, spec.dtype, **attrs)

    def _take(self, spec: Spec, source: Node, index: Node, *grouping: Node, form: object) -> Node:
        operands = source, self._converted(index, dtypes.int64)
        return self.graph.add("take", operands, spec.shape, spec.dtype, order_of(spec))

    def _segmented(self, op: str, spec: Spec, operands: list[Node], attrs: dict[str, Any]) -> Node:
        factors = operands[: OPERATIONS[op].indices_from]
        if not all(each.numel for each in factors):
            return self._filled(OPERATIONS[OPERATIONS[op].of_segments].identity(spec.dtype), spec)
        inputs = *factors, *[self._converted(x, dtypes.int64) for x in operands[len(factors) :]]
        own = {name: attrs[name] for name in OPERATIONS[op].attrs}
        return self.graph.add(op, inputs, spec.shape, spec.dtype, order_of(spec), **own)

    def _gather(self, spec: Spec, *operands: Node, bounds: object) -> Node:
        return self.graph.add("gather", operands, spec.shape, spec.dtype, order_of(spec))

    def _scatter(
        self,
        spec: Spec,
        target: Node,
        *operands: Node,
        bounds: object,
        accumulate: bool = True,
        reduce: str = "",
    ) -> Node:
        if not operands[0].numel:
            return self._convert(spec, target)
        op = f"scatter_{reduce}" if reduce else "scatter"
        return self.graph.scatter(target, operands, order_of(spec), accumulate, op)


def _rounded(number: Any, dtype: DType) -> Any:
    return local.state.quietly(cast_number, number, dtype).item()


def spec_of(node: Node) -> Spec:
    shape = tuple(map(hint, node.shape))
    # A size of 1 has no place in the order, so it goes outermost.
    ones = [dim for dim in range(len(shape)) if dim not in node.order]
    return make_spec(
        shape, node.dtype, strides=layout.dense_strides(shape, [*node.order[::-1], *ones])
    )
