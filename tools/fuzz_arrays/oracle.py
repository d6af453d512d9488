"""Whether NumPy's answer to a call is the only right one, and how far rounding may move it."""

import ast
import math

import numpy as np

from tools.fuzz_arrays.grammar import THRESHOLD

TOLERANCES = {16: 1e-2, 32: 2e-5, 64: 1e-11}  # By bits, of the largest float that a call sees.
MOST_STEPS, MOST_ELEMENTS, LARGEST_INT, LARGEST_FLOAT = 20_000, 1000, 2**40, 1e4


class Unfit(BaseException):
    """A call, or a piece of a program, that proves nothing. No program catches this."""


class Watch:
    """Sees every value of one call in plain NumPy."""

    def __init__(self):
        self.steps, self.largest, self.precision, self.margin = 0, 1.0, TOLERANCES[64], math.inf

    @property
    def tolerance(self):
        return self.precision * self.largest

    def function(self, program):
        """The program's function, reporting to this."""
        source = ast.unparse(_Reporting().visit(ast.parse(program.function)))
        namespace = program._replace(function=source).load()
        namespace["watch"] = self
        return namespace["f"]

    def seen(self, value):
        self.steps += 1
        if self.steps > MOST_STEPS or (type(value) is int and abs(value) > LARGEST_INT):
            raise Unfit
        if isinstance(value, (np.ndarray, np.inexact, float, complex)):
            self._measure(np.asarray(value))
        return value

    def compared(self, value):
        distances = np.abs(np.asarray(value, float) - THRESHOLD)
        self.margin = min(self.margin, np.fmin.reduce(distances, None, initial=math.inf))
        return value

    def stored(self, value):
        """NumPy does not copy some overlapping vectors, and then its order of writing shows."""
        return value.copy() if isinstance(value, np.ndarray) else value

    def _measure(self, values):
        if values.dtype.kind in "fc":
            self.precision = max(self.precision, TOLERANCES[np.finfo(values.dtype).bits])
            self.largest = float(np.fmax.reduce(np.abs(values), None, initial=self.largest))
        is_undefined = values.dtype.kind == "c" and np.isnan(values).any()  # In which part?
        if values.size > MOST_ELEMENTS or self.largest > LARGEST_FLOAT or is_undefined:
            raise Unfit


class _Reporting(ast.NodeTransformer):
    def visit(self, node):
        self.generic_visit(node)
        match node:
            case ast.Compare(comparators=[ast.Constant(value)]) if value == THRESHOLD:
                node.left = _report("compared", node.left)
            case ast.Assign(targets=[ast.Subscript()]):
                node.value = _report("stored", node.value)
            case ast.BinOp() | ast.Call() | ast.Name(ctx=ast.Load()):
                return _report("seen", node)
        return node


def _report(method, node):
    return ast.Call(ast.Attribute(ast.Name("watch"), method), [node], [])
