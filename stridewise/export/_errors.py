"""What exporting raises."""


class ExportError(RuntimeError):
    """A model does something that an exported program cannot repeat."""

    __module__ = "stridewise.export"
