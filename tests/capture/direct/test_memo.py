"""Guards that a snapshot of memory stands for still notice every change."""

import gc
import weakref

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.capture.direct import memo, words
from tests.compiled import assert_same, noise, outcome

pytestmark = pytest.mark.skipif(not words.is_available(), reason="dicts have no versions")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gains, self.pair = nn.Linear(4, 4), [1.5, noise(4)], (2, noise(4))
        self.options, self.extra = {"shift": 0.5}, None
        self.register_buffer("row", noise(8, seed=3)[::2])

    def forward(self, x):
        y = self.linear(x) * self.gains[0] + self.gains[1] * self.pair[0] + self.pair[1] + self.row
        y = y + self.options.get("shift", 0) + len(self.gains) + getattr(self, "late", 0)
        return y.tanh() if self.extra is None else y.sin()


class Other(Layer):
    def forward(self, x):
        return x * 3


def replace_often(owner, name, values):
    for value in values:  # In a loop, the interpreter takes a shortcut.
        object.__setattr__(owner, name, value)


CHANGES = {
    "attribute": lambda m: setattr(m, "extra", 1),
    "attribute, often": lambda m: replace_often(m, "extra", range(300)),
    "new attribute": lambda m: setattr(m, "late", 2),
    "all attributes": lambda m: setattr(m, "__dict__", vars(m) | {"extra": 1}),
    "item": lambda m: m.options.update(shift=2),
    "lost item": lambda m: m.options.clear(),
    "number in a list": lambda m: m.gains.__setitem__(0, 2.5),
    "tensor in a list": lambda m: m.gains.__setitem__(1, noise(4, seed=9)),
    "longer list": lambda m: m.gains.extend([0] * 50),
    "tuple": lambda m: setattr(m, "pair", (3, m.pair[1])),
    "class": lambda m: setattr(m, "__class__", Other),
    "hook": lambda m: m.linear.register_forward_hook(lambda *args: args[2] * 2),
    "child": lambda m: setattr(m, "linear", nn.Linear(4, 4)),
    "no bias": lambda m: setattr(m.linear, "bias", None),
    "data": lambda m: setattr(m.linear.weight, "data", noise(4, 4, seed=5)),
    "strides": lambda m: m.linear.weight.data.t_().shape and m.pair[1].unsqueeze_(0).mul_(2),
    "dtype": lambda m: m.linear.double(),
    "view": lambda m: m.row.mul_(2),
    "frozen": lambda m: m.linear.requires_grad_(False),
    "trained": lambda m: m.gains[1].requires_grad_(),
    "tensor's hook": lambda m: m.linear.weight.register_hook(lambda grad: grad * 5),
    "tensor's method": lambda m: setattr(m.linear.weight, "t", lambda: torch.eye(4)),
    "alias": lambda m: m.gains.__setitem__(1, m.pair[1]),
}


@pytest.fixture
def recalled(monkeypatch):
    """Whether each comparison found its words as they were."""
    found, compare = [], words._comparer()

    def spy(table):
        found.append((results := compare(table)) is not False)
        return results

    monkeypatch.setattr(words, "_comparer", lambda: spy)
    return found


def observe(function, model):
    model.zero_grad()
    result = function(noise(2, 4))
    if result.requires_grad:
        result.sum().backward()
    return result.detach(), [x.grad for x in (*model.parameters(), model[1].gains[1])]


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer(), Layer())


@pytest.fixture(params=[True, False])
def grad_mode(request):
    with torch.set_grad_enabled(request.param):
        yield


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, recalled, grad_mode):
    model, twin = new_model(), new_model()
    compiled = torch.compile(model)
    for _ in range(5):
        observe(compiled, model)
    assert recalled[-1]
    for each in (model, twin):
        torch.manual_seed(1)
        CHANGES[change](each[1])
    for _ in range(5):
        assert_same(outcome(observe, compiled, model), outcome(observe, twin, twin))


def test_models_take_turns_and_none_is_kept_alive(recalled):
    compiled = torch.no_grad()(torch.compile(lambda model, x: model(x)))
    for round in range(3):
        models = [nn.Sequential(Layer(), Layer(), Layer()) for _ in range(3)]
        for model in models * 20 * (round + 1):
            assert_same(compiled(model, noise(2, 4)), torch.no_grad()(model)(noise(2, 4)))
        assert all(recalled[-3:])
        references = [weakref.ref(each[0].linear.weight) for each in models]
        del models, model
        gc.collect()
        assert not any(each() is not None for each in references)


def test_snapshots_that_never_last_are_seldom_made(monkeypatch):
    made, model = [], new_model()
    monkeypatch.setattr(memo.Memo, "_remember", lambda *args: made.append(None))
    compiled = torch.compile(model)
    for _ in range(300):
        compiled(noise(2, 4))
    assert torch.stats(compiled).direct_calls == 298 and 0 < len(made) < 12
