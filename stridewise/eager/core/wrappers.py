"""Tensors that are made of other tensors. No kernel and no graph meets one: they see its parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

from stridewise.eager.core.arguments import standardised
from stridewise.eager.core.tensor import Tensor

Operator = Callable[..., Any]
Handler = TypeVar("Handler", bound=Operator)


class Wrapper(Tensor):
    """A kind of tensor with its own table of operators. One that the table lacks raises.

    It has no storage or spec, so code that does not know of it cannot take a part for the whole,
    and a plain operator finds it by its type, at no cost to plain tensors. None of its methods is
    trusted: direct calls watch them, and so guard its parts.
    """

    __slots__ = ()

    # What an operator does, by its name. A handler is given the operator, and then its arguments.
    _handlers: ClassVar[dict[str, Operator]]

    @classmethod
    def _handles(cls, names: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            cls._handlers.update(dict.fromkeys(names.split(), handler))
            return handler

        return register

    @classmethod
    def _asks(cls, part: str, names: Sequence[str]) -> None:
        """Let a part answer for these attributes and methods."""
        for name in names:
            setattr(cls, name, _of_part(part, name))

    def __torch_function__(
        self, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name not in self._handlers:
            raise self._unsupported("this attribute" if name == "__get__" else name)
        args, kwargs = standardised(name, args, kwargs or {})
        target = kwargs.pop("out", None)
        result = self._handlers[name](func, *args, **kwargs)
        return result if target is None else self._store(name, result, target)

    @property
    def T(self) -> Tensor:
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def _unsupported(self, what: str) -> NotImplementedError:
        raise NotImplementedError

    def _store(self, name: str, result: Any, target: Any) -> Any:
        """The `out=` form."""
        raise self._unsupported(f"{name}(out=...)")

    # A wrapper that has gradients is on the tape through one of its parts.

    def _taped_part(self) -> Tensor:
        raise self._unsupported("differentiation")

    def _wrapping(self) -> Callable[[Tensor], Tensor]:
        """What makes a tensor like this one around another such part."""
        raise self._unsupported("differentiation")

    def _gradient_of_whole(self, of_part: Tensor) -> Tensor:
        raise self._unsupported("differentiation")

    def _gradient_of_part(self, of_whole: Tensor) -> Tensor:
        raise self._unsupported("differentiation")


def taped(value: Any) -> Any:
    """What stands for a value on the tape."""
    return value._taped_part() if isinstance(value, Wrapper) else value


def _of_part(part: str, name: str) -> property:
    return property(lambda tensor: getattr(getattr(tensor, part), name))


def _refuse(tensor: Wrapper, *value: Any) -> NoReturn:
    raise tensor._unsupported("this operation")


for _name in ("_storage", "_spec", "_offset", "_array", "_writes"):
    setattr(Wrapper, _name, property(_refuse, _refuse))
for _name in ("_history", "_base"):
    setattr(Wrapper, _name, property(lambda tensor: None, _refuse))
