"""Random numbers. Every distribution is tensor code over one primitive that yields bits."""

from __future__ import annotations

import functools
import math

from stridewise.eager.capturing import effects
from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, method, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import integers
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local
from stridewise.eager.core.writes import write
from stridewise.eager.generated.composites import fused
from stridewise.eager.hints import Any, Callable, DType, Generator, Tensor
from stridewise.eager.ops.copying.copies import COPY
from stridewise.eager.ops.creation.factories import (
    like_spec,
    new_spec,
    refuse_absurd_size,
    requested_shape,
    source,
)
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.runtime import philox
from stridewise.eager.runtime.generator import default_generator

Sampler = Callable[[Spec, Generator | None], Tensor]

RANDOM_BITS = source(
    "random_bits",
    "seed, start",
    kernel=lambda xp, seed, start, like: philox.words(xp, seed, start, like.numel).reshape(
        like.shape
    ),
    lowers_to="philox",
)


def random_bits(spec: Spec, generator: Generator | None) -> Tensor:
    """32 random bits for each element, as int64."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"argument 'generator' must be a Generator, not {type(generator).__name__}")
    like = spec.new(dtype=dtypes.int64)
    refuse_absurd_size(like)  # A call that fails must not move the stream.
    level = local.state.level
    count = spec.numel if level is None else spec.numel * level.random_streams()
    position = effects.perform(Generator._reserve, generator or default_generator, count)
    return RANDOM_BITS(*position, like=like)


@fused
def bits_reach(least: int, spec: Spec, generator: Generator | None) -> Tensor:
    """Whether each element's random bits, as a number, are at least so much."""
    return random_bits(spec, generator) >= least


@fused
def _wide_bits(spec: Spec, generator: Generator | None, count: int) -> Tensor:
    """More than 32 random bits for each element."""
    high, low = random_bits(spec, generator), random_bits(spec, generator)
    return (high << (count - 32)) | (low >> (64 - count))


@functools.cache
def _digits(dtype: DType) -> int:
    return 1 - round(math.log2(dtypes.finfo(dtype).eps))


def require_floats(what: str, dtype: DType) -> None:
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{what} numbers are not implemented for {dtype.name}")


def _complex_from(sampler: Sampler, spec: Spec, generator: Generator | None) -> Tensor:
    return sampler(spec.new((*spec.shape, 2), spec.dtype.to_real()), generator)._view_as_complex()


@fused
def unit_uniform(spec: Spec, generator: Generator | None) -> Tensor:
    """Uniform in [0, 1): as many random bits as the dtype holds, so that none rounds up to 1."""
    if spec.dtype.is_complex:
        return _complex_from(unit_uniform, spec, generator).clone()
    require_floats("uniform", spec.dtype)
    digits = _digits(spec.dtype)
    if digits > 32:
        return _wide_bits(spec, generator, digits).to(spec.dtype) * 2.0**-digits
    # Vector units convert int32 to a float, but few convert int64.
    return (random_bits(spec, generator) >> (32 - digits)).int().to(spec.dtype) * 2.0**-digits


@fused
def open_uniform(spec: Spec, generator: Generator | None) -> Tensor:
    """Uniform in (0, 1), as float64: safe to take the logarithm of."""
    return (random_bits(spec, generator).double() + 0.5) * 2.0**-32


@fused
def unit_normal(spec: Spec, generator: Generator | None) -> Tensor:
    """Box and Muller's transform, in float64 so that eager and compiled code round alike."""
    if spec.dtype.is_complex:
        return _complex_from(unit_normal, spec, generator) * math.sqrt(0.5)
    require_floats("normal", spec.dtype)
    radius = (-2 * open_uniform(spec, generator).log()).sqrt()
    # Half a turn gives the sine every value once, and needs no reduction of its argument.
    angle = (random_bits(spec, generator).double() - (2**31 - 0.5)) * (math.pi * 2.0**-32)
    return (radius * angle.sin()).to(spec.dtype)


@fused
def _integers_between(low: int, high: int, spec: Spec, generator: Generator | None) -> Tensor:
    low, high = as_index(low), as_index(high)
    least, greatest = _limits(spec.dtype)
    if not least <= low < high <= greatest + 1:
        raise RuntimeError(f"cannot draw {spec.dtype.name} integers from [{low}, {high})")
    width = high - low
    if width <= 2**24:  # Beyond this, 32 bits would favour some values noticeably.
        draws = (random_bits(spec, generator) * width) >> 32
    elif width < 2**63:
        draws = _wide_bits(spec, generator, 63) % width
    else:
        draws = _wide_bits(spec, generator, 64)
        inside = (draws >= low) & (draws <= high - 1)
        return where(inside, draws, draws - (width - 2**64)).to(spec.dtype)
    return (draws + low if low else draws).to(spec.dtype)


def _limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest integer that can be drawn as a dtype."""
    if dtype.is_complex:
        raise NotImplementedError(f"random integers are not implemented for {dtype.name}")
    if dtype.kind is Kind.BOOL:
        return 0, 1
    if dtype.kind is Kind.INTEGER:
        return dtypes.iinfo(dtype).min, min(dtypes.iinfo(dtype).max, 2**63 - 1)  # Drawn as int64.
    greatest = min(int(dtypes.finfo(dtype).max), 2**63 - 1)
    return -greatest, greatest


def _finished(draws: Tensor, spec: Spec, requires_grad: bool) -> Tensor:
    laid_out = draws if draws._spec is spec else COPY(draws, like=spec)
    return laid_out.requires_grad_() if requires_grad else laid_out


def _declare_factories(name: str, sampler: Sampler) -> None:
    """`rand` and `rand_like`, or their counterparts."""

    @operator(name=name, method=False)
    def draw(
        *sizes: Any,
        size: Any = None,
        generator: Generator | None = None,
        requires_grad: bool = False,
        **options: Any,
    ) -> Tensor:
        shape = requested_shape(sizes, size)
        spec = new_spec(shape, dtypes.get_default_dtype(), **options)
        return _finished(sampler(spec, generator), spec, requires_grad)

    @operator(name=f"{name}_like", method=False, out=False)
    def draw_like(
        input: Tensor,
        *,
        generator: Generator | None = None,
        requires_grad: bool = False,
        **options: Any,
    ) -> Tensor:
        spec = like_spec(input, **options)
        return _finished(sampler(spec, generator), spec, requires_grad)


_declare_factories("rand", unit_uniform)
_declare_factories("randn", unit_normal)


def _low_and_high(bounds: tuple[Any, ...], low: int | None, high: int | None) -> tuple[int, int]:
    """Read `high` or `low, high`, given by position or by name."""
    given = [*bounds] if low is None else [low, *bounds]
    given += [] if high is None else [high]
    if len(given) not in (1, 2):
        raise TypeError(f"expected `high`, or `low` and `high`, but got {given}")
    return (0, given[0]) if len(given) == 1 else (given[0], given[1])


@function
def randint(
    *bounds: Any,
    low: int | None = None,
    high: int | None = None,
    size: Any = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """`randint(low=0, high, size)`: integers from `low` up to, but without, `high`."""
    if size is None and bounds and isinstance(bounds[-1], (tuple, list)):
        bounds, size = bounds[:-1], bounds[-1]
    if size is None:
        raise TypeError("randint() needs a size, as a tuple of integers")
    spec = new_spec(integers((size,)), dtypes.int64, **options)
    draws = _integers_between(*_low_and_high(bounds, low, high), spec, generator)
    return _finished(draws, spec, requires_grad)


@function
def randint_like(
    input: Tensor,
    *bounds: Any,
    low: int | None = None,
    high: int | None = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    spec = like_spec(input, **options)
    draws = _integers_between(*_low_and_high(bounds, low, high), spec, generator)
    return _finished(draws, spec, requires_grad)


@function
def randperm(
    n: int, *, generator: Generator | None = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    """The integers below `n`, in random order."""
    spec = new_spec((as_index(n),), dtypes.int64, **options)
    exact = 2 ** _digits(spec.dtype) if spec.dtype.is_floating_point else _limits(spec.dtype)[1]
    if spec.numel - 1 > exact:
        raise RuntimeError(f"randperm: {spec.dtype.name} cannot hold every integer below {n}")
    return _finished(_wide_bits(spec, generator, 63).argsort(), spec, requires_grad)


@method
def random_(
    input: Tensor, *bounds: int | None, generator: Generator | None = None, **named: int | None
) -> Tensor:
    """`random_(from=0, to=None)`: fill with integers; by default, any that the dtype holds."""
    if unknown := named.keys() - {"from", "to"}:
        raise TypeError(f"random_() got unexpected keyword arguments {sorted(unknown)}")
    given = [*bounds, *(named[name] for name in ("from", "to") if name in named)]
    low, high = [0, None] if not given else [0, *given][-2:]
    if high is None:
        dtype = input.dtype
        high = 1 + (2 ** _digits(dtype) if dtype.is_floating_point else _limits(dtype)[1])
    return write(input, _integers_between(low or 0, high, input._spec, generator))
