"""Standing in for `torch`, so that programs and libraries which import it run on Stridewise."""

from __future__ import annotations

import os
import sys

# It has a `torch.py` and a distribution's metadata. Through the path, children find them too.
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def install_as_torch() -> None:
    """Make `import torch` give Stridewise, here and in the Python processes that this one starts.

    Call it before importing a library that uses `torch`. Calling it again changes nothing.
    """
    from stridewise._stand_in import importer

    if isinstance(present := sys.modules.get("torch"), importer.Facade):
        return
    if present is not None and present is not sys.modules["stridewise"]:
        raise RuntimeError(
            "PyTorch has been imported already, so Stridewise cannot stand in for it; "
            "call install_as_torch() before anything imports torch"
        )
    if SITE not in sys.path:
        sys.path.insert(0, SITE)
    inherited = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([SITE, *inherited]))
    importer.install()
