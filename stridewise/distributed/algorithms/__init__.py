"""Ways to train on several ranks."""

from stridewise.distributed.algorithms.join import Join

__all__ = ["Join"]
__dir__ = __all__.copy
