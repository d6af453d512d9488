"""Choices that are given by number."""

REDUCTIONS = ("none", "mean", "sum")
INTERPOLATIONS = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")


def named(choices: tuple[str, ...], number: int) -> str:
    if not isinstance(number, int):
        raise TypeError(f"expected the position of one of {choices}, not {number!r}")
    if not 0 <= number < len(choices):
        raise RuntimeError(f"{number} is not the position of one of {choices}")
    return choices[number]
