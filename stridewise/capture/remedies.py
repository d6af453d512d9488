"""What a user can do about each break, split, fallback and recompile."""

from __future__ import annotations

import re

# The first pattern that occurs in an event's reason gives its remedy.
REMEDIES = {
    # Recompiles.
    "scalar changed": "it is a parameter from now on; a 0-d tensor would be one from the start",
    "dynamic=False": "leave that option out, or pad the inputs to a few sizes",
    "size changed": "dynamic=True shares code at once, though 0, 1 and far larger sizes get theirs",
    "dtype changed": "convert the arguments to one dtype before the call",
    "layout changed": "pass tensors with the same strides, for example with .contiguous()",
    "view changed": "where it lies is a parameter from now on",
    "operation changed": "each path through the Python compiles once; torch.where would join them",
    "other results": "each set of tensors that outlive the graph compiles once",
    # Breaks.
    r"^bool\(\)": "torch.where would keep the choice in the graph",
    "^printing|^formatting": "return the tensor, and print it after the call",
    "no fake kernel": "give the operator one with register_fake",
    "mutates a tensor": "an operator that returns new tensors can stay in the graph",
    "NumPy shares": "write to a clone() of it, or drop the array that shares it",
    "tensor's memory": "use tensor operations here, or convert after the call",
    "another thread|outside the": "finish the compiled call before the tensor is used elsewhere",
    # Splits and fallbacks.
    "greatest length": "this costs little; to compile less, compile only the body of the loop",
    "must be checked": "compute the operand before the call, or with arange or argmax",
    "depends on values": "keep the shape fixed, with a mask and torch.where",
    "can fail on some values": "moving it before or after the compiled code keeps the graph whole",
    "one dtype as another": "convert with .to(dtype), or take the view before the call",
    "complex numbers": "compute on the real and imaginary parts",
    "overlaps itself|has gaps": "use a contiguous tensor",
    "no compiler for": "move the tensors to the CPU",
    "64 bits": "pass it as a float",
    "has been replaced": "remove the replacement to let it fuse",
    "no generated code": "the graph goes on; to fuse it, write it in simpler tensor operations",
    "compiler failed": "results are still right, but please report this",
}
OTHERWISE = "keep the value in a tensor, or read it after the call"


def remedy_for(reason: str) -> str:
    return next((text for sign, text in REMEDIES.items() if re.search(sign, reason)), OTHERWISE)
