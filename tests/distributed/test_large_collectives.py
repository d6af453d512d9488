"""What is too large for one call of MPI goes in pieces. Here a piece is a few bytes."""

import numpy as np
import pytest

import stridewise as torch
import stridewise.distributed as dist
from stridewise.distributed import _channel
from tests.compiled import assert_same, whole
from tests.distributed.jobs import Scenarios

SCENARIOS = Scenarios("tests.distributed.test_large_collectives")
PIECE_BYTES = 104
LENGTHS = (0, 1, 26, 27, 52, 101)  # A piece holds 26 floats.


class Strict:
    """A communicator that refuses a count beyond the limit, as Open MPI does beyond 2**31."""

    def __init__(self, comm):
        self.comm = comm

    def __getattr__(self, name):
        def call(*arguments):
            for each in arguments:
                array, *description = each if isinstance(each, list) else [each]
                is_one_item = description[:1] == [1]
                if isinstance(array, np.ndarray) and not is_one_item:
                    assert array.nbytes <= PIECE_BYTES, f"{name} of {array.nbytes} bytes"
            return getattr(self.comm, name)(*arguments)

        return call


def scenario(function):
    def at_each_length(rank, size):
        channel = _channel.CHANNELS[dist.group.WORLD._channel_number]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_channel, "PIECE_BYTES", PIECE_BYTES)
            patch.setattr(channel, "comm", Strict(channel.comm))
            for length in LENGTHS:
                function(rank, size, length)

    SCENARIOS[function.__name__] = at_each_length


@scenario
def broadcasts_and_reductions(rank, size, length):
    xs = [whole(length, seed=each) for each in range(size)]
    dist.broadcast(x := xs[rank].clone(), 1)
    assert_same(x, xs[1])
    dist.all_reduce(x := xs[rank].double())
    assert_same(x, sum(xs).double())
    dist.reduce(x := xs[rank].clone(), 2)
    assert_same(x, sum(xs) if rank == 2 else xs[rank])
    dist.reduce_scatter(x, [each * (rank + 1) for each in xs])
    assert_same(x, xs[rank] * sum(range(size + 1)))


@scenario
def gathers_and_scatters(rank, size, length):
    xs = [whole(length, seed=each) for each in range(size)]
    dist.all_gather_into_tensor(joined := torch.empty(size * length), xs[rank])
    assert_same(joined, torch.cat(xs))
    parts = [torch.empty(length) for _ in xs]
    dist.gather(xs[rank], parts if rank == 1 else None, 1)
    dist.scatter(x := torch.empty(length), parts[::-1] if rank == 1 else None, 1)
    assert_same(x, xs[::-1][rank])


@scenario
def only_some_ranks_have_much(rank, size, length):
    def part(sender, receiver):
        count = length if (sender, receiver) == (1, 2) else sender
        return whole(count, seed=sender * size + receiver)

    expected = [part(sender, rank) for sender in range(size)]
    received = list(map(torch.empty_like, expected))
    dist.all_to_all(received, [part(rank, receiver) for receiver in range(size)])
    assert_same(received, expected)


@scenario
def messages_with_one_tag_keep_their_order(rank, size, length):
    xs = [whole(length, seed=each) for each in range(3)]
    received = list(map(torch.empty_like, xs))
    works = [dist.isend(x, (rank + 1) % size) for x in xs] + list(map(dist.irecv, received))
    for work in works:
        work.wait()
    assert_same(received, xs)


@pytest.mark.parametrize("name", SCENARIOS)
def test_three_ranks(name, tmp_path_factory):
    SCENARIOS.check(name, 3, tmp_path_factory)


if __name__ == "__main__":
    SCENARIOS.run_as_rank()
