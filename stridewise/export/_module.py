"""Running an exported program from Python."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.compile.graphs import CompiledGraph, Compiler
from stridewise.capture.events import CompilerWarning
from stridewise.eager.autograd.function import Function
from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.core.state import local, recording
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.memory import Array, allocate, flat_bytes
from stridewise.export import _sharing, _sizes, _trees
from stridewise.export._contents import ERRORS, Case, Contents, Input
from stridewise.export._graphs import Stage, checking_stage, main_stage
from stridewise.export._sizes import Point
from stridewise.ir.index_maps import shape_text
from stridewise.ir.interpreter import concrete_spec
from stridewise.ir.symbolic import evaluate
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

MOST_SHAPES = 256
READING = "an exported program needs the values of its inputs"


class CompiledCase(NamedTuple):
    """What a call at particular sizes runs."""

    case: Case
    checking: CompiledStage | None
    main: CompiledStage
    outputs: list[Spec]


class CompiledStage:
    def __init__(self, stage: Stage, compiler: Compiler) -> None:
        self.gives, graph = stage.gives, stage.graph
        # Which tensor, the layout that it needs, and if it is written.
        self.takes = [
            (x.key, concrete_spec(n.shape, n.dtype, n.strides, {}), n in graph.writes)
            for x, n in zip(stage.takes, graph.inputs)
        ]
        self.compiled = compiler(graph) if graph.results() else CompiledGraph(graph)
        if (variant := self.compiled.variant) and variant.failure:
            message = f"{variant.failure}, so an exported program is interpreted"
            warnings.warn(message, CompilerWarning, stacklevel=2)

    def __call__(self, tensors: dict[Any, Tensor]) -> list[Array]:
        arrays, copies = [], []
        for key, spec, is_written in self.takes:
            tensor = tensors[key]
            if is_written:
                _prepare_write(tensor, [tensors[x] for x, _, _ in self.takes if x != key])
            array = tensor._read(READING)
            if not _has_layout(tensor._spec, spec):
                array, original = allocate(spec), array
                array[...] = original
                copies += [(tensor, array, spec)] * is_written
            arrays.append(array)
        results = self.compiled(arrays)
        for key, _, is_written in self.takes:
            if is_written:
                tensors[key]._storage.expire_dependents()
        for tensor, array, spec in copies:
            tensor.copy_(own(array, spec))
        return results


def _has_layout(given: Spec, wanted: Spec) -> bool:
    if given.is_contiguous and wanted.is_contiguous:
        return True
    return all(n == 1 or a == b for n, a, b in zip(given.shape, given.strides, wanted.strides))


def _prepare_write(target: Tensor, others: Sequence[Tensor]) -> None:
    storage, array = target._storage, target._read(READING)
    if storage.sharing is not None and storage.sharing.read_only:
        raise RuntimeError("the program writes to a tensor that is read-only; clone() it first")
    if any(np.may_share_memory(array, other._read(READING)) for other in others):
        raise RuntimeError("the program writes to a tensor that overlaps another of its inputs")
    storage.settle_readers("an exported program writes to a tensor")
    target._write_counter()[0] += 1


class _NoDerivative(Function):
    """Ties a result to the inputs, so that a backward pass fails and does not miss them."""

    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError("an exported program cannot be differentiated; train the model itself")


class ExportedModule(Module):
    """A program as a module, with the model's state dict."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self._runner = Runner(contents)
        written, tensors = contents.written(), contents.tensors
        for group in _sharing.groups_of(tensors):
            if not written.isdisjoint(group):
                tensors |= _sharing.copied(group)
            if len(group) > 1:
                self._runner.views |= {name: tensors[name].detach() for name in group}
        for name, (kind, _, aliases) in contents.weights.items():
            tensor = tensors[name].detach()
            if kind == "constant":
                self._runner.constants[name] = tensor
                continue
            tensor = Parameter(tensor, requires_grad=False) if kind == "parameter" else tensor
            for path in (name, *aliases):
                owner, last = self._owner_of(path)
                if isinstance(tensor, Parameter):
                    owner.register_parameter(last, tensor)
                else:
                    owner.register_buffer(last, tensor)
            self._runner.members[name] = self._owner_of(name)

    def _owner_of(self, path: str) -> tuple[Module, str]:
        *parents, last = path.split(".")
        owner: Module = self
        for name in parents:
            if name not in owner._modules:
                owner.add_module(name, Module())
            owner = owner._modules[name]
        return owner, last

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner(args, kwargs)


class Runner:
    """Checks a call's arguments, and compiles for their sizes as `compile` does."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.constants: dict[str, Tensor] = {}
        self.members: dict[str, tuple[Module, str]] = {}
        self.views: dict[str, Tensor] = {}  # Where the weights that share memory must stay.
        self._compilers = {case: Compiler(dynamic=None) for case in contents.cases}
        self._compiled = functools.lru_cache(MOST_SHAPES)(self._compile)

    def __deepcopy__(self, memo: dict[int, Any]) -> Runner:
        twin = Runner(self.contents)
        own_state = self.constants, self.members, self.views
        twin.constants, twin.members, twin.views = copy.deepcopy(own_state, memo)
        return twin

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = self._inputs(args, kwargs)
        code = self._compiled(*[tensor._spec for tensor in inputs])
        tensors: dict[Any, Tensor] = dict(enumerate(inputs))
        tensors |= self.constants | self._weights()
        if local.state.recorder is not None:
            local.state.recorder.note_obstacle(READING)
        with no_grad(), recording(local.state, None):
            flags = code.checking(tensors) if code.checking else []
            for check, failed, culprit in zip(code.case.checks, flags[::2], flags[1::2]):
                if failed:
                    raise ERRORS[check.error](check.message.replace("{}", str(culprit.item())))
            arrays = dict(zip(code.main.gives, code.main(tensors)))
        outputs = [
            own(np.ndarray(spec.shape, spec.dtype.numpy, flat_bytes(arrays[at])), spec)
            if at in arrays
            else own(allocate(spec), spec)
            for at, spec in enumerate(code.outputs)
        ]
        if tracked := list(filter(is_tracked, tensors.values())):
            outputs = [_NoDerivative.apply(each, *tracked) for each in outputs]
        return _trees.rebuild(self.contents.result, outputs)

    def _inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        arguments = self.contents.arguments
        given = dict(zip(arguments, args)) | kwargs
        if len(args) + len(kwargs) != len(arguments) or given.keys() != arguments.keys():
            raise TypeError(
                f"the program takes ({', '.join(arguments)}), but got {len(args)} positional "
                f"arguments and the keywords {list(kwargs)}"
            )
        found = [_trees.tensors_of(tree, given[name], name) for name, tree in arguments.items()]
        return list(itertools.chain(*found))

    def _weights(self) -> dict[str, Tensor]:
        """As they are now, since `load_state_dict` or an assignment may have replaced them."""
        weights = {name: getattr(*place) for name, place in self.members.items()}
        for name, tensor in weights.items():
            spec = self.contents.weights[name].tensor._spec
            if tensor._spec is not spec:
                _require_type(Input(name, spec.shape, spec.dtype), tensor._spec, {})
            if name in self.views and not tensor.is_set_to(self.views[name]):
                raise RuntimeError(
                    f"{name} was replaced, but the program reads its memory under other names too; "
                    "set it in place, with copy_() or load_state_dict()"
                )
        return weights

    def _compile(self, *specs: Spec) -> CompiledCase:
        contents, point = self.contents, Point()
        for expected, spec in zip(contents.inputs, specs):
            for size, given in zip(expected.shape, spec.shape):
                for symbol in _sizes.symbols_in(size):
                    shift, next_size = (evaluate(size, {symbol: value}) for value in (0, 1))
                    point.setdefault(symbol, (given - shift) // (next_size - shift))
            _require_type(expected, spec, point)
        for symbol, values in contents.region.items():
            if point[symbol] not in values:
                limits = f"from {values[0]} to {values[-1]}"
                raise RuntimeError(f"{symbol.name} is {point[symbol]}, but may only be {limits}")
        case = contents.case_at(point)
        if case is None:
            raise RuntimeError(f"the program has no graph for {_sizes.point_text(point)}")
        resolve = functools.cache(lambda size: evaluate(size, point))
        compiler, results = self._compilers[case], [case.operations[at] for at in case.outputs]
        return CompiledCase(
            case,
            CompiledStage(checking_stage(case, resolve), compiler) if case.checks else None,
            CompiledStage(main_stage(case, resolve), compiler),
            [make_spec(list(map(resolve, each.shape)), each.dtype) for each in results],
        )


def _require_type(expected: Input, spec: Spec, point: Point) -> None:
    name, shape, dtype = expected
    if (spec.dtype, spec.device) != (dtype, CPU):
        found = f"{spec.dtype.name} on {spec.device}"
        raise RuntimeError(f"{name} must be {dtype.name} on the CPU, but is {found}")
    if len(shape) != spec.ndim or any(evaluate(a, point) != b for a, b in zip(shape, spec.shape)):
        sizes = shape_text(shape)
        known = {s: point[s] for size in shape for s in _sizes.symbols_in(size) if s in point}
        where = f" with {_sizes.point_text(known)}" if known else ""
        raise RuntimeError(f"{name} must have shape {sizes}{where}, but has {list(spec.shape)}")
