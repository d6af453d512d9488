import pytest


@pytest.fixture
def fallbacks():
    return []


@pytest.fixture
def compile(fallbacks):
    """`torch.compile` with our back end, which notes its fallbacks."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    def compiled(function, **settings):
        options = {"on_fallback": fallbacks.append}
        return torch.compile(function, backend="stridewise", options=options, **settings)

    yield compiled
    torch.compiler.reset()
