"""Hooks that apply to every module."""

import contextlib

import pytest

import stridewise
from stridewise import nn
from stridewise.nn.modules import module as hooks
from stridewise.testing import assert_close
from tests.compiled import noise, repeated
from tests.nn.oracle import assert_as_in_pytorch, values


def test_order_and_results_of_hooks_around_a_call():
    def scenario(lib):
        seen, layer, every = [], lib.nn.Tanh(), lib.nn.modules.module

        def noting(label, answer=lambda *args: None):
            return lambda module, *args: (
                seen.append((label, module is layer, args)) or answer(*args)
            )

        def doubled(tensors, *others):
            return (2 * tensors[0],)

        kinds = ["forward_pre", "forward", "full_backward_pre", "full_backward"]
        answers = [doubled, lambda args, output: output + 1, doubled, doubled]
        x = values(lib, 3).requires_grad_()
        with contextlib.ExitStack() as handles:
            for kind, answer in zip(kinds, answers):
                getattr(layer, f"register_{kind}_hook")(noting(f"own {kind}"))
                register = getattr(every, f"register_module_{kind}_hook")
                handles.enter_context(register(noting(kind, answer)))
            layer(x).sum().backward()
        layer(x).sum().backward()
        return seen, x.grad

    assert_as_in_pytorch(scenario)


def test_a_hook_that_is_always_called_and_takes_keywords():
    seen = []
    with (
        hooks.register_module_forward_hook(
            lambda module, args, kwargs, output: seen.append((list(kwargs), output)),
            with_kwargs=True,
            always_call=True,
        ),
        pytest.raises(RuntimeError),
    ):
        nn.Linear(2, 2)(input=noise(3))
    assert seen == [(["input"], None)]


@pytest.mark.parametrize("kind", ["parameter", "buffer", "module"])
def test_registration_hooks(kind):
    def scenario(lib):
        seen = []
        other = {
            "parameter": lib.nn.Parameter(lib.full((2,), 7.0)),
            "buffer": lib.full((2,), 7.0),
            "module": lib.nn.Identity(),
        }[kind]

        def hook(module, name, member):
            seen.append((type(module).__name__, name))
            return other if name in ("bias", "running_var", "extra") else None

        with getattr(lib.nn.modules.module, f"register_module_{kind}_registration_hook")(hook):
            model = lib.nn.Sequential(lib.nn.BatchNorm1d(2))
            model.extra = lib.nn.ReLU()
            model[0].bias = lib.nn.Parameter(lib.ones(2))
            model[0].running_var = lib.ones(2)
        return seen, repr(model), model.state_dict()

    assert_as_in_pytorch(scenario)


@pytest.mark.parametrize("compiles_the_module", [False, True])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_direct_calls_notice_a_hook_coming_and_going(kind, compiles_the_module):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    compiled = stridewise.compile(model if compiles_the_module else lambda x: model(x))

    def run(function):
        x = noise(3).requires_grad_()
        output = function(x)
        return output, stridewise.autograd.grad(output.sum(), x)

    def hook(module, tensors, output=None):
        return 2 * output if kind == "forward" else (2 * tensors[0],)

    plain = repeated(run, compiled)[-1]
    assert stridewise.stats(compiled).direct_calls
    with getattr(hooks, f"register_module_{kind}_hook")(hook):
        expected = run(model)
        assert not stridewise.allclose(expected[1][0], plain[1][0])
        assert_close(repeated(run, compiled), [expected] * 4)
    before = stridewise.stats(compiled).direct_calls
    assert_close(repeated(run, compiled), [plain] * 4)
    assert stridewise.stats(compiled).direct_calls > before
