"""What a program can ask of the compiler, and tell it."""

__all__: list[str] = []
