"""The modules under the name `torch`.

Most are our own modules under a second name. Where PyTorch's has more, in it or below it, a facade
takes its place, so that nothing is added to ours.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stridewise._stand_in.placeholders import PLACEHOLDERS, placeholder
from stridewise._stand_in.substitutes import SUBSTITUTES
from stridewise.eager.core import branding
from stridewise.serialization import defaults

OURS, THEIRS = "stridewise", "torch"
_LACKED = "Stridewise lacks this part of PyTorch"

_FACADES = {
    module.rsplit(".", depth)[0]
    for module in (*PLACEHOLDERS, *SUBSTITUTES)
    for depth in range(module.count(".") + 1)
}


class Facade(ModuleType):
    """It shows one of our modules, if there is one, and passes changes on to that."""

    __slots__ = ("_ours", "_path")

    def __init__(self, spec: ModuleSpec, ours: ModuleType | None) -> None:
        super().__init__(spec.name if ours is None else ours.__name__)
        object.__setattr__(self, "_ours", ours)
        object.__setattr__(self, "_path", spec.name)
        shown = vars(self)
        if ours is not None:  # A copy, so that a name costs no more here than there.
            members = vars(ours).items()
            shown |= {name: each for name, each in members if _is_copied(spec.name, name, each)}
        shown |= {"__spec__": spec, "__loader__": spec.loader, "__package__": spec.name}
        shown["__path__"] = []
        for name in PLACEHOLDERS.get(spec.name, "").split():
            shown.setdefault(name, placeholder(f"{spec.name}.{name}"))
        shown |= SUBSTITUTES.get(spec.name, {})

    def __getattr__(self, name: str) -> Any:
        path = f"{self._path}.{name}"
        if path in _FACADES:
            return importlib.import_module(path)
        if self._ours is None:
            raise AttributeError(f"module {self._path!r} has no attribute {name!r}: {_LACKED}")
        found = getattr(self._ours, name)
        if not name.startswith("__"):
            vars(self)[name] = found
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._ours is not None and not _is_added(self._path, name):
            setattr(self._ours, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if self._ours is not None and not _is_added(self._path, name):
            vars(self._ours).pop(name, None)

    def __dir__(self) -> list[str]:
        return [*(vars(self) if self._ours is None else dir(self._ours))]


def _is_copied(module: str, name: str, member: object) -> bool:
    is_module = isinstance(member, ModuleType) or f"{module}.{name}" in _FACADES
    return name not in ("__getattr__", "__dir__") and not is_module


def _is_added(module: str, name: str) -> bool:
    """Whether the name is the facade's own, so that changing it leaves our module as it is."""
    is_listed = name in SUBSTITUTES.get(module, {}) or name in PLACEHOLDERS.get(module, "").split()
    return is_listed or name.startswith("__") or f"{module}.{name}" in _FACADES


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != THEIRS:
            return None
        if fullname in _FACADES or _is_ours(fullname):
            return ModuleSpec(fullname, self, origin=sys.modules[OURS].__file__, is_package=True)
        if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
            return None  # It is only a question.
        raise ModuleNotFoundError(f"No module named {fullname!r}: {_LACKED}", name=fullname)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in `sys.modules` afterwards, not the blank module.
        name, spec = module.__name__, module.__spec__
        assert spec is not None
        ours = importlib.import_module(_our_name(name)) if _is_ours(name) else None
        sys.modules[name] = Facade(spec, ours) if name in _FACADES or ours is None else ours
        # Importing one again would put it in its package, over a function of the same name.
        for loaded, child in list(sys.modules.items()):
            alias = THEIRS + loaded.removeprefix(OURS)
            if loaded.startswith(f"{_our_name(name)}.") and alias not in _FACADES:
                sys.modules.setdefault(alias, child)


def _our_name(module: str) -> str:
    return OURS + module.removeprefix(THEIRS)


def _is_ours(module: str) -> bool:
    try:
        return _our_name(module) in sys.modules or bool(importlib.util.find_spec(_our_name(module)))
    except ModuleNotFoundError:
        return False


def install() -> None:
    branding.package = THEIRS
    defaults.format = "pytorch"  # Whoever reads what `torch.save` wrote may have PyTorch.
    sys.meta_path.insert(0, _Importer())
    sys.modules.pop(THEIRS, None)
    importlib.import_module(THEIRS)
