"""`compiler` and `jit`."""

import typing

import pytest

import stridewise as torch
from stridewise._stand_in.substitutes import SUBSTITUTES
from tests.compiled import assert_same, assert_steps_agree, leaf, noise, repeated

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def answers(library):
    compiler = library.compiler
    return compiler.is_compiling(), compiler.is_dynamo_compiling(), compiler.is_exporting()


def test_the_queries_answer_as_pytorch_does():
    pytorch = pytest.importorskip("torch")

    def observe(library, **options):
        disabled = library.compiler.disable(lambda: answers(library))

        def function(x):
            return x + 1, answers(library), disabled(), x + 2, answers(library)

        x = library.ones(1)
        calls = [*repeated(library.compile(function, **options), x), function(x)]
        return [[each for each in call if isinstance(each, tuple)] for call in calls]

    assert observe(torch) == observe(pytorch, backend="eager")


def test_asking_keeps_calls_direct():
    compiled = torch.compile(lambda x: x + 1 if torch.compiler.is_compiling() else x)
    assert [each.item() for each in repeated(compiled, torch.ones(1))] == [2] * 4
    assert torch.stats(compiled).direct_calls


def test_exporting_is_told_from_compiling():
    class Net(torch.nn.Module):
        def forward(self, x):
            return x + torch.tensor(answers(torch))

    program = torch.export.export(Net(), (torch.zeros(3),))
    assert program.module()(torch.zeros(3)).tolist() == [1, 0, 1]


def test_a_disabled_function_runs_at_every_call_and_has_gradients():
    def prepare():
        x, seen = leaf(3), []

        @torch.compiler.disable
        def middle(y):
            seen.append(torch.compiler.is_compiling())
            return y.sin() * len(seen)

        def run(step):
            return torch.autograd.grad(step(x), x), list(seen)

        return lambda x: middle(x * 2).exp().sum(), run

    assert_steps_agree(prepare)


def test_disabling_is_a_graph_break_with_its_reason():
    inner = torch.compiler.disable(reason="it logs")(lambda x: x + 1)
    report = torch.explain(lambda x: inner(x * 2) * 3)(noise(3))
    assert len(report.graphs) == 2 and "it logs" in str(report)
    with pytest.raises(RuntimeError, match="compiling is disabled"):
        torch.compile(lambda x: inner(x * 2), fullgraph=True)(noise(3))


def test_capture_resumes_after_a_disabled_function_raises():
    @torch.compiler.disable
    def fail():
        raise KeyError

    def function(x):
        with pytest.raises(KeyError):
            fail()
        return x + torch.compiler.is_compiling()

    assert torch.compile(function)(torch.zeros(1)).item() == 1
    assert not torch.compiler.is_compiling()


def test_modules_classes_and_methods_can_be_disabled():
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.compiler.is_compiling()

    @torch.compiler.disable
    class Whole(Net):
        pass

    class Method(Net):
        forward = torch.compiler.disable(Net.forward)

    x, wrapped = noise(2), torch.compiler.disable(Net(2, 2))
    for net in (wrapped, Whole(2, 2), Method(2, 2)):
        assert_same(torch.compile(net)(x), net(x))
    assert list(wrapped.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    assert wrapped.in_features == 2
    with pytest.raises(TypeError, match="expects a function or a module, not int"):
        torch.compiler.disable(3)


def test_a_program_can_ask_for_a_graph_break():
    def function(x):
        y = x * 2
        SUBSTITUTES["torch._dynamo"]["graph_break"]()
        return y + 1

    assert function(torch.ones(1)).item() == 3
    assert len(torch.explain(function)(noise(3)).graphs) == 2


def test_hints_freeze_nothing():
    scale = [1]
    current = torch.compiler.assume_constant_result(lambda: scale[0])
    function = torch.compiler.allow_in_graph(lambda x: x * current())
    compiled = torch.compile(function, backend=None, options={"max_autotune": True})
    repeated(compiled, torch.ones(1))
    scale[0] = 2
    torch.compiler.reset()
    assert compiled(torch.ones(1)).item() == 2


def test_scripting_and_tracing_compile():
    class Net(torch.nn.Module):
        scale: torch.jit.Final[int] = 2

        @torch.jit.ignore
        def shifted(self, x):
            return x + 1

        @torch.jit.ignore(drop=False)
        def scaled(self, x):
            return x * torch.jit.annotate(int, self.scale)

        @torch.jit.unused
        @property
        def limit(self):
            return 0

        @torch.jit.export
        def forward(self, x):
            assert not torch.jit.is_scripting() and not torch.jit.is_tracing()
            return self.shifted(x) if x.sum() > self.limit else self.scaled(x)

    net, x = Net(), torch.ones(2)
    traced = torch.jit.trace(net, example_kwarg_inputs={"x": x}, check_tolerance=1e-3)
    for compiled in (torch.jit.script(net), traced):
        assert (compiled(x).tolist(), compiled(-x).tolist()) == ([2, 2], [-2, -2])
        assert torch.stats(compiled).graphs_compiled


@pytest.mark.filterwarnings("ignore:The inner type of a container")
def test_isinstance_looks_inside_containers():
    pytorch = pytest.importorskip("torch")
    values = [1, None, [1, 2], [1, "a"], (1, "a"), (1,), {"a": 1}, {"a": [1]}, [[1]], [None, 1]]
    kinds = [
        int, list[int], tuple[int, str], dict[str, int], dict[str, list[int]], list[list[int]],
        typing.Optional[int], list[int | None], (int, list[int]),  # noqa: UP045
    ]  # fmt: skip
    for kind in kinds:
        expected = [pytorch.jit.isinstance(value, kind) for value in values]
        assert [torch.jit.isinstance(value, kind) for value in values] == expected, kind
