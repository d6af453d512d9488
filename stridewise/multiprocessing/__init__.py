"""The standard library's processes, with tensors in shared memory."""

__all__: list[str] = []
