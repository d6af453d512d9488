"""In every test, each pass must leave a valid graph, and the compiler must not give up."""

import functools

import pytest

from stridewise.ir.verifier import verify
from stridewise.passes import pipeline

pytest.register_assert_rewrite("tests.compiled")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::stridewise.capture.events.CompilerWarning")


def verified(graph_pass):
    @functools.wraps(graph_pass)
    def run(graph):
        result = graph_pass(graph)
        verify(result)
        return result

    return run


@pytest.fixture(autouse=True, scope="session")
def strict_compiler(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PRODUCT_PASSES", "GRAPH_PASSES"):
            patch.setattr(pipeline, name, tuple(map(verified, getattr(pipeline, name))))
        patch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
