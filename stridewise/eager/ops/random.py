"""Random numbers. Every distribution is tensor code over one primitive that yields bits."""

from __future__ import annotations

import math

from stridewise.eager import dtypes, philox
from stridewise.eager.declare import function
from stridewise.eager.generator import Generator, default_generator
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.layout import integers
from stridewise.eager.ops.factories import new_spec
from stridewise.eager.primitive import Primitive
from stridewise.eager.spec import Spec

RANDOM_BITS = Primitive(
    "random_bits",
    "seed, start",
    rule=lambda seed, start, like: like,
    kernel=lambda xp, seed, start, like: philox.words(xp, seed, start, like.numel).reshape(
        like.shape
    ),
)


def random_bits(spec: Spec, generator: Generator | None) -> Tensor:
    """32 random bits for each element, as int64."""
    like = spec.new(dtype=dtypes.int64)
    RANDOM_BITS.infer((int, int), {"like": like})  # A call that fails must not move the stream.
    return RANDOM_BITS(*(generator or default_generator)._reserve(spec.numel), like=like)


def unit_uniform(spec: Spec, generator: Generator | None) -> Tensor:
    """Uniform in [0, 1): as many random bits as the dtype holds, so that none rounds up to 1."""
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(f"uniform numbers are not implemented for {spec.dtype.name}")
    digits = 1 - round(math.log2(dtypes.finfo(spec.dtype).eps))
    bits = random_bits(spec, generator)
    if digits <= 32:
        return (bits >> (32 - digits)).int().to(spec.dtype) * 2.0**-digits
    bits = (bits << (digits - 32)) | (random_bits(spec, generator) >> (64 - digits))
    return bits.to(spec.dtype) * 2.0**-digits


def unit_normal(spec: Spec, generator: Generator | None) -> Tensor:
    """Box and Muller's transform, in float64 so that eager and compiled code round alike."""
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(f"normal numbers are not implemented for {spec.dtype.name}")
    radius, turn = ((random_bits(spec, generator).double() + 0.5) * 2.0**-32 for _ in range(2))
    return ((-2 * radius.log()).sqrt() * (2 * math.pi * turn).cos()).to(spec.dtype)


@function
def rand(
    *sizes: Any,
    size: Any = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """Uniform in [0, 1)."""
    shape = integers(sizes if size is None else (size,))
    spec = new_spec(shape, dtypes.get_default_dtype(), **options)
    return unit_uniform(spec, generator).requires_grad_(requires_grad)


@function
def randn(
    *sizes: Any,
    size: Any = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    shape = integers(sizes if size is None else (size,))
    spec = new_spec(shape, dtypes.get_default_dtype(), **options)
    return unit_normal(spec, generator).requires_grad_(requires_grad)
