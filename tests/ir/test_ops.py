"""The table of operations, and all that must keep in step with it."""

import re
import typing
from pathlib import Path

import pytest

import stridewise
from stridewise.codegen.cpu import operations, vector_math
from stridewise.eager.core import dtypes
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import PRIMITIVES, Batching
from stridewise.eager.cuda import language
from stridewise.func import _rules
from stridewise.ir.ops import INSTRUCTIONS, OPERATIONS

# For each back end, its tables for floats and for integers. A conversion is a function of its own.
TABLES = {
    "cpu": (
        {*operations._EITHER, *operations._FLOAT, *vector_math.FUNCTIONS, "where"},
        {*operations._EITHER, *operations._INTEGER, *operations._BOOL, "where"},
    ),
    "cuda": ({*language._FLOAT} - {"logaddexp"}, {*language._INTEGER, *language._BOOL}),
}


@pytest.mark.parametrize("back_end", TABLES)
def test_a_back_end_has_just_the_instructions_of_the_table(back_end):
    for names, dtype in zip(TABLES[back_end], (dtypes.float32, dtypes.int64)):
        wanted = {name for name, each in INSTRUCTIONS.items() if dtype in each.takes}
        assert names | {"convert"} == wanted


@pytest.mark.parametrize("name", sorted(INSTRUCTIONS.keys() - {"convert", "philox"}))
def test_one_primitive_lowers_to_each_instruction(name):
    (primitive,) = [each for each in PRIMITIVES.values() if each.lowers_to == name]
    assert isinstance(primitive, Elementwise)
    assert len(primitive.operand_names) == INSTRUCTIONS[name].arity
    assert primitive.conditions == INSTRUCTIONS[name].conditions


def test_few_lines_compare_the_names_of_operations():
    """Ask `node.operation` for a property, or key a table of rules by the name."""
    lines = [
        f"{path.name}: {line.strip()}"
        for path in Path(stridewise.__file__).parent.rglob("*.py")
        for line in path.read_text(encoding="utf-8").splitlines()
        if re.search(r"\.op (==|!=|in|not in) ", line)
    ]
    assert len(lines) <= 80, "\n".join(lines)


def test_primitives_name_only_what_exists():
    assert {each.lowers_to for each in PRIMITIVES.values()} <= {*OPERATIONS, None}
    assert {each.batching for each in PRIMITIVES.values()} == {*_rules.RULES, None}
    assert set(typing.get_args(Batching)) == set(_rules.RULES)


@pytest.mark.parametrize(
    ("name", "identities"),
    [
        ("sum", (0, 0, False)),
        ("prod", (1, 1, True)),
        ("amax", (float("-inf"), -128, False)),
        ("amin", (float("inf"), 127, True)),
    ],
)
def test_a_reduction_starts_from_its_identity(name, identities):
    kinds = (dtypes.float32, dtypes.int8, dtypes.bool_)
    assert tuple(map(OPERATIONS[name].identity, kinds)) == identities
