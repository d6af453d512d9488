"""Every collective on three ranks, against what each rank can work out by itself."""

import datetime
import functools
import math
import os
import threading

import pytest

import stridewise as torch
import stridewise.distributed as dist
from stridewise.distributed import ReduceOp
from tests.compiled import assert_same, whole
from tests.distributed.jobs import Scenarios

SCENARIOS = Scenarios("tests.distributed.test_collectives")
scenario = SCENARIOS.add
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMBINERS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def of(rank, *shape, dtype=torch.float32):
    return whole(*shape, seed=rank, dtype=dtype)


def total(size, *shape, dtype=torch.float32):
    return sum(of(rank, *shape, dtype=dtype) for rank in range(size))


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@scenario
def every_reduction_on_every_dtype(rank, size):
    for dtype in [*FLOATS, *INTEGERS, torch.complex64]:
        for op in list(COMBINERS)[: 2 if dtype.is_complex else 4 if dtype in FLOATS else 7]:
            parts = [of(each, 5, 3, dtype=dtype) for each in range(size)]
            expected, x = functools.reduce(COMBINERS[op], parts), parts[rank].clone()
            assert dist.all_reduce(x, op) is None
            same(x, expected)
    x = of(rank, 7)
    dist.all_reduce(x, ReduceOp.AVG)
    same(x, total(size, 7) / size)


@scenario
def half_types_are_rounded_once(rank, size):
    x = torch.tensor([256.0 if rank == 0 else 1.0], dtype=torch.bfloat16)
    dist.all_reduce(x)
    same(x, torch.tensor([255.0 + size]).bfloat16())
    x = torch.tensor([60000.0], dtype=torch.float16)
    dist.all_reduce(x, ReduceOp.AVG)
    assert x.item() == 60000


@scenario
def a_nan_wins_on_every_rank(rank, size):
    for op, extreme in ((ReduceOp.MAX, math.inf), (ReduceOp.MIN, -math.inf)):
        x = torch.tensor([-1.5] * size + [extreme if rank == 0 else 0])
        x[rank] = math.nan if rank % 2 else -math.nan
        dist.all_reduce(x, op)
        same(x, torch.tensor([math.nan] * size + [extreme]))


@scenario
def tensors_of_any_layout(rank, size):
    for dtype in (torch.float32, torch.bfloat16):
        for view in (torch.t, lambda x: x[1:, ::2], lambda x: x[2, 3], lambda x: x[:0]):
            x, expected = of(rank, 4, 6, dtype=dtype), of(rank, 4, 6, dtype=dtype)
            dist.all_reduce(view(x))
            view(expected).copy_(view(total(size, 4, 6, dtype=dtype)))
            same(x, expected)
            dist.broadcast(view(x.copy_(of(rank, 4, 6))), size - 1)
            view(expected).copy_(view(of(size - 1, 4, 6)))
            same(x, expected)
    parts = [torch.zeros(3, 2).t() for _ in range(size)]
    dist.all_gather(parts, torch.tensor(float(rank)).expand(2, 3))
    same(parts, [torch.full((2, 3), float(each)) for each in range(size)])


@scenario
def large_tensors_and_parameters(rank, size):
    x = torch.nn.Parameter(of(rank, 300_001))
    dist.all_reduce(x)
    same(x.detach(), total(size, 300_001))
    assert x.is_leaf and x.requires_grad


@scenario
def gathering_and_scattering(rank, size):
    everyone, last = [of(each, 2, 3) for each in range(size)], size - 1
    for shape, combine in (((size, 2, 3), torch.stack), ((size * 2, 3), torch.cat)):
        dist.all_gather_into_tensor(out := torch.empty(shape), everyone[rank])
        same(out, combine(everyone))
    dist.all_gather(ragged := [torch.empty(each) for each in range(size)], of(rank, rank))
    same(ragged, [of(each, each) for each in range(size)])
    parts = [torch.empty(2, 3) for _ in range(size)] if rank == last else None
    dist.gather(everyone[rank], parts, dst=last)
    same(parts, everyone if rank == last else None)
    dist.scatter(out := torch.empty(2, 3), everyone if rank == 0 else None)
    same(out, everyone[rank])
    dist.reduce(x := of(rank, 4), last)
    same(x, total(size, 4) if rank == last else of(rank, 4))
    dist.reduce_scatter(out := torch.empty(5), list(of(rank, size, 5)))
    same(out, total(size, size, 5)[rank])
    dist.reduce_scatter_tensor(out, of(rank, size * 5), ReduceOp.AVG)
    same(out, total(size, size, 5)[rank] / size)


@scenario
def all_to_all(rank, size):
    received = [torch.empty(each + rank) for each in range(size)]
    dist.all_to_all(received, [of(10 * rank + each, each + rank) for each in range(size)])
    same(received, [of(10 * each + rank, each + rank) for each in range(size)])
    dist.all_to_all_single(out := torch.empty(size, 2), of(rank, size, 2))
    same(out, torch.stack([of(each, size, 2)[rank] for each in range(size)]))
    rows = list(range(size))
    dist.all_to_all_single(
        out := torch.empty(size * rank, 2), of(rank, sum(rows), 2), [rank] * size, rows
    )
    same(out, torch.cat([of(each, sum(rows), 2).split(rows)[rank] for each in range(size)]))


@scenario
def objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, {"rank": rank, "x": of(rank, 2)})
    same(everyone, [{"rank": each, "x": of(each, 2)} for each in range(size)])
    dist.broadcast_object_list(items := [rank, "a" * rank], size - 1)
    assert items == [size - 1, "a" * (size - 1)]
    dist.gather_object(-rank, gathered := [None] * size if rank == 0 else None)
    assert gathered == ([-each for each in range(size)] if rank == 0 else None)
    dist.scatter_object_list(own := [None], list("abc"[:size]) if rank == 0 else None)
    assert own == ["abc"[rank]]


@scenario
def handles_deliver_in_any_order(rank, size):
    xs = [of(rank, 3 + each) for each in range(3)]
    works = [dist.all_reduce(x, async_op=True) for x in xs]
    assert works[2].wait() and works[0].result()[0] is xs[0]
    while not works[1].is_completed():
        pass
    same(xs, [total(size, 3 + each) for each in range(3)])
    xs[0].zero_()
    assert works[0].wait() and not xs[0].any()
    x = of(rank, 4)
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(x, async_op=True)
    dist.barrier()
    same(x, total(size, 4) * size)
    earlier = dist.broadcast(x.fill_(rank), 0, async_op=True)
    dist.scatter(x, [torch.ones(4)] * size if rank == 0 else None)
    assert earlier.wait() and x.tolist() == [1] * 4


@scenario
def compiled_collectives_keep_their_order_and_are_never_dead(rank, size):
    def body(x, y):
        dist.all_reduce(x * 2)  # No rank uses the result,
        dist.reduce(x + 1, 0)
        late = y.sin().sum(0).floor()
        dist.broadcast(late, 0)  # and the root gets none.
        early = x.t() + 1
        dist.all_reduce(early, ReduceOp.MAX)
        dist.all_reduce(x[1])
        dist.all_gather(parts := [torch.empty_like(y) for _ in range(size)], y)
        dist.all_reduce(y[:0])
        return early * 2, late, torch.cat(parts)

    for options in ({"fullgraph": True}, {"verify": True}):
        compiled = torch.compile(body, **options)
        for call in range(5):
            seen = []
            # One rank stays eager, so any change in the others' order would be a mismatch.
            for function in (body, body if rank == 1 else compiled):
                x, y = of(rank + call, 2, 3), of(rank - call + 9, 4, 5, dtype=torch.bfloat16)
                seen.append((function(x, y), x))
            assert_same(seen[1], seen[0])
        if "fullgraph" in options and rank != 1:
            assert torch.stats(compiled).direct_calls >= 2, compiled._trace_cache.replay_reason


@scenario
def what_cannot_wait_comes_after_what_did(rank, size):
    def body(x):
        dist.all_reduce(x)
        dist.barrier()
        dist.all_reduce(x + 1)
        dist.all_gather_object(ranks := [None] * size, rank)
        dist.all_reduce(x * 3)
        work = dist.all_reduce(y := torch.ones(2) * 2, async_op=True)
        dist.all_reduce(z := torch.ones(1, dtype=torch.complex64))
        dist.all_reduce(x - 1)
        work.wait()
        return x + y[0] + z.real, ranks

    function = body if rank == 1 else torch.compile(body)
    for _ in range(4):
        same(function(of(rank, 3)), (total(size, 3) + 3 * size, list(range(size))))


@scenario
def a_compiled_function_follows_its_group(rank, size):
    @torch.compile
    def summed(x, group):
        dist.all_reduce(y := x + 0, group=group)
        return y

    groups = [dist.new_group([each]) for each in range(size)]
    for group in [None] * 4 + [groups[rank]] * 4 + [None]:
        same(summed(of(rank, 3), group), of(rank, 3) if group else total(size, 3))
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="init_process_group"):
        summed(of(rank, 3), None)
    dist.init_process_group("gloo")
    same(summed(of(rank, 3), None), total(size, 3))


@scenario
def bad_arguments_are_refused_before_anything_is_sent(rank, size):
    x = torch.ones(4)
    for error, message, call in [
        (TypeError, "only tensors", lambda: dist.all_reduce([1.0])),
        (TypeError, "must be a ReduceOp", lambda: dist.all_reduce(x, "sum")),
        (RuntimeError, "BAND with float32", lambda: dist.all_reduce(x, ReduceOp.BAND)),
        (RuntimeError, "AVG with int64", lambda: dist.all_reduce(x.long(), ReduceOp.AVG)),
        (ValueError, "rank 7 is not in", lambda: dist.broadcast(x, 7)),
        (ValueError, "either src or group_src", lambda: dist.broadcast(x)),
        (ValueError, "one for each rank", lambda: dist.all_gather([x] * 9, x)),
        (ValueError, "float32 and int64", lambda: dist.all_gather([x.long()] * size, x)),
        (ValueError, "elements in its output", lambda: dist.all_gather_into_tensor(x[:1], x)),
        (ValueError, "elements in its input", lambda: dist.reduce_scatter_tensor(x, x[:1])),
        (ValueError, "cannot divide", lambda: dist.all_to_all_single(x, x, [9] * size)),
        (ValueError, "another rank", lambda: dist.send(x, rank)),
        (ValueError, "different ranks", lambda: dist.new_group([0, 0])),
        (ValueError, "twice", dist.init_process_group),
        (TypeError, "timedelta", lambda: dist.new_group(timeout=3)),
    ]:
        with pytest.raises(error, match=message):
            call()
    dist.monitored_barrier(timeout=datetime.timedelta(minutes=5))


ALONE_TOO = list(SCENARIOS)


@scenario
def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    big, small = torch.empty(2, 100_000).t(), torch.empty(3, dtype=torch.bfloat16)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, of(rank, 100_000, 2), after),
            dist.P2POp(dist.isend, of(rank, 3).bfloat16(), after),
            dist.P2POp(dist.irecv, big, before),
            dist.P2POp(dist.irecv, small, before),
        ]
    )
    assert all(work.wait() for work in reversed(works))
    same([big, small], [of(before, 100_000, 2), of(before, 3).bfloat16()])
    x = torch.empty(1)
    if rank:
        sent = [dist.isend(torch.tensor([tag * 10.0 + rank]), 0, tag=tag) for tag in (1, 2)]
        assert all(work.wait() for work in sent)
        dist.send_object_list(["from", rank], 0)
        return
    for tag in (2, 2, 1, 1):
        assert dist.recv(x, tag=tag) == x.item() - tag * 10
    assert dist.recv_object_list(items := [None, None], 2) == 2 and items == ["from", 2]
    assert dist.recv_object_list(items) == 1 and items == ["from", 1]


@scenario
def compiled_messages(rank, size):
    @torch.compile(fullgraph=True)
    def relay(x):
        if rank:
            dist.recv(x, rank - 1)
        if rank < size - 1:
            dist.send(x * 2, rank + 1)

    for call in range(5):
        relay(x := torch.full((3,), call + rank * 100.0))
        same(x, torch.full((3,), call * 2.0**rank))
    assert torch.stats(relay).direct_calls


@scenario
def groups(rank, size):
    ends, everyone = dist.new_group([2, 0]), dist.new_group()
    assert (dist.get_rank(ends), dist.get_world_size(ends)) == [(0, 2), (-1, -1), (1, 2)][rank]
    x = of(rank, 3)
    if rank == 1:
        assert ends == dist.GroupMember.NON_GROUP_MEMBER
        with pytest.warns(UserWarning, match="not in the given group"):
            dist.all_reduce(x, group=ends)
    else:
        assert dist.get_process_group_ranks(ends) == [0, 2]
        assert (dist.get_group_rank(ends, 2), dist.get_global_rank(ends, 1)) == (1, 2)
        dist.broadcast(x, 2, ends)
        dist.all_reduce(x, group=dist.new_group([0, 2], use_local_synchronization=True))
        same(x, 2 * of(2, 3))
        dist.broadcast(y := of(rank, 3), group=ends, group_src=1)
        same(y, of(2, 3))
        dist.destroy_process_group(ends)
        with pytest.raises(ValueError, match="destroyed"):
            dist.barrier(ends)
    # Different groups are independent, so the ranks may start them in different orders.
    xs = {everyone: of(rank, 2), dist.group.WORLD: of(rank, 5)}
    for work in [
        dist.all_reduce(xs[g], group=g, async_op=True) for g in list(xs)[:: 1 - 2 * (rank % 2)]
    ]:
        work.wait()
    same(list(xs.values()), [total(size, 2), total(size, 5)])


@scenario
def mismatches_raise_on_every_rank(rank, size):
    x, is_odd = torch.ones(4), rank == 1
    for message, call in [
        (
            r"rank 1 calls barrier\(\) at test_coll",
            lambda: dist.barrier() if is_odd else dist.all_reduce(x),
        ),
        (r"rank 0, 2 calls all_reduce\(4 x float32, SUM", lambda: dist.all_reduce(x[is_odd * 1 :])),
        ("4 x int32", lambda: dist.all_reduce(x.int() if is_odd else x)),
        ("MAX", lambda: dist.all_reduce(x, ReduceOp.MAX if is_odd else ReduceOp.SUM)),
        ("src=2", lambda: dist.broadcast(x, rank)),
        ("new_group", lambda: dist.new_group([rank])),
        ("2 objects", lambda: dist.broadcast_object_list([0] * (1 + is_odd))),
        (
            "rank 1 sends 3 elements to rank 0, which expects 4",
            lambda: dist.gather(x[is_odd * 1 :], None if rank else [x] * 3),
        ),
        ("3 x float32", lambda: torch.compile(lambda: dist.all_reduce(x[is_odd * 1 :] + 1))()),
    ]:
        with pytest.raises(dist.DistBackendError, match=message):
            call()
    if rank == 0:
        dist.send(x, 1)
    elif rank == 1:
        with pytest.raises(RuntimeError, match="4 x int32, but rank 0 sent 4 x float32"):
            dist.recv(x.int(), 0)
    dist.all_reduce(x)
    same(x, torch.full((4,), 3.0))


@scenario
def the_host_is_shared(rank, size):
    assert dist.get_node_local_rank() == rank == int(os.environ["RANK"])
    assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "3"


@scenario
def threads_use_groups_of_their_own(rank, size):
    def count(group, x):
        for _ in range(5):
            dist.all_reduce(x, group=group)

    xs = [torch.ones(2), torch.ones(3)]
    threads = [threading.Thread(target=count, args=(dist.new_group(), x)) for x in xs]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    same(torch.cat(xs), torch.full((5,), 3.0**5))


@pytest.mark.parametrize("name", SCENARIOS)
def test_three_ranks(name, tmp_path_factory):
    SCENARIOS.check(name, 3, tmp_path_factory)


@pytest.mark.parametrize("name", ALONE_TOO)
def test_without_a_launcher_the_world_is_one_rank(name):
    dist.init_process_group("nccl")
    try:
        assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 1, "nccl")
        SCENARIOS[name](0, 1)
    finally:
        dist.destroy_process_group()


def test_a_world_that_cannot_be_is_refused():
    for message, arguments in [("no backend", {"backend": "tcp"}), ("mpiexec", {"world_size": 2})]:
        with pytest.raises(ValueError, match=message):
            dist.init_process_group(**arguments)
    assert not dist.is_initialized()
    with pytest.raises(ValueError, match="init_process_group"):
        dist.get_rank()


if __name__ == "__main__":
    SCENARIOS.run_as_rank()
