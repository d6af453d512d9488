"""What the namespaces show, and what the top-level one says of a name that it lacks."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

INTERNAL = {"eager", "ir", "passes", "codegen", "capture", "cli", "bench"}
LAZY = {"distributed", "export", "func"}  # Namespaces that are imported when first named.
FROM_LAZY = {"vmap": "func"}  # Names that those lend to the top level.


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
            _hide_imports([module])
            return module
        if name in FROM_LAZY:
            return namespace.setdefault(name, getattr(look_up(FROM_LAZY[name]), name))
        raise AttributeError(
            f"module 'stridewise' has no attribute {name!r}: Stridewise has only a part of "
            "PyTorch's interface, and lacks this name"
        )

    namespace.update(__dir__=lambda: [*public_names(), "__version__"], __getattr__=look_up)
    _hide_imports([namespace[name] for name in public_names() if name in namespace])


def _hide_imports(members: list[Any]) -> None:
    """Make `dir`, and so completion, offer only the public names of the modules among these."""
    for module in members:
        if isinstance(module, ModuleType) and "__all__" in vars(module):
            vars(module).setdefault("__dir__", module.__all__.copy)
            _hide_imports([vars(module).get(name) for name in module.__all__])
