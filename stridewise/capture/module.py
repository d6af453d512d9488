"""A compiled module: the same module to everyone, but for how it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stridewise.capture.function import CompiledFunction, Settings


class CompiledModule:
    """Mixed into the module's own class. It shares the module's attributes, the very same dict.

    So parameters, hooks, `training` and state-dict keys are the original's, now and later.
    """

    __slots__ = ()
    _orig_mod: Any
    _compiled: CompiledFunction

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # `type(self)(...)` makes a plain module.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self._orig_mod

    @property
    def forward(self) -> Callable[..., Any]:
        forward: Callable[..., Any] = self._compiled.sibling(self._orig_mod.forward)
        return forward

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        settings: Settings = self._compiled.settings
        return settings.reduced(self._orig_mod)


def compile_module(module: Any, settings: Settings) -> Any:
    original = module._orig_mod if isinstance(module, CompiledModule) else module
    compiled: Any = object.__new__(_compiled_class(original.__class__))
    object.__setattr__(compiled, "__dict__", original.__dict__)
    object.__setattr__(compiled, "_orig_mod", original)
    object.__setattr__(compiled, "_compiled", CompiledFunction(original, settings))
    return compiled


@functools.lru_cache(maxsize=256)
def _compiled_class(cls: type) -> type:
    namespace = {"__slots__": ("_orig_mod", "_compiled"), "__module__": __name__}
    return type(cls)(cls.__name__, (CompiledModule, cls), namespace)
