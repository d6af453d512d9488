"""Datasets, the orders in which to read them, and the loader that makes batches."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.utils.data.collation import (
    default_collate as default_collate,
    default_convert as default_convert,
)
from stridewise.utils.data.dataloader import DataLoader as DataLoader
from stridewise.utils.data.dataset import *
from stridewise.utils.data.distributed import *
from stridewise.utils.data.sampler import *
from stridewise.utils.data.workers import get_worker_info as get_worker_info

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
