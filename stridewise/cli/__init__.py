"""The subcommands of `python -m stridewise`. Internal.

Each module has `add_arguments(parser)` and `main(arguments)`, which returns the exit status.
The first line of its docstring is its help.
"""
