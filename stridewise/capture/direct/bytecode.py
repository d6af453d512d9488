"""The names that a piece of code can look up."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from stridewise.capture.direct.script import NotProved
from stridewise.eager.source import SourceLine
from stridewise.eager.tensor import Tensor

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = """
    call new init post_init getattr getattribute setattr delattr get set delete getitem setitem
    delitem missing class_getitem len iter next reversed contains enter exit bool index int float
    complex round hash eq ne lt le gt ge neg pos abs invert repr str format instancecheck
    subclasscheck torch_function trunc floor ceil
"""
# What Python looks up on a class although no bytecode names it.
IMPLICIT = frozenset(
    [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
    + [f"__{name}__" for name in _OTHERS.split()]
)
_REFLECTIVE = {
    "__getattr__",
    "__getattribute__",
    "__setattr__",
    "__delattr__",
    "__get__",
    "__set__",
}
_ALLOWED_DUNDERS = (IMPLICIT - _REFLECTIVE) | {"__name__", "__qualname__", "__class__"}
# These look attributes up by computed names, or show what no guard checks.
FORBIDDEN_ATTRIBUTES = {
    *Tensor.__slots__,
    *("format", "format_map", "mro", "gi_frame", "tb_frame", "_version", "grad_fn", "is_leaf"),
    *("data_ptr", "storage", "untyped_storage", "storage_offset", "is_set_to", "set_", "detach_"),
    *("as_strided", "as_strided_", "as_strided_copy", "resize_", "resize_as_", "retain_grad"),
    *("retains_grad", "register_hook", "register_post_accumulate_grad_hook", "numpy"),
}
FORBIDDEN_INSTRUCTIONS = {
    "IMPORT_NAME": "an import",
    "LOAD_BUILD_CLASS": "a class statement",
    "LOAD_NAME": "code that is not a function",
    "MATCH_CLASS": "a class pattern",
}


_EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_NEVER_CONTINUE = (
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD",
)  # fmt: skip


class Names(NamedTuple):
    """Each with the first line that uses it."""

    globals: dict[str, int]
    attributes: dict[str, int]


def names_in(code: CodeType) -> Names:
    # Equal code objects use the same names on the same lines, but may be from different files.
    return _names_in(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType, file: str) -> Names:
    names = Names({}, {})
    for instruction in _able_to_return(code):
        operation, name = instruction.opname, instruction.argval
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        if operation in FORBIDDEN_INSTRUCTIONS:
            reason = f"{FORBIDDEN_INSTRUCTIONS[operation]} cannot be analysed"
            raise NotProved(reason, SourceLine(file, line))
        if operation.endswith("_GLOBAL"):
            names.globals.setdefault(name, line)
        elif operation.endswith("_ATTR") or operation == "LOAD_METHOD":
            is_reflective = name.startswith("__") and name not in _ALLOWED_DUNDERS
            if is_reflective or name in FORBIDDEN_ATTRIBUTES:
                raise NotProved(f"no guard covers what `.{name}` does", SourceLine(file, line))
            names.attributes.setdefault(name, line)
    return names


def _able_to_return(code: CodeType) -> list[dis.Instruction]:
    """Leave out what can only end in an exception, such as the message of an assertion.

    None of that ran in a call that `leaves_normally`, so none runs in a call just like it.
    """
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    comes_from = collections.defaultdict(list)
    for instruction, following in itertools.pairwise(instructions):
        if instruction.opname not in _NEVER_CONTINUE:
            comes_from[following.offset].append(instruction.offset)
    for instruction in instructions:
        if instruction.opcode in dis.hasjrel:
            comes_from[instruction.argval].append(instruction.offset)
    for handler in bytecode.exception_entries:  # type: ignore[attr-defined]
        comes_from[handler.target] += range(handler.start, handler.end, 2)
    able: set[int] = set()
    waiting = [each.offset for each in instructions if each.opname in _EXITS]
    while waiting:
        if (offset := waiting.pop()) not in able:
            able.add(offset)
            waiting += comes_from[offset]
    return [instruction for instruction in instructions if instruction.offset in able]


def leaves_normally(frame: FrameType) -> bool:
    """Whether a frame that is being left ran nothing that `names_in` leaves out."""
    code = frame.f_code
    if dis.opname[code.co_code[frame.f_lasti]] in (*_EXITS, "RESUME"):
        return True
    return code.co_name == "<genexpr>"  # Closed early. An expression has no `raise` in it.


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
