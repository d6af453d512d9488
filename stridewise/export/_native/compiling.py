"""A case's kernels, compiled once for all the sizes that it allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stridewise.capture.compile.sizes import LEAST_HINT
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Executable
from stridewise.codegen.cpu.target import Target
from stridewise.export import _sizes
from stridewise.export._contents import Case, Operation
from stridewise.export._errors import ExportError
from stridewise.export._graphs import Resolver, Stage, checking_stage, main_stage
from stridewise.export._native.freezing import FrozenTensors
from stridewise.export._sizes import Undecided
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer
from stridewise.ir.symbolic import Atom, Index, Quotient, Symbol
from stridewise.passes.pipeline import CPU_PASSES, optimise


class CaseSymbols:
    """The compiler's symbols for one case: one for each dimension, and one for each quotient.

    The compiler knows a symbol's range, and would know nothing of a quotient's.
    """

    def __init__(self, case: Case) -> None:
        self._region = case.region
        wanted = {symbol: max(symbol.hint, LEAST_HINT) for symbol in case.region}
        self._typical = _sizes.nearest(case.region, wanted)
        self.definitions: dict[Symbol, Index] = {}  # In terms of the program's dimensions.
        self._replacements: dict[Atom, Index] = {}
        for size in (size for operation in case.operations for size in operation.shape):
            terms = symbolic.terms_of(size)
            match [(term, factor) for term, factor in terms.items() if term]:
                case [((Quotient() as atom,), 1)]:  # Strides are simplest if this is the symbol.
                    self._replacement(atom, terms.get((), 0))

    def resolve(self, size: Index) -> Index:
        terms = symbolic.terms_of(size).items()
        return symbolic.total([symbolic.product(map(self._replacement, x)) * c for x, c in terms])

    def _replacement(self, atom: Atom, shift: int = 0) -> Index:
        if atom not in self._replacements:
            least, most = self._least(atom.index), -self._least(-atom.index)
            shift = max(shift, -least)  # A symbol is never negative.
            hint = symbolic.evaluate(atom.index, self._typical)
            symbol = Symbol(f"s{len(self.definitions)}", hint + shift, least + shift, most + shift)
            self.definitions[symbol] = atom.index + shift
            self._replacements[atom] = least if least == most else symbol.index - shift
        return self._replacements[atom]

    def _least(self, size: Index) -> int:
        least: int = symbolic.evaluate(size, self._typical)
        try:
            while (point := _sizes.where_negative(size - least, self._region)) is not None:
                least = symbolic.evaluate(size, point)
        except Undecided:
            return -_sizes.magnitude(size, self._region)
        return least


class NativeStage(NamedTuple):
    stage: Stage
    executable: Executable

    @property
    def used(self) -> dict[Buffer, Operation]:
        """What its code takes. A weight may be needed only in its packed form."""
        executable = self.executable
        taken = {buffer for step in executable.steps.values() for buffer in step.buffers}
        pairs = zip(executable.program.inputs, self.stage.takes)
        return {buffer: operation for buffer, operation in pairs if buffer in taken}


class NativeCase:
    def __init__(self, case: Case, target: Target, weights: FrozenTensors) -> None:
        self._weights = weights
        self.case, self.symbols, self._target = case, CaseSymbols(case), target
        self.checking = self._compiled(checking_stage) if case.checks else None
        self.main = self._compiled(main_stage)

    def _compiled(self, make_stage: Callable[[Case, Resolver], Stage]) -> NativeStage:
        with jit.LOCK:
            stage = self._weights.freeze(make_stage(self.case, self.symbols.resolve))
            executable = Executable(optimise(stage.graph, CPU_PASSES), target=self._target)
        for call in executable.placement.calls:
            first = call.operands[0]
            raise ExportError(
                f"eager fallback at {call.source}: there is no generated code for "
                f"{call.name} of {first.dtype.name}{list(first.shape)}"
            )
        return NativeStage(stage, executable)
