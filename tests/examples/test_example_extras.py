import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "package"),
    [("gpt2.py", "huggingface_hub"), ("mnist.py", "tqdm"), ("char_gpt.py", "tqdm")],
)
def test_a_missing_package_is_named(script, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=f"needs {package}: run pip install"):
        runpy.run_path(str(EXAMPLES / script))
