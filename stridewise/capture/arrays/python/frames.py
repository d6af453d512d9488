"""A function in the middle of a call, and how to take it one instruction further."""

from __future__ import annotations

import dataclasses
from typing import Any

from stridewise.capture.arrays.python.decoding import Instruction
from stridewise.capture.arrays.python.listing import Listing
from stridewise.capture.arrays.python.operations import UNBOUND, Namespace, unbound

RETURNED = -1  # The position of a frame whose result is on its stack.


@dataclasses.dataclass(eq=False, slots=True)
class Frame:
    """Its values are real ones, or while it is traced, abstract ones."""

    listing: Listing
    globals: dict[str, Any]
    builtins: dict[str, Any]
    variables: dict[int, Any]
    stack: list[Any] = dataclasses.field(default_factory=list)
    position: int = 0

    @property
    def instruction(self) -> Instruction:
        return self.listing.instructions[self.position]

    @property
    def live(self) -> frozenset[int]:
        """The slots that may yet be read before they are written."""
        return frozenset() if self.position == RETURNED else self.listing.live[self.position]

    def copy(self) -> Frame:
        return dataclasses.replace(self, variables={**self.variables}, stack=[*self.stack])

    def popped(self, count: int) -> list[Any]:
        first = len(self.stack) - count
        operands, self.stack[first:] = self.stack[first:], []
        return operands

    def move(self) -> None:
        """Run an instruction that looks at no value."""
        (op, argument, count), stack = self.instruction, self.stack
        self.position += 1
        match op:
            case "load":
                if argument not in self.variables:
                    raise unbound(self.listing.names[argument])
                stack.append(self.variables[argument])
            case "take":
                stack.append(self.variables.pop(argument, UNBOUND))
            case "store":
                self.variables[argument] = stack.pop()
                if self.variables[argument] is UNBOUND:
                    del self.variables[argument]
            case "constant":
                stack.append(argument)
            case "globals":
                stack.append(Namespace(self.globals))
            case "spread":
                stack += reversed(stack.pop())
            case "pop":
                stack.pop()
            case "copy":
                stack.append(stack[-count])
            case "swap":
                stack[-1], stack[-count] = stack[-count], stack[-1]
            case "jump":
                self.position = argument
            case "return":
                self.stack, self.variables, self.position = stack[-1:], {}, RETURNED
            case _:
                raise NotImplementedError(f"the instruction {argument} is not followed")

    def step(self) -> None:
        """Run any instruction, on real values."""
        (op, argument, count), stack = self.instruction, self.stack
        following = self.position + 1
        match op:
            case "apply":
                stack.append(argument(*self.popped(count)))
            case "global":
                namespace = self.globals if argument in self.globals else self.builtins
                if argument not in namespace:
                    raise NameError(f"name {argument!r} is not defined")
                stack.append(namespace[argument])
            case "branch":
                following = argument if bool(stack.pop()) == count else following
            case "next":
                stack.append(next(stack[-1], UNBOUND))
                if stack[-1] is UNBOUND:
                    following, stack[-2:] = argument, []
            case _:
                return self.move()
        self.position = following
