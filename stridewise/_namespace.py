"""What the top-level namespace shows, and what it says of a name that it lacks."""

from __future__ import annotations

from typing import Any

INTERNAL = {"eager", "ir", "passes", "codegen", "capture", "cli", "bench"}


def install(namespace: dict[str, Any]) -> None:
    """Give the package its `__all__`, `__dir__` and `__getattr__`.

    Type checkers do not see these, so they still report a name that does not exist.
    """

    def public_names() -> list[str]:
        return sorted(name for name in namespace if name[0] != "_" and name not in INTERNAL)

    def look_up(name: str) -> Any:
        if name == "__all__":
            return public_names()
        raise AttributeError(
            f"module 'stridewise' has no attribute {name!r}: Stridewise has only a part of "
            "PyTorch's interface, and lacks this name"
        )

    namespace.update(__dir__=lambda: [*public_names(), "__version__"], __getattr__=look_up)
