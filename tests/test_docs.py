"""Every Python example in the README and the manual runs. A page's blocks share their names."""

import collections
import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_session(text, names, page, line):
    session = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), line)
    session.globs = names
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(session, clear_globs=False).failed, f"{page.name}:{line} is wrong"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "torch_backend.md":
        pytest.importorskip("torch")
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "pycon":
            run_session(block[2], names, page, line)
        else:
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * line + block[2], str(page), "exec"), names)


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+\.py|[\w/]+/)`", (ROOT / "docs/architecture.md").read_text())
    folders = (ROOT, ROOT / "stridewise")
    assert len(paths) > 50
    assert [path for path in paths if not any((x / path).exists() for x in folders)] == []


def test_no_folder_has_more_than_20_modules():
    tops = ("stridewise", "tests", "tools", "benchmarks")
    counts = collections.Counter(x.parent for top in tops for x in (ROOT / top).rglob("*.py"))
    assert [folder for folder, count in counts.items() if count > 20] == []
