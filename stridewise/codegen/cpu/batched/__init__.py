"""Many small problems at once, one in each lane: Fourier transforms, and linear algebra.

A task copies a vector's worth of them to the stack, where the scalar algorithm runs on vectors.
"""

from stridewise.codegen.cpu.batched import algebra
from stridewise.codegen.cpu.batched.fourier import Transforms
from stridewise.codegen.cpu.target import Target
from stridewise.ir.loops import Call
from stridewise.passes.graph.batched import TRANSFORMS

BatchedEmitter = Transforms | algebra.Systems


def emitter_for(call: Call, target: Target) -> BatchedEmitter:
    if call.name == TRANSFORMS:
        return Transforms(target, call)
    return algebra.EMITTERS[call.kernel.primitive.name](target, call)
