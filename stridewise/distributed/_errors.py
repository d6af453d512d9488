"""What is raised when ranks cannot communicate."""


class DistError(RuntimeError):
    """The base class of errors in communication."""


class DistBackendError(DistError):
    """The ranks disagree on what to do, wait for each other, or cannot be reached."""
