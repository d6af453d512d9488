"""Random programs, compiled against eager: views, writes, aliases, breaks, loops and gradients.

    python -m tools.fuzz --count 20000 [--seed SEED] [--jobs N] [--machine NAME] [--loops SHARE]

A failure is shrunk, by dropping lines for as long as it stays one, and printed as a program.
"""

import ast
import contextlib
import dataclasses
import functools
import math
import random
import sys
import warnings
from unittest import mock

import numpy as np

import stridewise as torch
from stridewise.capture.compile.rolling import translation
from tools.fuzz_command import Verdict, check_seeds, seed_parser
from tools.fuzz_loops import add_loop
from tools.fuzz_machines import (
    MACHINES,
    as_if_huge,
    compiling_for,
    everything_large,
    fenced_memory,
    in_pieces,
)
from tools.fuzz_statements import ERRORS, EXACT, SMOOTH, Scope

SIZES = (1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 24, 33, 64, 70, 130, 300)
DTYPES = ("float32",) * 4 + ("float64", "int64", "int32", "int8", "uint8", "bool", "float16")
LONGEST = 22  # Statements.
LARGEST = 300_000


@dataclasses.dataclass(frozen=True)
class Program:
    """An exact program works on small whole numbers; a smooth one rounds, and has gradients."""

    seed: int
    exact: bool
    lines: tuple[str, ...]
    results: tuple[str, ...]
    layers: int = 1  # How often it runs, each time on other elements.

    @property
    def source(self):
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        return "def program(a, b, c, k):\n" + "".join(f"    {line}\n" for line in body)

    def parses(self):
        """Not if a loop has lost its header or its body."""
        try:
            ast.parse(self.source)
        except SyntaxError:
            return False
        return True

    def function(self):
        namespace = {"torch": torch, "F": torch.nn.functional}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), namespace)
        layer = namespace["program"]
        return layer if self.layers == 1 else functools.partial(in_layers, layer, self.layers)


def in_layers(layer, count, a, b, c, k):
    results = layer(a, b, c, k)
    for _ in range(count - 1):
        a, b, c = (torch.empty_like(x).copy_(x.flatten().roll(1).view(x.shape)) for x in (a, b, c))
        results += layer(a, b, c, k)
    return results


def arguments(seed, exact, call):
    """The same for calls 0 to 2, but for their values. Later calls change sizes and scalars."""
    choose, values = random.Random(seed), np.random.default_rng([seed, call])
    shape = [choose.choice(SIZES) for _ in range(choose.choice((0, 1, 2, 2, 2, 3, 3, 4)))]
    while math.prod(shape) > LARGEST // 4:
        shape.pop()
    if shape:
        shape[choose.randrange(len(shape))] += max(0, call - 2) * choose.choice((1, 1, 3, 16))
    tensors = []
    for _ in range(3):
        own = [size if choose.random() < 0.85 else 1 for size in shape][choose.random() < 0.2 :]
        dtype = choose.choice(DTYPES) if exact else "float64"
        order, step = choose.sample(range(len(own)), len(own)), choose.choice((1, 1, 1, 1, 2))
        order = order if choose.random() < 0.3 else sorted(order)
        stored = [own[dim] * step for dim in order]
        data = values.integers(-4, 5, stored) if exact else values.uniform(-2, 2, stored)
        array = np.array(data).astype(dtype)
        tensor = torch.from_numpy(array) if choose.random() < 0.1 else torch.tensor(array)
        tensor = tensor[(slice(None, None, step),) * len(own)].permute(np.argsort(order).tolist())
        if tensors and choose.random() < 0.12:
            other = tensors[-1].detach()
            tensor = other if choose.random() < 0.5 or not other.ndim else other[: len(other) - 1]
        tensors.append(tensor.requires_grad_() if not exact and choose.random() < 0.6 else tensor)
    return [*tensors, 2 + max(0, call - 2) % 3]


def generate(seed, length=LONGEST, loops=0.0):
    """`loops` is the share of programs that have a long loop. Those are shorter otherwise."""
    choose, exact = random.Random(seed), seed % 3 != 0
    scope = Scope(choose, dict(zip("abck", arguments(seed, exact, 0))), LARGEST)

    def add_statements(count):
        for _ in range(count):
            scope.try_statement(choose.choice(EXACT if exact else SMOOTH))

    results = set()
    if random.Random(f"loops {seed}").random() < loops:
        for _ in range(choose.choice((1, 1, 1, 1, 1, 2))):
            add_statements(choose.randint(0, length // 6))
            results.update(add_loop(scope, exact))
        add_statements(choose.randint(0, length // 8))
    else:
        add_statements(choose.randint(2, length))
    names = scope.names()
    results |= {names[-1], *choose.sample(names, choose.randint(0, min(3, len(names))))}
    return Program(seed, exact, tuple(scope.lines), tuple(sorted(results)))


def observe(function, program, call):
    return observe_on(function, arguments(program.seed, program.exact, call), call)


def observe_on(function, args, call):
    """All that a caller can see of one call."""
    torch.manual_seed(call)
    try:
        results = function(*args)
        if tracked := [each for each in results if each.requires_grad]:
            sum((each * (1 + at)).sum() for at, each in enumerate(tracked)).backward()
    except (*ERRORS, NameError) as error:
        return [type(error).__name__], [each.numpy(force=True) for each in args[:3]]
    tensors = [*results, *args[:3]]
    storages = [each.untyped_storage() for each in tensors]
    facts = [(x.dtype, x.shape, x.stride(), x.requires_grad, x._version) for x in tensors]
    facts += [storages.index(each) for each in storages] + [x.grad is None for x in args[:3]]
    tensors += [each.grad for each in args[:3] if each.grad is not None] + [torch.rand(1)]
    return facts, [each.numpy(force=True) for each in tensors]


def mismatch(program, calls=6):
    """How the compiled program differs from the eager one, or None."""
    function = program.function()
    compiled = torch.compile(function, dynamic=program.seed % 5 == 0 or None)
    for call in range(calls):
        expected = observe(function, program, call)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # Falling back to the interpreter is a failure.
                got = observe(compiled, program, call)
        except Exception as error:
            return f"call {call}: {type(error).__name__}: {error}"
        if found := difference(program, expected, got):
            return f"call {call}: {found}"
    return None


def eager_mismatch(program, calls=6):
    """How eager mode's generated kernels differ from NumPy's, or None."""
    function = program.function()
    for call in range(calls):
        expected = observe(function, program, call)
        with everything_large(), warnings.catch_warnings():
            warnings.simplefilter("error")  # So is a failure of the compiler.
            got = observe(function, program, call)
        if found := difference(program, expected, got):
            return f"call {call}: {found}"
    return None


def difference(program, expected, observed):
    (facts, arrays), (got_facts, got_arrays) = expected, observed
    if facts != got_facts:
        return f"expected {facts}, got {got_facts}"
    for at, (want, got) in enumerate(zip(arrays, got_arrays, strict=True)):
        scale = 0 if program.exact else 1e-9 * (1 + np.abs(np.nan_to_num(want)).max(initial=0))
        close = (want == got) | (want != want) & (got != got)
        if not (close.all() or (scale and np.allclose(got, want, 0, scale, equal_nan=True))):
            return f"tensor {at}: expected {want[~close][:4]}, got {got[~close][:4]}"
    return None


def shrink(program, mismatch=mismatch):
    while True:
        simpler = [
            dataclasses.replace(program, **{field: items[:at] + items[at + 1 :]})
            for field, items in (("results", program.results), ("lines", program.lines))
            for at in reversed(range(len(items)))
        ]
        failing = next((each for each in simpler if each.parses() and mismatch(each)), None)
        if failing is None:
            return program
        program = failing


def failure(seed, length=LONGEST, mismatch=mismatch, layers=1, loops=0.0):
    """A description of the smallest failing program found from a seed, or None."""
    program = dataclasses.replace(generate(seed, length, loops), layers=layers)
    if mismatch(program) is None:
        return None
    program = shrink(program, mismatch)
    given = [(x.dtype, tuple(x.shape), x.stride()) for x in arguments(seed, program.exact, 0)[:3]]
    return f"seed {seed}: {mismatch(program)}\n{given}\n{program.source}"


def verdict(options, seed):
    memory = fenced_memory(at_end=seed % 2) if options.fence else contextlib.nullcontext()
    schedules = as_if_huge() if options.huge else contextlib.nullcontext()
    cuts = in_pieces() if options.layers else contextlib.nullcontext()
    rolling = mock.patch.object(translation, "_add_loop", wraps=translation._add_loop)
    with compiling_for(options.machine), memory, schedules, cuts, rolling as rolled:
        compare = eager_mismatch if options.eager else mismatch
        compare = functools.partial(compare, calls=options.calls)
        found = failure(seed, options.length, compare, options.layers or 1, options.loops)
    return Verdict(found, ("rolled a loop",) * rolled.called)


def main():
    parser = seed_parser(__doc__, count=1000)
    parser.add_argument("--length", type=int, default=LONGEST, help="the most statements")
    parser.add_argument("--loops", type=float, default=0.2, help="the share that have long loops")
    parser.add_argument("--calls", type=int, default=6, help="from the fourth on, sizes change")
    parser.add_argument("--machine", choices=MACHINES, default="host")
    parser.add_argument("--layers", type=int, help="repeat each program, and compile it in pieces")
    parser.add_argument("--eager", action="store_true", help="test eager mode's generated kernels")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--fence", action="store_true", help="put tensors against guard pages")
    modes.add_argument("--huge", action="store_true", help="use the schedules for huge tensors")
    return check_seeds(verdict, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
