import collections
import contextlib
from collections.abc import Sequence

import numpy as np
import pytest

import stridewise as sw
from stridewise import Tensor
from stridewise.eager.core.state import CAPTURE, local
from tests.eager.scenarios import as_in_pytorch, outcome


@as_in_pytorch
def test_routing_by_device_and_schema(lib):
    library, seen = lib.library.Library("routed", "DEF"), []
    library.define("scale(Tensor x, float by=2, *, int[] dims=[0, 1], str tag='a,b') -> Tensor")
    library.define("scale.pair(Tensor x, Tensor y) -> (Tensor, Tensor)")

    @lib.library.impl(library, "scale", "CPU")
    def on_cpu(x, by=2.0, *, dims=(0, 1), tag="a,b"):
        seen.append((repr(by), list(dims), tag))
        return x * by

    library.impl("scale.pair", lambda x, y: (x * y, y + 1), "CompositeExplicitAutograd")
    scale, x = lib.ops.routed.scale, lib.ones(2)
    missing = outcome(scale, x.to("meta"))
    library.impl("scale", lambda x, *args, **kwargs: x.new_empty(7), "Meta")
    results = [scale(x), scale.default(x, by=3, dims=(1,)), scale(x.to("meta")), scale.pair(x, x)]
    errors = [
        outcome(scale.default, 1),
        outcome(scale.default, x, 1, 2),
        outcome(library.define, "oops"),
    ]
    return (
        results,
        seen,
        missing,
        errors,
        scale is lib.ops.routed.scale,
        hasattr(lib.ops.routed, "other"),
    )


@as_in_pytorch
def test_definitions_end_with_their_library(lib):
    results = []
    for factor in (2, 3):
        library = lib.library.Library("brief", "DEF")
        library.define("times(Tensor x) -> Tensor")
        library.impl("times", lambda x, factor=factor: x * factor)
        x = lib.ones(1, requires_grad=True)
        lib.ops.brief.times(x).backward()
        results += [x.grad, outcome(library.define, "times(Tensor x) -> Tensor")]
        library._destroy()
    return results


@as_in_pytorch
def test_custom_op_with_a_backward(lib):
    @lib.library.custom_op("taped::blend", mutates_args=())
    def blend(scale: float, xs: Sequence[lib.Tensor], *, shift: int = 1) -> lib.Tensor:
        return lib.from_numpy(scale * xs[0].numpy() * xs[1].numpy() + shift)

    a, b, needs = lib.tensor([2.0], requires_grad=True), lib.tensor([5.0]), []
    without_formula = outcome(blend(3, [a, b]).backward)

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.scale = inputs[0]
        ctx.save_for_backward(*inputs[1])

    def backward(ctx, grad):
        needs.append(ctx.needs_input_grad)
        return None, [grad * ctx.scale * other for other in reversed(ctx.saved_tensors)]

    blend.register_autograd(backward, setup_context=setup)
    y = lib.ops.taped.blend(3, [a, a], shift=2) + blend(1, [b, a])
    (first,) = lib.autograd.grad(y, a, create_graph=True)
    return without_formula, y, first, lib.autograd.grad(first, a), needs


@as_in_pytorch
def test_mutation_and_misuse(lib):
    @lib.library.custom_op("writing::bump", mutates_args=["x"])
    def bump(x: lib.Tensor, by: lib.Tensor | None = None) -> None:
        x.numpy()[...] += 1

    @lib.library.custom_op("writing::same", mutates_args=())
    def same(x: lib.Tensor) -> lib.Tensor:
        return x[:]

    x = lib.zeros(3)
    define = lib.library.custom_op("writing::bad", mutates_args=())
    return (
        (bump(x[1:]), bump(x, lib.ones(1, requires_grad=True)), x, x._version, bump(x.to("meta"))),
        (outcome(same, x), outcome(define, lambda x: x), outcome(bump.register_autograd, print)),
    )


class Recorder:
    """Runs each operation as a graph would, from its rule and its arrays, and notes what it saw."""

    def __init__(self):
        self.names, self.breaks = [], []

    def record(self, primitive, operands, attrs):
        self.names.append(primitive.name)
        return primitive.execute(operands, attrs)

    def note_obstacle(self, reason):
        pass

    def look_at(self, tensor, reason):
        return tensor._read(reason)

    def flush(self, reason):
        self.breaks.append(reason)


@contextlib.contextmanager
def recording():
    state = local.state
    state.recorder, state.included = Recorder(), CAPTURE
    try:
        yield state.recorder
    finally:
        state.recorder, state.included = None, 0


def test_an_operator_with_a_fake_is_one_functional_node():
    @sw.library.custom_op("graph::step", mutates_args=["total"])
    def step(total: Tensor, x: Tensor, rate: float) -> list[Tensor]:
        total += x * rate
        return [total.sum(), x.t() * 2]

    step.register_fake(lambda total, x, rate: [total.new_empty(()), sw.empty(x.t().shape)])
    total, x = sw.zeros(2, 3), sw.ones(3, 2).t()
    with recording() as recorder:
        results = step(total, x, 0.5)
    assert (recorder.names, recorder.breaks) == (["graph::step", "write"], [])
    assert [each.tolist() for each in results] == [3.0, [[2.0] * 2] * 3]
    assert total.tolist() == [[0.5] * 3] * 2 and total._version == 1
    with recording() as recorder:
        step(total, total, 1)
    assert not recorder.names and len(recorder.breaks) == 1 and total.sum() == 6


def test_an_operator_whose_shape_is_unknown_breaks_the_graph():
    @sw.library.custom_op("graph::positive", mutates_args=())
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    x = sw.tensor([1.0, -1.0])
    with recording() as recorder:
        assert positive(x).tolist() == [1]
        positive.register_fake(lambda x: x.new_empty(sw.library.get_ctx().new_dynamic_size()))
        assert positive(x).tolist() == [1]
        positive.register_fake(sw.empty_like)
        with pytest.raises(RuntimeError, match="was promised"):
            positive(x)
    assert len(recorder.breaks) == 2 and "graph::positive" in recorder.breaks[0]


class CountingNumpy:
    def __init__(self):
        self.used = collections.Counter()

    def __getattr__(self, name):
        self.used[name] += 1
        return getattr(np, name)


def test_a_backend_of_ones_own():
    arrays = CountingNumpy()
    sw.library.register_backend("counting", array_module=arrays)
    x = sw.tensor([[1.0, 2.0]], device="counting", requires_grad=True)
    (x.exp() @ sw.ones(2, 1, device="counting")).sum().backward()
    assert arrays.used["exp"] == 1 and str(x.grad.device) == "counting:0"
    sw.testing.assert_close(x.grad.cpu(), x.cpu().exp())
    with pytest.raises(RuntimeError, match="same device"):
        x + sw.ones(2)

    builtins, y = sw.library.Library("aten", "IMPL"), x.detach()
    builtins.impl("add.Tensor", lambda a, b: a - b, "counting")
    assert (y + 1).tolist() == y.clone().add_(1).tolist() == [[0, 1]]
    assert (y.cpu() + 1).tolist() == [[2, 3]]
    for name, key in (("add", "CPU"), ("reshape", "counting")):
        with pytest.raises(NotImplementedError, match="replaced"):
            builtins.impl(name, print, key)
    del builtins
    assert sw.ops.aten.add.Tensor(y, 1).tolist() == [[2, 3]]
