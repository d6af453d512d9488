"""A merge sort of int64 in which no branch depends on the data.

Blocks of a few vectors are sorted in registers by a bitonic network. Two runs then merge a block
at a time: the next block of either joins what is held back, and the lesser half of them is done.
"""

from __future__ import annotations

from stridewise.codegen.cpu.irregular.keys import GREATEST
from stridewise.codegen.cpu.llvm import I64, POINTER, Module, Value, Variable

VECTORS = 4  # In a block. Their comparisons overlap.
PADDING = 64  # Whatever the processor, it is a multiple of a block.

Block = list[Value]


def merge_sort(words: Value, spare: Value, count: Value) -> Value:
    """Sort some words, and return which of the two areas has them. Both need `PADDING` more."""
    function = words.function
    if "merge_sort" not in function.module.functions:
        _Sorter(function.module).define()
    return function.call(POINTER, "merge_sort", words, spare, count)


class _Sorter:
    def __init__(self, module: Module) -> None:
        parameters = {"words": POINTER, "spare": POINTER, "count": I64}
        self.function = module.define("merge_sort", POINTER, **parameters)
        self.lanes = module.target.vector_bits // 64
        self.block = VECTORS * self.lanes

    def define(self) -> None:
        function, (words, spare, count) = self.function, self.function.parameters
        self._store(words, count, [function.constant(I64.times(self.lanes), GREATEST)] * VECTORS)
        size = (count + (self.block - 1)) & -self.block
        with function.loop(0, size, self.block) as at:
            self._store(words, at, _sorted(self._load(words, at)))
        source, target, run = map(Variable, (words, spare, size.like(self.block)))
        with function.forever() as done:
            length, old, new = run.get(), source.get(), target.get()
            function.require(length < size, done)
            with function.loop(0, (size - 1) // (2 * length) + 1) as pair:
                start = pair * length * 2
                middle, end = ((start + length * runs).at_most(size) for runs in (1, 2))
                self._merge(old, new, start, middle, end)
            for variable, value in ((source, new), (target, old), (run, 2 * length)):
                variable.set(value)
        function.leave(source.get())

    def _merge(self, source: Value, target: Value, start: Value, middle: Value, end: Value) -> None:
        held = list(map(Variable, self._load(source, start)))
        left, right = Variable(start + self.block), Variable(middle)
        with self.function.loop(start, end - self.block, self.block) as at:
            a, b = left.get(), right.get()
            is_less = source.item(a, I64) < source.item(b, I64)
            takes_left = (a < middle) & (is_less | (b >= end))
            left.set(takes_left.select(a + self.block, a))
            right.set(takes_left.select(b, b + self.block))
            both = _merged([x.get() for x in held], self._load(source, takes_left.select(a, b)))
            self._store(target, at, both[:VECTORS])
            for variable, vector in zip(held, both[VECTORS:]):
                variable.set(vector)
        self._store(target, end - self.block, [x.get() for x in held])

    def _load(self, memory: Value, at: Value) -> Block:
        starts = [memory.offset(at + lane, I64) for lane in range(0, self.block, self.lanes)]
        return [start.load(I64.times(self.lanes)) for start in starts]

    def _store(self, memory: Value, at: Value, block: Block) -> None:
        for number, vector in enumerate(block):
            memory.offset(at + number * self.lanes, I64).store(vector)


def _sorted(block: Block) -> Block:
    if half := len(block) // 2:
        return _merged(_sorted(block[:half]), _sorted(block[half:]))
    (vector,) = block
    for run in (1 << level for level in range(vector.type.lanes.bit_length() - 1)):
        vector = _cleaned_lanes(_exchanged(vector, 2 * run - 1, run), run)
    return [vector]


def _merged(first: Block, second: Block) -> Block:
    """One rises and the other, reversed, falls: together they are bitonic."""
    lanes = range(first[0].type.lanes)[::-1]
    return _cleaned(first + [vector.shuffle(lanes) for vector in reversed(second)])


def _cleaned(block: Block) -> Block:
    """A bitonic sequence, sorted."""
    if not (half := len(block) // 2):
        return [_cleaned_lanes(block[0], block[0].type.lanes)]
    pairs = list(zip(block[:half], block[half:]))
    lesser, greater = [a.at_most(b) for a, b in pairs], [a.at_least(b) for a, b in pairs]
    return _cleaned(lesser) + _cleaned(greater)


def _cleaned_lanes(vector: Value, run: int) -> Value:
    """Each run of so many lanes is bitonic."""
    while run := run // 2:
        vector = _exchanged(vector, run, run)
    return vector


def _exchanged(vector: Value, flipped: int, upper: int) -> Value:
    """Order the lanes that differ in the bits `flipped`. That with bit `upper` gets the greater."""
    lanes = range(vector.type.lanes)
    partner = vector.shuffle([lane ^ flipped for lane in lanes])
    lesser, greater = vector.at_most(partner), vector.at_least(partner)
    return lesser.shuffle([lane + len(lanes) * bool(lane & upper) for lane in lanes], greater)
