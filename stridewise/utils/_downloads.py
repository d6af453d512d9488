"""Downloading weights, into the cache that PyTorch uses too."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from typing import Any
from urllib.parse import urlparse
from urllib.request import Request, urlopen

from stridewise.serialization import load
from stridewise.serialization.files import replacing
from stridewise.serialization.storages import CHUNK_BYTES, MapLocation
from stridewise.utils._progress import tqdm

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # Finds `f37072fd` in `resnet18-f37072fd.pth`.

_chosen_dir: str | None = None


def _get_torch_home() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return os.path.expanduser(os.environ.get("TORCH_HOME", default))


def get_dir() -> str:
    """The cache: what `set_dir` chose, or `hub` in `$TORCH_HOME` or `$XDG_CACHE_HOME/torch`."""
    return os.path.join(_get_torch_home(), "hub") if _chosen_dir is None else _chosen_dir


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose the folder of the cache."""
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Fetch a file. It appears only when it is whole, and its SHA-256 starts with `hash_prefix`."""
    digest, received = hashlib.sha256(), 0
    with (
        urlopen(Request(url, headers={"User-Agent": "stridewise.hub"})) as response,
        replacing(os.path.realpath(os.path.expanduser(dst))) as file,
    ):
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        with tqdm(total=total, disable=not progress, unit="B", unit_scale=True) as bar:
            while chunk := response.read(CHUNK_BYTES):
                file.write(chunk)
                digest.update(chunk)
                received += len(chunk)
                bar.update(len(chunk))
        if total is not None and received < total:
            raise RuntimeError(f"the download of {url} ended after {received} of {total} bytes")
        if not digest.hexdigest().startswith(hash_prefix or ""):
            raise RuntimeError(
                f'invalid hash value (expected "{hash_prefix}", got "{digest.hexdigest()}")'
            )


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: MapLocation = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """`load` a file from the cache, after downloading it if it is not there.

    With `check_hash`, the download must match the digits in a name like `resnet18-f37072fd.pth`.
    """
    name = file_name or os.path.basename(urlparse(url).path)
    if not name:
        raise ValueError(f"{url} names no file; give a file_name")
    folder = os.path.join(get_dir(), "checkpoints") if model_dir is None else model_dir
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, name)
    if not os.path.exists(path):
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        found = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, found[1] if found else None, progress)
    return load(path, map_location, weights_only=weights_only)
