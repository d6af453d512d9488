"""Prove that a program is well formed, and stays inside its tensors at every allowed size.

Generated code trusts its graph. So this trusts nothing, and asks nothing of the compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import GROUPS, PANEL, WORD_BYTES
from stridewise.export import _sizes, _trees
from stridewise.export._contents import ERRORS, Case, Contents, Input, Operation, Weight
from stridewise.export._sizes import Point, Undecided
from stridewise.export._vocabulary import (
    CONVOLUTIONS,
    DECODERS,
    ELEMENTWISE,
    FORMS,
    POSITIONS,
    PRODUCTS,
    REDUCTIONS,
    SCANS,
    SCATTERS,
)
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import Shape
from stridewise.ir.ops import INSTRUCTIONS
from stridewise.ir.symbolic import Index, Symbol

LARGEST = 1 << 52  # No size, stride or count of elements exceeds this, so no address overflows.
FAMILIES = {
    "reduction": REDUCTIONS,
    "scan": SCANS,
    "scatter": SCATTERS,
    "convolution": CONVOLUTIONS,
}


class Invalid(Exception):
    """What is wrong with a program, and if it depends on sizes, some at which it is."""

    def __init__(self, problem: str, point: Point | None = None) -> None:
        super().__init__(problem)
        self.point = point


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def verify(contents: Contents) -> None:
    _verify_signature(contents)
    _require(contents.cases, "it has no graph")
    count = _count_tensors([contents.result])
    for number, case in enumerate(contents.cases):
        try:
            CaseVerifier(case, contents.inputs, contents.weights).verify()
            taken = {x.key: contents.weights[x.key] for x in case.operations if x.is_weight}
            memories = {weight.tensor._storage for weight in taken.values()}
            _require(len(memories) == len(taken), "it takes one memory under two names")
            _require(len(case.outputs) == count, "it has the wrong number of outputs")
            types = [
                [c.operations[at].dtype for at in c.outputs] for c in (case, contents.cases[0])
            ]
            _require(types[0] == types[1], "its outputs' dtypes differ from the first graph's")
        except Invalid as error:
            raise Invalid(f"graph {number}: {error}", error.point) from None


def _verify_signature(contents: Contents) -> None:
    count = _count_tensors(list(contents.arguments.values()))
    _require(count == len(contents.inputs), "its arguments do not match its inputs")
    given: set[Symbol] = set()
    for size in (size for each in contents.inputs for size in each.shape):
        varying = {term: factor for term, factor in symbolic.terms_of(size).items() if term}
        symbols = _sizes.symbols_in(size)
        is_linear = len(symbols) < 2 and list(varying) == [(symbol,) for symbol in symbols]
        _require(is_linear and min(varying.values(), default=1) > 0, f"an input has size {size}")
        given.update(symbols)
    _require(given == contents.region.keys(), "a dimension is not the size of any input")
    for symbol, values in contents.region.items():
        ranges = [case.region[symbol] for case in contents.cases]
        is_inside = all(each and each[0] in values and each[-1] in values for each in ranges)
        _require(is_inside and symbol.hint in values, f"the ranges of {symbol.name} disagree")


def _count_tensors(trees: Sequence[_trees.Tree]) -> int:
    numbers = [number for tree in trees for number in _trees.tensor_numbers(tree)]
    _require(numbers == list(range(len(numbers))), "its tensors are not numbered in order")
    return len(numbers)


class CaseVerifier:
    """Each method below `_operation` is named after the operation that it verifies."""

    def __init__(self, case: Case, inputs: Sequence[Input], weights: dict[str, Weight]) -> None:
        self.case, self.inputs, self.weights = case, inputs, weights
        self._where_negative = functools.cache(lambda x: _sizes.where_negative(x, case.region))
        self._magnitude = functools.cache(lambda x: _sizes.magnitude(x, case.region))

    def verify(self) -> None:
        for at, operation in enumerate(self.case.operations):
            place = f"operation {at} ({operation.op}, from {operation.source})"
            try:
                self._operation(operation, [self._earlier(x, at) for x in operation.inputs])
            except Invalid as error:
                raise Invalid(f"{place}: {error}", error.point) from None
            except Undecided:
                raise Invalid(f"{place}: its sizes are too involved to verify") from None
        self._results()

    def _earlier(self, at: int, end: int) -> Operation:
        _require(0 <= at < end, f"it uses operation {at}, which does not come before it")
        return self.case.operations[at]

    def _results(self) -> None:
        case, end = self.case, len(self.case.operations)
        for at in case.outputs:
            self._earlier(at, end)
        for check in case.checks:
            failed, culprit = self._earlier(check.failed, end), self._earlier(check.culprit, end)
            is_flag = failed.dtype is dtypes.bool_ and failed.shape == culprit.shape == ()
            _require(is_flag and check.error in ERRORS, "a check is malformed")
        for target, last in case.writes:
            at, first = last, self._earlier(last, end)
            while first.op == "write":
                at, first = first.inputs[0], case.operations[first.inputs[0]]
            _require(at != last, "a written value is not a write")
            _require(at == target and first.is_given, "a write does not start from its target")
        for written in case.written():
            twins = [x for x in case.operations if (x.op, x.attrs) == (written.op, written.attrs)]
            _require(len(twins) == 1, "a written tensor enters the graph twice")
        _require(len(dict(case.writes)) == len(case.writes), "a tensor is written twice")

    def _nonnegative(self, size: Index, problem: str) -> None:
        if (point := self._where_negative(size)) is not None:
            when = f" when {_sizes.point_text(point)}" if point else ""
            raise Invalid(problem + when, point)

    def _equal(self, first: Shape, second: Shape, problem: str) -> None:
        _require(len(first) == len(second), problem)
        for a, b in zip(first, second):
            self._nonnegative(a - b, problem)
            self._nonnegative(b - a, problem)

    def _small(self, *sizes: Index) -> None:
        _require(max(map(self._magnitude, sizes), default=0) <= LARGEST, "a size is too large")

    def _operation(self, operation: Operation, inputs: list[Operation]) -> None:
        op, shape, form = operation.op, operation.shape, FORMS[operation.op]
        _require(len(inputs) in form.inputs, f"it cannot have {len(inputs)} inputs")
        _require(not inputs or inputs[0].dtype in form.dtypes, "it does not take this dtype")
        _require(tuple(sorted(operation.order)) == index_maps.natural_order(shape), "bad order")
        count = 1
        for size in shape:
            count *= self._magnitude(size) or 1
            self._small(count)
            # Loops are built on the knowledge of which sizes are 0 or 1.
            self._nonnegative(size if isinstance(size, int) else size - 2, "a size is too small")
        if 0 in shape:
            _require(op in ("input", "constant", "convert"), "it has no elements")
        elif op not in PRODUCTS:
            _require(all(0 not in each.shape for each in inputs), "an input has no elements")
        if op in ELEMENTWISE:
            self._elementwise(operation, inputs)
            return
        dtype = dtypes.float32 if op in DECODERS else inputs[0].dtype if inputs else operation.dtype
        dtype = dtypes.int64 if op in POSITIONS else dtype
        _require(operation.dtype is dtype, "it has the wrong dtype")
        name = next((name for name, members in FAMILIES.items() if op in members), op)
        getattr(self, f"_{name}")(operation, *inputs)

    def _input(self, operation: Operation) -> None:
        _require(operation.attrs["number"] < len(self.inputs), "there is no such input")
        given = self.inputs[operation.attrs["number"]]
        self._equal(operation.shape, given.shape, f"it lacks the shape of {given.name}")
        is_contiguous = operation.order == index_maps.natural_order(operation.shape)
        _require(operation.dtype is given.dtype and is_contiguous, "wrong dtype or order")

    def _weight(self, operation: Operation) -> None:
        _require(operation.attrs["name"] in self.weights, "there is no such weight")
        spec = self.weights[operation.attrs["name"]].tensor._spec
        _require(spec.is_dense, "the weight has gaps or repeats")
        stored = spec.shape, spec.dtype, index_maps.order_of(spec.shape, spec.strides)
        is_same = (operation.shape, operation.dtype, operation.order) == stored
        _require(is_same, "its shape, dtype or order is not the weight's")

    def _constant(self, operation: Operation) -> None:
        value, dtype = operation.attrs["value"], operation.dtype
        kind = bool if dtype is dtypes.bool_ else float if dtype.is_floating_point else int
        _require(value is None or type(value) is kind, f"{value!r} is no {dtype.name}")
        if type(value) is int:
            limits = dtypes.iinfo(dtype)
            _require(limits.min <= value <= limits.max, f"{value} is no {dtype.name}")

    def _size(self, operation: Operation) -> None:
        self._small(operation.attrs["size"])

    def _iota(self, operation: Operation) -> None:
        _require(operation.dtype is dtypes.int64, "it must be int64")

    def _elementwise(self, operation: Operation, inputs: list[Operation]) -> None:
        _require(all(each.shape == operation.shape for each in inputs), "its shapes differ")
        rule = INSTRUCTIONS[operation.op]
        if not rule.gives_any:
            first, *others = [each.dtype for each in inputs[rule.conditions :]]
            expected = rule.gives or first
            is_uniform = set(others) <= {first} and first not in dtypes.HALVES
            _require(is_uniform and operation.dtype is expected, "its dtypes do not agree")

    def _reduction(self, operation: Operation, source: Operation) -> None:
        dims = operation.attrs["dims"]
        _require(len(set(dims) & set(range(len(source.shape)))) == len(dims), "bad dims")
        kept = tuple([1 if dim in dims else size for dim, size in enumerate(source.shape)])
        _require(operation.shape == kept, "wrong shape")

    def _scan(self, operation: Operation, *inputs: Operation) -> None:
        _require(operation.attrs["dim"] in operation.order, "bad dim")
        types = {(each.shape, each.dtype) for each in (operation, *inputs)}
        _require(len(types) == 1, "its shapes or dtypes differ")

    def _ranked(self, operation: Operation, source: Operation, start: Operation) -> None:
        """The first rank is data, which kernels clamp."""
        dim, shape = operation.attrs["dim"], operation.shape
        _require(dim < len(shape) == len(source.shape), "bad dim")
        _require(
            (*shape[:dim], source.shape[dim], *shape[dim + 1 :]) == source.shape, "wrong shape"
        )
        self._nonnegative(source.shape[dim] - shape[dim], "it ranks more elements than there are")
        _require((start.shape, start.dtype) == ((), dtypes.int64), "its first rank is no int64")
        is_median = shape[dim] == 1 and not operation.attrs["descending"]
        _require(is_median or not operation.attrs["finds_nan"], "only one rank can give way to NaN")

    def _true_positions(self, operation: Operation, mask: Operation) -> None:
        _require(len(operation.shape) == len(mask.shape) == 1, "it needs vectors")

    def _as_strided(self, operation: Operation, source: Operation) -> None:
        self._inside(operation, operation.shape, source)

    def _write(self, operation: Operation, target: Operation, value: Operation) -> None:
        is_same = (operation.shape, operation.order) == (target.shape, target.order)
        _require(is_same and value.dtype is target.dtype, "it changes its target's type")
        self._inside(operation, value.shape, target)

    def _inside(self, operation: Operation, shape: Shape, source: Operation) -> None:
        strides, offset = operation.attrs["strides"], operation.attrs["offset"]
        _require(len(strides) == len(shape), "it needs a stride for each dimension")
        self._small(offset, *strides)
        first = last = offset
        for size, stride in zip(shape, strides):
            self._small(self._magnitude(size) * self._magnitude(stride))
            if self._where_negative(stride) is None:
                last = last + (size - 1) * stride
            else:
                self._nonnegative(-stride, "a stride changes its sign")
                first = first + (size - 1) * stride
        self._nonnegative(first, "it reaches before the start of its source")
        self._nonnegative(source.numel - 1 - last, "it reaches beyond the end of its source")

    def _gather(self, operation: Operation, source: Operation, *indices: Operation) -> None:
        """The indices are data. Kernels clamp them, whether or not the graph has its checks."""
        _require(len(indices) <= len(source.shape), "it has more indices than dimensions")
        _require(all(each.dtype is dtypes.int64 for each in indices), "indices must be int64")
        rest = source.shape[len(indices) :]
        _require(all(each.shape + rest == operation.shape for each in indices), "wrong shape")

    def _scatter(
        self, operation: Operation, target: Operation, values: Operation, *indices: Operation
    ) -> None:
        is_same = operation.shape == target.shape and values.dtype is target.dtype
        _require(is_same, "it changes its target's type")
        self._gather(values, target, *indices)

    def _matmul(self, operation: Operation, a: Operation, b: Operation) -> None:
        _require(min(len(a.shape), len(b.shape)) >= 2 and a.dtype is b.dtype, "needs two matrices")
        _require(a.shape[-1] == b.shape[-2], "its inner sizes differ")
        shape = (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        _require(operation.shape == shape, "wrong shape")

    def _convolution(self, operation: Operation, a: Operation, b: Operation) -> None:
        """The gradients relate the same three shapes as the convolution does."""
        x, weight, y = {
            "convolution": (a.shape, b.shape, operation.shape),
            "convolution_input_gradient": (operation.shape, b.shape, a.shape),
            "convolution_weight_gradient": (a.shape, operation.shape, b.shape),
        }[operation.op]
        attrs, rank = operation.attrs, len(x) - 2
        stride, padding, dilation = attrs["stride"], attrs["padding"], attrs["dilation"]
        ranks = {len(weight) - 2, len(y) - 2, len(stride), len(padding), len(dilation)}
        _require(ranks == {rank} and rank > 0 and a.dtype is b.dtype, "ranks or dtypes differ")
        groups, numbers = attrs["groups"], (*stride, *padding, *dilation)
        _require(min(groups, *stride, *dilation) > 0 and max(numbers) < 2**24, "bad geometry")
        _require(_are_fixed(weight[2:]), "the sizes of its filters must be fixed and positive")
        filters = _sizes.quotient(weight[0], groups) * groups
        channels = (x[0], weight[0], weight[0], weight[1] * groups)
        self._equal((y[0], y[1], filters, x[1]), channels, "its channels do not agree")
        for dim in range(rank):
            room = x[2 + dim] + 2 * padding[dim] - (weight[2 + dim] - 1) * dilation[dim] - 1
            self._nonnegative(room, "its filters are larger than its input")
            self._equal((y[2 + dim],), (_sizes.quotient(room, stride[dim]) + 1,), "wrong shape")

    def _unpack(self, operation: Operation, words: Operation, scales: Operation) -> None:
        per_word, group = operation.attrs["per_word"], operation.attrs["group"]
        _require(len(operation.shape) == 2 and _are_fixed(operation.shape), "needs a fixed matrix")
        rows, depth = map(symbolic.hint, operation.shape)
        is_whole = (
            per_word in (4, 8) and group in GROUPS and not (group % per_word or depth % group)
        )
        _require(is_whole, "its words and groups do not divide its rows")
        panels = -(-rows // PANEL)
        _require(words.shape == (panels, depth // per_word, PANEL, WORD_BYTES), "wrong words")
        expected = (panels, depth // group, PANEL), dtypes.bfloat16
        _require((scales.shape, scales.dtype) == expected, "wrong scales")

    def _dequantize(self, operation: Operation, codes: Operation, *by_group: Operation) -> None:
        shape, group = operation.shape, operation.attrs["group"]
        _require(shape and codes.shape == shape and _are_fixed(shape[-1:]), "wrong shape")
        _require(group in GROUPS and shape[-1] % group == 0, "its groups do not divide its rows")
        _require(operation.attrs["least"] in (-127, -128), "its least code is no int8's")
        for each, dtype in zip(by_group, (dtypes.float32, dtypes.int32)):
            expected = (*shape[:-1], shape[-1] // group), dtype
            _require((each.shape, each.dtype) == expected, "wrong scales or sums")

    def _attention(self, operation: Operation, *inputs: Operation) -> None:
        (query, key, value), masks = [each.shape for each in inputs[:3]], inputs[3:]
        _require(min(map(len, (query, key, value))) >= 2, "it needs matrices")
        _require(all(0 not in each.shape for each in inputs), "an input has no elements")
        is_narrow = (
            _are_fixed((key[-1], value[-1])) and symbolic.greatest(key[-1] + value[-1]) <= 1024
        )
        _require(is_narrow, "the widths of its heads must be fixed, and 1,024 at most together")
        agree = (query[:-2], query[-1], value[:-1]) == (key[:-2], key[-1], key[:-1])
        _require(agree and operation.shape == (*query[:-1], value[-1]), "its shapes do not agree")
        _require(all(each.shape == (*query[:-1], key[-2]) for each in masks), "a mask does not fit")
        others = {x.dtype for x in inputs[:3]} | {x.dtype for x in masks} - {dtypes.bool_}
        _require(others == {operation.dtype}, "its dtypes do not agree")


def _are_fixed(sizes: Shape) -> bool:
    return all(isinstance(size, int) and size > 0 for size in sizes)


def _broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes]):
        others = set(sizes) - {1}
        _require(len(others) < 2, "its batches do not broadcast")
        result.append(others.pop() if others else 1)
    return tuple(result)
