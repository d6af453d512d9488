"""The subcommands of `python -m stridewise`."""
