"""Where a call's time goes, by the user's lines."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.compile.graphs import CompiledGraph
from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.compile.variants import eager_kernels
from stridewise.capture.events import Observer
from stridewise.capture.replay.recorder import Recorder
from stridewise.capture.replay.tracer import Input
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Executable
from stridewise.codegen.cpu.products.chains.finding import Chain
from stridewise.codegen.cpu.running.launch import Launch
from stridewise.eager.capturing.source import SourceLine, user_line
from stridewise.eager.capturing.trust import internal
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.primitive import Attrs, Primitive
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime import profiling
from stridewise.eager.runtime.memory import Array
from stridewise.ir.loops import Call, Kernel
from stridewise.ir.repeats import loop_in

WORTH_TIMING = 1 << 17  # Bytes in one operand. With fewer, a single call's times are mostly noise.

NOT_GENERATED = "it runs the same kernel as in eager mode, so compiling cannot speed it up"
PRODUCT = "eager mode multiplies with the same code, so compiling saves only the work around it"
FUSED = "it is generated code already; to gain more, give it less to compute or to read"


@dataclasses.dataclass(frozen=True)
class Cost:
    """The time of one kind of work for the same lines, over one call."""

    what: str
    lines: tuple[SourceLine, ...]
    seconds: float
    remedy: str

    def described(self, total: float) -> str:
        """With its share of so many seconds."""
        place = f" at {', '.join(map(str, self.lines))}" if self.lines else ""
        return f"{self.what}{place}, {min(self.seconds / total, 1):.0%} of the time: {self.remedy}"


@internal
class TimingRecorder(Recorder):
    """Runs the CPU's kernels one by one, and times each."""

    def __init__(self, cache: TraceCache, observer: Observer) -> None:
        super().__init__(cache, observer=observer)
        self.saw_large_operands, self._waited = False, 0.0
        self._seconds: dict[tuple[Any, ...], float] = collections.defaultdict(float)
        self._launches: dict[CompiledGraph, tuple[Launch, Executable]] = {}

    def costs(self) -> list[Cost]:
        """The greatest first."""
        found = [Cost(what, at, t, remedy) for (what, at, remedy), t in self._seconds.items()]
        return sorted(found, key=lambda cost: -cost.seconds)

    def _launch(
        self, trace: CompiledTrace, inputs: Sequence[Input], arguments: list[Array], done: list[Any]
    ) -> list[Array]:
        compiled = trace.compiled
        if compiled.runner is None or compiled.device is not CPU or profiling.is_active():
            return super()._launch(trace, inputs, arguments, done)
        assert self.observer is not None
        self.observer.traces.append(trace)
        launch, code = self._in_steps(compiled)
        arrays = arguments + trace.prepared(inputs, arguments)
        self.saw_large_operands |= any(each.nbytes >= WORTH_TIMING for each in arrays)
        for step, run in launch.in_steps(arrays, done):
            with self._timing(*_described(step, step in code.kernels)):
                run()
        return launch.resume(arrays, done)

    def _run_eagerly(
        self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs, reason: str | None
    ) -> Any:
        tensors = [each for each in operands if isinstance(each, Tensor) and each.is_cpu]
        self.saw_large_operands |= any(each.nbytes >= WORTH_TIMING for each in tensors)
        with self._timing(primitive.name, (user_line(),), NOT_GENERATED):
            return super()._run_eagerly(primitive, operands, attrs, reason)

    def flush(self, reason: str) -> None:
        """An eager operation may have to wait for this, which is none of its own time."""
        start = time.perf_counter()
        super().flush(reason)
        self._waited += time.perf_counter() - start

    def _in_steps(self, compiled: CompiledGraph) -> tuple[Launch, Executable]:
        """Linked code has forgotten its lines, so the program is compiled whole."""
        if compiled not in self._launches:
            assert compiled.variant and compiled.binding
            callees = dict(zip(compiled.variant.kernels, eager_kernels(compiled.graph)))
            with jit.LOCK:
                code = Executable(compiled.executable.program)
            self._launches[compiled] = Launch(code, compiled.binding, callees, True), code
        return self._launches[compiled]

    @contextlib.contextmanager
    def _timing(self, what: str, lines: tuple[SourceLine, ...], remedy: str) -> Iterator[None]:
        start = time.perf_counter() - self._waited
        yield
        self._seconds[what, lines, remedy] += time.perf_counter() - self._waited - start


def _described(step: Kernel | Call, is_generated: bool) -> tuple[str, tuple[SourceLine, ...], str]:
    if isinstance(step, Call):
        name = "a loop" if loop_in(step.kernel) else step.name
        return name, step.sources, FUSED if is_generated else NOT_GENERATED
    if isinstance(step, Chain) or step.product:
        return "a matrix product", step.sources, PRODUCT
    return "a fused kernel", step.sources, FUSED
