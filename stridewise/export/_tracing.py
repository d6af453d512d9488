"""One call of the model at particular sizes, on tensors without values, as a stored graph."""

from __future__ import annotations

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from stridewise.capture.compile.fourier import FOURIER_LINES, lines_by_products
from stridewise.capture.compile.small_matrices import UNROLLED
from stridewise.capture.compile.translate import Translator, order_of
from stridewise.capture.replay.reals import in_reals
from stridewise.capture.replay.steps import Step, Use, Version, steps_behind
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.dtypes import cast_number
from stridewise.eager.core.layout import Shape, Strides
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.state import local, recording
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, own
from stridewise.export import _sharing, _trees
from stridewise.export._contents import Case, Check, Operation
from stridewise.export._errors import ExportError
from stridewise.export._graphs import operation_of
from stridewise.export._recording import StrictRecorder
from stridewise.export._signature import Signature, refuse_unstorable
from stridewise.export._sizes import Point, Region
from stridewise.export._state import ModelState, Weights
from stridewise.export._watching import SizeWatch, unwrap
from stridewise.ir.graph import Graph, Node
from stridewise.ir.symbolic import evaluate


class Trace(NamedTuple):
    point: Point
    case: Case  # All its sizes are numbers.
    result: _trees.Tree
    reads: list[int]  # The sizes that the model's own code asked for, in order.


class _LeavesSharedMemory(ExportError):
    """An attribute is assigned to, and so stops sharing memory that nothing has written to."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class Subject:
    """The model that is being exported."""

    def __init__(self, model: Callable[..., Any], signature: Signature) -> None:
        self.model, self.signature = model, signature
        self.state = ModelState(model)
        self.weights = Weights(self.state)
        self._has_traces = False

    def trace(self, point: Point, watch: SizeWatch) -> Trace:
        while True:
            try:
                trace = self._trace(point, watch)
            except _LeavesSharedMemory as error:
                # It may as well never have shared, unless earlier traces rely on that.
                if self._has_traces or not self.state.separate(error.name):
                    raise ExportError(str(error)) from None
                self.weights = Weights(self.state)
                watch.reads.clear()
            else:
                self._has_traces = True
                return trace

    def _trace(self, point: Point, watch: SizeWatch) -> Trace:
        recorder = StrictRecorder()
        try:
            self.state.prepare()
            with no_grad(), recording(local.state, recorder):
                result, outputs = self._call(recorder, point, watch)
        finally:
            self.state.restore()
            recorder.is_finished = True
            for storage in recorder.inputs:
                if storage.recorder is recorder and storage.memory is not None:
                    storage.mark_computed()  # The write never happens.
            if recorder.refusal is not None:
                raise recorder.refusal
        translation = _Translation(recorder, self.weights, outputs)
        recorder.inputs.clear()
        _refuse_side_effects(recorder, translation.written_outside)
        region = {symbol: range(value, value + 1) for symbol, value in point.items()}
        return Trace(point, translation.case(region), result, watch.reads)

    def _call(
        self, recorder: StrictRecorder, point: Point, watch: SizeWatch
    ) -> tuple[_trees.Tree, list[Use]]:
        stand_ins = []
        for _, shape, dtype in self.signature.inputs:
            stand_ins.append(own(None, make_spec([evaluate(n, point) for n in shape], dtype)))
            recorder.add_argument(stand_ins[-1])
        args, kwargs = self.signature.rebuild(stand_ins)
        before = _identity([args, kwargs])
        with watch if point else contextlib.nullcontext():
            returned = self.model(*args, **kwargs)
        if _identity([args, kwargs]) != before:
            raise ExportError("the model changes a container or a shape among its arguments")
        tensors: list[tuple[str, Tensor]] = []
        result = _trees.describe(unwrap(returned), "the result", tensors)
        for name, tensor in tensors:
            refuse_unstorable(name, tensor)
        outputs = [recorder.use_of(tensor) for _, tensor in tensors]
        self._write_assignments(recorder)
        return result, outputs

    def _write_assignments(self, recorder: StrictRecorder) -> None:
        """`self.total = self.total + x` carries state to the next call, just as `+=` does."""
        writes, now = [], self.state.tensors_now()
        for name, new in now.items():
            if name not in self.state.tensors:
                if recorder.depends_on_arguments(new):
                    message = f"the model keeps a tensor in {name}, and the program will not"
                    warnings.warn(f"{message}: each call is like the first", stacklevel=2)
                continue
            old = self.state.originals[name]
            if (new._storage, new._spec, new._offset) == (old._storage, old._spec, old._offset):
                continue
            if old._storage in recorder.inputs or self.state.kinds[name] != "constant":
                if (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise ExportError(f"the model changes the shape or the dtype of {name}")
                self._refuse_changed_sharing(name, now, recorder)
                writes.append((old, new.clone()))
        for old, new in writes:
            old.copy_(new)

    def _refuse_changed_sharing(
        self, name: str, now: dict[str, Tensor], recorder: StrictRecorder
    ) -> None:
        """An assignment becomes a write, which neither ends nor starts the sharing of memory."""
        before = self.state.originals
        for other in sorted(before.keys() & now.keys() - {name}):
            if before[name].is_set_to(before[other]) and now[name].is_set_to(now[other]):
                continue
            is_written = any(before[each]._storage.recorder is recorder for each in (name, other))
            if _sharing.may_overlap(before[name], before[other]):
                message = (
                    f"the model assigns to {name}, which shares memory with {other}; "
                    "write to it in place, or give it memory of its own with clone()"
                )
                raise ExportError(message) if is_written else _LeavesSharedMemory(message, name)
            if is_written and _sharing.may_overlap(now[name], now[other]):
                raise ExportError(
                    f"the model makes {name} share memory with {other}, and writes to one of them; "
                    "assign a clone()"
                )


def _identity(arguments: Any) -> object:
    tensors: list[tuple[str, Tensor]] = []
    tree = _trees.describe(arguments, "an argument", tensors)
    return repr(tree), [(id(tensor._storage), tensor._spec) for _, tensor in tensors]


def _refuse_side_effects(recorder: StrictRecorder, written: list[weakref.ref[Storage]]) -> None:
    """A tensor that the call made or changed, and that outlives it, is an effect that is lost."""
    if any(each() is not None for each in (*recorder.made, *written)):
        gc.collect()
    for reference in recorder.made:
        if (storage := reference()) is not None:
            raise ExportError(
                f"the tensor from {storage.version.step.source} is kept outside the model, "
                "which a program cannot do; return it"
            )
    if any(each() is not None for each in written):
        raise ExportError(
            "the model writes to a tensor that is neither an argument nor its own attribute; "
            "pass it in, or register it as a buffer"
        )


class _UnsharedGraph(Graph):
    """Sizes that happen to be equal must not change a graph's structure, so no node is shared."""

    def add(self, *arguments: Any, **attrs: Any) -> Node:
        attrs["unique"] = True
        return super().add(*arguments, **attrs)


class _PlainTranslator(Translator):
    """For the same reason, a view that happens to show all of its source is still a view."""

    written_out = {**UNROLLED, FOURIER_LINES.name: lines_by_products}  # noqa: RUF012

    def _strided(self, source: Node, shape: Shape, strides: Strides, offset: int = 0) -> Node:
        view = super()._strided(source, shape, strides, offset)
        if view is not source or not source.shape or not source.numel:
            return view
        return self.graph.like(source, "as_strided", [source], strides=source.strides, offset=0)


class _Translation:
    """As capture translates a trace, except that each tensor from outside enters whole."""

    def __init__(self, recorder: StrictRecorder, weights: Weights, outputs: list[Use]) -> None:
        self.graph, self.weights = _UnsharedGraph(), weights
        self.translator = translator = _PlainTranslator(self.graph, recorder.numbers)
        self.entrances: dict[Node, tuple[str, dict[str, Any]]] = {}
        self.written_outside: list[weakref.ref[Storage]] = []
        wanted = outputs + [use for check in recorder.checks for use in check[:2]]
        written = [each for each in recorder.inputs.values() if each.version.step.primitive]
        versions = [use.version for use in wanted if use.version] + [x.version for x in written]
        steps = steps_behind(versions)
        for number, (spec, version) in enumerate(recorder.arguments):
            node = self.graph.input(spec.shape, spec.dtype)
            self.entrances[node] = "input", {"number": number}
            if version is not None:
                self.translator.enter(version.step, node, 0)
        uses = wanted + [each for step in steps for each in step.operands if isinstance(each, Use)]
        self._enter_weights(recorder, uses)
        for step in steps:
            self.graph.source = step.source
            translator.add(step)
        self.outputs = [translator.read(use) for use in outputs]
        self.checks = [
            (translator.read(x.failed), translator.read(x.culprit), x) for x in recorder.checks
        ]
        self.writes = []
        for each in written:
            assert each.version.origin is not None
            if each.storage.memory is None or weights.is_of_model(each.storage):
                first = each.version.origin.results[0]
                self.writes.append((translator.values[first], translator.values[each.version]))
            else:  # This is fine if it was made in the call, as by `torch.tensor`.
                self.written_outside.append(weakref.ref(each.storage))

    def _enter_weights(self, recorder: StrictRecorder, uses: list[Use]) -> None:
        extents: dict[Step | None, tuple[int, int]] = {}
        for version, spec, offset in map(in_reals, uses):
            if isinstance(version, Version) and spec.numel:
                start, end = extents.get(version.origin, (offset, offset))
                extents[version.origin] = min(start, offset), max(end, offset + spec.span)
        for storage, given in recorder.inputs.items():
            step, seen = given.version.origin, given.version.spec
            if step is None or step not in extents or step in self.translator.starts:
                continue
            self.graph.source = step.source
            if storage.nbytes() == seen.dtype.itemsize and not self.weights.is_of_model(storage):
                # As a number, `torch.tensor(x.shape[0])` can follow the size.
                value = storage.bytes().view(seen.dtype.numpy).item()
                self.translator.enter(step, self.graph.constant(value, (), seen.dtype), 0)
                continue
            start, end = (given.offset + each for each in extents[step])
            name, first = self.weights.covering(storage, seen, start, end)
            spec = self.weights.found[name].tensor._spec
            node = self.graph.input(spec.shape, spec.dtype, order_of(spec))
            self.entrances[node] = "weight", {"name": name}
            self.translator.enter(step, node, first - given.offset)

    def case(self, region: Region) -> Case:
        operations: list[Operation] = []
        places: dict[Node, int] = {}
        for node in self.graph.nodes:
            if any(each.attrs.get("position") for each in node.inputs):
                raise ExportError(f"{node.source} differentiates attention, which is not exported")
            if node.is_call or node.attrs.get("position"):
                continue  # The other results of attention serve only its gradients.
            if node in self.entrances:
                op, attrs = self.entrances[node]
                operation = Operation(op, (), node.shape, node.dtype, node.order, attrs, None)
            else:
                operation = operation_of(node, places)
            if node.number is not None:
                value = local.state.quietly(cast_number, node.number, node.dtype).item()
                operation = operation._replace(attrs={"value": value})
            places[node] = len(operations)
            operations.append(operation)
        return Case(
            region,
            operations,
            [places[node] for node in self.outputs],
            [(places[target], places[value]) for target, value in self.writes],
            [Check(places[a], places[b], x.error, x.message) for a, b, x in self.checks],
        )
