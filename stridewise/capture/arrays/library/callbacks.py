"""Functions that stay NumPy's own, or LAPACK's. The routine calls them, and goes on: no break.

Only a pure function will do, whose results have shapes that follow from those of its operands.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements
from stridewise.capture.arrays.library.table import Entry, miniature
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import Unsupported, block
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.sources import real_dtype
from stridewise.capture.arrays.tracing.values import Abstract, Array, Integer, leaves, mapped
from stridewise.eager.core.primitive import Primitive
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import EagerKernel, as_pairs
from stridewise.ir.index_maps import Order, Shape

Result = tuple[Shape, np.dtype[Any], Order | None]

NUMPY = Primitive("numpy", "*operands", rule=None)  # `NumpyCall` runs it.
_TRANSFORMS = "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn hfft ihfft"
CALLED = {
    "numpy": """sort argsort partition argpartition searchsorted digitize median percentile quantile
        interp convolve correlate gradient polyval kron vander unwrap take_along_axis isin
        nansum nanmean nanmax nanmin nanstd nanvar nanargmax nanargmin nanmedian trapezoid i0
        select logspace geomspace hanning hamming blackman bartlett kaiser""",
    "numpy.linalg": "solve inv cholesky det slogdet svd svdvals qr eigh eigvalsh pinv multi_dot",
    "numpy.fft": _TRANSFORMS + " fftshift ifftshift fftfreq rfftfreq",
    "scipy.fft": _TRANSFORMS + " dct idct dst idst dctn idctn",
    "scipy.linalg": "solve inv cholesky det solve_triangular expm",
}


class _Operand:
    """Where an array goes among the arguments, and as what."""

    def __init__(self, value: Any) -> None:
        self.dtype, self.types = elements.as_array(value).dtype, types_of(value)

    def given(self, array: Any) -> Any:
        if self.dtype.kind == "c":
            array = np.ascontiguousarray(array) if array.strides[-1] != array.itemsize else array
            array = array.view(self.dtype)[..., 0]
        return self.types[-1](array.item()) if self.types else array


@dataclasses.dataclass(frozen=True, eq=False)
class NumpyCall(EagerKernel):
    """What a `call` node runs for one of them."""

    function: Any = None
    arguments: Any = None  # With an `_Operand` for each array.
    dtypes: Sequence[np.dtype[Any]] = ()

    @property
    def name(self) -> str:
        return f"{getattr(self.function, '__module__', None) or 'numpy'}.{self.function.__name__}"

    def filled(self, values: Sequence[Any], convert: Any = _Operand.given) -> Any:
        rest = iter(values)
        return mapped(
            lambda x: convert(x, next(rest)) if type(x) is _Operand else x, self.arguments
        )

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        args, kwargs = self.filled(arrays)
        with np.errstate(all="ignore"):
            results = list(map(np.asarray, leaves(self.function(*args, **kwargs))))
        if [each.dtype for each in results] != self.dtypes:
            raise TypeError(f"{self.name} has changed its dtypes")
        return list(map(as_pairs, results))


def call_back(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Result]
) -> list[Array]:
    graph = block().graph
    operands = [
        elements.contents(elements.as_array(x))
        for x in leaves((args, kwargs))
        if isinstance(x, Abstract)
    ]
    arguments = mapped(
        lambda x: _Operand(x) if isinstance(x, Abstract) else x, (tuple(args), kwargs)
    )
    dtypes = [dtype for _, dtype, _ in results]
    kernel = NumpyCall(NUMPY, (), {}, (), True, function, arguments, dtypes)
    call, arrays = graph.add("call", operands, (), real_dtype(dtypes[0]), kernel=kernel), []
    for position, (shape, dtype, order) in enumerate(results):
        order = index_maps.natural_order(shape) if order is None else order
        if dtype.kind == "c":
            shape, order = (*shape, 2), (*order, len(shape))
        node = graph.add("result", [call], shape, real_dtype(dtype), order, position=position)
        arrays.append(elements.from_node(node, dtype))
    return arrays


def called(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The shapes of its results are found by calling it once, on operands that it cannot refuse."""
    names = [*_parameters(function)[: len(args)], *kwargs]
    if any(name == "out" or name.startswith("overwrite") for name in names):
        raise Unsupported(f"`{function.__name__}` is asked to write to an operand")
    args, kwargs = mapped(_with_plain_sizes, (args, kwargs))
    samples = mapped(_sample, (args, kwargs))
    try:
        model = function(*samples[0], **samples[1])
    except Exception as error:
        raise Unsupported(f"NumPy raises {type(error).__name__}") from None
    found = list(leaves(model))
    given = [each for each in leaves(samples) if isinstance(each, np.ndarray)]
    are_arrays = all((type(x) is np.ndarray and x.size) or isinstance(x, np.generic) for x in found)
    if not are_arrays or any(np.may_share_memory(x, y) for x in found for y in given):
        raise Unsupported(f"`{function.__name__}` gives something else than new arrays")
    results = [(x.shape, x.dtype, index_maps.order_of(x.shape, x.strides)) for x in found]
    arrays = iter(computed := call_back(function, args, kwargs, results))
    _keep(computed[0])

    def result(sample: Any) -> Array:
        array = next(arrays)
        return (
            elements.copy_of(array, array.dtype, is_scalar=True) if np.isscalar(sample) else array
        )

    return mapped(result, model)


def _parameters(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Native code may have no signature.
        return []


def _keep(result: Array) -> None:
    """The call may raise, so it has to be made even if the function has no use for its result."""
    first = elements.parts(result.viewed((), (0,) * result.ndim))[0]
    elements.check((first == first) | (first != first))


def _with_plain_sizes(value: Any) -> Any:
    """An integer may decide a shape, so it has to be known."""
    types = types_of(value) if isinstance(value, Abstract) else None
    if types and np.dtype(types[-1]).kind in "iub":
        number = integers.constant(integers.index_of(value))
        return number if isinstance(value, Integer) else types[-1](number)
    return elements.fixed(value) if isinstance(value, Array) else value


def _sample(value: Any) -> Any:
    if not isinstance(value, Array) or value.is_scalar:
        return miniature(value) / 4 if isinstance(value, Abstract) else value
    order = index_maps.order_of(value.shape, [abs(symbolic.hint(x)) for x in value.strides])
    dims = index_maps.all_dims(order, value.ndim)
    sample = np.zeros([symbolic.hint(value.shape[dim]) for dim in dims], value.dtype).transpose(
        np.argsort(dims)
    )
    if sample.ndim >= 2 and sample.shape[-1] == sample.shape[-2] and value.dtype.kind != "b":
        sample += np.eye(sample.shape[-1], dtype=value.dtype)
    return sample


def entry_for(function: Any) -> Entry | None:
    name = getattr(function, "__name__", "")
    for module, names in CALLED.items():
        if name in names.split() and getattr(sys.modules.get(module), name, None) is function:
            return Entry(function, functools.partial(called, function), is_pure=True)
    return None
