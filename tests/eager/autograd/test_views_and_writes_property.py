"""Random programs of views and writes must do to our tensors what they do to PyTorch's."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import stridewise as sw
from tests.eager.autograd.views_and_writes import VIEWS, WRITES

torch = pytest.importorskip("torch")

PROGRAMS = settings(
    max_examples=int(os.environ.get("STRIDEWISE_EXAMPLES", "150")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

small = st.integers(0, 11)
shapes = st.sampled_from([(6,), (2, 3), (4, 3), (2, 3, 4), (3, 1, 2), (2, 0, 3), ()])
views = st.tuples(st.just("view"), st.sampled_from(sorted(VIEWS)), small, small, small, small)
writes = st.tuples(st.just("write"), st.sampled_from(sorted(WRITES)), small, small, small, small)
programs = st.lists(st.one_of(views, writes), min_size=4, max_size=14)


class Run:
    """A program's state in one library: every tensor that it has made so far."""

    def __init__(self, lib, shape, tracked):
        values = np.random.default_rng(0).uniform(-1, 1, shape)
        self.lib = lib
        self.leaves = [
            lib.tensor(each, dtype=lib.float64, requires_grad=tracked) for each in (values, 0.7)
        ]
        self.tensors = [self.leaves[0], self.leaves[0].detach().clone(), self.leaves[0].clone()]

    def step(self, kind, name, which, a, b, c):
        x = self.tensors[-1 - which % 6 % len(self.tensors)]
        if kind == "view":
            self.tensors.append(VIEWS[name](x, a, b, c))
            return
        _ = x.grad_fn  # Until asked, PyTorch takes a view with a stale history for a leaf.
        ramp = self.lib.arange(x.numel(), dtype=x.dtype).view(x.shape) / 9
        source = ramp + self.tensors[a % len(self.tensors)].sum() / 9 * (b % 2)
        with self.lib.set_grad_enabled(c > 0 or name == "turn"):
            WRITES[name](x, source * self.leaves[1] if b % 3 else source.detach())

    def facts(self):
        storages = [x.untyped_storage().data_ptr() for x in self.tensors if x.numel()]
        layouts = [(x.shape, x.stride(), x.storage_offset()) for x in self.tensors if x.numel()]
        flags = [(x.shape, x.is_contiguous(), x.requires_grad) for x in self.tensors]
        return layouts, flags, [storages.index(each) for each in storages]

    def values(self):
        return flat(self.tensors)

    def gradients(self, selection, order):
        chosen = [x for at, x in enumerate(self.tensors) if selection >> at & 1] + self.leaves
        loss = sum((x * (at + 1)).cos().sum() for at, x in enumerate(chosen))
        for remaining in reversed(range(order)):
            found = self.lib.autograd.grad(loss, self.leaves, create_graph=remaining > 0)
            loss = sum((gradient / 9).sin().sum() for gradient in found)
        return flat(found)


def flat(tensors):
    return np.concatenate([np.ravel(x.detach().tolist()) for x in tensors])


def outcome(function, *args):
    try:
        return function(*args), None
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return None, type(error)


def writes_twice(run, step):
    """A write through overlapping windows has no defined result."""
    kind, _, which, *_ = step
    x = run.tensors[-1 - which % 6 % len(run.tensors)]
    offsets = sum(np.ix_(*[np.arange(n) * s for n, s in zip(x.shape, x.stride())]), np.array(0))
    return kind == "write" and np.unique(offsets).size < x.numel()


def run_both(shape, program, tracked):
    ours, theirs = Run(sw, shape, tracked), Run(torch, shape, tracked)
    for step in program:
        if not writes_twice(theirs, step):
            assert outcome(ours.step, *step)[1] is outcome(theirs.step, *step)[1], step
    assert ours.facts() == theirs.facts()
    np.testing.assert_allclose(ours.values(), theirs.values(), rtol=1e-9, atol=1e-12)
    return ours, theirs


@PROGRAMS
@given(shapes, programs)
def test_values_layouts_and_aliasing(shape, program):
    run_both(shape, program, tracked=False)


@PROGRAMS
@given(shapes, programs, st.integers(0, 1 << 15), st.integers(1, 2))
def test_gradients(shape, program, selection, order):
    ours, theirs = run_both(shape, program, tracked=True)
    found, error = outcome(ours.gradients, selection, order)
    expected, expected_error = outcome(theirs.gradients, selection, order)
    assert error is expected_error
    if error is None:
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
