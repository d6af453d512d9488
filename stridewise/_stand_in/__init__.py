"""Standing in for `torch`, so that programs and libraries which import it run on Stridewise."""

from __future__ import annotations

import atexit
import os
import sys

# It has a `torch.py` and a distribution's metadata. Through the path, children find them too.
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
COMPILE = "_STRIDEWISE_COMPILE"  # Through the environment, children compile too.


def install_as_torch(*, compile: bool = False, report: bool = False) -> None:
    """Make `import torch` give Stridewise, here and in the Python processes that this one starts.

    Call it before importing a library that uses `torch`. Calling it again undoes nothing.

    compile: compile the outermost module calls and the optimizer steps, where that can pay.
    report: at exit, say on stderr what that has compiled, and why not the rest.
    """
    compile = compile or COMPILE in os.environ
    if report and not compile:
        raise ValueError("report=True tells what was compiled, so it needs compile=True")
    _stand_in()
    if compile:
        from stridewise._stand_in import automatic, candidates

        automatic.install()
        os.environ[COMPILE] = "report" if report else os.environ.get(COMPILE, "quietly")
        if os.environ[COMPILE] == "report":
            atexit.unregister(candidates.print_report)
            atexit.register(candidates.print_report)


def _stand_in() -> None:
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
