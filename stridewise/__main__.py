"""`python -m stridewise COMMAND`. A command is a module with `add_arguments` and `main`."""

import argparse
import sys

from stridewise.cli import bench

COMMANDS = {"bench": bench}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stridewise")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = parser.parse_args()
    status: int = COMMANDS[options.command].main(options)
    return status


if __name__ == "__main__":
    sys.exit(main())
