"""Tensors as text, character for character as PyTorch prints them."""

from __future__ import annotations

import dataclasses
import math
import textwrap

import numpy as np

from stridewise.eager.capturing.effects import Setting
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.core import devices, dtypes, transforms
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.overrides import PLAIN_TYPES
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.runtime.memory import Array


@dataclasses.dataclass
class PrintOptions:
    precision: int = 4
    threshold: float = 1000  # A tensor with more elements is shown only at its edges.
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None  # None lets the values decide.


PRINT_LATER = "return the tensor, and print it after the call"
PROFILES = {
    "default": PrintOptions(),
    "short": PrintOptions(precision=2, edgeitems=2),
    "full": PrintOptions(threshold=math.inf),
}
_options = Setting(PrintOptions())


@operator(method=False, out=False)
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. A profile is "default", "short" or "full"."""
    if profile is not None and profile not in PROFILES:
        raise ValueError(f"unknown profile {profile!r}: expected one of {', '.join(PROFILES)}")
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    base = _options.get() if profile is None else PROFILES[profile]
    _options.set(dataclasses.replace(base, sci_mode=sci_mode, **changes))


class Notation:
    """One notation and one width for a set of real numbers, so that their columns line up."""

    def __init__(self, values: Array) -> None:
        self.pattern, self.point = "", ""
        if values.dtype.kind == "f":
            values = values[np.isfinite(values) & (values != 0)]
            self._choose_for_floats(np.abs(values))
        self.width = max(map(len, map(self._digits, values.ravel().tolist())), default=1)

    def __call__(self, value: float) -> str:
        return self._digits(value).rjust(self.width)

    def _choose_for_floats(self, magnitudes: Array) -> None:
        scientific = False
        if magnitudes.size:
            least, greatest = float(magnitudes.min()), float(magnitudes.max())
            extreme = greatest / least > 1000 or greatest > 1e8 or least < 1e-4
            chosen = _options.get().sci_mode
            scientific = extreme if chosen is None else chosen
        if scientific:
            self.pattern = f".{_options.get().precision}e"
        elif (magnitudes == np.ceil(magnitudes)).all():
            self.pattern, self.point = ".0f", "."
        else:
            self.pattern = f".{_options.get().precision}f"

    def _digits(self, value: float) -> str:
        return format(value, self.pattern) + (self.point if math.isfinite(value) else "")


class ComplexNotation:
    """A notation for each part."""

    def __init__(self, values: Array) -> None:
        self.real, self.imag = Notation(values.real), Notation(values.imag)
        self.width = self.real.width + self.imag.width + 1

    def __call__(self, value: complex) -> str:
        imag = self.imag(value.imag).lstrip()
        return f"{self.real(value.real)}{'' if imag[0] == '-' else '+'}{imag}j"


class Grid:
    """The nested brackets of a tensor's elements; of a large tensor, those at the edges."""

    def __init__(self, tensor: Tensor) -> None:
        values = tensor._read(Reason("printing needs the values of a tensor", PRINT_LATER))
        edge = _options.get().edgeitems
        summarised = values.size > _options.get().threshold
        self.elided = [summarised and size > 2 * edge for size in values.shape]
        if summarised and values.ndim:
            kept = [
                np.r_[:edge, size - edge : size] if elided else np.arange(size)
                for size, elided in zip(values.shape, self.elided)
            ]
            values = values[np.ix_(*kept)]
        wide = {Kind.FLOAT: np.float64, Kind.COMPLEX: np.complex128}.get(tensor.dtype.kind)
        self.values = np.asarray(values, wide)
        self.notation = (ComplexNotation if tensor.dtype.is_complex else Notation)(self.values)

    def text(self, indent: int) -> str:
        return self._nested(self.values.tolist(), 0, indent)

    def _nested(self, values: Any, dim: int, indent: int) -> str:
        inner_dims = len(self.elided) - dim - 1
        if inner_dims < 0:
            return self.notation(values)
        parts = [self._nested(each, dim + 1, indent + 1) for each in values]
        if self.elided[dim]:
            parts.insert(_options.get().edgeitems, "..." if inner_dims else " ...")
        if not inner_dims:
            count = max(1, (_options.get().linewidth - indent) // (self.notation.width + 2))
            parts = [", ".join(parts[at : at + count]) for at in range(0, len(parts), count)]
        separator = "," + "\n" * (inner_dims or 1) + " " * (indent + 1)
        return f"[{separator.join(parts)}]"


def _notes(tensor: Tensor) -> list[str]:
    """What the elements do not show."""
    notes, has_values = [], tensor._spec.numel and not tensor.is_meta
    if tensor.device is not devices.CPU or tensor.device is not devices.resolve(None):
        notes.append(f"device='{tensor.device}'")
    if tensor.is_meta or not (has_values or tensor.ndim == 1):
        notes.append(f"size={tensor._spec.shape}")
    if tensor.dtype is not dtypes.default_of(tensor.dtype.kind if has_values else Kind.FLOAT):
        notes.append(f"dtype={tensor.dtype}")
    return notes + history_notes(tensor)


def history_notes(tensor: Tensor) -> list[str]:
    if tensor.grad_fn is not None:
        return [f"grad_fn=<{tensor.grad_fn.name()}>"]
    return ["requires_grad=True"] if tensor.requires_grad else []


def _batch_text(tensor: Tensor) -> str:
    """Every sample's values, with the dimensions that `vmap` hides in front."""
    shape = tensor._spec.shape
    while (storage := transforms.lifted(tensor)) is not None:
        tensor = storage.lower(tensor).detach()
    return f"BatchedTensor(size={shape}, samples=\n{textwrap.indent(repr(tensor), '    ')}\n)"


@method
def __repr__(input: Tensor) -> str:
    if transforms.is_batched(input):
        return _batch_text(input)
    name = "tensor" if type(input) in PLAIN_TYPES else type(input).__name__
    return annotated(name, input, _notes(input))


def annotated(name: str, input: Tensor, notes: list[str]) -> str:
    """The elements and then the notes, as the arguments of `name`."""
    text = f"{name}("
    indent = len(text)
    text += "..." if input.is_meta else Grid(input).text(indent) if input._spec.numel else "[]"
    return with_notes(text, indent, notes)


def with_notes(text: str, indent: int, notes: list[str], on_new_line: bool = False) -> str:
    """Add the last arguments to the text of a call, and close it."""
    column = math.inf if on_new_line else len(text) - text.rfind("\n") + 1
    for note in notes:
        column += len(note) + 2
        if column > _options.get().linewidth:
            text, column = f"{text},\n{' ' * indent}{note}", indent + len(note)
        else:
            text += f", {note}"
    return text + ")"


@method
def __format__(input: Tensor, format_spec: str) -> str:
    if input.ndim or input.is_meta or transforms.is_batched(input):
        return object.__format__(input, format_spec)
    value = input._read(Reason("formatting needs the value of a tensor", PRINT_LATER)).item()
    return format(value, format_spec)


@operator(method=False, out=False)
def describe(input: Tensor) -> None:
    """Print how a tensor lies in its storage. It reads no values."""
    spec, storage = input._spec, input._storage
    origin = "not a view" if input._base is None else f"a view of shape {input._base._spec.shape}"
    facts = {
        "shape": spec.shape,
        "strides": spec.strides,
        "offset": input._offset,
        "dtype": spec.dtype.name,
        "device": spec.device,
        "contiguous": spec.is_contiguous,
        "storage": f"{storage.nbytes()} bytes, id {id(storage):#x}",
        "origin": origin,
    }
    print("\n".join(f"{name:<12}{value}" for name, value in facts.items()))
