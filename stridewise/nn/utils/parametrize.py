"""Tensors of a module that are computed from others each time that they are read.

The module gets a subclass, in which the tensor is a property. What it is computed from, and the
modules that compute it, are in `module.parametrizations[name]`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.container import ModuleDict, ModuleList
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization",
    "remove_parametrizations", "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]  # fmt: skip

M = TypeVar("M", bound=Module)


class _Cache:
    def __init__(self) -> None:
        self.users = 0
        self.values: dict[Module, Tensor] = {}


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Compute each parametrized tensor only once, however often it is read in the block."""
    _cache.users += 1
    try:
        yield
    finally:
        _cache.users -= 1
        if not _cache.users:
            _cache.values = {}


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, in order, and the tensors that the first one takes.

    Those are `original`, or `original0` and so on if its `right_inverse` gives several.
    """

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not len(modules):
            raise ValueError("a ParametrizationList needs at least one module")
        super().__init__(modules)
        self.unsafe, before = unsafe, original.detach()
        sources = original
        with no_grad():
            for module in reversed(list(self)):
                with contextlib.suppress(NotImplementedError):
                    if hasattr(module, "right_inverse"):
                        sources = module.right_inverse(sources)
        self.is_tensor = isinstance(sources, Tensor)
        tensors = _as_tensors(sources)
        self.ntensors = len(tensors)
        self._sources = [f"original{place}" for place in range(len(tensors))]
        if self.is_tensor:
            self._sources = ["original"]
            _overwrite([original], tensors)  # An optimizer may hold it already.
            _register(self, "original", original)
        else:
            kind = Parameter if isinstance(original, Parameter) else Tensor.detach
            for name, tensor in zip(self._sources, tensors):
                _register(self, name, kind(tensor).requires_grad_(original.requires_grad))
        if not unsafe:
            _check_like(before, self(), "a parametrization")

    def _originals(self) -> list[Tensor]:
        attributes = self.__dict__  # One that is parametrized in its turn is a property.
        return [attributes[x] if x in attributes else getattr(self, x) for x in self._sources]

    def _steps(self) -> list[Module]:
        return [module for name, module in self._modules.items() if name != "parametrizations"]

    def forward(self) -> Tensor:
        first, *others = self._steps()
        value: Tensor = first(*self._originals())
        for module in others:
            value = module(value)
        return value

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Change the originals so that the parametrizations give `value`."""
        for module in reversed(self._steps()):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(
                    f"cannot assign through {type(module).__name__}: it has no right_inverse"
                )
            value = module.right_inverse(value)
        tensors = _as_tensors(value)
        if isinstance(value, Tensor) != self.is_tensor or len(tensors) != self.ntensors:
            expected = "a tensor" if self.is_tensor else f"a sequence of {self.ntensors} tensors"
            raise ValueError(f"right_inverse must return {expected}, as it did at first")
        _overwrite(self._originals(), tensors)


def _as_tensors(sources: Any) -> list[Tensor]:
    tensors = list(sources) if isinstance(sources, Sequence) else [sources]
    for each in tensors:
        if not isinstance(each, Tensor):
            raise ValueError(
                "right_inverse must return a Tensor or a sequence of them, but gave a "
                f"{type(each).__name__}"
            )
    return tensors


def _overwrite(originals: list[Tensor], values: list[Tensor]) -> None:
    for original, value in zip(originals, values):
        if value.dtype != original.dtype:
            raise ValueError(
                f"right_inverse must keep the dtype {original.dtype}, but gave {value.dtype}"
            )
    for original, value in zip(originals, values):
        if value is not original:
            original.data = value


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _check_like(expected: Tensor, got: object, maker: str) -> None:
    if not isinstance(got, Tensor):
        raise ValueError(f"{maker} must return a Tensor, not {type(got).__name__}")
    for fact in ("dtype", "shape"):
        before, after = getattr(expected, fact), getattr(got, fact)
        if before != after:
            raise ValueError(
                f"{maker} may not change the {fact} from {before} to {after}, unless unsafe=True"
            )


def _computed(name: str) -> property:
    def read(module: Module) -> Tensor:
        parametrizations = module.parametrizations[name]
        if _cache.users and parametrizations in _cache.values:
            return _cache.values[parametrizations]
        value: Tensor = parametrizations()
        if _cache.users:
            _cache.values[parametrizations] = value
        return value

    def assign(module: Module, value: Tensor) -> None:
        module.parametrizations[name].right_inverse(value)

    return property(read, assign)


@functools.lru_cache(maxsize=256)
def _subclass(plain: type[Module], names: tuple[str, ...]) -> type[Module]:
    """It is never changed, so modules and their copies can share it."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain, names), module.__getstate__()

    members = {name: _computed(name) for name in names}
    extras = {"__reduce_ex__": reduce, "__module__": __name__, "_unparametrized": plain}
    return type(f"Parametrized{plain.__name__}", (plain,), members | extras)


def _blank(plain: type, names: tuple[str, ...]) -> Module:
    """Pickles name this function."""
    return object.__new__(_subclass(plain, names))


def _uncompiled(module: Module) -> Module:
    """A compiled module shares its attributes with the original, but not its class."""
    original: Module = module._orig_mod if hasattr(type(module), "_orig_mod") else module
    return original


def _update_class(module: Module) -> None:
    plain, names = type_before_parametrizations(module), getattr(module, "parametrizations", ())
    module.__class__ = _subclass(plain, tuple(names)) if names else plain


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """From now on, `module.<tensor_name>` is `parametrization` of what it was.

    If the parametrization has a `right_inverse`, that gives the first values of its arguments,
    and lets the tensor be assigned. Unless `unsafe`, it must keep the shape and the dtype.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            _check_addition(parametrization, getattr(_uncompiled(module), tensor_name))
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    original = (module._parameters | module._buffers).get(tensor_name)
    if original is None:
        raise ValueError(
            f"{type(module).__name__} has no parameter, buffer or parametrized tensor "
            f"'{tensor_name}'"
        )
    parametrizations = ParametrizationList([parametrization], original, unsafe)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = parametrizations
    delattr(module, tensor_name)
    _update_class(_uncompiled(module))
    return module


def _check_addition(parametrization: Module, value: Tensor) -> None:
    result = parametrization(value)
    _check_like(value, result, "a parametrization")
    if hasattr(parametrization, "right_inverse"):
        with contextlib.suppress(NotImplementedError):
            _check_like(value, parametrization.right_inverse(result), "a right_inverse")


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module is parametrized, or with no name, whether any is."""
    table = getattr(module, "parametrizations", None)
    if not isinstance(table, ModuleDict):
        return False
    return len(table) > 0 if tensor_name is None else tensor_name in table


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make the tensor an ordinary one again, with its present value or else its original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"'{tensor_name}' of {type(module).__name__} is not parametrized")
    parametrizations = module.parametrizations[tensor_name]
    if parametrizations.is_tensor:
        tensor = parametrizations.original
        if leave_parametrized:
            with no_grad():
                tensor.data = getattr(_uncompiled(module), tensor_name)
    elif leave_parametrized:
        value = getattr(_uncompiled(module), tensor_name)
        tensor = Parameter(value) if value.requires_grad else value
    else:
        raise ValueError(
            f"'{tensor_name}' is made from several tensors, so it has no original to go back to; "
            "pass leave_parametrized=True"
        )
    del module.parametrizations[tensor_name]
    if not is_parametrized(module):
        del module.parametrizations
    _update_class(_uncompiled(module))
    _register(module, tensor_name, tensor)
    return module


def type_before_parametrizations(module: Module) -> type:
    """The class that the module would have without its parametrizations."""
    return getattr(type(module), "_unparametrized", type(module))


def transfer_parametrizations_and_params(
    from_module: Module, to_module: M, tensor_name: str | None = None
) -> M:
    """Let `to_module` share the parametrizations and originals of one tensor, or of all."""
    if not is_parametrized(from_module):
        return to_module
    for name in list(from_module.parametrizations) if tensor_name is None else [tensor_name]:
        source = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name)))
        for parametrization in source:
            register_parametrization(to_module, name, parametrization, unsafe=source.unsafe)
        for key in source._sources:
            setattr(to_module.parametrizations[name], key, getattr(source, key))
    return to_module
