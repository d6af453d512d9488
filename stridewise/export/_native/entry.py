"""The functions that take a model's sizes: they check them, and choose a case."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from stridewise.codegen.cpu.llvm import I1, I8, I32, I64, POINTER, Function, Module, Value
from stridewise.export._contents import Case, Contents
from stridewise.export._native.compiling import NativeCase
from stridewise.export._native.interface import Status
from stridewise.export._native.launching import Launcher, Sizes
from stridewise.export._native.runtime import fail_unless
from stridewise.ir import symbolic
from stridewise.ir.symbolic import Symbol


def define_run(
    module: Module, name: str, contents: Contents, cases: Sequence[NativeCase], launcher: Launcher
) -> None:
    dims, first_output = len(contents.region), len(contents.inputs)
    count = first_output + len(cases[0].case.outputs)
    parameters = {f"size{at}": I64 for at in range(dims)}
    parameters |= {f"at{n}": POINTER for n in range(count)}
    function = module.define(f"{name}_run", I32, weights=POINTER, **parameters)
    weights, *given = function.parameters
    dimensions, pointers = dict(zip(contents.region, given)), given[dims:]
    fail_unless(weights.ne(0), Status.ERROR_ARGUMENT)
    common = weights, _array(function, given[:dims]), _array(function, pointers[:first_output])
    for native in cases:
        case, definitions = native.case, native.symbols.definitions
        with _inside(function, case, dimensions) as sizes:
            shapes = [each.shape for each in contents.inputs]
            shapes += [case.operations[at].shape for at in case.outputs]
            for pointer, shape in zip(pointers, shapes):
                is_empty = sizes(symbolic.product(shape)).eq(0)
                fail_unless(pointer.ne(0) | is_empty, Status.ERROR_ARGUMENT)
            if native.checking is not None:
                _check_values(launcher.define(native.checking, definitions), common, case)
            outputs = _array(function, pointers[first_output:])
            main = launcher.define(native.main, definitions)
            function.leave(function.call(I32, main, *common, outputs))
    function.leave(function.constant(I32, Status.ERROR_SIZE))


def _check_values(stage: str, arguments: Sequence[Value], case: Case) -> None:
    function = arguments[0].function
    cells = [function.stack(I64) for _ in range(2 * len(case.checks))]
    status = function.call(I32, stage, *arguments, _array(function, cells))
    with function.when(status.ne(Status.OK)):
        function.leave(status)
    for failed in cells[::2]:
        fail_unless(failed.load(I8).eq(0), Status.ERROR_VALUE)


def define_output_elements(module: Module, name: str, contents: Contents) -> None:
    parameters = {f"size{at}": I64 for at in range(len(contents.region))}
    function = module.define(f"{name}_output_elements", I64, output=I32, **parameters)
    wanted, *given = function.parameters
    for case in contents.cases:
        with _inside(function, case, dict(zip(contents.region, given))) as sizes:
            for number, at in enumerate(case.outputs):
                count = sizes(case.operations[at].numel)
                with function.when(wanted.eq(number)):
                    function.leave(count)
    function.leave(function.constant(I64, -1))


@contextlib.contextmanager
def _inside(function: Function, case: Case, dimensions: dict[Symbol, Value]) -> Iterator[Sizes]:
    """A branch that is taken if the sizes are the case's."""
    holds = function.constant(I1, True)
    for symbol, values in case.region.items():
        holds = holds & (dimensions[symbol] >= values[0]) & (dimensions[symbol] <= values[-1])
    with function.when(holds):
        yield Sizes(function, dimensions)


def _array(function: Function, values: Sequence[Value]) -> Value:
    array = function.stack(I64, len(values))
    for at, value in enumerate(values):
        array.offset(at, I64).store(value)
    return array
