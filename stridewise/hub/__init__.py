"""Downloading and caching weights."""

__all__: list[str] = []
