"""One direct entry serves the sizes and numbers that take the same branches, and no others."""

import collections
import itertools
import math
import random
from unittest import mock

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import nn
from stridewise.capture.direct.writing.tape import DirectBackward
from stridewise.capture.explain.stats import cache_of
from tests.compiled import assert_same, noise, outcome

WARM_UP = (11, 13, 15, 17, 19, 21)
UNSEEN = (23, 29, 12)
# Among them are the sizes of other dimensions, and those on both sides of every branch below.
ODD_ONES = (8, 2, 1, 0, 3, 4, 16, 40, 9, 10, 64, 41, 24, 7, 14)
W, TABLE = noise(8, 8, seed=1), noise(40, 8, seed=2)


def direct_calls(compiled):
    return torch.stats(compiled).direct_calls


def sweep(function, sample=lambda n: (noise(2, n, 8, seed=n),)):
    """Compare it with eager mode at many sizes. Returns whether new ones were called directly."""
    compiled, counts = torch.compile(function), []
    for sizes in (WARM_UP, UNSEEN, ODD_ONES):
        for n in sizes:
            found = []
            for callee in (compiled, function):
                torch.manual_seed(n)
                args = sample(n)
                found.append((outcome(callee, *args), args))
            assert_same(*found, path=f"at {n}")
        counts.append(direct_calls(compiled))
    return counts[1] - counts[0] == len(UNSEEN)


def causal(x):
    n = x.shape[1]
    hidden = torch.arange(n)[:, None] < torch.arange(n)
    return (x @ x.mT).masked_fill(hidden, -math.inf).softmax(-1) @ x


def heads(x):
    *leading, _ = x.shape
    q = x.view(*leading, -1, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(2)


def by_a_list(x):
    shape = list(x.shape)
    shape[1] += 1
    return x.new_ones(shape) * len(x[0])


GENERAL = {
    "product": lambda x: (x @ W).relu().sum(1),
    "reshape": lambda x: x.reshape(x.shape[0] * x.shape[1], -1) + 1,
    "mean": lambda x: (x.mean(1), x.var(1), x / x.numel()),
    "scale": lambda x: x / math.sqrt(x.size(1)) * x.size(1) ** -0.5,
    "slices": lambda x: x[:, 1:] - x[:, :-1] + x[:, -1:] + x[:, -3, None],
    "stepped": lambda x: x[:, ::2].sum(1) + x[:, 1::3].sum(1),
    "table": lambda x: x + TABLE[: x.shape[1]],
    "positions": lambda x: x + F.embedding(torch.arange(x.shape[1]) + 2, TABLE),
    "cat": lambda x: torch.cat([x, x[:, :2], x * 2], 1),
    "stack": lambda x: torch.stack([x, -x], -1),
    "pad": lambda x: F.pad(x, (0, 0, 1, 2)),
    "halves": lambda x: x[:, : x.shape[1] // 2] * 2,
    "causal": causal,
    "heads": heads,
    "triangle": lambda x: torch.ones(x.shape[1], x.shape[1]).tril() @ x,
    "full": lambda x: torch.full((3,), x.shape[1]) + torch.zeros(x.shape[1], 1),
    "norms": lambda x: F.layer_norm(x, (8,)) + F.normalize(x, dim=1),
    "scan": lambda x: x.cumsum(1) + x.flip(1) + x.roll(1, 1),
    "convolution": lambda x: F.conv1d(x.mT, W[:, :, None].repeat(1, 1, 3), padding=1),
    "dropout": lambda x: F.dropout(x, 0.5) + torch.rand_like(x),
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.argmax(-1).flatten()),
    "branch": lambda x: x + 1 if 9 < x.shape[1] < 40 else x - 1,
    "least": lambda x: x[:, : min(x.shape[1], 40)] * max(x.shape[1] - 3, 1),
    "among": lambda x: x * (x.shape[1] in (4, 14)),
    "same shapes": lambda x: x * (x.shape == (2, 14, 8)),
    "sizes out": lambda x: (x + 1, x.shape, x.shape[1] * 2, [len(x[0]) / 4], x.stride()),
    "sum of shapes": lambda x: (x * 2).view(x.shape[:-1] + (2, 4)),  # noqa: RUF005
    "by a list": by_a_list,
    "view of the argument": lambda x: x[:, 1:].mT,
    "in place": lambda x: x[:, 1:].mul_(x.shape[1]).sum(),
    "assignment": lambda x: (x.__setitem__((0, -1), 5.0), x + 1),
    "rounded": lambda x: x[:, : math.ceil(x.shape[1] * 0.4)] + int(x.shape[1] / 3),
    "filled": lambda x: x.masked_fill(x > 0, x.shape[1]) + x.clone().fill_(x.shape[1] / 2),
    "divisor": lambda x: torch.arange(50) % (x.shape[1] - 4),
    "autocast": torch.autocast("cpu", torch.bfloat16)(lambda x: x @ W),
    "data": lambda x: (x + torch.tensor([x.shape[1]]), torch.as_tensor(x.shape)),
    "nested data": lambda x: x[:, :1, :2] * x.new_tensor([[x.shape[1] / 2, True]]),
    "data that overflows": lambda x: torch.tensor(x.shape[1] * 4, dtype=torch.int8) + 1,
    "data as an index": lambda x: TABLE[torch.tensor([x.shape[1], 0])],
    "chunks": lambda x: [x[:, at : at + 9].sum() for at in range(0, x.shape[1] % 7 + 10, 9)],
    "break": lambda x: x + 1 if (x > -5).all() else x - 1,
}
# These do something else at each size, or use its value in a way that is not followed.
PARTICULAR = {
    "loop": lambda x: sum(x[:, at] for at in range(x.shape[1])),
    "unbind": lambda x: sum(x.unbind(1)),
    "text": lambda x: x * len(f"{x.shape[1]}"),
    "key": lambda x: x * {12: 2, 23: 3}.get(x.shape[1], 1),
    "set": lambda x: x * (x.shape[1] in {12, 23}),
    "bits": lambda x: x * x.shape[1].bit_length(),
    "repeated list": lambda x: x * len([0] * x.shape[1]),
    "index": lambda x: x * list(range(100))[x.shape[1]],
    "range": lambda x: x * range(0, x.shape[1], 32).stop,
    "through C": lambda x: x * max(map(len, x)),
    "sorted": lambda x: x * sorted(x.shape)[1],
    "identity": lambda x: x * (x.shape[1] is x[0].shape[0]),
    "transform": lambda x: torch.vmap(lambda row: row * row.shape[0])(x),
}


@pytest.mark.parametrize("name", GENERAL)
def test_a_size_that_was_never_seen_is_called_directly(name):
    assert sweep(GENERAL[name])


@pytest.mark.parametrize("name", PARTICULAR)
def test_what_depends_on_the_very_size_stays_right(name):
    assert not sweep(PARTICULAR[name])


class Shapes(set):
    pass


class Length:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


def extended(x):
    sizes = []
    sizes.extend(map(math.prod, (each.shape for each in [x])))
    return sizes


def added_after_the_iterator(x):
    sizes = [1]
    totals = enumerate(itertools.accumulate(sizes))
    sizes.append(len(x))
    return [total for _, total in totals]


def kept_by_a_factory(x):
    table = collections.defaultdict(x.numel)
    return table[0], table[0]


# Ways for a size to reach C code while no instruction has it as an operand.
HIDDEN = {
    "extend": extended,
    "built-in base": lambda x: len(Shapes(each.shape for each in (x, x[:14]))),
    "lazy iterator": added_after_the_iterator,
    "factory": kept_by_a_factory,
    "tensor as an index": lambda x: [5, len(x) % 2][torch.tensor(1)],
    "keyword": lambda x: collections.OrderedDict({14: 1}).pop(default=0, key=len(x)),
    "negative length": lambda x: len(Length(len(x) - 7)),
    "one shape": lambda x: x.shape is x.shape,
    "compensated sum": lambda x: sum([len(x) * 0.1, 1e16, -1e16]),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_size_that_reaches_c_code_in_passing(name):
    sweep(HIDDEN[name], lambda n: (torch.ones(n),))


@pytest.mark.parametrize(
    "use", [max, sum, torch.Size, lambda x: x == [x[0], 15], lambda x: x[0] * 2 in x]
)
def test_a_list_whose_numbers_are_first_read_together(use):
    assert sweep(lambda x: (x[0], use(x)), lambda n: ([n, n + 1 if n != 14 else 28],))


def test_a_default_that_changes_in_a_method_that_c_calls():
    class Scale:
        def __call__(self, x, *, by=0):
            return x * by

    compiled = torch.compile(Scale())
    for by in range(2, 12):
        Scale.__call__.__kwdefaults__["by"] = by
        assert_same(compiled(W), W * by)


def test_a_size_that_is_given_to_a_class():
    class Output:
        def __init__(self, length):
            self.length = length

    assert sweep(lambda x: x * Output(x.shape[1]).length)


def test_the_reason_names_the_line_that_needs_the_size():
    compiled = torch.compile(PARTICULAR["text"])
    for n in range(10, 20):
        compiled(torch.ones(2, n, 8))
    reason = torch.explain(compiled)(torch.ones(2, 3, 8)).replay_reason
    assert f":{PARTICULAR['text'].__code__.co_firstlineno}: it depends on the very value" in reason


def test_sizes_that_must_agree():
    def function(x, mask):
        return torch.cat([x, x[:1]]) * mask

    assert sweep(function, lambda n: (noise(n), noise(n + 1 if n != 14 else 9)))


def test_sizes_that_only_happened_to_agree():
    assert sweep(torch.outer, lambda n: (noise(n), noise(n if n not in (3, 14) else 5)))


def test_an_argument_with_gaps():
    assert sweep(lambda x: x.sum(1), lambda n: (noise(3, n + 2)[:, 1:-1],))


def test_static_code_keeps_its_sizes():
    compiled = torch.compile(lambda x: x + 1, dynamic=False)
    for n in range(2, 12):
        compiled(torch.ones(n))
    assert direct_calls(compiled) == 0


@pytest.mark.parametrize("number", [lambda n: n, lambda n: n - 20.5, lambda n: -n, float])
def test_a_number_that_changes(number):
    def function(x, scale):
        return (x * scale if scale != 14 else x), scale + 1

    assert sweep(function, lambda n: (noise(4), number(n))) or number(13) * number(23) < 0


@pytest.mark.parametrize("wrap", [int, torch.tensor])
def test_a_divisor_that_wraps_around_to_zero(wrap):
    compiled, x = torch.compile(torch.floor_divide), torch.arange(4, dtype=torch.uint8)
    for divisor in range(249, 256):
        assert_same(compiled(x, wrap(divisor)), x // divisor)
    for callee in (compiled, torch.floor_divide):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            callee(x, wrap(256))


def test_zeros_of_both_signs_and_other_types():
    compiled = torch.compile(lambda x, scale: 1 / (x * scale) + torch.full((2,), scale))
    for scale in (0.5, 1.5, 2.5, 3.5, 4.5, 0.0, -0.0, 0.0, math.nan, math.inf, 2, True, 1e300):
        got = outcome(compiled, torch.ones(2), scale)
        assert_same(got, outcome(compiled.__wrapped__, torch.ones(2), scale), path=repr(scale))
    assert direct_calls(compiled) >= 4


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.steps, self.lengths = None, 0, []

    def forward(self, x):
        self.keys = x if self.keys is None else torch.cat([self.keys, x])
        self.steps += 1
        self.lengths.append(len(self.keys))
        return (x @ self.keys.T).softmax(-1) @ self.keys + TABLE[self.steps % 40]


def test_a_cache_that_grows_and_a_counter():
    model, twin = Decoder(), Decoder()
    compiled = torch.compile(model)
    for step in range(38):
        x = noise(1, 8, seed=step)
        assert_same(compiled(x), twin(x))
        assert_same(vars(model)["keys"], twin.keys)
    assert (model.steps, model.lengths) == (twin.steps, twin.lengths)
    assert direct_calls(compiled) >= 32


def test_a_backward_pass_outside():
    weight = noise(8, 8).requires_grad_()

    def function(x):
        hidden = causal((x @ weight).tanh())
        return hidden.mean(), hidden[:, -1] * 2

    compiled = torch.compile(function)
    for n in (*WARM_UP, *UNSEEN, *UNSEEN, *UNSEEN, 8, 2):
        x, found = noise(2, n, 8).requires_grad_(), []
        for loss, last in (compiled(x), function(x)):
            found.append(torch.autograd.grad(loss + last.sum(), [x, weight]))
        assert_same(*found)
    assert direct_calls(compiled) >= 11
    with mock.patch.object(DirectBackward, "differentiate", None):  # Nor is the pass recorded.
        x = noise(2, 31, 8).requires_grad_()
        loss, last = compiled(x)
        torch.autograd.grad(loss + last.sum(), [x, weight])


def test_a_whole_training_step():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.Linear(8, 9)).double()
        optimizer = torch.optim.AdamW(model.parameters())

        @wrap
        def step(tokens):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens[:-1]), tokens[1:])
            loss.backward()
            optimizer.step()
            return loss.detach()

        lengths = random.Random(0).sample(range(10, 60), 14)
        return step, ([step(torch.randint(9, (n,))) for n in lengths], dict(model.state_dict()))

    step, observed = train(torch.compile)
    assert_same(observed, train(lambda step: step)[1])
    assert direct_calls(step) >= 9


def test_indices_that_are_proved_valid_do_not_split_the_graph():
    def function(mask):
        positions = (mask.int().cumsum(1).int() * mask).long() + 1
        return TABLE[positions] + TABLE[torch.arange(5) + 0] + TABLE[mask.long().clamp(0, 3)]

    report = torch.explain(function)(torch.ones(2, 5, dtype=torch.bool))
    assert not report.splits and cache_of(function) is None
    with pytest.raises(IndexError):
        torch.compile(lambda: TABLE[torch.arange(5) + 36])()
