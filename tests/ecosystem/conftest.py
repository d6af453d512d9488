import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """`python(*arguments)` runs a new interpreter, which must succeed, and returns its output."""

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path_factory.mktemp("work"),
            env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def standing_in(python, tmp_path):
    """Run source text under the stand-in. That cannot be undone, so it needs its own process."""

    def run(source):
        (script := tmp_path / "script.py").write_text(textwrap.dedent(source))
        return python("-m", "stridewise", "run", script)

    return run
