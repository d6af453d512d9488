"""A compiled module: the same module to everyone, but for how it runs."""

from __future__ import annotations

import abc
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.function import CompiledFunction, Settings
from stridewise.eager import upcalls


class _Forward(property):
    """The class still has the original's function, whose signature libraries read."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return getattr(super(CompiledModule, owner), "forward", self)
        return super().__get__(instance, owner)


class CompiledModule:
    """Mixed into the module's own class. It shares the module's attributes, the very same dict.

    So parameters, hooks, `training` and state-dict keys are the original's, now and later. The two
    are equal, and so are one key in a dict.
    """

    __slots__ = ()
    _orig_mod: Any
    _compiled: CompiledFunction
    _compiled_method: CompiledFunction | None  # The last `forward` that was asked for.
    _compiled_encoder: CompiledModule | None  # The last that `get_encoder` gave.
    _compiled_inner: dict[int, CompiledFunction]  # What the last `generate` ran, by its module.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # `type(self)(...)` makes a plain module.

    def __init_subclass__(cls) -> None:
        """It comes first, and so keeps the module's own bases from hearing of a new class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            return object.__setattr__(self, name, value)
        setattr(self._orig_mod, name, value)
        self._forget_method(name)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)
        self._forget_method(name)

    def _forget_method(self, name: str) -> None:
        if name == "forward":
            object.__setattr__(self, "_compiled_method", None)

    def __eq__(self, other: object) -> Any:
        return self._orig_mod == getattr(other, "_orig_mod", other)

    def __hash__(self) -> int:
        return hash(self._orig_mod)

    def apply(self, fn: Callable[[Any], object]) -> Any:
        """`fn` gets the original, since initialisers test the exact type of a layer."""
        self._orig_mod.apply(fn)
        return self

    @property
    def __wrapped__(self) -> Any:
        return self._orig_mod

    @_Forward
    def forward(self) -> Callable[..., Any]:
        plain, compiled = self._orig_mod.forward, self._compiled_method
        if compiled is None or compiled._uncompiled != plain:
            compiled = CompiledFunction(
                plain, self._compiled._compile_options, self._compiled._trace_cache
            )
            object.__setattr__(self, "_compiled_method", compiled)
        return compiled

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        settings: Settings = self._compiled._compile_options
        return settings.reduced(self._orig_mod)


def _get_encoder(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
    """`generate` in transformers runs an encoder by itself, and not through `forward`."""
    plain, compiled = self._orig_mod.get_encoder(*args, **kwargs), self._compiled_encoder
    if plain is self._orig_mod:
        return self
    if isinstance(plain, CompiledModule) or not upcalls.is_module(plain):
        return plain
    if compiled is None or compiled._orig_mod is not plain:
        whole = self._compiled
        compiled = compile_module(plain, whole._compile_options, whole._trace_cache)
        object.__setattr__(self, "_compiled_encoder", compiled)
    return compiled


def _generate(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
    """peft hands `generate` on to the model inside, whose forward pass is compiled meanwhile."""
    base = self._orig_mod.get_base_model()
    has_encoder = getattr(getattr(base, "config", None), "is_encoder_decoder", False)
    encoder = base.get_encoder() if has_encoder else base
    parts = [x for x in {id(base): base, id(encoder): encoder}.values() if _is_plain(x)]
    forwards = {id(part): _compiled_forward(self, part) for part in parts}
    object.__setattr__(self, "_compiled_inner", forwards)
    try:
        for part in parts:
            vars(part)["forward"] = forwards[id(part)]
        return self._orig_mod.generate(*args, **kwargs)
    finally:
        for part in parts:
            if vars(part).get("forward") is forwards[id(part)]:
                del vars(part)["forward"]


def _is_plain(module: Any) -> bool:
    """Whether its forward pass is still its class's own."""
    is_compiled = isinstance(module, CompiledModule)
    return upcalls.is_module(module) and not is_compiled and "forward" not in vars(module)


def _compiled_forward(owner: CompiledModule, part: Any) -> CompiledFunction:
    known, whole = owner._compiled_inner.get(id(part)), owner._compiled
    if known is not None and known._uncompiled == part.forward:
        return known
    return CompiledFunction(part.forward, whole._compile_options, whole._trace_cache)


def compile_module(module: Any, settings: Settings, cache: TraceCache | None = None) -> Any:
    original = module._orig_mod if isinstance(module, CompiledModule) else module
    compiled: Any = object.__new__(_compiled_class(original.__class__))
    object.__setattr__(compiled, "__dict__", original.__dict__)
    object.__setattr__(compiled, "_orig_mod", original)
    object.__setattr__(compiled, "_compiled", CompiledFunction(original, settings, cache))
    object.__setattr__(compiled, "_compiled_method", None)
    object.__setattr__(compiled, "_compiled_encoder", None)
    object.__setattr__(compiled, "_compiled_inner", {})
    return compiled


@functools.lru_cache(maxsize=256)
def _compiled_class(cls: type) -> type:
    """It is made past the user's metaclass, which may keep a registry or want keywords."""
    slots = ("_orig_mod", "_compiled", "_compiled_method", "_compiled_encoder", "_compiled_inner")
    namespace: dict[str, Any] = {"__slots__": slots, "__module__": __name__}
    for name, _ in inspect.getmembers_static(cls, inspect.ismemberdescriptor):
        namespace[name] = property(operator.attrgetter(f"_orig_mod.{name}"))  # Its own slots.
    if _has_methods(cls, "get_encoder"):
        namespace["get_encoder"] = _get_encoder
    if _has_methods(cls, "get_base_model", "generate"):
        namespace["generate"] = _generate
    maker: Any = abc.ABCMeta if isinstance(cls, abc.ABCMeta) else type
    made: type = maker.__new__(type(cls), cls.__name__, (CompiledModule, cls), namespace)
    return made


def _has_methods(cls: type, *names: str) -> bool:
    return all(inspect.isfunction(inspect.getattr_static(cls, name, None)) for name in names)
