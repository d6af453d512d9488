"""From a seed to the source of a program. It needs `compile` and `see` among its globals."""

import ast
import collections
import functools
import random
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from tools.fuzz_state.places import AFTERWARDS, FRAMES, HOLDERS, RESULTS, ROOTS, Frame, Holder, Root
from tools.fuzz_state.subjects import SUBJECTS, SURROUNDINGS, WORDS, Subject
from tools.fuzz_state.templates import Words, fill, pick

Row = TypeVar("Row", Frame, Holder, Root, Subject)

STEADY_CALLS = 5  # Enough for the last to be direct.
CHANGING_CALLS = 7  # The same, if sizes or numbers change.

# The changes that suit any subject.
REPLACEMENTS = """
    4* $it = $new
    saved$id = $it; $it = $new; $then; $it = saved$id
"""

FUNCTION = """\
def define({cell}):
    def body({parameters}):
{body}
    return body
body = define({cell})"""

CALL = """\
result = last = None
def call(times):
    global {globals}
    for _ in range(times):
{routine}
        last = result
        try:
            result = f({arguments})
{afterwards}
        except Exception as error:
            result = type(error)
{copies}
        see()"""


def write_program(seed: int) -> str:
    source = Writer(random.Random(seed)).program()
    return "\n".join([*_definitions_for(source), source])


class Writer:
    """Collects the parts of a program: lists of lines, by the fields of `Root` and `Subject`."""

    def __init__(self, choose: random.Random) -> None:
        self.choose = choose
        self.parts: dict[str, list[str]] = collections.defaultdict(list)
        self.frame = self.row(FRAMES)

    def row(self, table: Sequence[Row]) -> Row:
        return self.choose.choices(table, [each.weight for each in table])[0]

    def program(self) -> str:
        choose, parts = self.choose, self.parts
        count = choose.choices((1, 2, 3), (6, 3, 1))[0]
        features = [Feature(self, self.row(SUBJECTS), at) for at in range(count)]
        uses = [feature.use() for feature in features]
        is_resized = choose.random() < max(each.subject.resizes for each in features)
        if is_resized:
            self._resize()
        is_changing = is_resized or any(each.subject.is_changing for each in features)
        script = [f"call({CHANGING_CALLS if is_changing else STEADY_CALLS})"]
        script += [self._episode(choose.choice(features)) for _ in range(choose.randint(1, 4))]
        start = ["x = batch()" + choose.choice(("", "", "", ".requires_grad_()")), *parts["before"]]
        middle = [self._function(uses), self.statements(self.frame.make), *parts["attachment"]]
        return "\n".join([*start, *middle, *parts["after"], self._call(), *script])

    def _resize(self) -> None:
        """At first the sizes are large and new. Then they may be 0, 1, or another dimension's."""
        first = self.choose.sample(range(5, 17), 7)
        if self.choose.random() < 0.5:  # Then more of them take the same branches.
            first.sort(reverse=True)
        rows = first + self.choose.choices(range(13), k=8)
        self.parts["before"].append(f"rows = itertools.cycle({rows})")
        self.parts["routine"].insert(0, "x = resized(x, next(rows))")

    def statements(self, table: str, then: str = "", words: Words = WORDS) -> str:
        """A line of a table as Python. `then` goes where the line says, or else after it."""
        text = fill(self.choose, pick(self.choose, table), {**words, "then": lambda: "$then"})
        text = text.replace("; >", "\n    ").replace("; ", "\n")
        if "$then" not in text:
            return f"{text}\n{then}".strip()
        return text.replace(": $then", f":\n{_indented([then], 1)}").replace("$then", then)

    def variable(self, name: str, value: str) -> tuple[str, str]:
        """Add a variable, and return what it is called outside the function and inside."""
        root = self.row(ROOTS)
        owner, own = ("owner", "self") if self.frame.is_method else ("f", "f")
        words = {"name": name, "owner": owner, "self": own}
        texts = {
            part: fill(self.choose, text, words)
            for part, text in root._asdict().items()
            if text and part != "weight"
        }
        for part, text in texts.items():
            self.parts[part].append(text)
        self.parts["before"].append(f"{name} = {value}")
        self.parts["variables"].append(name)
        if texts["outside"] != name:  # The observer starts from the globals.
            self.parts["copies"].append(f"{name} = {texts['outside']}")
        return texts["outside"], texts["inside"]

    def _episode(self, feature: "Feature") -> str:
        """A change, and calls after it. Some changes come again before each call."""
        calls, luck = f"call({self.choose.choice((1, 2, STEADY_CALLS))})", self.choose.random()
        if luck < 0.12:
            return self.statements(SURROUNDINGS, calls)
        if luck < 0.25 and self.frame.changes:
            return self.statements(self.frame.changes, calls)
        if luck > 0.92:
            return "for _ in range(4):\n" + _indented([feature.change("call(1)", False)], 1)
        return feature.change(calls, False)

    def _function(self, uses: list[str]) -> str:
        parts = self.parts
        parameters = ["self"] * self.frame.is_method + ["x", *parts["parameter"]]
        parameters += ["*", *parts["keyword_parameter"]] if parts["keyword_parameter"] else []
        body = [*parts["declaration"], "out = []", *uses, f"return {self.statements(RESULTS)}"]
        return FUNCTION.format(
            cell=", ".join(parts["cell"]), parameters=", ".join(parameters), body=_indented(body, 2)
        )

    def _call(self) -> str:
        parts = self.parts
        return CALL.format(
            globals=", ".join(["result", "last", "x", *parts["variables"]]),
            routine=_indented(parts["routine"], 2),
            arguments=", ".join(["x", *parts["argument"], *parts["keyword_argument"]]),
            afterwards=_indented([self.statements(AFTERWARDS)], 3),
            copies=_indented(parts["copies"], 2),
        )


class Feature:
    """A subject, inside some holders, in a variable."""

    def __init__(self, writer: Writer, subject: Subject, number: int) -> None:
        self._writer, self._choose, self.subject = writer, writer.choose, subject
        self._words = {**WORDS, "id": str(number), "new": subject.new}
        depth = self._choose.choices((0, 1, 2), (4, 5, 1))[0]
        self._holders = [writer.row(HOLDERS) for _ in range(depth)]
        self._add("before", subject.before, self._words)
        self._first = value = writer.statements(subject.new, words=self._words)
        for holder in reversed(self._holders):
            value = self._of_holder(holder.make, value=value)
        self._variable = writer.variable(f"kept{number}", value)
        self._add("after", subject.after, self._words_for(False))
        self._add("routine", subject.routine, self._words_for(False))

    def use(self) -> str:
        subject, luck = self.subject, self._choose.random()
        words = self._words_for(True) | {"read": subject.numbers}
        is_number = subject.numbers and self._choose.random() < 0.5
        table = "out.append($operand ($read))" if is_number else subject.uses
        use = self._statements(table, words, True)
        if luck < 0.08:
            return self.change(use, True)
        return f"{use}\n{self.change('pass', True)}" if luck < 0.11 else use

    def change(self, then: str, inside: bool) -> str:
        table = REPLACEMENTS if self._choose.random() < 0.3 else self.subject.changes
        return self._statements(table, self._words_for(inside), inside, then)

    def _statements(self, table: str, words: Words, inside: bool, then: str = "") -> str:
        line = pick(self._choose, table)

        def assignment(found: re.Match[str]) -> str:
            return self._write(fill(self._choose, found[1], words), inside)

        return self._writer.statements(re.sub(r"\$it = ([^;]*)", assignment, line), then, words)

    def _add(self, part: str, table: str, words: Words) -> None:
        if table:
            self._writer.parts[part].append(self._statements(table, words, False))

    @functools.cached_property
    def _twin(self) -> tuple[str, str]:
        return self._writer.variable(f"twin{self._words['id']}", self._first)

    def _words_for(self, inside: bool) -> dict[str, str | Callable[[], str]]:
        return {
            **self._words,
            "it": lambda: self._read(self._holders, inside),
            "twin": lambda: self._twin[inside],
        }

    def _of_holder(self, table: str, of: str = "", value: str = "") -> str:
        words = {"of": lambda: of, "value": lambda: value}
        return fill(self._choose, pick(self._choose, table), words)

    def _read(self, holders: list[Holder], inside: bool) -> str:
        expression = self._variable[inside]
        for holder in holders:
            expression = self._of_holder(holder.read, of=expression)
        return expression

    def _write(self, value: str, inside: bool) -> str:
        """Put a value into its holder, or put a new holder into the one around that."""
        for depth, holder in reversed(list(enumerate(self._holders))):
            if holder.write and self._choose.random() < 0.85:
                of = self._read(self._holders[:depth], inside)
                return self._of_holder(holder.write, of, value)
            value = self._of_holder(holder.make, value=value)
        return f"{self._variable[inside]} = {value}"


def _indented(blocks: Iterable[str], levels: int) -> str:
    return textwrap.indent("\n".join(blocks), "    " * levels)


def _definitions_for(source: str) -> list[str]:
    """Those that the source names, and those that they name, in their own order."""
    definitions = _definitions()
    wanted: set[str] = set()
    waiting = [source]
    while waiting:
        names = (definitions.keys() & re.findall(r"\w+", waiting.pop())) - wanted
        wanted |= names
        waiting += [definitions[name] for name in names]
    return [text for name, text in definitions.items() if name in wanted]


@functools.cache
def _definitions() -> dict[str, str]:
    found = {}
    for node in ast.parse(Path(__file__).with_name("definitions.py").read_text()).body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names.copy():
                node.names = [alias]
                found[alias.asname or alias.name] = ast.unparse(node)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found[node.name] = ast.unparse(node)
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = ast.unparse(node)
    return found
