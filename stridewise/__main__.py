"""`python -m stridewise COMMAND ...`"""

from __future__ import annotations

import argparse
import sys

from stridewise.cli import bench, run

COMMANDS = {"run": run, "bench": bench}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stridewise")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args()
    status: int = COMMANDS[arguments.command].main(arguments)
    return status


if __name__ == "__main__":
    sys.exit(main())
