"""A compiled module: the same module to everyone, but for how it runs."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any

from stridewise.capture.function import CompiledFunction, Settings

# These take a hook that is called with the module first.
HOOK_REGISTRATIONS = (
    "register_forward_pre_hook", "register_forward_hook", "register_full_backward_pre_hook",
    "register_full_backward_hook",
)  # fmt: skip


class CompiledModule:
    """Mixed into the module's own class. It shares the module's attributes, the very same dict.

    So parameters, hooks, `training` and state-dict keys are the original's, now and later. The two
    are equal, and so are one key in a dict.
    """

    __slots__ = ()
    _orig_mod: Any
    _compiled: CompiledFunction
    _compiled_method: CompiledFunction | None  # The last `forward` that was asked for.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # `type(self)(...)` makes a plain module.

    def __init_subclass__(cls) -> None:
        """It comes first, and so keeps the module's own bases from hearing of a new class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __eq__(self, other: object) -> Any:
        return self._orig_mod == getattr(other, "_orig_mod", other)

    def __hash__(self) -> int:
        return hash(self._orig_mod)

    @property
    def __wrapped__(self) -> Any:
        return self._orig_mod

    @property
    def forward(self) -> Callable[..., Any]:
        plain, compiled = self._orig_mod.forward, self._compiled_method
        if compiled is None or compiled._function != plain:
            compiled = CompiledFunction(plain, self._compiled._settings, self._compiled._cache)
            object.__setattr__(self, "_compiled_method", compiled)
        return compiled

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        settings: Settings = self._compiled._settings
        return settings.reduced(self._orig_mod)


class HookOnCompiled:
    """The original runs the hooks, but this one gets the module that it was registered on."""

    def __init__(self, hook: Callable[..., Any], compiled: CompiledModule) -> None:
        self.hook, self.compiled = hook, weakref.ref(compiled)

    def __call__(self, module: Any, *args: Any) -> Any:
        compiled = self.compiled()
        is_ours = compiled is not None and compiled._orig_mod is module
        return self.hook(compiled if is_ours else module, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.hook,)


def _registration(name: str) -> Callable[..., Any]:
    def register(self: CompiledModule, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return getattr(self._orig_mod, name)(HookOnCompiled(hook, self), *args, **kwargs)

    return register


for _name in HOOK_REGISTRATIONS:
    setattr(CompiledModule, _name, _registration(_name))


def compile_module(module: Any, settings: Settings) -> Any:
    original = module._orig_mod if isinstance(module, CompiledModule) else module
    compiled: Any = object.__new__(_compiled_class(original.__class__))
    object.__setattr__(compiled, "__dict__", original.__dict__)
    object.__setattr__(compiled, "_orig_mod", original)
    object.__setattr__(compiled, "_compiled", CompiledFunction(original, settings))
    object.__setattr__(compiled, "_compiled_method", None)
    return compiled


@functools.lru_cache(maxsize=256)
def _compiled_class(cls: type) -> type:
    """It is made past the user's metaclass, which may keep a registry or want keywords."""
    slots = ("_orig_mod", "_compiled", "_compiled_method")
    namespace = {"__slots__": slots, "__module__": __name__}
    maker: Any = abc.ABCMeta if isinstance(cls, abc.ABCMeta) else type
    made: type = maker.__new__(type(cls), cls.__name__, (CompiledModule, cls), namespace)
    return made
