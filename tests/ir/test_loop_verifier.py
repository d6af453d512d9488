"""Each test spoils sound loops in one way, which the verifier must name."""

from dataclasses import replace

import pytest

from stridewise import float16, float32, float64, int32
from stridewise.ir.loop_verifier import verify_loops
from stridewise.ir.loops import Expr, Kernel, Lookup, Phase, StageKind, guarded
from stridewise.ir.parser import parse_graph
from stridewise.ir.symbolic import Axis
from stridewise.ir.verifier import InvalidIR
from stridewise.passes.loops.fusion import fuse
from stridewise.passes.loops.lowering import lower

NEGATION = """
    symbol n hint=32
    %x: float32[ROWS, 50] = input
    %y: float32[ROWS, 50] = neg %x
    return %y
"""
CENTRING = """
    %x: float32[10, 50] = input
    %peaks: float32[10, 1] = amax %x dims=(1,)
    %spread: float32[10, 50] = view %peaks [i, 0]
    %centred: float32[10, 50] = sub %x, %spread
    return %centred
"""
CALL = """
    %x: float32[10] = input
    %y: float32[10] = neg %x
    %call = call %y cumsum dim=0 -> float32[10]
    %sums: float32[10] = result %call position=0
    return %sums
"""


def loops_of(text):
    program = fuse(lower(parse_graph(text)))
    verify_loops(program)
    return program


def assert_rejected(program, problem, *steps):
    with pytest.raises(InvalidIR, match=problem):
        verify_loops(replace(program, steps=list(steps)))


class Negation:
    """`for i < rows, j < 50: y[50*i + j] = neg(x[50*i + j])`, and parts to build others from."""

    def __init__(self, rows="1000"):
        self.program = loops_of(NEGATION.replace("ROWS", rows))
        (self.x,), (self.y,) = self.program.inputs, self.program.outputs
        (self.stage,) = self.program.steps[0].stages
        self.i, self.j = (axis.index for axis in self.stage.axes)
        self.at = self.stage.address

    def load(self, address, dtype=float32):
        return Expr("load", dtype, (), (address,), (self.x, 0))

    def applied(self, op, *dtypes):
        return Expr(op, float32, tuple(Expr("constant", each, detail=1) for each in dtypes))

    def shifted(self, by, condition):
        return guarded([condition], self.load(self.at + by), self.stage.value)

    def kernel(self, **changes):
        stage = replace(self.stage, **changes)
        return Kernel(self.stage.axes, (Phase((), (stage,)),), frozenset())


FAULTS = [
    ("an axis is out of scope", lambda n: n.kernel(value=n.load(Axis(5).index))),
    ("not in the loops of its axes", lambda n: n.kernel(axes=n.stage.axes[:1])),
    (
        "must span its phase",
        lambda n: n.kernel(kind=StageKind.REDUCE, op="sum", reduced=n.stage.axes[1:]),
    ),
    ("a value has another dtype", lambda n: n.kernel(value=Expr("constant", float64, detail=1))),
    ("a load has another", lambda n: n.kernel(value=Expr("convert", float32, (n.load(0, int32),)))),
    ("operands differ in dtype", lambda n: n.kernel(value=n.applied("add", float32, float64))),
    ("does not take this dtype", lambda n: n.kernel(value=n.applied("exp", float16))),
    ("wrong dtype", lambda n: n.kernel(value=n.applied("lt", float32, float32))),
    ("wrong number of inputs", lambda n: n.kernel(value=n.applied("add", float32))),
    ("unknown instruction", lambda n: n.kernel(value=n.applied("sum", float32))),
    ("indices must be int64", lambda n: n.kernel(value=n.load(Lookup.of(n.load(0), 50)))),
    ("leaves its buffer", lambda n: n.kernel(value=n.load(n.at + 1))),
    ("leaves its buffer", lambda n: n.kernel(value=n.load(n.at - 1))),
    ("leaves its buffer", lambda n: n.kernel(value=n.load(n.at * 3 // 2))),
    ("leaves its buffer", lambda n: n.kernel(value=n.shifted(-2, n.j - 1))),
    ("leaves its buffer", lambda n: n.kernel(address=n.at + 1)),
    ("two iterations write one element", lambda n: n.kernel(address=n.j)),
    ("two rows write one element", lambda n: n.kernel(address=49 * n.i + n.j)),
    (
        "read before it is written",
        lambda n: n.kernel(value=Expr("load", float32, (), (0,), (n.y, 0))),
    ),
    ("does not fill it", lambda n: n.kernel(kind=StageKind.SCATTER, op="sum")),
    ("reads what another writes", lambda n: n.kernel(buffer=n.x, value=n.shifted(-1, n.j - 1))),
    ("an output is never written", lambda n: n.kernel(buffer=n.x)),
]


@pytest.mark.parametrize(("problem", "spoil"), FAULTS, ids=[problem for problem, _ in FAULTS])
def test_a_faulty_stage(problem, spoil):
    negation = Negation()
    assert_rejected(negation.program, problem, spoil(negation))


@pytest.mark.parametrize("shift", [-1, 1])
def test_an_index_that_leaves_its_buffer_at_every_size(shift):
    negation = Negation(rows="n")
    kernel = negation.kernel(value=negation.load(negation.at + shift))
    assert_rejected(negation.program, "leaves its buffer", kernel)


def test_a_guarded_index_and_a_colliding_scatter_are_sound():
    n = Negation()
    guarded_read = n.kernel(value=n.shifted(-1, n.j - 1))
    scatter = n.kernel(address=n.j, kind=StageKind.SCATTER, op="sum")
    verify_loops(replace(n.program, steps=[guarded_read, scatter]))


def test_phases_in_the_wrong_order():
    program = loops_of(CENTRING)
    (kernel,) = program.steps
    assert_rejected(program, "before it is written", replace(kernel, phases=kernel.phases[::-1]))


def test_a_reduction_that_is_read_while_it_runs():
    program = loops_of(CENTRING)
    (kernel,) = program.steps
    together = Phase(kernel.phases[0].axes, tuple(kernel.stages))
    assert_rejected(program, "before it is finished", replace(kernel, phases=(together,)))


def test_faults_around_a_call():
    program = loops_of(CALL)
    kernel, call = program.steps
    assert_rejected(program, "before it is written", call, kernel)
    private = replace(kernel, private=frozenset([call.operands[0].buffer]))
    assert_rejected(program, "a private buffer is shared", private, call)
    for problem, change in {"leaves": {"offset": 1}, "another dtype": {"dtype": int32}}.items():
        operand = call.operands[0]._replace(**change)
        assert_rejected(program, problem, kernel, replace(call, operands=(operand,)))
