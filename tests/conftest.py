"""In every test, each pass must leave valid IR, and the compiler must not give up.

Eager mode is the compiler's oracle, so it keeps to NumPy unless a test says otherwise.
"""

import pytest

import stridewise
from stridewise.passes import pipeline

pytest_plugins = ["tests.sweeps"]
pytest.register_assert_rewrite("tests.compiled")


def pytest_configure(config):
    stridewise.use_generated_kernels(False)
    config.addinivalue_line("filterwarnings", "error::stridewise.capture.events.CompilerWarning")


@pytest.fixture(autouse=True, scope="session")
def strict_compiler(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "verifies_each_pass", True)
        patch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
