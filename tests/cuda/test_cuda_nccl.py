"""The `nccl` back end on GPUs' tensors, against MPI on the same values on the CPU."""

import copy
import functools
import math

import pytest

import stridewise as torch
import stridewise.distributed as dist
from stridewise.distributed import ReduceOp, _nccl
from stridewise.testing import assert_close
from tests.compiled import assert_same, noise, whole
from tests.cuda import emulator
from tests.cuda.devices import chosen_gpu, emulated_only, moved
from tests.distributed.jobs import Scenarios
from tests.distributed.test_data_parallel import assert_direct, gradients
from tests.distributed.test_overlap import backward, layers, wrapped

SCENARIOS = Scenarios("tests.cuda.test_cuda_nccl")


def scenario(function):
    """It is given a group of all ranks, each on its own GPU."""

    @functools.wraps(function)
    def run(rank, size):
        with torch.cuda.device(rank):
            function(rank, size, group := dist.new_group(backend="nccl"))
            dist.barrier(group)

    return SCENARIOS.add(run)


def assert_as_by_mpi(collective, group, *tensors, uses_nccl=True):
    """The collective is given a group and tensors, which it changes."""
    on_gpu, expected, calls = moved(tensors, "cuda"), moved(tensors, "cpu"), []
    collective(None, *expected)
    run = _nccl.Communicator._run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_nccl.Communicator, "_run", lambda *x: calls.append(x) or run(*x))
        collective(group, *on_gpu)
    assert_same(moved(on_gpu, "cpu"), expected, exact=True)
    assert bool(calls) == uses_nccl


@scenario
def reductions(rank, size, group):
    def check(op, x, uses_nccl=True):
        for collective in (dist.all_reduce, functools.partial(dist.reduce, dst=size - 1)):
            call = functools.partial(collective, op=op)
            assert_as_by_mpi(lambda g, x, f=call: f(x, group=g), group, x, uses_nccl=uses_nccl)

    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8):
        for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX):
            check(op, whole(3, 5, seed=rank, dtype=dtype).t()[1:])
    check(ReduceOp.AVG, noise(seed=rank))
    check(ReduceOp.SUM, noise(0))
    check(ReduceOp.SUM, torch.complex(noise(3, seed=rank), noise(3)))
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        check(op, torch.tensor([math.nan, -1, 2]).roll(rank))
    check(ReduceOp.BXOR, whole(4, seed=rank, dtype=torch.int32), uses_nccl=False)
    check(ReduceOp.SUM, whole(4, seed=rank, dtype=torch.int16), uses_nccl=False)
    check(ReduceOp.SUM, noise(4, seed=rank) > 0, uses_nccl=False)


@scenario
def moves(rank, size, group):
    def parts(lengths, dtype=torch.bfloat16):
        return [whole(n, seed=10 * rank + at, dtype=dtype) for at, n in enumerate(lengths)]

    def check(collective, *tensors, **options):
        assert_as_by_mpi(lambda g, *x: collective(*x, group=g, **options), group, *tensors)

    check(dist.broadcast, noise(3, 2, seed=rank).t() > 0, src=size - 1)
    for lengths in ([3] * size, [3, 5][:size], [0, 2][-size:]):
        (own,) = parts([lengths[rank]])
        check(dist.all_gather, parts(lengths), own)
        check(dist.reduce_scatter, own, parts(lengths))
        check(dist.all_to_all, parts([lengths[rank]] * size), parts(lengths))
        check(dist.gather, own, None if rank else parts(lengths))
        check(dist.scatter, own, None if rank else parts(lengths))


@scenario
def a_handle_delivers_on_any_stream(rank, size, group):
    def in_turn(group, x, y):
        works = [dist.all_reduce(each, group=group, async_op=True) for each in (x, y)]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert all(work.wait() for work in reversed(works))
        torch.cuda.synchronize()

    assert_as_by_mpi(in_turn, group, noise(5, seed=rank), noise(7, seed=rank))


@scenario
def training(rank, size, group):
    def step(model, x):
        backward(model, x)

    for function in (step, compiled := torch.compile(step, fullgraph=True)):
        on_cpu, model = wrapped(layers()), wrapped(layers().cuda(), process_group=group)
        for number in range(5):
            step(on_cpu, x := noise(5, 6, seed=number + 10 * rank))
            function(model, x.cuda())
            assert_close(moved(gradients(model), "cpu"), gradients(on_cpu))
    assert_direct(compiled)


@scenario
def uneven_data_and_unused_parameters(rank, size, group):
    network, found = layers().bfloat16(), []
    network.unused = torch.nn.Parameter(torch.ones(2))
    for device, peers in (("cpu", None), ("cuda", group)):
        model = wrapped(copy.deepcopy(network).to(device), process_group=peers)
        with model.join(divide_by_initial_world_size=False):
            for _ in range(2 + rank):
                backward(model, noise(5, 6, seed=rank).bfloat16().to(device))
        found.append(moved(gradients(model), "cpu"))
    assert_same(*found)


@scenario
def misuse_is_named(rank, size, group):
    if size > 1:
        with pytest.raises(dist.DistBackendError, match="by NCCL"):
            dist.all_reduce(torch.ones(1, device="cuda" if rank else "cpu"), group=group)
        x = torch.full((2,), rank, device="cuda")
        dist.recv(x, 0, group) if rank else dist.send(x, 1, group)
        assert x.tolist() == [0, 0]
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    if torch.cuda.device_count() > 1:
        with pytest.raises(dist.DistBackendError, match="each rank has one GPU"):
            dist.all_reduce(torch.ones(1, device=f"cuda:{1 - rank}"), group=group)


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_rank(gpu, name):
    assert dist.is_nccl_available()
    dist.init_process_group()
    try:
        SCENARIOS[name](0, 1)
    finally:
        dist.destroy_process_group()


@pytest.mark.two_gpus
def test_two_ranks(gpu, tmp_path_factory):
    for name in SCENARIOS:  # One test, so that parallel workers do not each start the job.
        SCENARIOS.check(name, 2, tmp_path_factory)


@emulated_only
def test_without_nccl_tensors_go_through_the_host(gpu, monkeypatch):
    monkeypatch.setattr(emulator.cupy.cuda.nccl, "available", False)
    with pytest.warns(UserWarning, match="NCCL is missing"):
        dist.init_process_group("nccl")
    try:
        group = dist.group.WORLD
        assert_as_by_mpi(lambda _, x: dist.all_reduce(x), group, noise(3), uses_nccl=False)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    with chosen_gpu():
        SCENARIOS.run_as_rank()
