"""Constructors whose parameters are stated once, as annotated attributes of the class."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any


def extract_parameters(cls: type) -> Any:
    """Move a class's annotated attributes to a dataclass, whose instances are bound arguments.

    Unlike `inspect.Signature.bind`, a dataclass binds them in code that `compile` can follow.
    """
    annotations = inspect.get_annotations(cls)
    namespace = {name: vars(cls)[name] for name in annotations if name in vars(cls)}
    for name in namespace:
        delattr(cls, name)  # A class attribute would keep a module's member from taking the name.
    # With the class's name and module, a wrong call gets the error of a hand-written constructor.
    namespace |= {"__annotations__": annotations, "__module__": cls.__module__, "__doc__": __doc__}
    return dataclasses.dataclass(eq=False, repr=False)(type(cls.__name__, (), namespace))
