"""The random stream, and the distributions that are drawn from it."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

import stridewise as sw
from stridewise.eager.runtime import philox
from tests.eager.ops.parity import assert_parity, cases

COUNT = 20_000


@pytest.fixture(autouse=True)
def seeded():
    sw.manual_seed(0)


def test_philox_gives_its_published_answer_for_zeros():
    assert philox.words(np, 0, 0, 4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_a_word_depends_only_on_its_position():
    start, count = 2**34 - 5, 4 * philox.CHUNK + 9
    scattered = philox.words_at(np, -7, np.arange(start, start + count))
    assert philox.words(np, -7, start, count).tolist() == scattered.tolist()


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda x: sw.rand_like(x), stats.uniform()),
        (lambda x: sw.rand_like(x, dtype=sw.float64), stats.uniform()),
        (lambda x: sw.randn_like(x), stats.norm()),
        (lambda x: sw.randn_like(x, dtype=sw.complex64).imag, stats.norm(0, 0.5**0.5)),
        (lambda x: x.uniform_(-1, 3), stats.uniform(-1, 4)),
        (lambda x: x.normal_(2, 3), stats.norm(2, 3)),
        (lambda x: sw.normal(x + 1, 2.0), stats.norm(1, 2)),
        (lambda x: x.exponential_(4), stats.expon(0, 0.25)),
        (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: sw.randint(2**40, x.shape), stats.uniform(0, 2**40)),
        (lambda x: x.long().random_(-(2**63), None), stats.uniform(-(2.0**63), 2.0**64)),
    ],
)
def test_continuous_distributions(draw, distribution):
    assert stats.kstest(draw(sw.zeros(COUNT)).double().numpy(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda x: sw.randint_like(x, 2, 7), stats.randint(2, 7)),
        (lambda x: x.random_(5), stats.randint(0, 5)),
        (lambda x: x.bernoulli_(0.3), stats.bernoulli(0.3)),
        (lambda x: sw.bernoulli(x + 0.8), stats.bernoulli(0.8)),
        (lambda x: x.geometric_(0.4), stats.geom(0.4)),
        (lambda x: sw.poisson(x + 2.5), stats.poisson(2.5)),
        (lambda x: sw.tensor([1.0, 2, 1]).multinomial(len(x), True), stats.binom(2, 0.5)),
        (lambda x: (sw.tensor([1.0, 2, 1]) + x[:, None]).multinomial(1), stats.binom(2, 0.5)),
        (lambda x: (sw.tensor([1.0, 2, 1]) + x[:, None]).multinomial(2)[:, 0], stats.binom(2, 0.5)),
    ],
)
def test_discrete_distributions(draw, distribution):
    counts = np.bincount(draw(sw.zeros(COUNT)).long().numpy().ravel(), minlength=12)
    np.testing.assert_allclose(counts / COUNT, distribution.pmf(range(len(counts))), atol=0.012)


@pytest.mark.parametrize("dtype", [sw.float16, sw.bfloat16, sw.float32])
def test_uniform_numbers_never_reach_the_upper_end(dtype):
    assert sw.rand(COUNT, dtype=dtype).amax() < 1
    assert sw.empty(COUNT, dtype=dtype).uniform_(100, 101).amax() < 101


def test_a_weight_of_zero_is_never_drawn():
    weights = sw.tensor([0.0, 1, 0, 1e-3, 0])
    assert set(weights.multinomial(COUNT, replacement=True).tolist()) == {1, 3}
    assert set(weights.multinomial(2).tolist()) == {1, 3}


def test_randperm_is_a_permutation():
    order = sw.randperm(100).tolist()
    assert order != sorted(order) == list(range(100))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda generator: pickle.loads(pickle.dumps(generator)),
        lambda generator: sw.Generator().set_state(generator.get_state()),
    ],
)
def test_a_copy_of_a_generator_continues_its_stream(duplicate):
    generator = sw.Generator().manual_seed(-3)
    sw.rand(5, generator=generator)
    twin = duplicate(generator)
    assert sw.randn(7, generator=twin).tolist() == sw.randn(7, generator=generator).tolist()
    assert twin.initial_seed() == 2**64 - 3


def test_the_default_stream_moves_only_when_it_is_drawn_from():
    state = sw.get_rng_state().tolist()
    sw.rand(3, generator=sw.Generator())
    with sw.random.fork_rng():
        sw.rand(3)
    with pytest.raises(RuntimeError):
        sw.bernoulli(sw.tensor([2.0]))
    assert sw.get_rng_state().tolist() == state


@cases("""
    torch.rand(2, dtype=torch.int64)
    torch.rand(2, generator=3)
    torch.randint(3, 3, (2,))
    torch.randint(300, (2,), dtype=torch.uint8)
    torch.randint(3, 4)
    torch.randint(low=4, high=5, size=(2,)), torch.randint(4, high=5, size=[1]), torch.randint(1, ())
    torch.randperm(-1)
    torch.randperm(0), torch.randperm(1, dtype=torch.float32)
    torch.empty(2).uniform_(1, 0)
    torch.empty(2).uniform_(2, 2), torch.empty(2).uniform_(**{"from": 3, "to": 3})
    torch.empty(2).normal_(0, -1)
    torch.empty(2).requires_grad_().normal_()
    torch.empty(1).expand(2).normal_()
    torch.normal(counting(2), counting(2) - 1)
    torch.normal(counting(2, 1), torch.zeros(3)), torch.normal(1, 0, (2,)), torch.normal(mean=2.0, std=torch.zeros(1))
    torch.empty(2).bernoulli_(1.5)
    torch.empty(2, dtype=torch.bool).bernoulli_(1), t([0.0, 1.0]).bernoulli(), t([0, 1]).bernoulli(0.0)
    torch.empty(2).exponential_(0)
    t([1.0, -1.0]).multinomial(1)
    t([0.0, 0.0]).multinomial(1)
    t([1.0, float("nan")]).multinomial(1)
    t([1.0, 1.0]).multinomial(3)
    t([1, 1]).multinomial(1)
    torch.poisson(torch.zeros(2))
    torch.Generator().set_state(torch.zeros(3))
    torch.Generator().set_state(torch.zeros(3).byte())
""")
def test_behaves_as_pytorch(source):
    assert_parity(source)
