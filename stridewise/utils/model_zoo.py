"""Older names for parts of `hub`."""

from stridewise.utils._downloads import load_state_dict_from_url as load_url
from stridewise.utils._progress import tqdm

__all__ = ["load_url", "tqdm"]
