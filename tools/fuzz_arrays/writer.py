"""Writing a program a statement at a time, and keeping those that NumPy can run."""

import ast
import contextlib
import itertools
import random
import textwrap
import warnings

import numpy as np

from tools.fuzz_arrays import grammar
from tools.fuzz_arrays.comparison import expectation
from tools.fuzz_arrays.expressions import Expressions, kind_of, retry
from tools.fuzz_arrays.oracle import Unfit
from tools.fuzz_arrays.program import Program

RAISING_SHARE = 0.08
COUNTERS = "ij"
RANGES = (
    *("{size}", "{size}", "1, {size}", "1, {size} - 1", "{size} - 1, -1, -1", "0, {size}, 2"),
    *("k", "3", "20"),
)
TRIANGLES = ("i", "i + 1", "i, {size}", "i + 1, {size}")


def write_program(seed):
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        return retry(lambda: Writer(rng).program(), attempts=100)


class Writer(Expressions):
    def __init__(self, rng):
        super().__init__(rng, Program("", "", ()).load())
        self.numbers = itertools.count()
        self.arguments = self._arguments()
        n, m = rng.sample(range(3, 8), 2)
        others = [(rng.randint(1, 8), rng.randint(2, 8)) for _ in range(2)]
        sizes = [(n, m)] * 3 + (others if rng.random() < 0.3 else [])
        self.calls = tuple((seed, *size) for seed, size in enumerate(sizes))

    def program(self):
        statements = []
        self._run(statements)
        count, faults = self.random.randint(2, 6), []
        for _ in range(count):
            statements = retry(lambda before=statements: self._extended(before), attempts=20)
            if self.random.random() < RAISING_SHARE / count:
                faults = [(len(statements), self.fill(self.choose(grammar.RAISES), 0))]
        for at, fault in faults:
            statements.insert(at, fault)
        made = [name for name in self.names("mnxz") if name not in self.arguments]
        results = made[-4:] + self.random.sample(list(self.arguments), self.random.randint(0, 1))
        program = self._program([*statements, f"return {', '.join(results)}"])
        expectation(program, program.load(), self.calls[0])
        return program

    def _arguments(self):
        """The source of each argument, by its name."""
        arguments = {}
        for kind in self.random.choices("xxxxxnnnmzq", k=self.random.randint(2, 4)):
            arguments[self._new_name(kind)] = self._array(kind)
        if self.random.random() < 0.2:
            name = self.choose(list(arguments))
            arguments[self._new_name(name[0])] = self.choose(grammar.ALIASES).format(name)
        if self.random.random() < 0.4:
            kind = self.choose("xxn")
            scalar = f"array(rng, (), '{self.choose(grammar.DTYPES[kind])}')"
            arguments[self._new_name(kind)] = scalar + self.choose(
                [".item()", ".item()", "[()]", ""]
            )
        return arguments | {"k": self.choose(["3", "int(rng.integers(1, 5))"])}

    def _array(self, kind):
        layout = self.choose(grammar.LAYOUTS + ["extreme"] * (kind == "n"))
        nan = ", has_nan=True" if kind == "x" and self.random.random() < 0.04 else ""
        shape, dtype = self.choose(grammar.SHAPES), self.choose(grammar.DTYPES[kind])
        return f"array(rng, ({shape}), '{dtype}', '{layout}'{nan})"

    def _new_name(self, kind):
        return f"{kind}{next(self.numbers)}"

    def _program(self, statements):
        names = ", ".join(self.arguments)
        lines = [f"{name} = {source}" for name, source in self.arguments.items()]
        lines = ["rng = np.random.default_rng(seed)", *lines, f"return {names}"]
        try:
            function = ast.unparse(ast.parse(_block(f"def f({names})", statements)))
        except SyntaxError:  # As with an empty index.
            raise Unfit from None
        return Program(function, _block("def inputs(seed, n, m)", lines), self.calls)

    def _extended(self, statements):
        known = dict(self.variables)
        try:
            extended = [*statements, self._statement(nesting=0)]
            self._run(extended)
        except Unfit:
            self.variables = known
            self._run(statements)
            raise
        return extended

    def _run(self, statements):
        """Give the variables the values that they have after these statements."""
        names = list(self.variables or self.arguments)
        program = self._program([*statements, f"return {', '.join(names)},"])
        outcome, _ = expectation(program, program.load(), self.calls[0])
        if outcome.error or f"result {len(names) - 1}" not in outcome.values:
            raise Unfit
        self.variables = {name: outcome.values[f"result {at}"] for at, name in enumerate(names)}
        if any(kind_of(self.variables[name]) != name[0] for name in self.names("mnxz")):
            raise Unfit

    def _statement(self, nesting, needs_effect=False):
        weights = {self._write: 10, self._update: 6 if nesting else 1}
        if not needs_effect:
            weights |= {self._definition: 16, self._view: 3}
        if nesting:
            weights |= {self._swap: 2, self._exit: 2}
        if nesting < 2:
            weights |= {self._for: 6, self._branch: 2}
        if nesting < 2 and not needs_effect:
            weights |= {self._accumulation: 3}
        if not nesting:
            weights |= {self._while: 1.5, self._reshaping: 0.3}
        (write,) = self.random.choices(list(weights), list(weights.values()))
        return retry(lambda: write(nesting), attempts=2)

    def _kind(self):
        return self.choose([name[0] for name in self.names("mnxz")] + ["x"])

    def _bind(self, text):
        value = self.value(text)
        name = self._new_name(kind_of(value))
        self.variables[name] = value
        return name

    def _definition(self, nesting):
        text = self.expression(self._kind(), self.random.randint(1, 2))
        if self._is_exact_memory(self.value(text)):
            text = f"({text}).copy()"
        return f"{self._bind(text)} = {text}"

    def _is_exact_memory(self, value):
        return any(np.may_share_memory(value, self.variables[name]) for name in self.names("q"))

    def _view(self, nesting):
        text = self.view(self.choose(self.names("mnxz", arrays=True)))
        return f"{self._bind(text)} = {text}"

    def _reshaping(self, nesting):
        text = f"{self.choose(self.names('mnxz', arrays=True))}.copy()"
        name = self._bind(text)
        return f"{name} = {text}\n{name}.shape = {self.choose(['-1', '(1, -1)', '(-1, 2)'])}"

    def _write(self, nesting):
        def attempt():
            name = self.choose(self.names("mnxz", arrays=True))
            template = self.choose(grammar.WRITES + grammar.INTEGER_WRITES * (name[0] == "n"))
            template = template.format(to=name, at=self.index(name), other=self.index(name))
            text = self.fill(template, self.random.randint(0, 1), name[0])
            try:
                exec(text, self.modules | self.variables)
            except Exception:
                raise Unfit from None
            return text

        return retry(attempt)

    def _update(self, nesting):
        """A variable that a loop carries."""
        name = self.choose(self.names("nxz"))
        forms = ["{0} = {0} $arithmetic @a", "{0} += @a", "{0} = np.where($m, {0}, @a)"]
        form = self.choose(forms).format(name)
        text = self.fill(form, 1, name[0])
        after = self.value(text.split("= ", 1)[1])
        if np.ndim(after) > np.ndim(self.variables[name]) or not self._keeps_kind(name, after):
            raise Unfit
        return text

    def _keeps_kind(self, name, value):
        return kind_of(np.zeros((), np.result_type(self.variables[name], value))) == name[0]

    def _swap(self, nesting):
        first = self.choose(self.names("mnxz"))
        shape = np.shape(self.variables[first])
        alike = [name for name in self.names(first[0]) if np.shape(self.variables[name]) == shape]
        second = self.choose([name for name in alike if name != first])
        return f"{first}, {second} = {second}, {first}"

    def _exit(self, nesting):
        leaving = [f"return {self.choose(self.names('mnxz'))}"]
        leaving += ["break", "continue"] * 2 * bool(self.counters)
        return _block(f"if {self._condition()}", [self.choose(leaving)])

    def _condition(self):
        return self.expression("m", self.random.randint(0, 1), "scalar")

    def _branch(self, nesting):
        text = _block(f"if {self._condition()}", self._body(nesting))
        if self.random.random() < 0.5:
            text += "\n" + _block("else", self._body(nesting))
        return text

    def _for(self, nesting):
        with self._loop() as header:
            return _block(header, self._body(nesting))

    def _accumulation(self, nesting):
        kind = self._kind()
        with self._loop() as header:
            term = self.expression(kind, 1, self.choose(["scalar", None]))
            start = self.choose(["0", "0.0"] if kind in "xz" else ["0"])
            value = self.value(f"{start} + ({term})")
        name = self._new_name(kind_of(value))
        self.variables[name] = value
        step = self.choose([f"{name} += {term}", f"{name} = {name} + ({term})"])
        return f"{name} = {start}\n{_block(header, [step])}"

    def _while(self, nesting):
        with self._counter() as counter:
            test = f"{counter} < {self.choose(['k', '3'])}"
            if self.random.random() < 0.5:
                test += f" and ({self._condition()})"
            body = [f"{counter} += 1", *self._body(nesting)]
        return f"{counter} = 0\n{_block(f'while {test}', body)}"

    @contextlib.contextmanager
    def _loop(self):
        name = self.choose(self.names("mnxzq", arrays=True))
        size = self.choose([f"len({name})", f"{name}.shape[-1]"])
        bounds = self.choose(RANGES + TRIANGLES * 2 * bool(self.counters)).format(size=size)
        with self._counter() as counter:
            yield f"for {counter} in range({bounds})"

    @contextlib.contextmanager
    def _counter(self):
        counter = COUNTERS[len(self.counters)]
        self.counters.append(counter)
        self.variables[counter] = 1
        try:
            yield counter
        finally:
            del self.variables[self.counters.pop()]

    def _body(self, nesting):
        """What it defines is not used after it, since it may not run."""
        outside = dict(self.variables)
        try:
            first = [self._statement(nesting + 1)] if self.random.random() < 0.4 else []
            return [*first, retry(lambda: self._statement(nesting + 1, needs_effect=True))]
        finally:
            self.variables = outside


def _block(header, statements):
    return f"{header}:\n" + textwrap.indent("\n".join(statements), "    ")
