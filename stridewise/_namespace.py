"""What the namespaces show, and what the top-level one says of a name that it lacks."""

from __future__ import annotations

import importlib
from types import FunctionType, ModuleType
from typing import Any

INTERNAL = {"eager", "ir", "passes", "codegen", "capture", "cli", "bench"}
# Namespaces that are imported when first named.
LAZY = {
    "distributed", "distributions", "export", "func", "hub", "multiprocessing", "quantization",
    "signal",
}  # fmt: skip
FROM_LAZY = {"vmap": "func"}  # Names that those lend to the top level.


def offered(namespace: dict[str, Any], *modules: str) -> list[str]:
    """The `__all__` of a namespace that star-imports its parts, each of which lists its own names.

    Type checkers cannot compute a list, so it is hidden from them, and they go by the imports.
    """
    members = {name: each for name, each in namespace.items() if name[0].isalpha()}
    hidden = [name for name, each in members.items() if isinstance(each, ModuleType)]
    return sorted(members.keys() - hidden | {*modules})


def install(namespace: dict[str, Any]) -> None:
    """Give the package its `__all__`, `__dir__` and `__getattr__`.

    Type checkers do not see these, so they still report a name that does not exist.
    """

    def public_names() -> list[str]:
        names = {*namespace, *LAZY, *FROM_LAZY}
        return sorted(name for name in names if name[0] != "_" and name not in INTERNAL)

    def look_up(name: str) -> Any:
        if name == "__all__":
            return public_names()
        if name in LAZY:
            module = importlib.import_module(f"stridewise.{name}")
            _publish(module)
            return module
        if name in FROM_LAZY:
            return namespace.setdefault(name, getattr(look_up(FROM_LAZY[name]), name))
        raise AttributeError(
            f"module 'stridewise' has no attribute {name!r}: Stridewise has only a part of "
            "PyTorch's interface, and lacks this name"
        )

    namespace.update(__dir__=lambda: [*public_names(), "__version__"], __getattr__=look_up)
    _publish_members(namespace, public_names())


def _publish(module: ModuleType) -> None:
    """Make `dir`, and so completion, offer only its public names, and so for those inside it."""
    if "__all__" in vars(module):
        vars(module).setdefault("__dir__", module.__all__.copy)
        _publish_members(vars(module), module.__all__)


def _publish_members(namespace: dict[str, Any], names: list[str]) -> None:
    members = {name: namespace.get(name) for name in names}
    for name, member in members.items():
        # Pickles then name the function by its public path, which never moves.
        if type(member) is FunctionType and member.__qualname__ == name and _is_internal(member):
            member.__module__ = namespace["__name__"]
    for member in members.values():
        if isinstance(member, ModuleType):
            _publish(member)


def _is_internal(function: FunctionType) -> bool:
    return not INTERNAL.isdisjoint(function.__module__.split(".")[1:2])
