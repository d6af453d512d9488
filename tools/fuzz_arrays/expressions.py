"""Random expressions, each tried on the values that the program has so far."""

import re

import numpy as np

from tools.fuzz_arrays import grammar
from tools.fuzz_arrays.oracle import MOST_ELEMENTS, Unfit

ATTEMPTS = 6
ADMITTED = {"m": "m", "n": "mn", "x": "mnx", "z": "mnxz", "q": "x"}  # The kinds that a hole takes.
KINDS = {"b": "m", "i": "n", "u": "n", "f": "x", "c": "z"}
SLICES = (":", ":", "1:", ":-1", "1:-1", "::2", "::-1", "-2:", ":2", "2:0:-1")
MOVING_SLICES = (":{0}", "{0}:", ":{0} + 1", "{0} + 1:", "{0}:{0} + 2", "{0}::-1")


def kind_of(value):
    return KINDS.get(np.asarray(value).dtype.kind, "?")


def retry(attempt, attempts=ATTEMPTS):
    for _ in range(attempts):
        try:
            return attempt()
        except Unfit:
            continue
    raise Unfit


class Expressions:
    def __init__(self, random, modules):
        self.random, self.modules = random, modules
        self.variables = {}
        self.counters = []  # Of the loops that are open.
        self.may_break = random.random() < 0.15

    def value(self, text):
        try:
            return eval(text, self.modules | self.variables)
        except Exception:
            raise Unfit from None

    def choose(self, choices):
        if not choices:
            raise Unfit
        return self.random.choice(choices)

    def names(self, letters, arrays=False):
        return [
            name
            for name, value in self.variables.items()
            if name[0] in letters and (not arrays or np.ndim(value))
        ]

    def fill(self, template, depth, kind="x"):
        def filled(match):
            hole = match[1]
            if hole in grammar.WORDS:
                return self.fill(self.choose(grammar.WORDS[hole]), 0)
            rank = "array" if hole.isupper() else "scalar" if hole.endswith("0") else None
            return f"({self.expression(hole[0].lower(), depth, rank)})"

        template = template.replace("@a", f"${kind}").replace("@A", f"${kind.upper()}")
        return re.sub(r"\$(\w+)", filled, template)

    def expression(self, kind, depth, rank=None):
        is_leaf = depth <= 0 or self.random.random() < 0.1

        def attempt():
            text = self._leaf(kind, rank) if is_leaf else self._compound(kind, depth)
            value = self.value(text)
            if kind_of(value) not in ADMITTED[kind] or np.size(value) > MOST_ELEMENTS // 4:
                raise Unfit
            if rank and (rank == "array") != bool(np.ndim(value)):
                raise Unfit
            return text

        return retry(attempt)

    def view(self, name):
        if self.random.random() < 0.5:
            return f"{name}[{self.index(name)}]"
        return self.fill(self.choose(grammar.VIEWS).replace("@A", name), 0)

    def index(self, name, is_element=False):
        shape = np.shape(self.variables[name])
        if is_element or self.random.random() < (0.4 if self.counters else 0.1):
            return ", ".join(self._position(size) for size in shape)
        if self.random.random() < 0.1:
            return self._mask_of(name)
        parts = [self._part(size) for size in shape[: self.random.randint(1, len(shape))]]
        if self.random.random() < 0.12:
            parts.insert(self.random.randint(0, len(parts)), self.choose(["None", "..."]))
        return ", ".join(parts)

    def _leaf(self, kind, rank):
        letters = {"n": "nmijk", "x": "xq"}.get(kind, kind)
        if not self.names(letters) or self.random.random() < 0.15:
            letters += {"x": "nmijk", "z": "xn"}.get(kind, "")
        names = self.names(letters, arrays=rank == "array")
        if kind == "m" and (not names or self.random.random() < 0.6):
            other = self.choose(self.names("nxq", arrays=rank == "array"))
            return self._test(self._part_of(other, rank), other[0])
        if rank != "array" and (not names or self.random.random() < 0.2):
            return self.fill(self.choose(grammar.CONSTANTS[kind]), 0)
        is_latest = self.random.random() < 0.3  # So that little is computed and never used.
        return self._part_of(self.choose(names[-1:] if is_latest else names), rank)

    def _part_of(self, name, rank):
        if not np.ndim(self.variables[name]):
            return name
        if rank == "scalar" or self.random.random() < (0.6 if self.counters else 0.25):
            return f"{name}[{self.index(name, is_element=rank == 'scalar')}]"
        return name

    def _compound(self, kind, depth):
        if self.may_break and self.random.random() < 0.3:
            return self.fill(self.choose(grammar.BREAKS[kind]), depth - 1)
        tables = [grammar.OWN[kind]] * 3
        if kind != "q":
            tables += [grammar.VIEWS, grammar.MOVES]
        if kind in "nxz":
            tables += [grammar.ALGEBRA] * 4 + [grammar.ORDER] * (kind != "z")
        return self.fill(self.choose(self.choose(tables)), depth - 1, kind)

    def _test(self, text, letter):
        if letter in "xz":
            return self.fill(f"{f'abs({text})' if letter == 'z' else text} > $threshold", 0)
        return self.fill(f"{text} $compare 1", 0)

    def _mask_of(self, name):
        shape = np.shape(self.variables[name])
        alike = [
            other
            for other in self.names("mnxzq", arrays=True)
            if np.shape(self.variables[other]) in (shape, shape[:1])
        ]
        other = self.choose(alike)
        return self._test(other, other[0])

    def _position(self, size):
        if self.counters and self.random.random() < 0.8:
            return self.choose(self.counters) + self.choose(["", "", "", " - 1", f" % {size or 1}"])
        if (integers := self.names("n")) and self.random.random() < 0.15:
            return f"{self._part_of(self.choose(integers), 'scalar')} % {size or 1}"
        return self.choose(["0", "1", "-1", "-2"])

    def _part(self, size):
        draw = self.random.random()
        if draw < 0.3:
            return self._position(size)
        if draw < 0.4:
            computed = [f"{name} % {size or 1}" for name in self.names("n", arrays=True)]
            return self.choose(["[1, 0]", "[0, -1, 0]", *computed])
        if draw < (0.75 if self.counters else 0.45):
            return self.choose(MOVING_SLICES).format(self._position(size))
        return self.choose(SLICES)
