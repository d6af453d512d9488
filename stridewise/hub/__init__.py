"""Downloading weights. Loading code from repositories, as `hub.load` does, is not offered."""

from urllib.parse import urlparse as urlparse

from stridewise.utils._downloads import (
    HASH_REGEX as HASH_REGEX,
    _get_torch_home as _get_torch_home,
    download_url_to_file,
    get_dir,
    load_state_dict_from_url,
    set_dir,
)
from stridewise.utils._progress import tqdm as tqdm

__all__ = ["download_url_to_file", "get_dir", "load_state_dict_from_url", "set_dir"]
__dir__ = __all__.copy  # An import by name does not pass through `_namespace`.
