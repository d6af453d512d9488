"""The bytes under a tensor."""

__all__: list[str] = []
