"""Every Python example in the README and the manual runs. A page's blocks share their names."""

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
