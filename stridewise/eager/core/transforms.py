"""What the runtime needs to know of function transforms, which `stridewise.func` implements.

Each running transform is a *level*. The tensors of a level are ordinary handles on a `Lifted`
storage, which has no memory, but stands for a tensor of the level below.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from stridewise.eager.capturing.reasons import needs_memory
from stridewise.eager.core.state import TRANSFORM
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.runtime.memory import Array

if TYPE_CHECKING:
    from stridewise.eager.autograd.function import Function
    from stridewise.eager.custom.operators import CustomOperator
    from stridewise.eager.custom.schema import Arguments

T = TypeVar("T")


class Transform(Protocol):
    """The innermost running transform."""

    outer: Transform | None
    allows_backward: bool  # Whether its tensors are on the ordinary tape.

    def random_streams(self) -> int:
        """How many numbers to draw for each that is asked for. It raises if none may be drawn."""

    def apply_function(self, function: type[Function], args: Sequence[Any]) -> Any:
        """`function.apply(*args)`."""

    def call_operator(self, operator: CustomOperator, arguments: Arguments) -> Any:
        """`operator.run(arguments)`."""


class Lifted(Storage):
    """The storage of a level's tensors. Its keys include `TRANSFORM`."""

    __slots__ = ("root", "has_batch")

    root: Tensor  # What it stands for, one level down.
    has_batch: bool  # Whether the root's first dimension is one that `vmap` hides.

    def lower(self, tensor: Tensor) -> Tensor:
        """One of this storage's tensors, as a view of the root."""
        raise NotImplementedError

    def severed(self, sever: Callable[[Tensor], Tensor]) -> Lifted:
        """A storage for the same memory, whose root is `sever(root)`."""
        raise NotImplementedError

    def is_running(self) -> bool:
        """Whether its level sees this thread's operations now."""
        raise NotImplementedError

    def is_differentiated(self, by_tape: bool) -> bool:
        """Whether it has a tangent or, with `by_tape`, is on the tape of a level below."""
        raise NotImplementedError

    def settle(self, reason: str) -> None:
        if self.has_batch:
            raise _many_values(self, reason)
        self.root._storage.settle(reason)

    def array_of(self, tensor: Tensor) -> Array:
        return plain(tensor, "an array needs the values of a tensor")._raw_array()

    def data_ptr(self) -> int:
        self.settle(needs_memory("data_ptr()"))
        return self.root._storage.data_ptr()


def lifted(value: object) -> Lifted | None:
    """The storage of a tensor that belongs to a level."""
    if isinstance(value, Tensor) and value._storage.keys & TRANSFORM:
        return cast(Lifted, value._storage)
    return None


def is_batched(value: object) -> bool:
    """Whether a tensor has other values for each sample of some `vmap`."""
    storage = lifted(value)
    return storage is not None and (storage.has_batch or is_batched(storage.root))


def released(value: T) -> T:
    """A tensor that has outlived its level, as what it stood for. Anything else stays as it is."""
    while (storage := lifted(value)) is not None and not storage.is_running():
        if storage.has_batch:
            raise _escaped()
        value = cast(T, storage.lower(cast(Tensor, value)))
    return value


def plain(tensor: Tensor, reason: str) -> Tensor:
    """A tensor's values, below every level. The error for a batch of values quotes `reason`."""
    while (storage := lifted(tensor)) is not None:
        if storage.has_batch:
            raise _many_values(storage, reason)
        tensor = storage.lower(tensor).detach()
    return tensor


def severed(tensor: Tensor, sever: Callable[[Tensor], Tensor]) -> Tensor:
    """A handle with no history, on what `sever` makes of the tensors in the levels below."""
    if (outside := released(tensor)) is not tensor:
        return sever(outside)
    return wrap(cast(Lifted, tensor._storage).severed(sever), tensor._spec, tensor._offset)


def variable_data(tensor: Tensor) -> Tensor:
    """A handle with no history, for a parameter: it may outlive the transforms that are running."""
    if is_batched(tensor):
        return tensor.detach()
    outside = plain(tensor, "a parameter needs the values of a tensor")
    return outside._alias(outside._spec, outside._offset)


def _many_values(storage: Lifted, reason: str) -> RuntimeError:
    if not storage.is_running():
        return _escaped()
    return RuntimeError(
        f"vmap: {reason}, but under vmap it has one for each sample. Data-dependent control flow "
        "and calls such as .item() cannot be batched; use tensor operations such as torch.where"
    )


def _escaped() -> RuntimeError:
    return RuntimeError(
        "a tensor has escaped from inside a function being vmapped, and is used outside it; "
        "return it from the function, and pass it to a custom Function as an argument"
    )
