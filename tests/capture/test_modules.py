"""The ways of calling `compile`, and what it makes of ordinary code."""

import abc
import copy
import math
import pickle
import sys

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.bench.workloads import KERNELS
from tests.compiled import as_in_eager, assert_compiles, assert_same, noise, repeated, whole


@torch.compile
def scaled(x, by=2):
    """Multiplies."""
    return x * by


def test_a_function_keeps_its_name_and_signature():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Multiplies.")
    assert scaled(by=3, x=torch.tensor(2)).item() == 6
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    with pytest.raises(TypeError, match="scaled"):
        scaled()


def test_options():
    x = whole(3)
    assert_same(torch.compile(fullgraph=True, mode="max-autotune")(torch.neg)(x), -x)
    assert torch.compile(torch.neg, disable=True) is torch.neg
    for error, call in (
        (TypeError, lambda: torch.compile(3)),
        (RuntimeError, lambda: torch.compile(torch.neg, mode="fastest")),
        (NotImplementedError, lambda: torch.compile(torch.neg, backend="other")),
    ):
        with pytest.raises(error):
            call()


@as_in_eager
def test_methods_keep_their_own_state(compile):
    class Total:
        scale = 2

        def __init__(self):
            self.sum = torch.zeros(3)

        @compile
        def add(self, x):
            self.sum = self.sum + self.weighted(self.shifted(x))
            return self.sum

        @classmethod
        @compile
        def weighted(cls, x):
            return x * cls.scale

        @compile
        @staticmethod
        def shifted(x):
            return x + 1

    one, other = Total(), Total()
    return repeated(one.add, whole(3)), Total.add(other, whole(3)), other.shifted(whole(2))


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(True), nn.Dropout(0.25))


def test_a_compiled_module_is_the_module():
    model = network()
    compiled = torch.compile(model)
    assert isinstance(compiled, nn.Sequential) and compiled[0] is model[0]
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))
    compiled.eval().note = "shared"
    assert (model.training, model.note) == (False, "shared")
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert twin[0].weight is not model[0].weight
        assert_same(twin(noise(5, 4)), model(noise(5, 4)))


@as_in_eager
def test_a_module_follows_its_mode_weights_and_hooks(compile):
    model, x, seen = network(), noise(8, 4), []
    compiled = compile(model)
    for change in (
        model.train,
        model.eval,
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0], "bias", nn.Parameter(whole(6))),
        lambda: model[2].register_forward_hook(lambda module, args, output: -output),
        lambda: model.append(nn.Tanh()),
        lambda: model.requires_grad_(False).train(),
    ):
        change()
        seen += [repeated(compiled, x), [each.clone() for each in model.buffers()]]
    return seen


ONE_KERNEL = ("gelu", "black_scholes", "layer_norm", "softmax", "transposed_add")


@pytest.mark.parametrize("workload", KERNELS, ids=lambda workload: workload.name)
def test_the_workloads_are_fused_whole(workload):
    sizes = list(workload.dimensions)[:2]
    for size in sizes:
        function, args = workload.bind(torch, workload.arrays(size))
        report = torch.explain(function)(*args)
        assert not report.breaks and not report.fallbacks
        assert len(report.kernels) == 1 or workload.name not in ONE_KERNEL
    function, args = workload.bind(torch, workload.arrays(sizes[0]))
    torch.testing.assert_close(
        torch.compile(function)(*args), function(*args), rtol=1e-4, atol=1e-4
    )


def gelu_with_tanh(x, y, w):
    h = x + w
    return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) + y


def gelu_with_erf_in_place(x, y, w):
    h = x + w
    return h.mul_(0.5 * (1 + (h / math.sqrt(2)).erf())).add_(y)


def norm_with_means(x, y, w):
    h = x + y
    centred = h - h.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * w + w


def norm_with_var(x, y, w):
    h = x + y
    variance = h.var(-1, unbiased=False, keepdim=True)
    return (h - h.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt() * w


def norm_with_flat_rows(x, y, w):
    rows = (x + y).view(-1, len(w))
    std, mean = torch.std_mean(rows, 1)
    return ((rows - mean[:, None]) / std.unsqueeze(1) * w).view_as(x)


def softmax_with_max(x, y, w):
    scores = torch.where(y > -0.5, x / 8, -math.inf)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True)


def softmax_with_logsumexp(x, y, w):
    return (x + y - (x + y).logsumexp(-1, keepdim=True)).exp()


def softmax_with_a_triangle(x, y, w):
    visible = torch.ones(x.shape[1:], dtype=torch.bool).tril()
    return (x * 0.125).masked_fill(~visible, -math.inf).softmax(-1)


def add_of_many_views(x, y, w):
    turned = y.view(len(x), len(w), -1).permute(0, 2, 1).contiguous()
    return (x + 2 * turned).clamp(min=0).transpose(0, 1).reshape(-1, len(w))[1:]


@pytest.mark.parametrize(
    "function",
    [
        gelu_with_tanh,
        gelu_with_erf_in_place,
        norm_with_means,
        norm_with_var,
        norm_with_flat_rows,
        softmax_with_max,
        softmax_with_logsumexp,
        softmax_with_a_triangle,
        add_of_many_views,
    ],
)
def test_code_written_by_hand_is_one_kernel(function):
    args = noise(6, 50, 131), noise(6, 50, 131, seed=1), noise(131)
    report = torch.explain(function)(*args)
    assert (len(report.kernels), report.breaks, report.fallbacks) == (1, [], [])
    assert_compiles(function, *args)


def test_no_view_is_a_kernel():
    def views(x):
        return x.t()[1:, None].expand(-1, 3, -1), x.view(2, -1).diagonal(), x.unfold(1, 2, 2)

    assert not torch.explain(views)(noise(4, 6)).kernels
    assert len(torch.explain(lambda x: views(x.exp()))(noise(4, 6)).kernels) == 1
    assert not torch.explain(lambda x: x.t()[1:] @ x[:, ::2])(noise(4, 6)).breaks


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 has a fixed limit on C calls")
def test_recursion_is_as_deep_as_in_eager_mode():
    def deepest(compile):
        @compile
        def dive(depth):
            try:
                return dive(depth + 1)
            except RecursionError:
                return depth

        return dive(0)

    limit = sys.getrecursionlimit()
    assert deepest(torch.compile) > deepest(lambda function: function) - 30
    assert sys.getrecursionlimit() == limit


def test_a_compiled_callable_shows_the_attributes_of_its_object():
    class Scale:
        settings = "its own"

        def __call__(self, x):
            return x * self.factor

    scale = Scale()
    compiled = torch.compile(scale)
    compiled.factor = 5
    assert (scale.factor, compiled.settings, "factor" in dir(compiled)) == (5, "its own", True)
    assert copy.deepcopy(compiled)(torch.tensor(2)).item() == 10
    del compiled.factor
    assert not hasattr(scale, "factor")
    method = torch.compile(scale.__call__)
    method.note = "kept here, since a method takes none"
    assert method.note


def test_compiling_a_module_tells_no_registry():
    registry = []

    class Registering(abc.ABCMeta):
        def __new__(cls, name, bases, namespace, *, key):
            registry.append(key)
            return super().__new__(cls, name, bases, namespace)

    class Net(nn.Module, metaclass=Registering, key="net"):
        def forward(self, x):
            return x + 1

    compiled = torch.compile(Net())
    assert isinstance(compiled, Net) and compiled(torch.tensor(1)) == 2 and registry == ["net"]


def test_a_hook_gets_the_object_that_it_was_registered_on():
    model, seen = nn.ReLU(), []
    compiled = torch.compile(model)
    for owner in (model, compiled):
        owner.register_forward_hook(lambda module, *_, owner=owner: seen.append(module is owner))
    compiled(whole(3)), model(whole(3))
    assert seen == [True] * 4 and {model: "found"}[compiled] == "found"


def test_forward_of_a_compiled_module_can_be_wrapped_and_put_back():
    compiled, x = torch.compile(nn.ReLU()), whole(3)
    repeated(lambda: compiled.forward(x))
    assert torch.stats(compiled).direct_calls == 2
    inner = compiled.forward
    compiled.forward = lambda x: -inner(x)
    assert_same(repeated(compiled, x)[-1], -x.relu())
    del compiled.forward
    assert_same(compiled(x), x.relu())


def test_the_defaults_of_a_compiled_function_can_be_replaced():
    compiled = torch.compile(lambda x, by=2: x * by)
    repeated(compiled, torch.tensor(1))
    compiled.__defaults__ = (5,)
    assert compiled(torch.tensor(1)).item() == 5


def test_an_encoder_that_a_method_runs_by_itself_is_compiled():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(2, 2)

        def get_encoder(self):
            return self.encoder

    model, x = Translator(), torch.ones(2)
    compiled = torch.compile(model)
    for _ in range(2):
        for _ in range(4):
            torch.testing.assert_close(compiled.get_encoder()(x), model.encoder(x))
        assert compiled.get_encoder() == model.encoder and compiled.encoder is model.encoder
        model.encoder = nn.Linear(2, 3)
    assert (torch.stats(compiled).calls, torch.stats(compiled).direct_calls) == (8, 4)
    assert type(compiled).forward is Translator.forward


def test_generate_on_a_wrapper_compiles_the_model_inside():
    class Writer(nn.Linear):
        def generate(self, x, steps):
            for _ in range(steps):
                x = self(x)
            return x

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Writer(2, 2)

        def get_base_model(self):
            return self.inner

        def generate(self, *args):
            return self.inner.generate(*args)

    compiled, x = torch.compile(model := Adapted().requires_grad_(False)), torch.ones(2)
    for _ in range(2):
        torch.testing.assert_close(compiled.generate(x, 4), model.generate(x, 4))
    assert (torch.stats(compiled).calls, torch.stats(compiled).direct_calls) == (8, 6)
    with pytest.raises(RuntimeError):
        compiled.generate(torch.ones(3), 1)
    assert "forward" not in vars(model.inner)
