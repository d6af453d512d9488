"""Schedules for an optimizer's learning rates."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.optim._scheduler import *
from stridewise.optim._schedules import *
from stridewise.optim.optimizer import Optimizer as Optimizer

_LRScheduler = LRScheduler  # The name that older programs subclass.

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
