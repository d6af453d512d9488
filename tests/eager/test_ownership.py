import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import stridewise as torch
from stridewise.eager.runtime import ownership


class Holder:
    def __init__(self, value=None):
        self.value = value


def imported_again():
    return runpy.run_path(ownership.__file__)


def answers(module):
    """Whether each question says "no one else": first of a lone object, then of a shared one."""
    entry, holder, others = (Holder(),), Holder(Holder()), []
    rows = []
    for _ in range(2):
        rows.append(
            [
                module["claim"](entry) is not None,
                module["is_sole_holder"](holder, "value"),
                module["has_only_holders"](weakref.ref(holder.value), 1),
            ]
        )
        others += [entry[0], holder.value]
    return rows


RIGHT, DOUBTFUL = [[True] * 3, [False] * 3], [[False] * 3] * 2


def test_the_answers_stay_right_as_the_interpreter_warms_up():
    assert all(answers(vars(ownership)) == RIGHT for _ in range(5000))


@pytest.mark.parametrize("shift", [-1, 1, 2])
def test_it_adapts_to_an_interpreter_that_counts_otherwise(monkeypatch, shift):
    count = sys.getrefcount
    monkeypatch.setattr(sys, "getrefcount", lambda value: count(value) + shift)
    assert answers(imported_again()) == RIGHT


@pytest.mark.parametrize("count", [0, 2, 3, 2**32 - 1])
def test_everything_is_shared_if_counts_mean_nothing(monkeypatch, count):
    monkeypatch.setattr(sys, "getrefcount", lambda value: count)
    assert answers(imported_again()) == DOUBTFUL


def test_everything_is_shared_without_the_interpreters_lock(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    assert answers(imported_again()) == DOUBTFUL


def test_a_debugger_during_the_import_does_not_skew_the_counts():
    def look_at_variables(frame, event, argument):
        frame.f_locals  # noqa: B018
        return look_at_variables

    earlier = sys.gettrace()
    sys.settrace(look_at_variables)
    try:
        module = imported_again()
    finally:
        sys.settrace(earlier)
    assert answers(module) == RIGHT


def test_nothing_else_reads_reference_counts():
    sources = Path(torch.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "getrefcount" in path.read_text()] == ["ownership.py"]


def test_large_tensors_have_their_own_memory_until_they_are_dropped():
    ones, zeros = torch.ones(65536), torch.zeros(65536)
    assert (ones.sum().item(), zeros.sum().item()) == (65536, 0)
    address = torch.ones(65537).data_ptr()
    assert torch.zeros(65537).data_ptr() == address


def test_an_array_is_shared_while_any_view_of_it_is_held():
    whole = np.zeros(8, np.float32)
    part = whole[2:]
    sharing = torch.from_numpy(part)._storage.sharing
    assert sharing.is_live()
    del part
    assert sharing.is_live()
    del whole
    assert not sharing.is_live()


def test_a_gradient_that_a_hook_keeps_is_not_added_to():
    x, kept = torch.ones(1 << 14, requires_grad=True), []
    first, second = x * 2, x.view(-1)
    second.register_hook(kept.append)
    (first + second * 3).sum().backward()
    assert (kept[0] == 3).all() and (x.grad == 5).all()
