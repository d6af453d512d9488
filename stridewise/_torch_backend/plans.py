"""A traced region, compiled, with all worked out that can be before a call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stridewise._torch_backend.fallbacks import Unsupported
from stridewise._torch_backend.tensors import array_at, as_pytorch
from stridewise._torch_backend.tracing import RegionTracer
from stridewise.capture.compile.traces import Demand
from stridewise.capture.compile.translate import NUMBER_DTYPES
from stridewise.capture.dynamic.resizing import Resize, resized
from stridewise.capture.replay.admission import ValueCheck
from stridewise.capture.replay.steps import Step, Use, Version
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array, flat_bytes


class CompiledRegion:
    """Memory is known by its address: first that of each argument, and then of each constant."""

    SIZED = ("_code", "_checks", "_specs")  # The attributes that symbols may be in.

    def __init__(
        self, tracer: RegionTracer, arguments: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        places = {tensor._storage: at for at, tensor in enumerate(arguments)}
        self._constants = [storage for storage in tracer.inputs if storage not in places]
        if any(storage.recorder is tracer for storage in self._constants):
            raise Unsupported("it writes to a constant")
        self._constant_addresses = [storage.data_ptr() for storage in self._constants]
        places |= {storage: at for at, storage in enumerate(self._constants, len(arguments))}
        outputs = tuple(result._storage.version for result in results)
        inputs = tracer.inputs.values()
        writes = tuple(each.version for each in inputs if each.storage.recorder is tracer)
        self._code = Code(tracer, tracer.step, Demand(outputs, writes), places)
        self._checks = [Check(tracer, each, places) for each in tracer.checks]
        self._specs = [result._spec for result in results]
        self._not_empty = [at for at, tensor in enumerate(arguments) if tensor.numel()]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """The results; or None, with nothing written, if this call is not for machine code."""
        addresses = [*map(torch.Tensor.data_ptr, tensors), *self._constant_addresses]
        if not all(map(addresses.__getitem__, self._not_empty)):
            return None  # PyTorch has tensors of zeros that take no memory.
        try:
            for check in self._checks:
                check(addresses)
        except (ArithmeticError, LookupError, RuntimeError, ValueError):
            return None
        return [*map(as_pytorch, self._code(addresses), self._specs)]


class Code:
    """What meets one demand on a trace."""

    SIZED = ("graph", "_specs", "_starts", "_numbers")

    def __init__(
        self, tracer: RegionTracer, end: Step, demand: Demand, places: Mapping[Storage, int]
    ) -> None:
        trace = tracer.compiled(end, demand)
        self.graph, inputs = trace.compiled, list(tracer.inputs.values())
        self._places = [places[inputs[window.number].storage] for window in trace.windows]
        self._specs = [window.spec for window in trace.windows]
        self._starts = [
            (inputs[window.number].offset + window.start) * window.spec.dtype.itemsize
            for window in trace.windows
        ]
        self._numbers = [tracer.numbers[at] for at in trace.variables]

    @functools.cached_property
    def _variables(self) -> list[Array]:
        return [np.array(each, NUMBER_DTYPES[type(each)].numpy) for each in self._numbers]

    def __call__(self, addresses: Sequence[int]) -> list[Array]:
        """No Python runs for an argument whose address has been seen before."""
        starts = map(operator.add, map(addresses.__getitem__, self._places), self._starts)
        return self.graph([*map(array_at, starts, self._specs), *self._variables])


class Check:
    """Raises if an index or a divisor is bad. One that is not an argument is computed first."""

    SIZED = ("_check", "_spec", "_offset", "_code")

    def __init__(
        self, tracer: RegionTracer, check: ValueCheck, places: Mapping[Storage, int]
    ) -> None:
        use = check.step.operands[check.position]
        assert isinstance(use, Use) and isinstance(use.version, Version)
        self._check, self._spec, self._offset = check.by_itself(), use.spec, use.offset
        self._code: Code | None = None
        if use.version.step.is_input:
            source = list(tracer.inputs.values())[use.version.step.inputs_before]
            self._place = places[source.storage]
            self._offset += source.offset
        else:
            self._code = Code(tracer, use.version.step, Demand((use.version,)), places)

    def __call__(self, addresses: Sequence[int]) -> None:
        spec, offset = self._spec, self._offset
        if self._code is None:
            values = array_at(addresses[self._place] + offset * spec.dtype.itemsize, spec)
        else:
            (array,) = self._code(addresses)
            values = HOST.view(flat_bytes(array), spec, offset)
        self._check(values)


@resized.register(CompiledRegion)
@resized.register(Code)
@resized.register(Check)
def _resized_plan(plan: Any, resize: Resize) -> Any:
    return resize.fields(plan, plan.SIZED)
