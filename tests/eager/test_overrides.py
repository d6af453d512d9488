import pytest

import stridewise
from tests.eager.scenarios import as_in_pytorch, outcome


@as_in_pytorch
def test_results_keep_the_subclass(lib):
    class Sub(lib.Tensor):
        pass

    x, plain = Sub([[1, 2], [3, 4]]), lib.ones(2, 2)
    results = [x + 1, 2 - x, plain * x, -x, x == 1, x @ x, x.sum(), x.T, x.data, x[0], x[x > 1]]
    results += [lib.cat([plain, x]), lib.add(plain, other=x), x.max(0), x.split(1), list(x)]
    results += [
        x.new_zeros(1),
        lib.ones_like(x),
        x.detach(),
        x.double(),
        lib.tensor(x),
        plain[x > 1],
    ]
    return results, x.max(0).values, x.add_(1) is x, x.as_subclass(lib.Tensor), repr(x), x.tolist()


@as_in_pytorch
def test_gradients_pass_through_subclasses(lib):
    class Sub(lib.Tensor):
        pass

    leaf, own = lib.ones(2, requires_grad=True), lib.Tensor._make_subclass(Sub, lib.ones(2), True)
    y = leaf.as_subclass(Sub) * 3 * own
    y[0] *= 2
    y.sum().backward()
    return y, leaf.grad, own.grad, own.is_leaf, y.grad_fn is None


@as_in_pytorch
def test_the_most_derived_class_wins(lib):
    parent, other = type("Parent", (lib.Tensor,), {}), type("Other", (lib.Tensor,), {})
    child = type("Child", (parent,), {})
    return (
        parent([1]) + child([2]),
        child([1]) + parent([2]),
        outcome(lib.add, parent([1]), other([1])),
    )


@as_in_pytorch
def test_an_operator_is_overridden_once(lib):
    seen = []

    class Logged(lib.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append((func.__name__, [kind.__name__ for kind in types]))
            return super().__torch_function__(func, types, args, kwargs)

    x = Logged([[1, 2], [3, 5]])
    lib.var(x.flatten() * 2)
    lib.stack([x, x])
    return seen


@as_in_pytorch
def test_duck_types(lib):
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return {lib.add: ("add", len(args), kwargs or {}), lib.cat: "cat"}.get(
                func, NotImplemented
            )

    x = lib.ones(1)
    checks = [lib.overrides.has_torch_function(each) for each in ([x], [x, Duck()])]
    return lib.add(x, Duck(), alpha=2), lib.cat([x, Duck()]), outcome(lib.mul, Duck(), x), checks


@as_in_pytorch
def test_a_function_of_ones_own_can_be_overridden(lib):
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func is twice

    @lib.overrides.wrap_torch_function(lambda x: (x,))
    def twice(x):
        return x * 2

    return twice(Duck()), twice(lib.ones(1)), lib.overrides.is_tensor_like(Duck())


def test_a_subclass_can_opt_out():
    class Quiet(stridewise.Tensor):
        __torch_function__ = None

    x = Quiet([1.0])
    assert type(x) is Quiet and {type(x + x), type(x.exp()), type(x.data)} == {stridewise.Tensor}


def test_mixing_with_pytorch_is_a_type_error():
    torch = pytest.importorskip("torch")
    ours, theirs = stridewise.ones(2), torch.ones(2)
    for mixture in (
        lambda: torch.sin(ours),
        lambda: torch.nn.functional.relu(ours),
        lambda: theirs + ours,
        lambda: ours + theirs,
        lambda: stridewise.cat([ours, torch.nn.Parameter(theirs)]),
    ):
        with pytest.raises(TypeError, match="cannot be mixed"):
            mixture()
