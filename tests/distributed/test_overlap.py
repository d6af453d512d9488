"""Buckets that leave during the backward pass give the very gradients of those that wait."""

import copy
import gc
import time
from unittest import mock

import pytest

import stridewise as torch
import stridewise.distributed as dist
from stridewise import nn
from stridewise.distributed import _gradients
from stridewise.distributed._channel import CHANNELS
from stridewise.nn.parallel import DistributedDataParallel
from stridewise.nn.parallel._replica import Replica
from stridewise.testing import assert_close
from stridewise.utils.checkpoint import checkpoint
from tests.compiled import noise
from tests.distributed.jobs import Scenarios
from tests.distributed.test_data_parallel import assert_direct, gradients

SCENARIOS = Scenarios("tests.distributed.test_overlap")
LAYERS = 4


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(LAYERS)])


def wrapped(module, **options):
    """Each layer is a bucket."""
    return DistributedDataParallel(module, bucket_cap_mb=42 * 4 / 2**20, **options)


def backward(model, x):
    model.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    return loss


def lanes():
    return CHANNELS[dist.group.WORLD._channel_number].branches


def assert_as_without_overlap(make, rank, step=backward, reference=None, steps=3):
    """Returns how many buckets were packed in the last step."""
    model, waiting = wrapped(make()), wrapped(make())
    pack = _gradients.AverageGradients.packed
    for number in range(steps):
        x = noise(5, 6, seed=10 * number + rank)
        with mock.patch.object(_gradients.AverageGradients, "packed", autospec=True) as packed:
            packed.side_effect = pack
            step(model, x)
        with mock.patch.object(waiting._replica, "batches", tuple):
            (reference or step)(waiting, x)
        assert_close(gradients(model), gradients(waiting), rtol=0, atol=0)
    return packed.call_count


@SCENARIOS.add
def buckets_arrive_while_the_pass_computes(rank, size):
    model, seen = wrapped(layers()), []

    def compute_for_long(gradient):
        begun, end = list(lanes()[0].begun.values()), time.monotonic() + 60
        while not all(each.is_done for each in begun) and time.monotonic() < end:
            time.sleep(0.001)
        seen.append([each.is_done for each in begun])

    kept = backward(model, noise(5, 6))  # Its tape keeps the leaves, which are then the oldest.
    (x := noise(5, 6).requires_grad_() * 1).register_hook(compute_for_long)
    backward(model, x)
    assert seen == [[True] * (LAYERS - 1)] and kept.grad_fn
    assert assert_as_without_overlap(layers, rank) == LAYERS


@SCENARIOS.add
def a_compiled_step_begins_them_between_its_kernels(rank, size):
    def step(model, x):
        backward(model, x)

    compiled, other = torch.compile(step, fullgraph=True), torch.compile(lambda *x: step(*x))
    assert assert_as_without_overlap(layers, rank, compiled, other, steps=5) == LAYERS
    model, x = wrapped(layers()), noise(5, 6, seed=rank)
    for _ in range(4):
        compiled(model, x)
    assert_direct(compiled)
    (graph,) = torch.explain(step)(model, x).compiled
    names = [each.name for each in graph.executable.program.steps]
    sent = [at for at, name in enumerate(names) if "communicate" in name]
    assert len(sent) == 2 * LAYERS - 1
    assert all(sent[at + 1] - sent[at] > 1 for at in range(LAYERS - 1)), names


@SCENARIOS.add
def compiled_layers_and_models(rank, size):
    def each_compiled():
        return nn.Sequential(*map(torch.compile, layers()))

    for make in (each_compiled, lambda: torch.compile(layers())):
        assert assert_as_without_overlap(make, rank, steps=5) == LAYERS


CHANGES = {
    "in place": lambda p: p.grad.mul_(3),
    "through data": lambda p: p.grad.data.mul_(3),
    "through NumPy": lambda p: p.grad.numpy().fill(3),
    "another tensor": lambda p: setattr(p, "grad", p.grad * 3),
    "other data": lambda p: setattr(p.grad, "data", p.grad * 3),
    "none": lambda p: setattr(p, "grad", None),
}


@SCENARIOS.add
def a_gradient_that_changes_on_one_rank_is_sent_again(rank, size):
    def make(change):
        model = layers()

        def hook(_):
            change(model[-1][0].weight)

        if rank == 1:
            model[0][0].weight.register_post_accumulate_grad_hook(hook)
        return model

    for name, change in CHANGES.items():
        assert assert_as_without_overlap(lambda f=change: make(f), rank) == LAYERS + 1, name
    steps = torch.compile(backward), torch.compile(lambda *x: backward(*x))
    assert_as_without_overlap(lambda: make(CHANGES["through data"]), rank, *steps, steps=5)


class Irregular(nn.Module):
    """Ranks skip different layers, one is used in two passes, and one has collectives."""

    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.SyncBatchNorm(6), layers()

    def forward(self, x):
        x = checkpoint(self.layers[3], self.norm(self.layers[0](x)), use_reentrant=True)
        return self.layers[3](self.layers[1 + dist.get_rank() % 2](x))


@SCENARIOS.add
def ranks_reach_buckets_at_different_points(rank, size):
    assert_as_without_overlap(Irregular, rank)


def assert_recovers(rank, retry):
    """The first rank's backward pass fails, and then every rank runs `retry`."""

    def step(model, x):
        if rank == 0:
            (spoiled := x.clone().requires_grad_() * 2).register_hook(lambda gradient: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                backward(model, spoiled)
        retry(model, x)

    assert_as_without_overlap(layers, rank, step, retry)


@SCENARIOS.add
def a_pass_that_fails_leaves_nothing_behind(rank, size):
    assert_recovers(rank, backward)


@SCENARIOS.add
def a_rank_that_fails_can_try_again_in_parts(rank, size):
    def in_parts(model, x):
        model.zero_grad()
        with model.no_sync():
            model(x[:2]).square().sum().backward()
        model(x[2:]).square().sum().backward()

    assert_recovers(rank, in_parts)


@SCENARIOS.add
def a_new_model_takes_the_lane_of_an_old_one(rank, size):
    for _ in range(3):
        backward(model := wrapped(layers()), noise(5, 6))
        del model
        gc.collect()
    assert len(lanes()) == 1


@SCENARIOS.add
def a_copy_on_one_rank_alone_is_refused(rank, size):
    backward(model := wrapped(layers()), noise(5, 6))
    refusal = pytest.raises(dist.DistBackendError, match="different DistributedDataParallel")
    with mock.patch.object(Replica, "batches", lambda self: ()), refusal:
        backward(copy.deepcopy(model) if rank else model, noise(5, 6))


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(name, tmp_path_factory):
    SCENARIOS.check(name, 2, tmp_path_factory)


if __name__ == "__main__":
    SCENARIOS.run_as_rank()
