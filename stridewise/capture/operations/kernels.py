"""From an operation to its launch."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

from stridewise.capture.compile.translate import Translation, translate
from stridewise.capture.events import CompilerWarning
from stridewise.capture.operations.buckets import Bucket
from stridewise.capture.operations.tracing import OperationTracer, in_no_mode
from stridewise.capture.replay.steps import Version
from stridewise.capture.replay.tracer import RunsEagerly
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Code
from stridewise.codegen.cpu.running.launch import Launch
from stridewise.codegen.cpu.stored import code_for
from stridewise.eager.capturing.source import user_line
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.generator import default_generator
from stridewise.eager.runtime.memory import Array
from stridewise.ir.graph import Graph

MOST_BUCKETS = 1024
INT64 = range(-(2**63), 2**63)

_codes = cachetools.LRUCache[object, Code | None](MOST_BUCKETS)  # By bucket.


class Result(NamedTuple):
    """A tensor in the memory of one of a launch's outputs."""

    output: int
    spec: Spec
    offset: int
    is_view: bool


class Results:
    """How to build what a function returned: new tensors, its own operands, and None."""

    def __init__(self, returned: Any, tracer: OperationTracer) -> None:
        is_sequence = isinstance(returned, (tuple, list))
        leaves = returned if is_sequence else [returned]
        kind = type(returned)
        self._join = getattr(kind, "_make", kind) if is_sequence else operator.itemgetter(0)
        self.versions: list[Version] = []
        self._leaves = [self._described(leaf, tracer) for leaf in leaves]
        self._specs = [version.spec for version in self.versions]
        is_tensor = isinstance(returned, Tensor) and self.versions
        self._is_plain = is_tensor and self._leaves == [Result(0, self._specs[0], 0, False)]

    def __call__(self, arrays: Sequence[Array], operands: Sequence[Any]) -> Any:
        if self._is_plain:
            return _adopted(arrays[0], self._specs[0])
        wholes = list(map(_adopted, arrays, self._specs))
        leaves = [
            operands[each] if isinstance(each, int) else each and _part_of(wholes, each)
            for each in self._leaves
        ]
        return self._join(leaves)

    def _described(self, leaf: Any, tracer: OperationTracer) -> Result | int | None:
        if leaf is None:
            return None
        if not isinstance(leaf, Tensor):
            raise RunsEagerly("it returns more than tensors")
        if (at := tracer.positions.get(leaf._storage)) is not None and leaf is tracer.stand_ins[at]:
            return at
        if (version := leaf._storage.version) is None or not version.spec.numel:
            raise RunsEagerly("it returns a view of an operand, or an empty tensor")
        if version not in self.versions:
            self.versions.append(version)
        output = self.versions.index(version)
        return Result(output, leaf._spec, leaf._offset, leaf._base is not None)


def _adopted(array: Array, spec: Spec) -> Tensor:
    """An output's bytes lie as the spec says, but its array may have another shape or dtype."""
    tensor = own(array, spec)
    is_alike = array.shape == spec.shape and array.strides == spec.byte_strides
    if not is_alike or array.dtype is not spec.dtype.numpy:
        tensor._array = None
    return tensor


def _part_of(wholes: list[Tensor], result: Result) -> Tensor:
    whole = wholes[result.output]
    if result.spec is whole._spec and not result.is_view:
        return whole
    part = whole._alias(result.spec, result.offset)
    part._base = whole if result.is_view else None
    return part


class OperationKernel:
    """See `eager.generated.table.Kernel`."""

    def __init__(
        self, launch: Launch, tracer: OperationTracer, translation: Translation, results: Results
    ) -> None:
        self._launch, self.returned = launch, results
        self._checks, self._draws = tracer.checks, tracer.draws
        inputs = [tracer.positions[storage] for storage in tracer.inputs]
        # The driver takes only an array's address, which is where its window starts.
        self._tensors = [inputs[window.number] for window in translation.windows]
        self._numbers = [tracer.sources[at][0] for at in translation.variables]
        self._integers = [at for at in self._numbers if at < len(tracer.stand_ins)]
        written = [tracer.positions[each] for each in tracer.inputs if each.recorder]
        self.writes = {at: tracer.stand_ins[at]._version for at in written}
        self._apart = [(a, b) for a in written for b in tracer.positions.values() if a != b]
        results.versions.clear()  # They are parts of the trace.

    def suits(self, values: Sequence[Any]) -> bool:
        for at in self._integers:
            if type(values[at]) is int and values[at] not in INT64:
                return False
        for written, other in self._apart:
            if np.may_share_memory(values[written], values[other]):
                return False
        for check, at in self._checks:
            try:
                check(values[at])
            except (IndexError, RuntimeError, ValueError):
                return False  # The function itself raises this, if it comes to that element.
        return True

    def __call__(self, values: Sequence[Any]) -> list[Array]:
        inputs = [*map(values.__getitem__, self._tensors)]
        for at, count in self._draws:
            values = [*values, *(default_generator if at is None else values[at])._reserve(count)]
        for at in self._numbers:
            inputs.append(np.array(values[at]))
        return self._launch(inputs)


def generate(
    function: Callable[..., Any], specs: Sequence[OperandSpec], is_primitive: bool
) -> OperationKernel | None:
    """None if it has to run as it is. A composite does so, too, if there is nothing to fuse."""
    with jit.LOCK, in_no_mode():
        tracer = OperationTracer(specs, trusts_values=is_primitive)
        try:
            results = Results(tracer.trace(function), tracer)
            translation = _translated(tracer, results, least=1 if is_primitive else 2)
            launch = _launch_of(translation.graph, specs)
        except RunsEagerly:
            return None
        except Exception as error:
            message = (
                f"the compiler failed ({type(error).__name__}: {error}), so this operation is "
                "not generated; results are still right, but please report this"
            )
            warnings.warn_explicit(message, CompilerWarning, *user_line(), module="stridewise")
            return None
        return OperationKernel(launch, tracer, translation, results)


def _translated(tracer: OperationTracer, results: Results, least: int) -> Translation:
    written = {storage: each for storage, each in tracer.inputs.items() if storage.recorder}
    if tracer.operations < least or not (results.versions or written):
        raise RunsEagerly("there is nothing to fuse")
    # A kernel may store into the gaps what it read there, and another thread may own them.
    if not all(tracer.stand_ins[tracer.positions[each]]._spec.is_dense for each in written):
        raise RunsEagerly("its target has gaps")
    writes = [each.version for each in written.values()]
    translation = translate(results.versions, writes, tracer.numbers, tracer.sources)
    inputs = list(tracer.inputs.values())
    if any(inputs[window.number].offset + window.start for window in translation.windows):
        raise RunsEagerly("it skips the start of an operand")
    return translation


def _launch_of(graph: Graph, specs: Sequence[OperandSpec]) -> Launch:
    bucket = Bucket(graph, {size for x in specs if isinstance(x, Spec) for size in x.shape})
    if (key := bucket.key) not in _codes:
        _codes[key] = None  # A failure is not tried again.
        _codes[key] = _compiled(bucket.graph())
    if (code := _codes[key]) is None:
        raise RunsEagerly("it is not all generated code")
    return Launch(code, bucket.binding(), {}, one_by_one=False)


def _compiled(graph: Graph) -> Code | None:
    """None unless it is all generated code, and each result is new memory of its own."""
    code = code_for(graph)
    is_fresh = len({*code.placement.outputs}) == len(graph.outputs)
    return code if is_fresh and not code.called else None
