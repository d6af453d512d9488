"""What `export` captures, what it refuses, and that it leaves the model as it was."""

import collections
import copy
import inspect

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.export import Dim, ExportError, export
from stridewise.nn import functional as F
from stridewise.testing import assert_close
from tests.export.models import MODELS, Cache, Transformer, mlp, reloaded, tokens


@pytest.mark.parametrize("name", MODELS)
def test_a_reloaded_model_matches_at_other_sizes(name):
    make, make_input, example, dynamic, shapes = MODELS[name]
    model = make()
    program = export(model, (make_input(*example),), dynamic_shapes=[dynamic])
    module = reloaded(program).module()
    assert set(module.state_dict()) == set(program.state_dict) == set(model.state_dict())
    for shape in shapes:
        x = make_input(*shape)
        assert_close(module(x), model(x))


Pair = collections.namedtuple("Pair", "low high")


def test_arguments_and_results_keep_their_form():
    def function(pair, options, *rest, scale):
        x = pair[0] + pair[1].t() * options["by"] + rest[0]
        return {"ends": Pair(x.amin(), x.amax()), "all": [x.t() * scale, pair[0], x[:0]], 1: None}

    def arguments():
        return (torch.randn(2, 3), torch.randn(3, 2)), {"by": 2, "unused": "text"}, torch.randn(3)

    module = reloaded(export(function, arguments(), {"scale": torch.tensor(2.0)})).module()
    pair, options, extra = arguments()
    pair = pair[1].t(), pair[0].t()  # Neither is contiguous.
    result = module(pair, options, extra, scale=torch.tensor(3.0))
    expected = function(pair, options, extra, scale=torch.tensor(3.0))
    assert result.pop(1) is expected.pop(1) is None
    assert_close(result, expected)
    assert result["ends"].high == expected["ends"].high


def test_wrong_arguments_are_named():
    n = Dim("n", max=9)
    shapes = {"x": {0: n}, "y": (2 * n + 1,)}
    example = (torch.ones(2, 3), torch.ones(5), 1)
    module = export(lambda x, y, k: x.sum() + y * k, example, dynamic_shapes=shapes).module()
    assert module(torch.ones(1, 3), k=1, y=torch.ones(3)).tolist() == [4, 4, 4]
    for args, error, message in [
        ((torch.ones(2, 3), torch.ones(5)), TypeError, r"takes \(x, y, k\)"),
        ((torch.ones(2, 3), [1], 1), TypeError, "y must be a Tensor"),
        ((torch.ones(2, 3), torch.ones(5), 1.0), RuntimeError, "k was 1 when exported"),
        ((torch.ones(2, 4), torch.ones(5), 1), RuntimeError, r"x must have shape \[n, 3\]"),
        ((torch.ones(()), torch.ones(5), 1), RuntimeError, "x must have shape"),
        ((torch.ones(2, 3), torch.ones(6), 1), RuntimeError, r"\[2\*n \+ 1\] with n=2"),
        ((torch.ones(10, 3), torch.ones(21), 1), RuntimeError, "may only be from 1 to 9"),
        ((torch.ones(2, 3).double(), torch.ones(5), 1), RuntimeError, "x must be float32"),
    ]:
        with pytest.raises(error, match=message):
            module(*args)


def test_each_module_has_its_own_state_and_the_model_keeps_its_own():
    model = Cache()
    program = reloaded(export(model, (torch.ones(1, 3), torch.tensor([0]))))
    assert model.calls == 0 and not model.rows.any()
    module = program.module()
    for position in (1, -1, 1):
        arguments = torch.randn(1, 3), torch.tensor([position])
        assert_close(module(*arguments), model(*arguments))
    with pytest.raises(IndexError, match=r"index 5 is out of bounds .* size 5 \(at models.py"):
        module(torch.ones(1, 3), torch.tensor([5]))
    assert_close(dict(module.state_dict()), dict(model.state_dict()))
    assert program.module().calls == 0
    twin = copy.deepcopy(module)
    twin(*arguments)
    assert (twin.calls, module.calls) == (4, 3)


def test_batch_norm_in_training_updates_its_statistics():
    model = nn.BatchNorm1d(3)
    module = export(model, (torch.randn(4, 3),)).module()
    x = torch.randn(4, 3)
    assert_close(module(x), model(x))
    assert_close(dict(module.state_dict()), dict(model.state_dict()))


def test_a_write_to_an_argument_reaches_the_caller():
    def function(x, y):
        x[1:] += y[1:]
        literal = torch.tensor([1.0, 2.0, 3.0])
        literal += y
        return literal + torch.tensor([1.0, 2.0, 3.0])

    module = export(function, (torch.ones(3), torch.ones(3))).module()
    for whole in (torch.zeros(3, 1), torch.zeros(3, 2)):
        assert module(whole[:, 0], torch.ones(3)).tolist() == [3, 5, 7]
        assert whole[:, 0].tolist() == [0, 1, 1]
    with pytest.raises(RuntimeError, match="overlaps"):
        module(whole[:, 0], whole[:, 0])


def test_weights_are_copied_and_can_be_replaced():
    model, other, x = Transformer(), Transformer(), tokens(2, 3)
    expected, module = model(x), export(model, (x,)).module()
    model.words.weight.data.zero_()
    assert_close(module(x), expected)
    assert module.head.weight is module.words.weight
    module.load_state_dict(other.state_dict())
    assert_close(module(x), other(x))
    with pytest.raises(RuntimeError, match="must be float32"):
        module.double()(x)


def test_tensors_of_any_layout_and_origin_are_weights():
    table = torch.randn(6, 4)
    model = nn.Linear(3, 4, dtype=torch.bfloat16)
    model.weight = nn.Parameter(torch.randn(3, 4).bfloat16().t())
    model.register_buffer("strided", torch.randn(8)[::2])
    model.register_forward_hook(lambda m, _, y: y.float() * m.strided + table[2:4])
    x = torch.randn(2, 3).bfloat16()
    module = reloaded(export(model, (x,))).module()
    assert_close(module(x), model(x))
    assert list(module.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize(
    ("function", "good", "bad", "error", "message"),
    [
        (lambda i: F.embedding(i, torch.eye(3)), [2, 0], [0, -1], IndexError, "index -1 is out"),
        (lambda i: torch.eye(3)[:, i * 2], [1, -1], [2, 0], IndexError, "index 4 is out"),
        (lambda i: 7 // i, [2, -2], [1, 0], RuntimeError, "by zero"),
        (lambda i: F.cross_entropy(torch.eye(2), i), [-100, 1], [0, 2], IndexError, "2"),
    ],
)
def test_values_are_checked_when_the_program_runs(function, good, bad, error, message):
    module = reloaded(export(function, (torch.tensor(good),))).module()
    assert_close(module(torch.tensor(good)), function(torch.tensor(good)))
    for each in (function, module):
        with pytest.raises(error, match=message):
            each(torch.tensor(bad))


def swallows_the_error(x):
    try: return x * x.sum().item()  # noqa: E701  # fmt: skip
    except RuntimeError: return x  # noqa: E701  # fmt: skip


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "graph break at {}: bool"),
        (lambda x: x * x.tolist()[0], "graph break at {}"),
        (lambda x: torch.from_numpy(x.numpy()), "graph break at {}"),
        (swallows_the_error, "graph break at {}: item"),
        (lambda x: x[x > 0], "graph break at {}: .*nonzero"),
        (lambda x: x.unique(), "graph break at {}: .*unique depends on values"),
        (lambda x: x.frexp(), "eager fallback at {}: frexp .*no generated code"),
        (lambda x: (x * 1j).asin(), "eager fallback at {}: asin .*no generated code"),
        (lambda x: F.dropout(x), "{} draws random numbers"),
    ],
)
def test_what_cannot_be_captured_names_its_line(function, message):
    line = inspect.getsourcelines(function)[1] + (function is swallows_the_error)
    with pytest.raises(ExportError, match=message.format(f"test_export_capture.py:{line}")):
        export(function, (torch.ones(3),))


def test_effects_that_would_be_lost_are_refused():
    log, total = [], torch.zeros(3)
    with pytest.raises(ExportError, match="is kept outside the model"):
        export(lambda x: log.append(x * 2), (torch.ones(3),))
    with pytest.raises(RuntimeError, match="made while a model was exported"):
        log[0].tolist()
    with pytest.raises(ExportError, match="neither an argument nor"):
        export(lambda x: total.add_(x), (torch.ones(3),))
    assert total.tolist() == [0, 0, 0]
    with pytest.raises(ExportError, match="changes a container"):
        export(lambda xs: xs.append(xs[0]), ([torch.ones(3)],))
    with pytest.raises(ExportError, match="the result is on meta"):
        export(lambda x: x.to("meta"), (torch.ones(3),))
    with pytest.raises(ExportError, match="the result is a slice"):
        export(lambda x: slice(x), (torch.ones(3),))


class Remembering(nn.Module):
    table = last = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        self.last = x * self.table
        return self.last


def test_attributes_that_a_call_sets_are_put_back():
    model = Remembering()
    with pytest.warns(UserWarning, match="keeps a tensor in last"):
        module = export(model, (torch.ones(3),)).module()
    assert model.table is model.last is None
    assert_close(module(torch.ones(3)), model(torch.ones(3)))


def test_export_and_compile_combine():
    model, x = mlp(), torch.randn(2, 6)
    module = export(torch.compile(model), (x,)).module()
    outer = torch.compile(lambda x: module(x * 2) + 1)
    for _ in range(4):
        x = torch.randn(2, 6)
        assert_close(outer(x), model(x * 2) + 1)


def test_a_gradient_is_refused_and_not_lost():
    module, x = export(lambda x: (x * 2, x > 0), (torch.ones(2),)).module(), torch.ones(2)
    assert not module(x)[0].requires_grad
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        (module(x.requires_grad_())[0] + x).sum().backward()
