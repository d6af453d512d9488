"""What can be told of code without running it: how deep its stack is, and what can follow what."""

from __future__ import annotations

import dis
import inspect
import itertools
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stridewise.capture.direct.script import NotProved
from stridewise.eager.capturing.source import PACKAGE, SourceLine

MOST_ANALYSES = 4096

# The operators of numbers, by the signs that `dis` gives them.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "%": operator.mod, "**": operator.pow, "&": operator.and_,
    "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
}  # fmt: skip
COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt,
    ">=": operator.ge,
}  # fmt: skip

# These only move references about, make containers, or look at a type, which is always guarded.
_INERT = """
    BUILD_CONST_KEY_MAP BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_TUPLE CHECK_EXC_MATCH
    CLEANUP_THROW COPY COPY_FREE_VARS DELETE_FAST END_FOR END_SEND EXTENDED_ARG JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD KW_NAMES LIST_APPEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR
    LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_SMALL_INT MAKE_CELL
    MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_TOP PRECALL PUSH_EXC_INFO PUSH_NULL RERAISE RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_FUNCTION_ATTRIBUTE STORE_FAST
    STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP WITH_EXCEPT_START YIELD_VALUE
"""
INERT = frozenset(_INERT.split())
# These take the truth of a value.
_TESTS = """
    TO_BOOL UNARY_NOT JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE
    POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_TRUE
"""
TESTS = frozenset(_TESTS.split())
_NEVER_CONTINUE = (
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
)  # fmt: skip
_PYTHON_3_11 = sys.version_info < (3, 12)


class Instruction(NamedTuple):
    name: str
    argument: int
    meaning: object  # The name or the operator that the argument stands for.
    top: int  # How many of the frame's slots are in use before it: variables, and then the stack.
    effect: int  # How that changes.
    next: int | None  # The offset that follows it.
    keywords: tuple[str, ...]  # Those of a call, where they are not on the stack.
    line: SourceLine | None  # Unless the code is ours.
    is_iterated: bool  # Whether all that is done with its result is to iterate over it.


class Analysis:
    """The instructions of some code that are not inert, by the offset at which they are traced."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._all = {each.offset: each for each in bytecode}
        self._next = dict(zip(self._all, list(self._all)[1:]))
        self._handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        self.code, self.is_ours = code, code.co_filename.startswith(PACKAGE)
        self.following: dict[int, set[int]] = {}  # What `can_follow` has worked out so far.
        self.instructions: dict[int, Instruction] = {}
        variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        calls = [each for each in self._all.values() if each.opname in ("KW_NAMES", "CALL")]
        pairs = [(a, b) for a, b in itertools.pairwise(calls) if a.opname == "KW_NAMES"]
        keywords = {call.offset: code.co_consts[names.arg or 0] for names, call in pairs}
        for offset, depth in self._depths(code).items():
            each = self._all[offset]
            while each.opname == "EXTENDED_ARG":  # It may be traced in place of what it extends.
                each = self._all[self._next[each.offset]]
            if each.opname not in INERT:
                meaning = each.argval if each.opcode in dis.hasname else each.argrepr
                stack = variables + depth, _effect(each, False)
                around = self._next.get(each.offset), keywords.get(each.offset, ())
                number = (each.positions and each.positions.lineno) or code.co_firstlineno
                line = None if self.is_ours else SourceLine(code.co_filename, number)
                is_iterated = self._all[around[0] or 0].opname == "GET_ITER"
                self.instructions[offset] = Instruction(
                    each.opname, each.arg or 0, meaning, *stack, *around, line, is_iterated
                )

    def can_follow(self, earlier: int, later: int) -> bool:
        """Whether nothing but inert instructions need lie between the two."""
        if earlier not in self.following:
            found, start = set[int](), earlier
            while self._all[start].opname == "EXTENDED_ARG":
                found.add(start := self._next[start])
            waiting = self._successors(start)
            while waiting:
                offset = waiting.pop()
                if offset not in found and self._all[offset].opname in INERT:
                    waiting += self._successors(offset)
                found.add(offset)
            self.following[earlier] = found
        return later in self.following[earlier]

    def can_raise_from(self, instruction: int, offset: int) -> bool:
        """An exception leaves from the end of a call, or from where it was first raised."""
        is_inside = instruction < offset < self._next.get(instruction, 0)
        return is_inside or self._all[instruction].opname == "RERAISE"

    def _successors(self, offset: int) -> list[int]:
        found = [each.target for each in self._handlers if each.start <= offset < each.end]
        return found + [target for target, _ in self._edges(offset)]

    def _edges(self, offset: int) -> list[tuple[int, int]]:
        """Where control goes from an instruction, and how the stack changes on the way."""
        each, edges = self._all[offset], []
        if each.opname not in _NEVER_CONTINUE:
            edges.append((self._next[offset], _effect(each, False)))
        if each.opcode in dis.hasjrel:
            edges.append((each.argval, _effect(each, True)))
        return edges

    def _depths(self, code: CodeType) -> dict[int, int]:
        """Reading past the top of a stack could crash, so anything that does not add up refuses."""
        depths: dict[int, int] = {}
        waiting = [(each.target, each.depth + each.lasti + 1) for each in self._handlers] + [(0, 0)]
        while waiting:
            offset, depth = waiting.pop()
            if depths.get(offset, depth) != depth or not 0 <= depth <= code.co_stacksize:
                raise NotProved(f"the bytecode of {code.co_name} cannot be followed")
            if offset not in depths:
                depths[offset] = depth
                waiting += [(target, depth + effect) for target, effect in self._edges(offset)]
        return depths


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    name = instruction.opname
    if name == "RETURN_GENERATOR":  # It is resumed with a value.
        return 1
    if _PYTHON_3_11 and name in ("PRECALL", "CALL"):  # In fact, the arguments stay until the call.
        return 0 if name == "PRECALL" else -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


_analyses: dict[int, Analysis] = {}  # By the identity of the code, which is slow to hash.


def analysis_of(code: CodeType) -> Analysis:
    if (analysis := _analyses.get(id(code))) is None:
        if len(_analyses) >= MOST_ANALYSES:
            _analyses.clear()
        analysis = _analyses[id(code)] = Analysis(code)
    return analysis


def count_parameters(code: CodeType) -> int:
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + stars


def has_returned(frame: FrameType) -> bool:
    """Whether a frame that is being left has a result, and not an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def hazards_in(code: CodeType) -> dict[int, str]:
    """The lines on which trusted code does what trust does not cover, and what that is."""
    has_store = dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    found = {}
    for each in dis.get_instructions(code) if has_store or "warn" in code.co_names else ():
        line = (each.positions and each.positions.lineno) or code.co_firstlineno
        if each.opname == "STORE_GLOBAL":
            found[line] = "it changes global state"
        elif each.opcode in dis.hasname and each.argval == "warn":
            found[line] = "it gives a warning"
    return found
