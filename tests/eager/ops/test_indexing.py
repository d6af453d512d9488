"""Reading and writing by keys, masks and tensors of positions."""

import random
import tracemalloc

import pytest

import stridewise
from tests.eager.ops.parity import assert_parity, assert_same_derivatives, cases


def random_key(rng, shape):
    """Positions never repeat, so that the result of a write is defined."""
    parts, dim = [], 0
    while dim < len(shape) and rng.random() < 0.85:
        size = shape[dim]
        positions = [at - rng.choice([0, size]) for at in rng.sample(range(size), 2)]
        choices = {
            str(rng.randint(-size, size)): 1,
            ":": 1,
            f"{rng.randint(-2, 2)}::{rng.randint(1, 2)}": 1,
            f"{positions}": 1,
            f"t({positions}, dtype=torch.int32)": 1,
            f"t({positions})[:, None]": 1,
            f"np.array({positions[:1]})": 1,
            f"t({positions[0]})": 1,
            f"t({[True, True] + [False] * (size - 2)}).roll({rng.randint(0, 2)})": 1,
            f"counting(*{shape[dim : dim + 2]}) < 2": 2,
            rng.choice(["None", "None", "True", "t(True)", "False", "[]"]): 0,
        }
        parts.append(rng.choice(list(choices)))
        dim += choices[parts[-1]]
    if rng.random() < 0.3:
        parts.insert(rng.randint(0, len(parts)), "...")
    return parts


@pytest.mark.parametrize("seed", range(120))
def test_random_keys_read_and_write_as_in_pytorch(seed):
    rng = random.Random(seed)
    shape = [rng.randint(2, 4) for _ in range(rng.randint(1, 4))]
    order = rng.sample(range(len(shape)), len(shape)) if seed % 2 else list(range(len(shape)))
    start = f"x = counting(*{shape}).permute({order})"
    key = "".join(f"{part}, " for part in random_key(rng, [shape[dim] for dim in order])) or "()"
    assert_parity(f"{start}; y = x[{key}]; y.clone(), y.zero_(), x")
    for value in ("-1", f"-x[{key}].clone()", "-counting(2)", f"-x[{key}].sum(-1, keepdim=True)"):
        assert_parity(f"{start}; x[{key}] = {value}; x")


@cases("""
    counting(3)[3]
    counting(3)[0, 0]
    counting(3)[::-1]
    counting(3)[::0]
    counting(3)[1.0]
    counting(3)[1.0:]
    counting(3)[t([1.0])]
    counting(3)[t([3])]
    counting(3)[t([1], dtype=torch.int16)]
    counting(3)[t([1, 0, 1], dtype=torch.uint8)]
    counting(3)[t([True, False])]
    counting(3, 3)[[0, 1], [0, 1, 2]]
    counting(3, 3)[[[0, 1], [1, 2]]], counting(3, 3)[[slice(None), 1]], counting(3, 3)[[t(0), t(1)]]
    counting(3, 3)[range(2)], counting(3, 3)[(0, 1), (1, 2)], counting(3)[[True, False, True]]
    counting(3)[t(1) : t(3)], counting(3)[np.int64(1)], counting(3)[np.array(1)]
    counting(0, 3)[t([0])]
    counting(0, 3)[[]], counting(3, 0)[t([1])], counting(3)[torch.zeros(0, 2).long()]
    t(1.0)[0]
    t(1.0)[:]
    t(1.0)[...], t(1.0)[None], t(1.0)[t(False)], t(1.0)[()]
    counting(2, 3, 3, 2).permute(3, 2, 0, 1)[None, t([0, -1])[:, None]]
    channels_last(3, 2, 2, 2)[[2, 0]], channels_last(2, 3, 2, 2)[:, [2, 0]]
    counting(4, 3)[t([[0, 1], [2, 3]]).T], counting(4, 3).T[:, t([[0, 1], [2, 3]])]
    x = counting(3); x[0] = [1.0]; x
    x = counting(3); x[:2] = np.ones(2); x
    x = counting(3); x[0] = np.float64(2); x[1] = True; x[2] = t([[7]]); x
    x = counting(3).long(); x[0] = 2.7; x[[1]] = 3.9; x[x == 2] = -1.5; x[1:] = t([5.5, 6.5]); x
    x = counting(3); x[[0, 1]] = t([1, 2]); x
    x = counting(3); x[[0, 1]] = t(5); x
    x = counting(3); x[x > 0] = t([5]); x
    x = counting(3); x[x > 0] = t([1.0, 2.0, 3.0]); x
    x = counting(3); x[[0, 0, 1]] += 1; x[x > 1] *= 2; x[1:] -= 1; x
    x = counting(4); x[1:] = x[:-1]; x
    x = counting(4); x[[1, 0]] = x[:2]; x
    x = counting(4); x[[1, 0]] = x[[0, 1]]; x
    x = counting(3).byte(); x[0] = 256; x
    x = counting(3).requires_grad_(); x[0] = 1; x
    x = counting(3).requires_grad_(); x[[0]] = 1; x
    x = counting(3); del x[0]; x
    counting(2, 3).index_put((t([0, 0]), t([1, 1])), t([1.0, 2.0]), accumulate=True)
    counting(2, 3).index_put_((t([True, False]),), t(2.0), accumulate=True)
    counting(2, 3).T.index_put((t(1),), counting(2))
    counting(3).index_put((t([0]),), t([1]))
    counting(3).index_put((t([0]), t([0])), t(1.0))
    counting(40, 30).T.index_put_((torch.arange(90) % 7 - 3,), counting(90, 40), accumulate=True)
    counting(40, 30)[::2].index_put_((torch.arange(90) % 7,), counting(30), accumulate=True)
    counting(9, 9).index_put_((torch.arange(90)[:, None] % 7, torch.arange(9)), t(1.0), True)
    counting(2, 3).gather(1, t([[3]]))
    counting(2, 3).gather(1, t([[-1]]))
    counting(2, 3).gather(1, t([1]))
    counting(2, 3).gather(1, t([[0], [0], [0]]))
    counting(2, 3).gather(1, t([[0.0]]))
    counting(2, 3).T.gather(0, t([[2, 0], [1, 1]]).T), t(3.0).gather(0, t([0, 0])), counting(2).gather(0, t(1))
    counting(2, 3).index_select(0, t([2]))
    counting(2, 3).index_select(1, t([-1]))
    counting(3).index_select(0, t([3]))
    counting(2, 3).index_select(0, t([[1]]))
    counting(2, 3).index_select(0, t([1.0]))
    counting(2, 3, 4).mT.index_select(1, t([3, 0])), counting(2, 3).index_select(-1, t(1))
    counting(2, 3).T.take(t([[-1, 1]])), counting(2, 3).take_along_dim(t([[2, 0]]), 1)
    counting(2, 3).take_along_dim(t([[-1]]), 1)
    counting(2, 3).take_along_dim(t([[3]]), 1)
    counting(3).take(t([3]))
    counting(2, 3).T.put_(t([-1, 1]), t([8.0, 9.0])), counting(3).put(t([0, 0]), counting(2) + 1, True)
    counting(2, 3).put_(t([6]), t([8.0]))
    counting(2, 3).T.scatter(1, t([[1], [0]]), 7), counting(2, 3).scatter_(0, t([[1, 0]]), -counting(2, 3))
    counting(3).scatter(0, t([1, 1]), value=2, reduce="multiply"), counting(3).scatter(0, t([]), 1)
    counting(3).scatter(0, t([3]), 1)
    counting(3).scatter(0, t([-1]), 1)
    counting(3).scatter(0, t([0, 1]), counting(1))
    counting(3).scatter(0, t([0]), t([1]))
    counting(1).expand(3).scatter_(0, t([0]), 1)
    x = counting(4); x[:3].scatter_add_(0, t([1, 2, 0]), x[1:])
    counting(30, 40).T.gather(1, counting(40, 30).long() % 7), counting(30, 40)[-counting(600).long() % 9 - 4, [-1]]
    counting(30, 40).T.scatter_(1, torch.arange(30).flip(0).expand(40, 30), -counting(40, 30))
    [counting(4).scatter_reduce(0, t([1, 1, 2]), -counting(3), how, include_self=own) for how in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]
    counting(3).long().scatter_reduce_(0, t([1, 1]), t([-4, 1]), "mean")
    counting(3).scatter_reduce(0, t([1, 1]), t([float("nan"), 5.0]), "amax")
    counting(3).scatter_reduce(0, t([1]), t([1.0]), "median")
    counting(2, 3).T.index_add(1, t([0, 0]), counting(3, 2), alpha=2), t(1.0).index_add(0, t(0), t(2.0))
    counting(3).bfloat16().index_add_(0, t([0, 0]), t([1.0, 2.0]).bfloat16())
    counting(3).index_add(0, t([3]), t([1.0]))
    counting(2, 3).index_add(0, t([0]), counting(1, 2))
    counting(2, 3).T.index_copy(1, t([1]), counting(3, 1)), counting(2, 3).T.index_fill(0, t([-1]), 5)
    counting(3).index_copy(0, t([-1]), t([1.0]))
    counting(3).index_copy(0, t([0, 1]), t([1.0]))
    counting(3).index_fill(0, t([3]), 1)
    counting(2, 3).T.masked_select(t([True, False])), t(1.0).masked_select(t(True))
    counting(2, 3).T.masked_scatter(t([True, False]), -counting(2, 2))
    counting(3).masked_scatter(t(True), counting(2))
    counting(3).masked_select(t([1, 0, 1]))
    counting(2, 3).T.nonzero().contiguous(), t(1).nonzero(), t(0).nonzero(as_tuple=True), counting(0, 2).nonzero()
    t([float("nan"), -0.0, 1j]).nonzero(), counting(2, 2).nonzero_static(size=4, fill_value=9)
""")
def test_behaves_as_pytorch(source):
    assert_parity(source)


@cases("""
    x = numbers(3, 4, 2); x[:, [0, 0, 3]] * x[[1], :3]
    x = numbers(30, 40); x[torch.arange(50) % 7] + x[:, torch.arange(40) % 3].sum(0)
    x = numbers(3, 4); y = x * 1; y[:, [2, 0]] = x[:, :2] ** 2; y[y < 0] = 0.5; y
    x = numbers(3, 4); y = x * 1; y[t([True, False, True])] = x[1, 1]; y
    x = numbers(3, 4); (x * 1).index_add_(1, t([1, 1]), x[:, 2:] ** 2).index_fill(0, t([0, 0]), x[2, 2])
    x = numbers(3, 4); x.scatter(1, t([[1], [0], [3]]), x[:, :1] ** 2).gather(0, t([[2, 2, 0, 1]]))
    x = numbers(6); (x[:3] * 1).scatter_reduce_(0, t([0, 0, 2]), x[3:], "prod")
    x = numbers(6); x[:3].scatter_reduce(0, t([0, 0, 2]), x[3:], "amax", include_self=False)
    x = numbers(6); (x[:3] * 1).index_reduce_(0, t([0, 0, 2]), x[3:], "mean")
    x = numbers(2, 3); x.masked_scatter(x > 0, x * x).masked_select(t([True, False, True]))
""")
def test_differentiates_as_pytorch(source):
    assert_same_derivatives(source)


def test_index_put_skips_a_dimension_for_none():
    x = stridewise.zeros(2, 3).index_put_((None, stridewise.tensor([2])), stridewise.tensor(1.0))
    assert x.tolist() == [[0, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, at: x.__setitem__((slice(None), at), 1.0),
        lambda x, at: x.__setitem__(stridewise.arange(1000) == 3, 1.0),
        lambda x, at: x.index_put_((at,), x.new_ones(1000), accumulate=True),
        lambda x, at: x.index_copy_(1, at, x.new_ones(1000, 1)),
        lambda x, at: x.index_add_(1, at, x.new_ones(1000, 1)),
        lambda x, at: x.index_fill_(0, at, 1.0),
        lambda x, at: x.scatter_(0, at.expand(1, 1000), 1.0),
        lambda x, at: x.scatter_reduce_(0, at.expand(1, 1000), x.new_ones(1, 1000), "amax"),
    ],
)
def test_a_write_in_place_does_not_copy_its_target(write):
    x = stridewise.zeros(1000, 1000)
    tracemalloc.start()
    write(x, stridewise.tensor([3]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.sum().item() == 1000
    assert peak < 500_000


def test_a_bad_index_leaves_the_target_untouched():
    x = stridewise.zeros(3)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        x[[0, 3]] = 1.0
    assert x.tolist() == [0, 0, 0]
