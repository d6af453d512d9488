"""From each of CPython's instructions, in 3.11 to 3.14, to ours.

op        argument    what it does
load      a slot      pushes a variable; `take` empties it too, and lets it be empty
store     a slot      pops into a variable
constant  a value     pushes it; `global` pushes one by its name, and `globals` their dict
apply     a function  pops `size` operands, and pushes the result
spread                pops a list, and pushes its items, the first on top
pop                   drops the top; `copy` and `swap` reach `size` deep
jump      a position  goes there; `branch` does if what it pops is true, or with no `size`, false
next      a position  pushes the next item of the iterator on top, or drops that and jumps
return                pops the result
unknown   its name    is never run
"""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.capture.arrays.python import operations as do
from stridewise.capture.arrays.python.operations import NULL, UNBOUND
from stridewise.capture.direct.bytecode import ARITHMETIC, COMPARISONS


class Instruction(NamedTuple):
    op: str
    argument: Any = None
    size: int = 0


JUMPS = ("jump", "branch", "next")
POP, SPREAD = Instruction("pop"), Instruction("spread")

_BINARY = {**ARITHMETIC, "@": operator.matmul}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **{f"{sign}=": getattr(operator, f"i{f.__name__.rstrip('_')}") for sign, f in _BINARY.items()},
    **COMPARISONS,
    "[]": operator.getitem,
}
_CONVERSIONS = (None, str, repr, ascii)
# Python 3.14 has a loop of its own for when a name `is` tuple, all or any. The call does as well.
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, None, None, None)


def constant(value: Any) -> Instruction:
    return Instruction("constant", value)


def apply(function: Callable[..., Any], count: int) -> Instruction:
    return Instruction("apply", function, count)


def swap(depth: int) -> Instruction:
    return Instruction("swap", size=depth)


def _copy(depth: int) -> Instruction:
    return Instruction("copy", size=depth)


_IDLE = """NOP RESUME PRECALL KW_NAMES EXTENDED_ARG NOT_TAKEN COPY_FREE_VARS END_FOR
    SET_FUNCTION_ATTRIBUTE"""
_FIXED: dict[str, list[Instruction]] = {
    **{name: [] for name in _IDLE.split()},
    "POP_TOP": [POP],
    "POP_ITER": [POP],
    "PUSH_NULL": [constant(NULL)],
    "RETURN_VALUE": [Instruction("return")],
    "UNARY_NEGATIVE": [apply(operator.neg, 1)],
    "UNARY_POSITIVE": [apply(operator.pos, 1)],
    "INTRINSIC_UNARY_POSITIVE": [apply(operator.pos, 1)],
    "UNARY_INVERT": [apply(operator.invert, 1)],
    "UNARY_NOT": [apply(operator.not_, 1)],
    "TO_BOOL": [apply(bool, 1)],
    "GET_ITER": [apply(do.iterate, 1)],
    "LIST_TO_TUPLE": [apply(tuple, 1)],
    "INTRINSIC_LIST_TO_TUPLE": [apply(tuple, 1)],
    "BINARY_SUBSCR": [apply(operator.getitem, 2)],
    "BINARY_SLICE": [apply(slice, 2), apply(operator.getitem, 2)],
    "STORE_SUBSCR": [apply(do.set_item, 3), POP],
    "STORE_SLICE": [apply(slice, 2), apply(do.set_item, 3), POP],
    "DELETE_SUBSCR": [apply(operator.delitem, 2), POP],
    "FORMAT_SIMPLE": [apply(format, 1)],
    "FORMAT_WITH_SPEC": [apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [constant(AssertionError)],
    "BEFORE_WITH": [apply(do.enter, 1), SPREAD, swap(2)],
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "BUILD_TUPLE": do.make_tuple,
    "BUILD_LIST": do.make_list,
    "BUILD_SET": do.make_set,
    "BUILD_STRING": do.make_text,
    "BUILD_SLICE": slice,
}
_GROWERS: dict[str, Callable[..., Any]] = {
    "LIST_APPEND": do.append_to,
    "LIST_EXTEND": do.extend,
    "SET_ADD": do.add_to,
    "SET_UPDATE": do.update,
    "DICT_UPDATE": do.update,
    "DICT_MERGE": do.merge_keywords,
}


def decode(
    all_of: Sequence[dis.Instruction], at: int, constants: Sequence[Any]
) -> list[Instruction]:
    """Jumps still go to CPython's offsets."""
    each = all_of[at]
    name, arg = each.argrepr if each.opname == "CALL_INTRINSIC_1" else each.opname, each.arg or 0
    if at > 0 and all_of[at - 1].opname == "END_FOR" and _pops_iterator(name):
        return []  # `next` has dropped it.
    if name in _FIXED:
        return _FIXED[name]
    if name in _BUILDERS:
        return [apply(_BUILDERS[name], arg)]
    if name in _GROWERS:
        return [_copy(arg + 1), apply(_GROWERS[name], 2), POP]
    if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "MAKE_FUNCTION"):
        return _call(all_of, at, constants)
    found = _variable(name, arg, each.argval) or _jump(name, each.argval) or _other(each, arg)
    return found or [Instruction("unknown", name)]


def _pops_iterator(name: str) -> bool:
    """After END_FOR, which until Python 3.13 did that too."""
    return name == "POP_ITER" or (name == "POP_TOP" and sys.version_info >= (3, 13))


def _variable(name: str, slot: int, text: Any) -> list[Instruction] | None:
    load, store = Instruction("load", slot), Instruction("store", slot)
    match name.replace("_BORROW", ""):
        case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_CLOSURE":
            return [load]
        case "STORE_FAST":
            return [store]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST" as pair:
            ops = pair.lower().split("_")[::2]
            return [*map(Instruction, ops, divmod(slot, 16))]
        case "LOAD_FAST_AND_CLEAR":
            return [Instruction("take", slot)]
        case "DELETE_FAST":
            return [load, POP, constant(UNBOUND), store]
        case "MAKE_CELL":
            return [Instruction("take", slot), apply(do.make_cell, 1), store]
        case "LOAD_DEREF":
            return [load, constant(text), apply(do.read_cell, 2)]
        case "STORE_DEREF":
            return [load, apply(do.write_cell, 2), POP]
    return None


def _jump(name: str, target: Any) -> list[Instruction] | None:
    if name == "FOR_ITER":
        return [Instruction("next", target)]
    if name in ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"):
        return [Instruction("jump", target)]
    if name in ("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP"):
        return [_copy(1), Instruction("branch", target, "TRUE" in name), POP]
    if not name.startswith("POP_JUMP_"):
        return None
    test = [constant(None), apply(operator.is_, 2)] if name.endswith("NONE") else []
    return [*test, Instruction("branch", target, not name.endswith(("FALSE", "NOT_NONE")))]


def _call(
    all_of: Sequence[dis.Instruction], at: int, constants: Sequence[Any]
) -> list[Instruction]:
    name, arg = all_of[at].opname, all_of[at].arg or 0
    if name == "CALL_KW":
        return [apply(do.invoke, arg + 3)]
    if name == "CALL_FUNCTION_EX":
        return [apply(do.invoke_unpacking, 4 if sys.version_info >= (3, 14) else 3 + (arg & 1))]
    if name == "CALL":
        before = next(
            x for x in reversed(all_of[:at]) if x.opname not in ("PRECALL", "EXTENDED_ARG")
        )
        names = constants[before.arg or 0] if before.opname == "KW_NAMES" else ()
        return [constant(names), apply(do.invoke, arg + 3)]
    while (later := all_of[(at := at + 1)]).opname == "SET_FUNCTION_ATTRIBUTE":
        arg |= later.arg or 0
    parts = tuple([part for bit, part in do.FUNCTION_PARTS.items() if arg & bit])
    return [Instruction("globals"), constant(parts), apply(do.make_function, len(parts) + 3)]


def _other(each: dis.Instruction, arg: int) -> list[Instruction] | None:
    value, null = each.argval, [constant(NULL)]
    match each.opname:
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return [constant(value)]
        case "RETURN_CONST":
            return [constant(value), Instruction("return")]
        case "LOAD_COMMON_CONSTANT" if arg < len(_COMMON_CONSTANTS):
            return [constant(_COMMON_CONSTANTS[arg])]
        case "LOAD_GLOBAL":
            return [*null * (arg & 1), Instruction("global", value)]  # Either order will do.
        case "LOAD_ATTR" | "LOAD_METHOD":
            is_method = each.opname == "LOAD_METHOD" or (sys.version_info >= (3, 12) and arg & 1)
            return [constant(value), apply(getattr, 2), *null * is_method]
        case "LOAD_SPECIAL":
            return [constant(each.argrepr), apply(getattr, 2), *null]
        case "STORE_ATTR":
            return [constant(value), apply(do.set_attribute, 3), POP]
        case "IMPORT_NAME":
            return [Instruction("globals"), constant(value), apply(do.import_module, 4)]
        case "IMPORT_FROM":
            return [_copy(1), constant(value), apply(do.import_from, 2)]
        case "COPY" | "SWAP":
            return [Instruction(each.opname.lower(), size=arg)]
        case "BINARY_OP":
            return [apply(_OPERATORS[each.argrepr], 2)]
        case "COMPARE_OP":
            return [apply(_OPERATORS[value], 2), *[apply(bool, 1)] * ("bool" in each.argrepr)]
        case "IS_OP" | "CONTAINS_OP":
            test = operator.is_ if each.opname == "IS_OP" else do.is_in
            return [apply(test, 2), *[apply(operator.not_, 1)] * arg]
        case "BUILD_MAP":
            return [apply(do.make_dict, 2 * arg)]
        case "BUILD_CONST_KEY_MAP":
            return [apply(do.make_dict_by_keys, arg + 1)]
        case "MAP_ADD":
            return [_copy(arg + 2), apply(do.put_in, 3), POP]
        case "UNPACK_SEQUENCE":
            return [constant(arg), apply(do.unpack, 2), SPREAD]
        case "UNPACK_EX":
            return [constant(arg & 255), constant(arg >> 8), apply(do.unpack_with_rest, 3), SPREAD]
        case "CONVERT_VALUE":
            return [apply(_CONVERSIONS[arg] or str, 1)]
        case "FORMAT_VALUE":
            convert, turn = _CONVERSIONS[arg & 3], [swap(2)] * bool(arg & 4)
            converting = [*turn, apply(convert, 1), *turn] if convert else []
            return [*converting, apply(format, 1 + len(turn))]
        case "RAISE_VARARGS" if arg:
            return [apply(do.fail, arg), Instruction("return")]
    return None
