"""`func.grad` of a NumPy function: its routine is interpreted on tensors, which have gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.function import ArrayFunction, Options
from stridewise.capture.arrays.library.callbacks import NumpyCall
from stridewise.capture.arrays.regions import Region
from stridewise.capture.arrays.tracing.values import leaves, mapped
from stridewise.capture.compile.cache import TraceCache
from stridewise.eager import functions
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.algebra import factorizations, fourier, solving, spectra
from stridewise.eager.ops.aliasing.complex_numbers import _view_as_complex, view_as_real
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Node
from stridewise.ir.interpreter import Interpreter, lowered_to
from stridewise.ir.loops import Buffer, Expr
from stridewise.ir.ops import Kind
from stridewise.ir.routines import Jump, Label, Let, Point, Run
from stridewise.ir.symbolic import Symbol

_TWINS = {"numpy.linalg": (factorizations, solving, spectra), "numpy.fft": (fourier,)}
_RENAMED = {"axis": "dim", "axes": "dim"}


class Uncompiled(ArrayFunction):
    def prepare(self, region: Region) -> bool:
        return False


@functools.lru_cache(maxsize=64)
def _traced(function: Any) -> Uncompiled:
    return Uncompiled(function, TraceCache(function.__name__), Options())


def on_tensors(function: Any, args: Sequence[Any], kwargs: Any, tensors: dict[int, Tensor]) -> Any:
    """The result, with tensors for its arrays. `tensors` stand for some arguments, by identity."""
    arrays = _traced(function)
    frame = arrays.frame_for(args, kwargs)
    if frame is None or (match := arrays.match(frame)) is None:
        function(*args, **kwargs)  # It may have the better error.
        raise RuntimeError(f"{function.__name__} has been differentiated at too many sizes")
    if found := arrays.breaks_of(match.region):
        raise RuntimeError(f"cannot differentiate through {found[0].source}: {found[0].reason}")
    machine = Machine(match.region, tensors)
    if match.run(machine.run, lambda array, kind=None: array) < 0:
        function(*args, **kwargs)
        raise RuntimeError(f"cannot differentiate {function.__name__}: a check on its values fails")
    return mapped(machine.tensor_for, frame.stack[0])


class Machine:
    """Each buffer holds a flat tensor. Nothing is written in place."""

    def __init__(self, region: Region, tensors: dict[int, Tensor]) -> None:
        self._region, self._tensors = region, tensors
        self._sizes: dict[Symbol, int] = {}
        self._homes: dict[Buffer, Buffer] = {}
        self._contents: dict[Buffer, Tensor] = {}
        self._arrays: dict[Buffer, Any] = {}

    def run(self, arrays: list[Any], sizes: tuple[int, ...]) -> None:
        routine, position = self._region.routine, 0
        self._sizes.update(zip(self._region.symbols, sizes))
        self._arrays = dict(zip(routine.given, arrays))
        for buffer, array in self._arrays.items():
            self._contents[buffer] = self._entered(buffer, array)
        labels = {step: at for at, step in enumerate(routine.steps) if isinstance(step, Label)}
        while position < len(routine.steps):
            step, position = routine.steps[position], position + 1
            match step:
                case Jump(target, condition) if condition is None or self._scalar(condition):
                    position = labels[target]
                case Let(symbol, Buffer() as buffer):
                    self._sizes[symbol] = self._arrays[self._home(buffer)].ctypes.data
                case Let(symbol, Expr() as value):
                    self._sizes[symbol] = int(self._scalar(value))
                case Point(alias, target):
                    self._homes[alias] = self._home(target)
                case Run():
                    self._run(step)
        for buffer, array in self._arrays.items():
            if not array.ndim and array.dtype.kind in "bi" and array.flags.writeable:
                array[...] = self._contents[buffer].item()  # The exit reads these.

    def tensor_for(self, value: Any) -> Any:
        """Of an array that the routine was given, or a view of one."""
        for buffer, array in self._arrays.items() if isinstance(value, np.ndarray) else ():
            if value is array or np.may_share_memory(value, array):
                contents = self._contents[buffer]
                is_complex = array.dtype.kind == "c" and value.dtype == array.dtype
                flat = _view_as_complex(contents.view(-1, 2)) if is_complex else contents
                start = (value.ctypes.data - array.ctypes.data) // value.itemsize
                steps = [stride // value.itemsize for stride in value.strides]
                offsets = map(np.multiply, np.indices(value.shape, sparse=True), steps)
                return flat[_tensor(sum(offsets, np.full(value.shape, start)))]
        return value

    def _entered(self, buffer: Buffer, array: Any) -> Tensor:
        if (given := self._tensors.get(id(array))) is None:
            is_known = all(x in self._sizes for x in symbolic.symbols_in(buffer.shape))
            count = symbolic.evaluate(buffer.numel, self._sizes) if is_known else 0
            first = array[(*[slice(1)] * array.ndim, ...)].reshape(1)
            reals = first.view(buffer.dtype.numpy)
            return _tensor(np.lib.stride_tricks.as_strided(reals, (count,), (reals.itemsize,)))
        order = np.argsort([-stride for stride in array.strides], kind="stable").tolist()
        given = given.permute(order)
        return (view_as_real(given) if given.dtype.is_complex else given).reshape(-1)

    def _home(self, buffer: Buffer) -> Buffer:
        return self._homes.get(buffer, buffer)

    def _scalar(self, expr: Expr) -> Any:
        if expr.op == "index":
            return symbolic.evaluate(expr.indices[0], self._sizes)
        if expr.op == "load":
            return self._contents[self._home(expr.access.buffer)].item()
        function = getattr(np, {"lt": "less"}.get(expr.op, expr.op))
        return function(*map(self._scalar, expr.operands))

    def _run(self, run: Run) -> None:
        graph, values = run.graph, dict[Node, Any]()
        for node, buffer in zip(graph.inputs, map(self._home, run.inputs)):
            spec = self._shape(node.shape), self._shape(node.strides)
            flat = self._contents.get(buffer)
            values[node] = (
                functions.zeros(spec[0], dtype=node.dtype)
                if flat is None
                else flat.as_strided(*spec)
            )
        for node in graph.behind(graph.results()):
            if node not in values:
                values[node] = self._evaluate(node, [values[each] for each in node.inputs])
        inputs, outputs = zip(graph.inputs, run.inputs), zip(graph.outputs, run.outputs)
        written = [((graph.writes[x], x.order), y) for x, y in inputs if x in graph.writes]
        for (node, order), buffer in [*written, *outputs]:
            flat = values[node].permute(index_maps.all_dims(order, len(node.shape))).reshape(-1)
            self._contents[self._home(buffer)] = flat.contiguous()

    def _shape(self, shape: Sequence[symbolic.Index]) -> list[int]:
        return [symbolic.evaluate(size, self._sizes) for size in shape]

    def _places(self, node: Node, source: Node) -> Tensor:
        """Where the elements that a node views lie in its source, in row-major order."""
        strides = index_maps.row_major_strides(source.shape)
        address = index_maps.address(node.attrs["map"], strides)
        return _tensor(Interpreter(self._sizes).positions([address], node.viewed)[0])

    def _evaluate(self, node: Node, inputs: list[Any]) -> Any:
        operation = node.operation
        if operation.kind is Kind.SOURCE:
            return _tensor(Interpreter(self._sizes).run(node, []))
        if operation.is_view:
            return inputs[0].reshape(-1)[self._places(node, node.inputs[0])]
        if operation.kind is Kind.WRITE:
            target, value, *indices = inputs
            places, flat = self._places(node, node)[(*indices,)].reshape(-1), target.reshape(-1)
            if node.attrs.get("accumulate"):
                return flat.scatter_reduce(0, places, value.reshape(-1), operation.reduction).view(
                    target.shape
                )
            return flat.index_put((places,), value.reshape(-1)).view(target.shape)
        if operation.kind is Kind.READ:
            return inputs[0][(*inputs[1:],)]
        if operation.kind is Kind.OPAQUE:
            return _called(node, inputs) if node.is_call else inputs[0][node.attrs["position"]]
        if operation.forwards:
            return inputs[0].to(node.dtype)
        if operation.kind is Kind.REDUCTION:
            return lowered_to(node.op)(inputs[0], **node.attrs, keepdim=True).to(node.dtype)
        if operation.kind is Kind.SCAN:
            result = getattr(inputs[0], node.op)(node.attrs["dim"])
        else:
            result = lowered_to(node.op)(*inputs)
        return (result[0] if isinstance(result, tuple) else result).to(node.dtype)


def _tensor(values: Any) -> Tensor:
    tensor: Tensor = functions.from_numpy(np.array(values))
    return tensor


def _called(node: Node, operands: list[Tensor]) -> list[Tensor]:
    kernel = node.attrs["kernel"]
    if not isinstance(kernel, NumpyCall):
        return [operands[0] @ operands[1]]
    if not any(each.requires_grad or each._storage.keys for each in operands):
        return list(map(_tensor, kernel([each.numpy() for each in operands])))
    module, _, name = kernel.name.rpartition(".")
    twin = next(filter(None, [getattr(x, name, None) for x in _TWINS.get(module, ())]), None)
    twin = (lambda x, dim=-1: x.sort(dim).values) if kernel.name == "numpy.sort" else twin
    if twin is None:
        raise RuntimeError(
            f"cannot differentiate through {node.source}: `{kernel.name}` has no gradient"
        )
    args, kwargs = kernel.filled(
        operands, lambda x, y: _view_as_complex(y.contiguous()) if x.dtype.kind == "c" else y
    )
    results = leaves(
        twin(*args, **{_RENAMED.get(key, key): value for key, value in kwargs.items()})
    )
    return [view_as_real(each) if each.dtype.is_complex else each for each in results]
