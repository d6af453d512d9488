"""Run an unmodified PyTorch script, with `torch` meaning Stridewise."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from types import ModuleType, TracebackType

from stridewise._stand_in import install_as_torch
from stridewise._stand_in.importer import OURS, THEIRS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile", action="store_true", help="compile outermost module calls and optimizer steps"
    )
    parser.add_argument(
        "--report", action="store_true", help="at exit, say what --compile did, and why not more"
    )
    parser.add_argument("script", help="a Python file")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")


def main(arguments: argparse.Namespace) -> int:
    script = arguments.script
    if not os.path.isfile(script):
        print(f"stridewise run: there is no file {script!r}", file=sys.stderr)
        return 2
    if arguments.report and not arguments.compile:
        print("stridewise run: --report needs --compile", file=sys.stderr)
        return 2
    # Taken from the command line itself, since argparse drops a `--`.
    sys.argv = sys.argv[sys.argv.index(script, 2) :]
    sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(script))]
    install_as_torch(compile=arguments.compile, report=arguments.report)
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        if _is_missing_name(error) and "Stridewise" not in str(error):
            error.add_note("Stridewise has only a part of PyTorch's interface, and lacks this name")
        frames = _from_script(error.__traceback__, script)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _is_within(module: str, package: str) -> bool:
    return module.partition(".")[0] == package


def _is_missing_name(error: Exception) -> bool:
    if isinstance(error, ImportError):
        return _is_within(error.name or "", OURS) or _is_within(error.name or "", THEIRS)
    if not isinstance(error, AttributeError):
        return False
    owner = error.obj.__name__ if isinstance(error.obj, ModuleType) else type(error.obj).__module__
    return _is_within(owner, OURS)


def _from_script(frames: TracebackType | None, script: str) -> TracebackType | None:
    """The traceback as plain Python would show it, without the runner's frames."""
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    return frames
