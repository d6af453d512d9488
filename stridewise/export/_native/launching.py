"""The code that runs one stage's kernels: what `Launch` does in Python, for any sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stridewise.codegen.cpu.invocations import grain_for
from stridewise.codegen.cpu.kernels import MachineKernel
from stridewise.codegen.cpu.llvm import I32, I64, POINTER, VOID, Function, Module, Value
from stridewise.codegen.cpu.schedule import is_worth_streaming
from stridewise.eager.runtime.memory import ALIGNMENT
from stridewise.export._native.compiling import NativeStage
from stridewise.export._native.interface import Status
from stridewise.export._native.runtime import POOL, address_of, fail_unless
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer
from stridewise.ir.symbolic import Atom, Division, Index, Quotient, Symbol


class Sizes:
    """Computes sizes in generated code. Each atom is computed once, where it is first needed."""

    def __init__(
        self,
        function: Function,
        dimensions: Mapping[Symbol, Value],
        definitions: Mapping[Symbol, Index] | None = None,
    ) -> None:
        self._function, self._definitions = function, definitions or {}
        self._values = dict[Atom, Value](dimensions.items())

    def __call__(self, size: Index) -> Value:
        terms = symbolic.terms_of(size)
        total = self._function.constant(I64, terms.get((), 0))
        for first, *others in filter(None, terms):
            product = self._atom(first) * terms[first, *others]
            for atom in others:
                product = product * self._atom(atom)
            total = total + product
        return total

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._values:
            if isinstance(atom, Division):
                dividend, divisor = self(atom.dividend), self(atom.divisor)
                is_rounded_up = dividend.binary("srem", divisor) < 0
                whole = dividend.binary("sdiv", divisor) - is_rounded_up.cast("zext", I64)
                is_quotient = isinstance(atom, Quotient)
                self._values[atom] = whole if is_quotient else dividend - whole * divisor
            else:
                assert isinstance(atom, Symbol)
                self._values[atom] = self(self._definitions[atom])
        return self._values[atom]


class Launcher:
    """Defines functions of the weights, and of arrays of sizes, inputs and outputs."""

    def __init__(self, module: Module, dims: Sequence[Symbol], offsets: Mapping[str, int]) -> None:
        self._module, self._dims, self._offsets = module, dims, offsets
        self.kernels: dict[str, str] = {}  # The name under which each source is to be linked.

    def define(self, native: NativeStage, definitions: Mapping[Symbol, Index]) -> str:
        name = f"stage.{len(self._module.functions)}"
        function = self._module.define(
            name, I32, weights=POINTER, sizes=POINTER, inputs=POINTER, outputs=POINTER
        )
        weights, given, inputs, outputs = function.parameters
        dimensions = {each: given.offset(at, I64).load(I64) for at, each in enumerate(self._dims)}
        sizes, (stage, executable) = Sizes(function, dimensions, definitions), native
        program = executable.program
        places = {
            buffer: weights.offset(self._offsets[taken.key])
            if taken.is_weight
            else inputs.offset(taken.key, POINTER).load(POINTER)
            for buffer, taken in native.used.items()
        }
        results = {
            buffer: outputs.offset(number, POINTER).load(POINTER)
            for buffer, number in zip(program.outputs, stage.gives)
        }
        # A kernel may rely on the alignment of a huge result, which a caller need not give it.
        copied = [buffer for buffer in results if is_worth_streaming(buffer)]
        places |= {buffer: place for buffer, place in results.items() if buffer not in copied}
        arena = self._take_arena(function, executable.placement.slots(copied), sizes, places)
        machines = executable.kernels.values()
        room = max([len(x.buffers) + len(x.symbols) for x in machines], default=0)
        arguments = function.stack(I64, room)
        for step, machine in executable.kernels.items():
            values = [places[buffer].offset(byte) for buffer, byte in executable.arguments_of(step)]
            values += [sizes(symbol.index) for symbol in machine.symbols]
            for at, value in enumerate(values):
                arguments.offset(at, I64).store(value)
            self._run(machine, arguments, sizes)
        for buffer in copied:
            function.call(POINTER, "memcpy", results[buffer], places[buffer], sizes(buffer.nbytes))
        function.call(VOID, "return.arena", weights, arena)
        function.leave(function.constant(I32, Status.OK))
        return name

    def _take_arena(
        self,
        function: Function,
        slots: list[list[Buffer]],
        sizes: Sizes,
        places: dict[Buffer, Value],
    ) -> Value:
        """Memory for the temporaries, which are added to `places`."""
        starts = [function.constant(I64, 0)]
        for slot in slots:
            largest = function.constant(I64, 0)
            for nbytes in dict.fromkeys(buffer.nbytes for buffer in slot):
                largest = largest.intrinsic("smax", sizes(nbytes))
            starts.append(starts[-1].intrinsic("uadd.sat", (largest + ALIGNMENT - 1) & -ALIGNMENT))
        arena = function.call(POINTER, "take.arena", function.parameters[0], starts[-1])
        fail_unless(arena.ne(0), Status.ERROR_MEMORY)
        for slot, start in zip(slots, starts):
            places.update(dict.fromkeys(slot, arena.offset(start)))
        return arena

    def _run(self, machine: MachineKernel, arguments: Value, sizes: Sizes) -> None:
        function = arguments.function
        name = self.kernels.setdefault(machine.source, f"kernel.{len(self.kernels)}")
        self._module.declare(name, VOID, [POINTER, I64, I64])
        tasks, work = sizes(machine.tasks), sizes(machine.work) // machine.lanes
        grain = grain_for(tasks, work)
        pool, kernel = address_of(function, POOL), address_of(function, name)
        function.call(VOID, "run", pool, kernel, arguments, tasks, grain)
