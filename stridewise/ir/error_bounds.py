"""The interpreter, with a bound on how far rounding alone can move each element.

A fixed tolerance cannot tell a fault from a long sum or a cancellation. A running bound can: it
is wide just where the order of a sum, a fused multiply-add or another `exp` would matter.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.runtime.memory import Array
from stridewise.ir.graph import Node
from stridewise.ir.interpreter import Interpreter, Sizes
from stridewise.ir.ops import OPERATIONS, Accuracy, Kind

UNKNOWN = np.inf  # The bound of an element that may be anything.
LONGEST_RUN = 512  # No float32 sum adds more terms than this one after another.
FUNCTION_ULPS = 16
ERRATIC = (Accuracy.ERRATIC, Accuracy.MODULAR)


class Estimate(NamedTuple):
    """A tensor, and how far from it each element of a right answer can be."""

    value: Array
    bound: Array

    @classmethod
    def exact(cls, value: Array) -> Estimate:
        return cls(value, np.broadcast_to(0.0, value.shape))

    def violations(self, actual: Array) -> Array:
        """Which elements rounding cannot explain."""
        with np.errstate(all="ignore"):
            return _distance(actual, self.value) > self.bound


class Estimator:
    """Evaluates one node at a time. Calls are for the caller to answer."""

    def __init__(self, sizes: Sizes) -> None:
        self._interpreter = Interpreter(sizes)

    def run(self, node: Node, inputs: list[Estimate]) -> Estimate:
        operation = node.operation
        with np.errstate(all="ignore"):
            if operation.kind is Kind.REDUCTION:
                return self._reduction(node, inputs[0])
            if operation.kind is Kind.SCAN:
                return self._scan(node, inputs)
            if operation.kind is Kind.PRODUCT:
                return self.product(node, *inputs)
            if operation.kind is Kind.SEGMENTED:
                factors = len(node.factors)
                return self._segmented(node, inputs[:factors], inputs[factors])
            if (count := operation.indices_from) is not None:
                return self._indexed(node, inputs[:count], inputs[count:])
            value = self._interpreter.run(node, [each.value for each in inputs])
            if operation.kind is Kind.ELEMENTWISE:
                bound = self._inherited(node, inputs, value) + _rounding(node, inputs, value)
            elif operation.kind is Kind.DECODE:
                bound = UNKNOWN if any(each.bound.any() for each in inputs) else 0.0
            elif inputs:  # It only moves elements, so it moves their bounds.
                bound = self._in_float64(node, [each.bound for each in inputs])
            else:
                bound = UNKNOWN if node.is_undefined else 0.0
            return _estimate(value, bound)

    def product(self, node: Node, a: Estimate, b: Estimate) -> Estimate:
        """A `dot`, or a call that sums products of its two operands as one does."""

        def summed(first: Array, second: Array) -> Array:
            if kernel := node.attrs.get("kernel"):
                return kernel.primitive.kernel(np, first, second, **kernel.attrs)
            return self._in_float64(node, [first, second])

        with np.errstate(all="ignore"):
            exact = summed(*[each.value.astype(np.float64) for each in (a, b)])
            size = summed(*[_magnitude(each.value) for each in (a, b)])
            most = summed(*[_magnitude(each.value) + each.bound for each in (a, b)])
            steps = 1 + summed(*[np.ones(each.value.shape) for each in (a, b)])
            summing, result = dtypes.finfo(dtypes.computed_in(node.dtype)), dtypes.finfo(node.dtype)
            error = np.minimum(steps, 2 * LONGEST_RUN) * summing.eps + result.eps
            bound = np.where(most > result.max, UNKNOWN, most - size + error * (most + result.tiny))
            return _estimate(exact.astype(node.dtype.numpy), bound)

    def unknown(self, node: Node) -> Estimate:
        """A value for a node of which nothing is known."""
        return self.run(
            dataclasses.replace(node, op="constant", inputs=(), attrs={"value": None}), []
        )

    def _in_float64(self, node: Node, inputs: list[Any]) -> Array:
        return self._interpreter.run(dataclasses.replace(node, dtype=dtypes.float64), inputs)

    def _inherited(self, node: Node, inputs: list[Estimate], value: Array) -> Array:
        """How far an elementwise result moves when its operands move within their bounds."""
        accuracy = node.operation.accuracy
        if node.operation.conditions:
            condition, a, b = inputs
            chosen = np.where(condition.value, a.bound, b.bound)
            either = _distance(a.value, b.value) + np.maximum(a.bound, b.bound)
            return np.where(condition.bound > 0, either, chosen)
        slack = sum(each.bound for each in inputs)
        if not np.any(slack):
            return 0.0
        if accuracy is Accuracy.THRESHOLD:
            is_close = _distance(inputs[0].value, inputs[1].value) <= slack
            return np.where(is_close & (slack > 0), UNKNOWN, 0.0)
        bound = np.where(np.isinf(slack) | _may_wrap(accuracy, inputs), UNKNOWN, 0.0)
        for probe in itertools.product(*map(_extremes, inputs)):
            bound = np.maximum(bound, _distance(self._interpreter.run(node, list(probe)), value))
        if accuracy in ERRATIC:  # A jump or a pole may lie between the probes.
            bound = np.where(bound > 4 * slack + 0.1 * _magnitude(value), UNKNOWN, bound)
        return bound

    def _reduction(self, node: Node, source: Estimate) -> Estimate:
        def reduced(op: str, array: Array) -> Array:
            return self._in_float64(dataclasses.replace(node, op=op), [array])

        if not _rounds(node, node.operation.combiner):
            value = self._interpreter.run(node, [source.value])
            return _estimate(value, reduced("amax", source.bound))
        exact = reduced(node.op, source.value.astype(np.float64))
        limits, size = dtypes.finfo(node.dtype), _magnitude(source.value) + source.bound
        count = math.prod(source.value.shape[dim] for dim in node.attrs["dims"])
        if node.op == "sum":
            steps = count if node.dtype is dtypes.float64 else min(count, LONGEST_RUN)
            total = reduced("sum", size)
            bound = reduced("sum", source.bound) + steps * limits.eps * total
            may_leave_range = total > limits.max
        else:
            bound = reduced("prod", size) * (1 + limits.eps) ** count - _magnitude(exact)
            exponents = abs(np.log(np.where(size > 0, size, 1)))
            may_leave_range = reduced("sum", exponents) > -math.log(limits.tiny)
        return _estimate(exact.astype(node.dtype.numpy), np.where(may_leave_range, UNKNOWN, bound))

    def _scan(self, node: Node, inputs: list[Estimate]) -> Estimate:
        def scanned(op: str, *arrays: Array) -> Array:
            return self._in_float64(dataclasses.replace(node, op=op), list(arrays))

        if not _rounds(node, node.operation.combiner):
            value = self._interpreter.run(node, [each.value for each in inputs])
            return _estimate(value, scanned("cummax", inputs[0].bound))
        exact = scanned(node.op, *[each.value.astype(np.float64) for each in inputs])
        size = scanned(node.op, *[_magnitude(each.value) for each in inputs])
        most = scanned(node.op, *[_magnitude(each.value) + each.bound for each in inputs])
        limits, steps = dtypes.finfo(node.dtype), 4 * exact.shape[node.attrs["dim"]]
        error = 2 * limits.eps + steps * dtypes.finfo(dtypes.float64).eps  # It runs in float64.
        bound = np.where(most > limits.max, UNKNOWN, most - size + error * (most + limits.tiny))
        return _estimate(exact.astype(node.dtype.numpy), bound)

    def _segmented(self, node: Node, factors: list[Estimate], starts: Estimate) -> Estimate:
        def combined(arrays: list[Array], op: str = node.op) -> Array:
            return self._in_float64(dataclasses.replace(node, op=op), [*arrays, starts.value])

        if starts.bound.any():
            return self.unknown(node)
        if node.operation.of_segments != "sum" or not node.dtype.is_floating_point:
            value = self._interpreter.run(node, [each.value for each in (*factors, starts)])
            slack = sum(each.bound for each in factors) + np.zeros(factors[-1].value.shape)
            worst = np.maximum(combined([slack], "segment_amax"), 0)
            return _estimate(value, worst.max(node.attrs["dims"], keepdims=True))
        exact = combined([each.value.astype(np.float64) for each in factors])
        size = combined([_magnitude(each.value) for each in factors])
        most = combined([_magnitude(each.value) + each.bound for each in factors])
        steps, limits = (
            combined([np.ones(x.value.shape) for x in factors]),
            dtypes.finfo(node.dtype),
        )
        bound = most - size + (steps + 1) * limits.eps * (most + limits.tiny)
        return _estimate(
            exact.astype(node.dtype.numpy), np.where(most > limits.max, UNKNOWN, bound)
        )

    def _indexed(self, node: Node, data: list[Estimate], positions: list[Estimate]) -> Estimate:
        indices = [each.value for each in positions]
        if any(each.bound.any() for each in positions):
            return self.unknown(node)
        value = self._interpreter.run(node, [*[each.value for each in data], *indices])

        def moved(op: str, measure: Callable[[Estimate], Array]) -> Array:
            operands = [*map(measure, data), *indices]
            return self._in_float64(dataclasses.replace(node, op=op), operands)

        if not node.attrs.get("accumulate"):
            return _estimate(value, moved(node.op, lambda x: x.bound))
        bound = moved("scatter", lambda x: x.bound)
        if _rounds(node, OPERATIONS[node.operation.reduction].combiner):
            limits, terms = (
                dtypes.finfo(node.dtype),
                moved("scatter", lambda x: np.ones(x.value.shape)),
            )
            total = moved(node.op, lambda x: _magnitude(x.value))
            if node.operation.reduction == "prod":
                bound = moved(node.op, lambda x: _magnitude(x.value) + x.bound) - total
                spread = moved(
                    "scatter", lambda x: abs(np.log(_magnitude(x.value) + (x.value == 0)))
                )
                bound = np.where(spread > -math.log(limits.tiny), UNKNOWN, bound)
            bound = bound + (terms - 1) * limits.eps * total
        return _estimate(value, bound)


def _rounds(node: Node, combiner: str) -> bool:
    return node.dtype.is_floating_point and OPERATIONS[combiner].accuracy is not Accuracy.EXACT


def _estimate(value: Array, bound: Array) -> Estimate:
    is_unknown = bound > 0 if value.dtype.kind in "biu" else np.isnan(bound)
    return Estimate(value, np.broadcast_to(np.where(is_unknown, UNKNOWN, bound), value.shape))


def _magnitude(value: Array) -> Array:
    """Zero for infinities and NaN, which no rounding error changes."""
    wide = abs(value.astype(np.float64))
    return np.where(np.isfinite(wide), wide, 0.0)


def _distance(a: Array, b: Array) -> Array:
    """Zero between two NaNs, and infinite between NaN and a number."""
    difference = abs(a.astype(np.float64) - b.astype(np.float64))
    # Large integers can differ and still be the same float.
    difference = np.where(np.isnan(difference) | (difference == 0), np.inf, difference)
    return np.where((a == b) | ((a != a) & (b != b)), 0.0, difference)


def _may_wrap(accuracy: Accuracy, inputs: list[Estimate]) -> Array:
    """Where an operand's range is a good part of a period, so that its ends say too little."""
    if accuracy is Accuracy.MODULAR:
        (dividend, slack), (divisor, divisor_slack) = inputs
        period = _magnitude(divisor)
        return slack + _magnitude(dividend) / period * divisor_slack > 0.1 * period
    return accuracy is Accuracy.ERRATIC and inputs[0].bound > 0.1


def _extremes(operand: Estimate) -> list[Array]:
    """The ends of each element's range, and its point nearest to zero, where poles lie."""
    value, bound = operand
    if value.dtype.kind in "biu" or not bound.any():
        return [value]
    low, high = value.astype(np.float64) - bound, value.astype(np.float64) + bound
    return [
        np.where(bound > 0, each, value).astype(value.dtype)
        for each in (low, high, np.clip(0, low, high))
    ]


def _rounding(node: Node, inputs: list[Estimate], value: Array) -> Array:
    """The error that an elementwise operation adds of its own."""
    source, accuracy = inputs[0].value, node.operation.accuracy
    if node.operation.gives_any and value.dtype.kind in "iu" and source.dtype.kind not in "biu":
        return np.where(np.trunc(source.astype(np.float64)) == value, 0.0, UNKNOWN)  # Out of range.
    if accuracy is Accuracy.SIGN:  # NaN has no particular sign.
        return np.where(inputs[-1].value != inputs[-1].value, UNKNOWN, 0.0)
    if accuracy is Accuracy.EXACT or not node.dtype.is_floating_point:
        return 0.0
    limits, size = dtypes.finfo(node.dtype), _magnitude(value)
    if accuracy in (Accuracy.ROUNDED, Accuracy.FUSABLE):
        error = limits.eps * size
    else:  # Near their zeros, some functions are accurate only in absolute terms.
        error = FUNCTION_ULPS * (limits.eps * (size + (accuracy in ERRATIC)) + limits.tiny)
    if accuracy is Accuracy.FUSABLE:  # A multiply-add sees the product before it leaves the range.
        were_finite = np.isfinite(source) & np.isfinite(inputs[1].value)
        return np.where(were_finite & np.isinf(value), UNKNOWN, error + limits.eps * limits.tiny)
    return error
