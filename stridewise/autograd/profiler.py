"""The older home of `stridewise.profiler`."""

from stridewise.profiler import profile, record_function

__all__ = ["profile", "record_function"]
