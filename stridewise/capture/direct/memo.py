"""Skipping the guards on a model while none of its objects has changed.

A model has thousands of guards, and each call has pushed them out of the caches. Those that only
read dicts, sequences and tensors below one module are taken out of the entry. Once they have
passed, a `Snapshot` of those objects stands for them. A line of any other form stays where it is.
"""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Sequence
from typing import Any, cast

from stridewise.capture.direct import words
from stridewise.capture.direct.script import MISS, Script, listed
from stridewise.capture.direct.tensors import PLAIN, standing
from stridewise.capture.direct.words import Addresses
from stridewise.eager.autograd.modes import is_grad_enabled

LEAST_LINES = 100
MOST_SNAPSHOTS = 64  # Of different models that one entry serves.
WORTHWHILE_CALLS = 8  # A snapshot takes about as long to make as the guards take so many times.
LONGEST_WAIT = 4096

VARIABLE, CONSTANT = re.compile(r"\bv\d+\b"), re.compile(r"\bc\d+\b")
_CONDITION = re.compile(r"if not \((.*)\): return MISS")
_DICTS = (dict, collections.OrderedDict)
_SEQUENCES = (tuple, list)
_DICT_READERS = (dict.get, dict.keys, dict.values, dict.__len__, dict.__contains__)


def _form(text: str) -> re.Pattern[str]:
    """X is the object that is looked into, F a function, and V and C any variable and constant."""
    names = {"X": r"(?P<x>v\d+)", "F": r"(?P<f>c\d+)", "V": r"v\d+", "C": r"c\d+", "N": r"-?\d+"}
    return re.compile(re.sub(r"\b[XFVCN]\b", lambda letter: names[letter[0]], text))


_DISTINCT = _form(r"if not \(len\(\{(\*map\(id, \()?(V, )+(\)\))?\}\) == N\): return MISS")
_TYPE = re.compile(r"type\((v\d+)\) is (c\d+)")
_IDENTITY = _form(r"V is (V|C)|type\(V\) is (int|float|str) and V == C")
_CONTENTS = [
    _form(each)
    for each in (
        r"V = X\[(C|N)\]",
        r"X\[(C|N)\] is (V|C)",
        "(not )?C in X",
        "not X",
        r"len\(X\) == N",
        r"\((V, )*\) = X",
    )
]
_CALLS = [
    _form(each)
    for each in (
        r"V = F\(X(, C)*\)",
        r"(not )?F\(X(, C)*\)( is V| is C| == N)?",
        r"\(\*F\(X\),\) == C",
        r"\((V, )*\) = F\(X\)",
        r"not V\.keys or F\(X\) == N",
    )
]
_OF_TENSORS = [
    _form(each) for each in (r"V = X\._storage", r"not X\.__dict__", r"\(\*X\.__dict__,\) == C")
]
_WHOLE_TENSOR = _form(r"X\._spec is C and V\._base is None")


def with_memos(script: Script) -> Script:
    """A script that does the same, and asks a `Memo` in place of each large group of guards."""
    if len(script.guards) < LEAST_LINES or not words.is_available():
        return script
    script = _with_variables_for_modules(script)
    grouping = Grouping(script)
    lines, found = zip(*[x for line in script.guards for x in grouping.sorted_out(line)])
    groups = [each if each and len(each.lines) >= LEAST_LINES else None for each in found]
    others = [line for line, group in zip(lines, groups) if group is None]
    needed = set(VARIABLE.findall("\n".join(others + script.statements)))
    result, asked = script.with_guards([]), set[Group]()
    for line, group in zip(lines, groups):
        if group is None:
            result.guards.append(line)
        elif group not in asked:
            asked.add(group)
            names = [name for name in group.variables if name in needed]
            memo = Memo(script, group, names)
            result.guards.append(f"({listed(names)}) = {result.call(memo, group.variables[0])}")
    return result


def _with_variables_for_modules(script: Script) -> Script:
    """A group starts from a variable, but a compiled module is a constant of its entries."""
    names = {name: script.variable() for name in sorted(script.modules & script.constants.keys())}
    guards = [CONSTANT.sub(lambda x: names.get(x[0], x[0]), line) for line in script.guards]
    result = script.with_guards([*[f"{new} = {old}" for old, new in names.items()], *guards])
    result.modules = script.modules | {*names.values()}
    return result


class Memo:
    """Given a group's module, it returns the values of some of its variables, or raises."""

    def __init__(self, script: Script, group: Group, results: list[str]) -> None:
        slow = script.with_guards([f"{group.variables[0]} = args", *group.lines])
        slow.statements = [f"return ({listed(group.variables)})"]
        places = {name: at for at, name in enumerate(group.variables)}
        self._guards, self._results = slow.bare_function(), [places[name] for name in results]
        self._owners = {places[name] for name in group.owners}
        self._taped = {places[name] for name in group.taped}
        self._snapshots: dict[int, words.Snapshot] = {}
        self._hits, self._wait, self._patience = WORTHWHILE_CALLS, 0, 0

    def __call__(self, module: object) -> Sequence[Any]:
        snapshot = self._snapshots.get(id(module))
        if snapshot is not None and (results := snapshot.recall()) is not False:
            self._hits += 1
            return cast("Sequence[Any]", results)
        values = self._guards(module, None)
        if values is MISS:
            raise LookupError("a guard has failed")
        results = [values[at] for at in self._results]
        if self._is_time_to_try():
            with contextlib.suppress(words.Unsteady):
                self._remember(module, values, results)
        return results

    def _remember(self, module: object, values: Sequence[Any], results: list[Any]) -> None:
        """Another thread may have changed something meanwhile, so the guards must pass again."""
        snapshot = words.Snapshot(values, self._owners, self._taped, results)
        again = self._guards(module, None)
        is_same = again is not MISS and all(map(_is_same, values, again))
        if is_same and snapshot.recall() is not False:
            kept = self._snapshots if len(self._snapshots) < MOST_SNAPSHOTS else {}
            self._snapshots = kept | {id(module): snapshot}

    def _is_time_to_try(self) -> bool:
        """Attempts thin out while the snapshots do not last."""
        self._wait -= 1
        if self._wait >= 0:
            return False
        has_paid = self._hits >= WORTHWHILE_CALLS
        self._patience = 0 if has_paid else min(2 * self._patience + 1, LONGEST_WAIT)
        self._hits, self._wait = 0, self._patience
        return True


class Group:
    """The guards below one module, which is its first variable."""

    def __init__(self, root: str) -> None:
        self.variables, self.lines = [root], list[str]()
        self.owners: set[str] = set()  # Those whose attributes are read.
        self.taped: set[str] = set()  # The tensors whose standing is.

    def add(self, line: str, defined: list[str]) -> None:
        self.lines.append(line)
        self.variables += defined


class Grouping:
    def __init__(self, script: Script) -> None:
        self._constants, self._modules = script.constants, script.modules
        self._script, self._written = script, script.written
        self._groups: dict[str, Group] = {}  # By their variables.
        self._kinds: dict[str, type] = {}
        self._whole_tensors: set[str] = set()

    def sorted_out(self, line: str) -> list[tuple[str, Group | None]]:
        """Lines that do the same as this one, each with the group that it has joined."""
        if not (_DISTINCT.fullmatch(line) and len(names := VARIABLE.findall(line)) >= LEAST_LINES):
            return [(line, self._join(line))]
        # The addresses of a group's objects are collected once, along with its guards.
        parts: dict[Group | None, list[str]] = collections.defaultdict(list)
        for name in names:
            parts[self._groups.get(name)].append(name)
        addresses = self._script.constant(Addresses)
        lines, sets = [], [self._script.variable() for _ in parts]
        for own, (group, members) in zip(sets, parts.items()):
            lines.append((f"{own} = {addresses}(map(id, ({listed(members)})))", group))
            if group is not None:
                group.add(lines[-1][0], [own])
        total = f"len({sets[0]}.union({listed(sets[1:])})) == {len(names)}"
        return [*lines, (self._script.miss_unless(total), None)]

    def _join(self, line: str) -> Group | None:
        text = found[1] if (found := _CONDITION.fullmatch(line)) else line
        defined, _, read = text.rpartition(" = ")
        used = VARIABLE.findall(read)
        if (typed := _TYPE.fullmatch(text)) and typed[1] in self._modules:
            self._groups.setdefault(typed[1], Group(typed[1]))
        group = self._groups.get(used[0]) if used else None
        if group is None or any(self._groups.get(name) is not group for name in used):
            return None
        if typed:
            self._kinds[typed[1]] = self._constants[typed[2]]
        elif not (_IDENTITY.fullmatch(text) or self._reads_only_words(text, group)):
            return None
        group.add(line, names := VARIABLE.findall(defined))
        self._groups |= dict.fromkeys(names, group)
        return group

    def _reads_only_words(self, text: str, group: Group) -> bool:
        if found := _WHOLE_TENSOR.fullmatch(text):
            self._whole_tensors.add(found["x"])
            return True
        if found := _first_match(_OF_TENSORS, text):
            return found["x"] in self._whole_tensors
        found = _first_match(_CONTENTS, text) or _first_match(_CALLS, text)
        if found is None or (name := found["x"]) in self._written:
            return False
        kind = self._kinds.get(name, object)
        if "f" not in found.groupdict():
            return kind in _SEQUENCES or (kind in _DICTS and not text.startswith("("))
        function = self._constants[found["f"]]
        if getattr(getattr(function, "__self__", None), "__name__", None) == "__dict__":
            group.owners.add(name)
            return True
        if function is standing:
            # In training, each call's tape leaves its mark on the parameters.
            is_trained = is_grad_enabled() and not text.endswith(f"== {PLAIN}")
            if is_trained or name not in self._whole_tensors:
                return False
            group.taped.add(name)
            return True
        return function in _DICT_READERS and issubclass(kind, dict)


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) is Addresses and a == b)


def _first_match(forms: Sequence[re.Pattern[str]], text: str) -> re.Match[str] | None:
    return next(filter(None, (form.fullmatch(text) for form in forms)), None)
