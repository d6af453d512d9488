"""The notation of the tables: Python, one alternative to a line, with a few marks.

$name     a line of the table of that name, or something that the writer provides
`a|b|c`   one of these
a; b      two lines, so that "try: a; except E: b" is a statement
a:; >b    two lines, of which the second is indented
3* line   a line with that weight
? line    a rare line, such as one that keeps a function from running directly
"""

import functools
import random
import re
from collections.abc import Callable, Mapping

RARE = 0.15
Words = Mapping[str, str | Callable[[], str]]

_WEIGHTED = re.compile(r"(?:(\?) |([\d.]+)\*(?: |$))?(.*)")
_ALTERNATIVES = re.compile(r"`([^`]*)`")
_NAME = re.compile(r"\$([a-z]+)")


@functools.cache
def _parse(table: str) -> tuple[list[str], list[float]]:
    rows = [_WEIGHTED.findall(line.strip())[0] for line in table.strip().split("\n")]
    return [row[2] for row in rows], [RARE if rare else float(n or 1) for rare, n, _ in rows]


def pick(choose: random.Random, table: str) -> str:
    """One line of a table, with its alternatives settled and its names still in it."""
    (line,) = choose.choices(*_parse(table))
    return _ALTERNATIVES.sub(lambda found: choose.choice(found[1].split("|")), line)


def fill(choose: random.Random, text: str, words: Words) -> str:
    """Replace each name: by a line of its table, or by what its function returns."""

    def replacement(found: re.Match[str]) -> str:
        word = words[found[1]]
        return word() if callable(word) else fill(choose, pick(choose, word), words)

    return _NAME.sub(replacement, text)
