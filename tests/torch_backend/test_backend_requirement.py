import importlib
import sys
from types import SimpleNamespace

import pytest


@pytest.mark.parametrize(
    ("torch", "found"),
    [(SimpleNamespace(__version__="2.9.1+cpu"), "this is PyTorch 2.9.1"), (None, "torch")],
)
def test_the_back_end_says_which_pytorch_it_needs(monkeypatch, torch, found):
    monkeypatch.setitem(sys.modules, "torch", torch)
    for name in ("stridewise._torch_backend", "stridewise._torch_backend.requirement"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=rf"needs PyTorch 2\.11 or later.*{found}"):
        importlib.import_module("stridewise._torch_backend")
