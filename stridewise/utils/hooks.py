"""For classes that offer hooks of their own."""

from stridewise.nn.modules.base.handles import RemovableHandle

__all__ = ["RemovableHandle"]
