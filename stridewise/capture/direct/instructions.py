"""What each instruction of Python 3.11 to 3.14 reads and writes. One that is not here refuses."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Callable
from typing import Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.bytecode import ARITHMETIC, TESTS, Instruction
from stridewise.capture.direct.calls import Calls
from stridewise.capture.direct.cpython import NULL, Slots
from stridewise.capture.direct.exposure import Viewer
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.outside import follow_import
from stridewise.capture.direct.script import NotProved

# A rule returns whether what Python code returns meanwhile reaches the stack unexamined.
Rule = Callable[["Running", Instruction], object]

RULES: dict[str, Rule] = {}
UNKNOWN = {
    "LOAD_BUILD_CLASS": "a class statement",
    "MATCH_CLASS": "a class pattern",
}
# Those on which NumPy can warn.
_COMPUTED_WITH_NUMPY = ("+", "-", "*", "/", "//", "%", "**")
CELL_CONTENTS = vars(types.CellType)["cell_contents"]


class Running:
    """A frame that is being watched."""

    __slots__ = ("frame", "slots", "guards", "calls")

    def __init__(self, frame: types.FrameType, slots: Slots, guards: Guards, calls: Calls) -> None:
        self.frame, self.slots, self.guards, self.calls = frame, slots, guards, calls

    def operands(self, instruction: Instruction, count: int) -> list[Any]:
        """The top of the stack, with the very top last."""
        return self.slots.read(instruction.top - count, count)

    def operand(self, instruction: Instruction) -> Any:
        return self.slots.at(instruction.top - 1)


def unknown(running: Running, instruction: Instruction) -> None:
    """The rule of an instruction that has none."""
    what = UNKNOWN.get(instruction.name, f"the instruction {instruction.name}")
    raise NotProved(f"{what} cannot be followed")


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Variables.


@rule("LOAD_GLOBAL")
def _load_global(running: Running, instruction: Instruction) -> None:
    name, frame = instruction.meaning, running.frame
    running.guards.read_item(frame.f_globals, name)
    if name not in frame.f_globals:
        running.guards.pin(frame.f_builtins, "the builtins")
        running.guards.read_item(frame.f_builtins, name)


@rule("STORE_GLOBAL")
def _store_global(running: Running, instruction: Instruction) -> None:
    running.guards.write_item(running.frame.f_globals, instruction.meaning)


@rule("LOAD_DEREF")
def _load_cell(running: Running, instruction: Instruction) -> None:
    running.guards.read_field(running.slots.at(instruction.argument), CELL_CONTENTS)


@rule("STORE_DEREF DELETE_DEREF")
def _store_cell(running: Running, instruction: Instruction) -> None:
    running.guards.write_field(running.slots.at(instruction.argument), CELL_CONTENTS)


@rule("MAKE_FUNCTION")
def _make_function(running: Running, instruction: Instruction) -> None:
    (code,) = running.operands(instruction, 1)
    running.guards.made.add(id(code))


@rule("IMPORT_NAME")
def _import(running: Running, instruction: Instruction) -> None:
    level, _ = running.operands(instruction, 2)
    follow_import(running.guards, running.frame, str(instruction.meaning), level)


@rule("IMPORT_FROM")
def _import_from(running: Running, instruction: Instruction) -> None:
    (module,), name = running.operands(instruction, 1), str(instruction.meaning)
    running.calls.load_attribute(module, name)
    if name not in vars(module):  # Then it may be a submodule.
        running.guards.read_item(vars(module), "__name__")
        running.guards.read_item(sys.modules, f"{module.__name__}.{name}")


# Attributes and items.


@rule("LOAD_ATTR LOAD_METHOD")
def _load_attribute(running: Running, instruction: Instruction) -> bool:
    return running.calls.load_attribute(running.operand(instruction), str(instruction.meaning))


@rule("LOAD_SUPER_ATTR")
def _load_super_attribute(running: Running, instruction: Instruction) -> bool:
    function, cls, instance = running.operands(instruction, 3)
    if function is not super:
        raise NotProved("`super` has been replaced")
    return running.calls.load_attribute(super(cls, instance), str(instruction.meaning))


@rule("STORE_ATTR")
def _store_attribute(running: Running, instruction: Instruction) -> bool:
    value, owner = running.operands(instruction, 2)
    return running.calls.special("__setattr__", owner, instruction.meaning, value)


@rule("DELETE_ATTR")
def _delete_attribute(running: Running, instruction: Instruction) -> bool:
    (owner,) = running.operands(instruction, 1)
    return running.calls.special("__delattr__", owner, instruction.meaning)


@rule("BINARY_SUBSCR")
def _load_item(running: Running, instruction: Instruction) -> bool:
    return running.calls.special("__getitem__", *running.operands(instruction, 2))


@rule("BINARY_SLICE")
def _load_slice(running: Running, instruction: Instruction) -> bool:
    owner, start, stop = running.operands(instruction, 3)
    return running.calls.special("__getitem__", owner, slice(start, stop))


@rule("STORE_SUBSCR")
def _store_item(running: Running, instruction: Instruction) -> bool:
    value, owner, key = running.operands(instruction, 3)
    return running.calls.special("__setitem__", owner, key, value)


@rule("STORE_SLICE")
def _store_slice(running: Running, instruction: Instruction) -> bool:
    value, owner, start, stop = running.operands(instruction, 4)
    return running.calls.special("__setitem__", owner, slice(start, stop), value)


@rule("DELETE_SUBSCR")
def _delete_item(running: Running, instruction: Instruction) -> bool:
    return running.calls.special("__delitem__", *running.operands(instruction, 2))


@rule("CONTAINS_OP")
def _contains(running: Running, instruction: Instruction) -> bool:
    item, owner = running.operands(instruction, 2)
    running.calls.special("__contains__", owner, item)
    return False


@rule("GET_LEN")
def _length(running: Running, instruction: Instruction) -> bool:
    return running.calls.special("__len__", *running.operands(instruction, 1))


# Calls.


@rule("CALL CALL_KW")
def _call(running: Running, instruction: Instruction) -> bool:
    operands = running.operands(instruction, 1 - instruction.effect)
    callee, *args = [each for each in operands if each is not NULL]
    running.calls.is_in_deepcopy = callee is id and _is_deepcopy(running)
    keywords = args.pop() if instruction.name == "CALL_KW" else instruction.keywords
    return running.calls.call(callee, args, keywords)


def _is_deepcopy(running: Running) -> bool:
    """With a memo that the call has made, so that no address outlasts it."""
    names = running.frame.f_code.co_varnames
    if running.frame.f_globals is not vars(copy) or "memo" not in names:
        return False
    (memo,) = running.slots.read(names.index("memo"), 1)
    memo = memo.cell_contents if type(memo) is types.CellType else memo
    return id(memo) not in running.guards.sources


@rule("CALL_FUNCTION_EX")
def _call_with_stars(running: Running, instruction: Instruction) -> bool:
    running.calls.is_in_deepcopy = False
    operands = running.operands(instruction, 1 - instruction.effect)
    callee, args, *kwargs = [each for each in operands if each is not NULL]
    running.calls.iterate(args, *kwargs)
    values = [value for each in kwargs for value in dict.values(each)]
    if type(args) in (tuple, list) or type(args) in natives.VALUES:
        return running.calls.call(callee, [*args, *values], [x for each in kwargs for x in each])
    running.calls.expose([callee, args, *values])  # Only running it would show the arguments.
    return False


@rule("BEFORE_WITH LOAD_SPECIAL")
def _enter(running: Running, instruction: Instruction) -> bool:
    (manager,) = running.operands(instruction, 1)
    running.calls.special("__exit__", manager)
    return running.calls.special("__enter__", manager)


# Operators.


@rule("BINARY_OP")
def _binary(running: Running, instruction: Instruction) -> bool:
    if instruction.meaning == "[]":
        return bool(_load_item(running, instruction))
    operands = running.operands(instruction, 2)
    kinds, symbol = set(map(type, operands)), str(instruction.meaning).removesuffix("=")
    if kinds & natives.NUMPY_SCALARS and kinds <= natives.VALUES and symbol in _COMPUTED_WITH_NUMPY:
        return running.calls.compute_with_numpy(ARITHMETIC[symbol], operands)
    is_template = symbol == "%" and isinstance(operands[0], str)
    running.calls.expose(operands, Viewer.TEXT if is_template else Viewer.C)
    return False


@rule("COMPARE_OP MATCH_KEYS")
def _expose_two(running: Running, instruction: Instruction) -> None:
    running.calls.expose(running.operands(instruction, 2), Viewer.EQUALITY)


@rule("UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT SET_ADD SET_UPDATE")
def _expose_one(running: Running, instruction: Instruction) -> None:
    running.calls.expose(running.operands(instruction, 1))


@rule("BUILD_SET")
def _expose_all(running: Running, instruction: Instruction) -> None:
    running.calls.expose(running.operands(instruction, instruction.argument))


@rule("RAISE_VARARGS")
def _raise(running: Running, instruction: Instruction) -> None:
    if not instruction.argument and sys.exception() is running.guards.outer_exception:
        raise NotProved("it raises again what its caller is handling")
    _expose_all(running, instruction)


@rule("BUILD_MAP MAP_ADD")
def _expose_keys(running: Running, instruction: Instruction) -> None:
    if pairs := instruction.argument if instruction.name == "BUILD_MAP" else 1:
        running.calls.expose(running.operands(instruction, 2 * pairs)[::2])


@rule("FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE")
def _format(running: Running, instruction: Instruction) -> None:
    running.calls.expose(running.operands(instruction, 1 - instruction.effect), Viewer.TEXT)


@rule("CALL_INTRINSIC_1")
def _intrinsic(running: Running, instruction: Instruction) -> None:
    if instruction.meaning == "INTRINSIC_UNARY_POSITIVE":
        _expose_one(running, instruction)
    elif instruction.meaning not in ("INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR"):
        raise NotProved(f"{instruction.meaning} cannot be followed")


@rule("IS_OP")
def _is(running: Running, instruction: Instruction) -> None:
    guards, (a, b) = running.guards, running.operands(instruction, 2)
    if type(a) is not type(b) or natives.is_tensor(type(a)):  # Tensors are always told apart.
        return
    if type(a) in (tuple, frozenset) and not (id(a) in guards.sources and id(b) in guards.sources):
        raise NotProved(f"whether two equal {type(a).__name__}s are one object is not guarded")
    for each in (a, b):
        guards.compare(each)
        if natives.is_same(a, b):
            guards.guard_identity(each)


@rule(" ".join(TESTS))
def _test(running: Running, instruction: Instruction) -> bool:
    return running.calls.test(running.operand(instruction))


# Iteration.


@rule("GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_MERGE DICT_UPDATE")
def _iterate(running: Running, instruction: Instruction) -> bool:
    return running.calls.iterate(running.operand(instruction))


@rule("FOR_ITER SEND")
def _advance(running: Running, instruction: Instruction) -> bool:
    iterator = running.operands(instruction, 2 if instruction.name == "SEND" else 1)[0]
    running.guards.require_transparent(iterator)
    running.calls.expose.again(iterator)
    return type(iterator) is types.GeneratorType
