"""A release's pickles still load and work, and none of its names or parameters is lost.

If a pickle names a module that has moved, add that to `stridewise/_moved.py`.
"""

import json
import lzma
import pickle
import pickletools
import sys

import pytest

import stridewise as torch
from stridewise import _moved
from tests.compatibility import released

NAMES = json.loads(lzma.decompress((released.FOLDER / "version1.names.xz").read_bytes()))
PICKLES = pickle.loads(lzma.decompress((released.FOLDER / "version1.pickles.xz").read_bytes()))


def problems(check, items):
    """All at once, since one move breaks many."""
    found, listed = {}, released.listed_objects()

    def look_up(path):
        owner, _, name = path.rpartition(".")
        if path in listed or not owner:
            return listed.get(path, torch)
        return getattr(look_up(owner), name)

    for path, stored in items.items():
        try:
            check(look_up(path), stored)
        except Exception as error:
            found.setdefault(repr(error), path)
    return found


@pytest.mark.parametrize("name", PICKLES["samples"])
def test_an_old_pickle_works_as_a_new_object_does(name):
    loaded = pickle.loads(PICKLES["samples"][name])
    assert released.observed(name, loaded) == released.observed(name, released.made(name))


def test_old_pickles_of_functions_classes_and_constants_load_as_todays():
    def check(member, stored):
        assert pickle.loads(stored) is member

    assert not problems(check, PICKLES["names"])


def test_no_name_or_parameter_is_lost():
    def check(member, parameters):
        now = released.parameters_of(member)
        positional = [each for each in parameters if "POSITIONAL" in each[1]]
        assert now[: len(positional)] == positional, now
        assert [each for each in parameters if each not in now] == []
        added = [each for each in now if each not in parameters]
        assert all(default is not None or "VAR" in kind for _, kind, default in added), added

    assert not problems(check, NAMES["listed"] | NAMES["members"])


@pytest.mark.parametrize("function", [torch.add, torch.linalg.qr, torch.autograd.grad])
def test_a_new_pickle_names_a_function_by_its_public_path(function):
    module = next(x for _, x, _ in pickletools.genops(pickle.dumps(function)) if type(x) is str)
    assert module in ("stridewise", "stridewise.linalg", "stridewise.autograd")


@pytest.mark.parametrize("old", ["stridewise.eager.gone", "stridewise.eager"])
def test_a_moved_module_is_found_even_if_a_package_took_its_name(old, monkeypatch):
    monkeypatch.setitem(_moved.MOVED, old, torch.Generator.__module__)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    try:
        _moved.install()
        assert pickle.loads(f"c{old}\nGenerator\n.".encode()) is torch.Generator
    finally:
        sys.modules.pop("stridewise.eager.gone", None)
        for name in ("gone", "__getattr__"):
            vars(sys.modules["stridewise.eager"]).pop(name, None)


def test_installing_again_leaves_a_module_that_has_an_old_name_alone(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    _moved.install()
    assert not hasattr(sys.modules["stridewise.nn.modules.attention"], "missing")
