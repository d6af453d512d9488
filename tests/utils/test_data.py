import collections
import functools
import itertools
import multiprocessing
import os
import threading

import numpy as np
import pytest

import stridewise
from stridewise.testing import assert_close
from stridewise.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Computed(data.Dataset):
    def __init__(self, sample, length=10):
        self.sample, self.length = sample, length

    def __getitem__(self, index):
        return self.sample(index)

    def __len__(self):
        return self.length


class Shards(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(7) if worker is None else range(worker.id, 7, worker.num_workers))


# Under the start methods that do not fork, a dataset must be picklable.
def signal_at_three(event, index):
    return event.set() if index == 3 else np.zeros(10**5)


def draw(index):
    return stridewise.rand(())


def fail_at_one(index):
    return 6 // (index - 1)


def die(index):
    os._exit(3)


def hang(index):
    threading.Event().wait()


def listed(loader):
    return [batch.tolist() for batch in loader]


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    stridewise.manual_seed(0)
    yield
    assert not multiprocessing.active_children()


def test_collation_keeps_structure_and_chooses_dtypes():
    point = collections.namedtuple("point", "x y")
    sample = {"point": point(1, 0.5), "pair": (np.float32(2), "name"), "array": np.ones(3, "uint8")}
    batch = data.default_collate([sample, sample])
    assert_close(batch["point"].x, stridewise.tensor([1, 1]))
    assert batch["point"].y.dtype is stridewise.float64
    assert batch["pair"][0].dtype is stridewise.float32 and batch["pair"][1] == ("name", "name")
    assert_close(batch["array"], stridewise.ones(2, 3, dtype=stridewise.uint8))
    with pytest.raises(RuntimeError, match="equal size"):
        data.default_collate([[1], [1, 2]])
    with pytest.raises(TypeError, match="NoneType"):
        data.default_collate([None])


def test_batches_cover_a_tensor_dataset():
    x = stridewise.arange(10)
    loader = data.DataLoader(data.TensorDataset(x, -x), 4, shuffle=True)
    first, second = ([part for part, _ in loader] for _ in range(2))
    assert list(map(len, first)) == [4, 4, 2] and len(loader) == len(iter(loader)) == 3
    assert sorted(stridewise.cat(first).tolist()) == x.tolist() and listed(first) != listed(second)
    assert all((a == -b).all() for a, b in loader)
    assert listed(data.DataLoader(range(5), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert list(data.DataLoader(range(3), None)) == [0, 1, 2]
    assert listed(data.DataLoader(range(5), batch_sampler=[[4], [0, 1]])) == [[4], [0, 1]]


def test_datasets_combine_and_split():
    parts = data.random_split(range(11), [0.5, 0.25, 0.25])
    assert list(map(len, parts)) == [6, 3, 2]
    joined = parts[0] + parts[1] + parts[2]
    assert sorted(joined) == list(range(11)) and joined[-1] == parts[2][1]
    assert data.StackDataset(a="xy", b=[1, 2])[1] == {"a": "y", "b": 2}
    assert len(list(Shards() + Shards())) == 14
    with pytest.raises(ValueError, match="add up to 4"):
        data.random_split(range(5), [2, 2])


def test_samplers_are_lazy():
    for sampler in (
        data.RandomSampler(range(3), True, 10**10),
        data.RandomSampler(range(3), False, 10**10),
        data.WeightedRandomSampler([1, 1, 2, 0], 10**10),
    ):
        loader = data.DataLoader(range(4), 50, sampler=sampler)
        assert set(next(iter(loader)).tolist()) == {0, 1, 2} and len(loader) == 2 * 10**8


def test_distributed_shares_are_equal_and_cover_the_dataset():
    shares = [list(data.DistributedSampler(range(7), 2, rank)) for rank in range(2)]
    assert list(map(len, shares)) == [4, 4] and set(itertools.chain(*shares)) == set(range(7))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": 0},
        {"num_workers": -1},
        {"persistent_workers": True},
    ],
)
def test_contradictory_options_are_refused(options):
    with pytest.raises(ValueError):
        data.DataLoader(range(3), **options)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_neither_order_nor_the_random_stream(persistent):
    def epochs(**options):
        stridewise.manual_seed(1)
        loader = data.DataLoader(stridewise.arange(23), 2, shuffle=True, **options)
        return next(iter(loader)).tolist(), listed(loader), stridewise.rand(()).item()

    assert epochs(num_workers=2, persistent_workers=persistent) == epochs()


def test_workers_run_ahead_of_the_reader():
    reached = multiprocessing.Event()
    dataset = Computed(functools.partial(signal_at_three, reached))
    batches = iter(data.DataLoader(dataset, None, num_workers=1, prefetch_factor=4))
    assert reached.wait(30) and len(next(batches)) == 10**5


def test_workers_send_rows_without_their_dataset():
    (rows,) = data.DataLoader(stridewise.eye(3), 3, num_workers=1, collate_fn=list)
    assert rows[1].tolist() == [0, 1, 0] and rows[1].untyped_storage().nbytes() == 12


def test_workers_share_a_stream_and_have_their_own_seeds():
    assert listed(data.DataLoader(Shards(), 3)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert listed(data.DataLoader(Shards(), 3, num_workers=2)) == [[0, 2, 4], [1, 3, 5], [6]]
    loader = data.DataLoader(Computed(draw, 4), num_workers=2)
    assert len({batch.item() for batch in [*loader, *loader]}) == 8


def test_a_workers_error_is_raised_in_its_turn():
    batches = iter(data.DataLoader(Computed(fail_at_one, 3), num_workers=2))
    assert next(batches).item() == -6
    with pytest.raises(ZeroDivisionError, match="worker process 1"):
        next(batches)
    assert listed(batches) == [[6]]


@pytest.mark.parametrize(
    ("sample", "timeout", "message"),
    [
        (die, 0, "exited unexpectedly with code 3"),
        (hang, 0.05, "timed out"),
    ],
)
def test_a_lost_worker_does_not_hang_the_reader(sample, timeout, message):
    with pytest.raises(RuntimeError, match=message):
        list(data.DataLoader(Computed(sample), num_workers=1, timeout=timeout))


class Batched(data.Dataset):
    def __getitems__(self, indices):
        return stridewise.tensor(indices) * 10

    def __len__(self):
        return 4


def test_subsets_and_stacks_ask_for_whole_batches():
    subset = data.Subset(data.Subset(Batched(), [3, 1, 2]), [2, 0, 1])
    loader = data.DataLoader(subset, 2, collate_fn=lambda batch: batch)
    assert [batch.tolist() for batch in loader] == [[20, 30], [10]]
    (pair,) = data.DataLoader(data.StackDataset(subset, "abc"), 3)
    (named,) = data.DataLoader(data.StackDataset(x=subset, y="abc"), 3)
    assert pair[0].tolist() == named["x"].tolist() == [20, 30, 10]
    assert list(pair[1]) == named["y"] == ["a", "b", "c"]


@pytest.mark.parametrize("base", [data.Subset, data.StackDataset])
def test_a_batch_goes_through_the_getitem_of_a_subclass(base):
    class Described(base):
        def __getitem__(self, index):
            return f"sample {index}"

    assert list(data.DataLoader(Described("ab", [1, 0]), 2)) == [["sample 0", "sample 1"]]
