"""Watching a call through CPython's trace hook, which reports each instruction before it runs.

CPython runs the code as ever, so a call is never the worse for being watched. Trusted functions
are not read: it is enough to guard all that they are given.
"""

from __future__ import annotations

import abc
import gc
import inspect
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from stridewise.capture.collector import Pause
from stridewise.capture.direct import bytecode, cpython
from stridewise.capture.direct.calls import Calls
from stridewise.capture.direct.exposure import Viewer
from stridewise.capture.direct.guards import Guards, modes
from stridewise.capture.direct.instructions import RULES, Running, unknown
from stridewise.capture.direct.outside import follow_signature
from stridewise.capture.direct.script import NotProved
from stridewise.capture.dynamic.history import History
from stridewise.capture.dynamic.program import NeedsConstants, Statement, nodes
from stridewise.capture.dynamic.variables import Variables
from stridewise.eager import pytree
from stridewise.eager.capturing.effects import Access
from stridewise.eager.capturing.source import PACKAGE, SourceLine
from stridewise.eager.capturing.trust import Trust, call_user, internal, trust_in
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper

MOST_INSTRUCTIONS = 1_000_000  # In one call, so that watching it takes seconds at worst.
# What operators are written with. Any other code that they come to run is somebody's patch or hook.
LIBRARIES = frozenset({
    "numpy", "scipy", "ml_dtypes", "abc", "collections", "contextlib", "copy", "copyreg",
    "dataclasses", "enum", "functools", "inspect", "typing", "weakref", "_weakrefset", "threading",
})  # fmt: skip
_GENERATED = ("namedtuple_", "stridewise")  # Where named tuples and dataclasses put their code.
# They follow from the classes and from `abc.get_cache_token`, which `isinstance` guards.
_ABC_CHECKS = (abc.ABCMeta.__instancecheck__.__code__, abc.ABCMeta.__subclasscheck__.__code__)
UNSEEN = "a part of the call was not seen"
_SIGNATURE = inspect.signature.__code__

# For code that has run below an operator: the code itself, to keep its identity, and its hazards.
_below_operators: dict[int, tuple[CodeType, dict[int, str]]] = {}


class Watched(Running):
    __slots__ = ("analysis", "offset", "instruction", "is_unexamined")

    def __init__(self, frame: FrameType, *parts: Any) -> None:
        super().__init__(frame, *parts)
        self.analysis = bytecode.analysis_of(frame.f_code)
        self.offset = frame.f_lasti  # Of the last instruction that was reported.
        self.instruction: bytecode.Instruction | None = None  # That one, unless it is inert.
        self.is_unexamined = True  # What the last instruction does with the results of calls.

    def can_come_to(self, offset: int, event: str) -> bool:
        if offset == self.offset or self.analysis.can_follow(self.offset, offset):
            return True
        return event == "return" and self.analysis.can_raise_from(self.offset, offset)


def why_not_watchable() -> str | None:
    if cpython.LAYOUT is None:
        return "calls cannot be watched on this build of Python"
    return None if sys.gettrace() is None else "a debugger or a coverage tool is running"


@internal
class Watcher:
    """Runs one call, and leaves either its guards or the reason why there can be none."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, history: History, pause: Pause
    ) -> None:
        """The pause ends with a refusal, since the call may then run for any length of time."""
        self._call, self._history, self._pause = (function, args, kwargs), history, pause
        self.refusal: str | None = None
        self._variables: Variables | None = None
        self._operator: tuple[FrameType, Statement] | None = None  # With symbols, while one runs.
        # The frames that are watched, and the internal ones. The others are trusted.
        self._stack: list[Watched | FrameType] = []
        self.count = 0  # Of instructions.
        try:
            self.guards = Guards(args, kwargs, history, history.calls_for_symbols)
            self.guards.pin(function, "the function")
            self._calls, self._variables = Calls(self.guards), self.guards.numbers.variables
            if self._variables is not None:
                self._call = function, self.guards.args, self.guards.kwargs
            del self.guards.args, self.guards.kwargs
        except Exception as error:
            self.refusal = reason_of(error)

    def run(self) -> Any:
        if self.refusal is not None:
            self._pause.end()
            return call_user(*self._call)
        state = local.state
        # Python 3.12 reports no instructions unless some frame has asked beforehand. That one must
        # never run: 3.12.1 crashes if a frame asks on a thread that has no hook.
        (_ for _ in ()).gi_frame.f_trace_opcodes = True  # type: ignore[attr-defined]
        try:
            state.watcher = self
            sys.settrace(self._on_call)
            return call_user(*self._call)
        finally:
            is_intact = sys.gettrace() == self._on_call
            if is_intact:
                sys.settrace(None)
            state.watcher = None
            if not is_intact:
                self.refuse("it was interrupted")
            del self._call
            if self._variables is not None:
                self._variables.program.dropped_last = self._variables.program.dropped()

    # What trusted code reports.

    def note_query(self, query: Callable[..., Any], args: Sequence[Any], answer: Any) -> None:
        self._attempt(self.guards.read_answer, query, args, answer)

    def note_effect(self, args: Sequence[Any], is_done: bool) -> None:
        self._attempt(self.guards.hand_to_effect, args, is_done)

    def note_gradient(self, tensor: Tensor, access: Access) -> None:
        self._attempt(self.guards.read_gradient, tensor, access)

    def note_backward_pass(self) -> None:
        self.guards.tensors.has_backward_pass = True

    def note_placement(self, tensor: Tensor) -> None:
        self.guards.tensors.guard_placement(tensor)

    def is_as_found(self, tensor: Tensor) -> bool:
        journal = getattr(local.state.recorder, "journal", None)
        is_known = id(tensor) in self.guards.tensors.known
        return is_known and journal is not None and not journal.has_written(tensor._storage)

    def refuse(self, reason: str) -> None:
        """Stop watching. The call goes on at full speed."""
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        local.state.watcher = None
        self._pause.end()
        frames = [each.frame if isinstance(each, Watched) else each for each in self._stack]
        for frame in frames:
            _release(frame)
        self._stack.clear()
        self._variables = self._operator = None
        vars(self).pop("guards", None), vars(self).pop("_calls", None)  # They keep objects alive.
        self.refusal = self.refusal or _located(reason, frames)

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """An object so odd that looking at it fails is a refusal too."""
        try:
            return action(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.refuse(reason_of(error))
        if isinstance(error, NeedsConstants):
            self._history.obstacle = self.refusal

    # The trace hook.

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, top = frame.f_code, self._stack[-1] if self._stack else None
        if type(top) is not Watched:
            return self._attempt(self._watch, frame) if code is call_user.__code__ else None
        is_direct = frame.f_back is top.frame
        if not is_direct and id(code) not in self.guards.handed_over:
            known = _below_operators.get(id(code))
            if known is not None:  # By far the most common case.
                return self._on_line if known[1] else None
        return self._attempt(self._enter, frame, is_direct)

    def _enter(self, frame: FrameType, is_direct: bool) -> Any:
        code, guards = frame.f_code, self.guards
        trust = trust_in(code)
        if code is _SIGNATURE and is_direct:
            follow_signature(guards, *cpython.Slots(frame).read(0, bytecode.count_parameters(code)))
            trust = Trust.INTERNAL
        if trust is Trust.INTERNAL or (trust is None and _is_housekeeping(frame)):
            self._stack.append(frame)
            frame.f_trace_lines = False
            return self._on_internal
        if trust is Trust.TEST:
            return None
        if trust is Trust.NEVER:
            raise NotProved(f"no guard covers what `{code.co_qualname}` does")
        if trust is Trust.OPERATOR or trust is Trust.TRANSFORM:
            if is_direct:
                self._expose_arguments(frame, trust)
            if trust is Trust.TRANSFORM:
                self._refuse_symbols(f"`{code.co_name}`")
                self._expose_closure(cpython.Slots(frame).function())
                return None  # So it comes this way every time.
            on_line = self._look_for_hazards(code)
            # Given a wrapper, an operator only hands the call on to code that is watched.
            if is_direct and self._variables is not None and not _is_given_a_wrapper(frame):
                return self._enter_operator(frame, self._variables, on_line is not None)
            return on_line
        if is_direct or trust is Trust.BORDER or id(code) in guards.handed_over:
            return self._watch(frame)
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_generated = code.co_filename == "<string>" and module.startswith(_GENERATED)
        if code.co_filename.startswith(PACKAGE) or module in LIBRARIES or is_generated:
            return self._look_for_hazards(code)
        return self._watch(frame)

    def _refuse_symbols(self, what: str) -> None:
        if self._variables is not None:
            raise NeedsConstants(f"sizes that change cannot be followed through {what}")

    def _enter_operator(self, frame: FrameType, variables: Variables, has_hazards: bool) -> Any:
        recorder: Any = local.state.recorder
        if frame.f_code.co_flags & inspect.CO_GENERATOR or recorder is None:
            self._refuse_symbols(f"`{frame.f_code.co_name}`")
        self._operator = frame, variables.call_operator(frame, modes(), recorder.effects)
        frame.f_trace_lines = has_hazards
        return self._on_operator

    def _on_operator(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._on_line(frame, event, argument)
        elif event == "return" and self._operator is not None and self._variables is not None:
            (_, statement), self._operator, caller = self._operator, None, self._stack[-1]
            outcome = bytecode.has_returned(frame), getattr(caller, "is_unexamined", False)
            self._attempt(self._variables.leave_operator, statement, argument, *outcome)
        return self._on_operator

    def _look_for_hazards(self, code: CodeType) -> Any:
        if id(code) not in _below_operators:
            _below_operators[id(code)] = code, bytecode.hazards_in(code)
        return self._on_line if _below_operators[id(code)][1] else None

    def _expose_arguments(self, frame: FrameType, trust: Trust) -> None:
        slots = cpython.Slots(frame)
        arguments = slots.read(0, bytecode.count_parameters(frame.f_code))
        arguments = [each for each in arguments if each is not cpython.NULL]
        self._calls.expose(
            arguments, Viewer.OPERATOR if trust is Trust.OPERATOR else Viewer.TRANSFORM
        )

    def _expose_closure(self, transform: FunctionType) -> None:
        if id(transform) in self.guards.sources:
            self.guards.guard_function(transform)
            self._calls.expose(transform.__closure__ or (), Viewer.OPERATOR)

    def _watch(self, frame: FrameType) -> Any:
        slots, code = cpython.Slots(frame), frame.f_code
        function, guards = slots.function(), self.guards
        if self._operator is not None:
            self._refuse_symbols(f"`{self._operator[0].f_code.co_name}`, which calls Python code")
        if id(function) in guards.methods:
            guards.pin(function, f"`{code.co_name}`")
        is_found = id(function) in guards.sources or id(code) in guards.made
        if not (is_found or code.co_filename.startswith(PACKAGE)):
            raise NotProved(f"{code.co_qualname} ran, but no guard leads to it")
        if type(frame.f_globals) is not dict or type(frame.f_builtins) is not dict:
            raise NotProved(f"the globals of {code.co_qualname} are not a plain dict")
        guards.pin(frame.f_globals, "the globals")
        guards.guard_function(function)
        self._stack.append(Watched(frame, slots, guards, self._calls))
        frame.f_trace = self._on_instruction  # First, or Python 3.13 ignores the next line.
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and self._variables is not None:
            self._attempt(self._variables.lose_result)
        elif self._stack and event in ("opcode", "return"):
            try:  # As `_attempt` does, which would be a tenth of the work.
                self._follow(frame, event, argument)
            except Exception as error:
                self._fail(error)
        return frame.f_trace if self._stack and event != "return" else None

    def _follow(self, frame: FrameType, event: str, argument: Any) -> None:
        top, offset, variables = self._stack[-1], frame.f_lasti, self._variables
        # Another thread that runs the same code can make CPython leave reports out.
        if type(top) is not Watched or top.frame is not frame:
            raise NotProved(UNSEEN)
        if not (
            offset in top.analysis.following.get(top.offset, ()) or top.can_come_to(offset, event)
        ):
            raise NotProved(UNSEEN)
        while top.guards.after_instruction:
            top.guards.after_instruction.pop()()
        if event == "return":
            return self._leave(frame, argument)
        if variables is not None and variables.awaited is not None:
            variables.receive(top.slots, top.instruction, offset)
        top.offset, self.count = offset, self.count + 1
        if self.count > MOST_INSTRUCTIONS:
            raise NotProved("it runs too much Python to be watched")
        top.instruction = instruction = top.analysis.instructions.get(offset)
        if instruction is not None:
            if variables is not None:
                variables.examine(top.slots, instruction)
            top.is_unexamined = bool(RULES.get(instruction.name, unknown)(top, instruction))
            if variables is not None and variables.is_accounted_for:
                top.is_unexamined, variables.is_accounted_for = True, False

    def _leave(self, frame: FrameType, result: Any) -> None:
        if len(self._stack) > 1:
            caller = self._stack[-2]
            is_direct = isinstance(caller, Watched) and frame.f_back is caller.frame
            if isinstance(caller, Watched) and not (is_direct and caller.is_unexamined):
                self._calls.expose([result], Viewer.C if is_direct else Viewer.TRANSFORM)
            elif isinstance(caller, Watched) and self._variables is not None:
                self._variables.expect_from(frame.f_code.co_name, result)
        self._stack.pop()
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # It may outlive the call.
            _release(frame)

    def _on_internal(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and self._stack:
            self._stack.pop()
        return self._on_internal

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        hazards = _below_operators[id(frame.f_code)][1]
        if event == "line" and frame.f_lineno in hazards:
            self.refuse(hazards[frame.f_lineno])
        return self._on_line


def _is_given_a_wrapper(frame: FrameType) -> bool:
    arguments = cpython.Slots(frame).read(0, bytecode.count_parameters(frame.f_code))
    return any(issubclass(type(each), Wrapper) for each in pytree.flatten(arguments, nodes))


def _release(frame: FrameType) -> None:
    frame.f_trace, frame.f_trace_opcodes, frame.f_trace_lines = None, False, True


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, NotProved) else f"analysing it raised {error!r}"


def _located(reason: str, frames: list[FrameType]) -> str:
    """With the user's line, and the name of our function if it happened inside one."""
    inside = ""
    for frame in reversed(frames):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return f"{SourceLine(frame.f_code.co_filename, frame.f_lineno)}: {reason}{inside}"
        if trust_in(frame.f_code) is None:
            inside = f" (in {frame.f_code.co_name})"
    return reason + inside


def _is_housekeeping(frame: FrameType) -> bool:
    """Whether it checks an ABC, or the garbage collector runs it, as it may at any moment."""
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if code in _ABC_CHECKS:
        return True
    if code.co_name == "__del__":
        return code.co_filename.startswith(PACKAGE)
    if module in ("weakref", "_weakrefset"):
        return code.co_qualname.endswith((">.remove", ">._remove", "finalize.__call__"))
    return id(code) in [id(getattr(each, "__code__", None)) for each in gc.callbacks]
