"""Random programs of views and writes, under each transform, against a loop and the plain tape."""

import functools
import os
import random

import pytest

import stridewise as torch
from stridewise.func import grad, jvp, vmap
from stridewise.testing import assert_close
from tests.compiled import noise
from tests.eager.autograd.views_and_writes import VIEWS, WRITES

PROGRAMS = int(os.environ.get("STRIDEWISE_EXAMPLES", "40"))
STEPS = 10
OVERLAPPING = ("strided", "unfold")  # What a write to these does is not defined.
xs, vs, w = (
    noise(*shape, dtype=torch.float64, seed=sum(shape)) for shape in [(2, 3, 4), (12,), (4,)]
)
v = vs.view(3, 4)


def run(steps, x, w):
    """Some tensors start with a batch, and some may gain one."""
    tensors = [x * 1, w.repeat(3, 1), torch.ones(4, dtype=x.dtype), x[0] * w]
    for name, first, second, numbers in steps:
        a, b = tensors[first % len(tensors)], tensors[second % len(tensors)]
        if name in VIEWS and len(numbers) == 3:
            tensors.append(VIEWS[name](a, *numbers))
        else:
            WRITES[name](a, b.clone() if b.shape == a.shape else b.sum())
    return sum((each * (at + 1)).sin().sum() for at, each in enumerate(tensors))


def gradients(function, *args, create_graph=False):
    variables = [each if create_graph else each.clone().requires_grad_() for each in args]
    value = function(*variables)
    return torch.autograd.grad(value, variables, create_graph=create_graph, materialize_grads=True)


def curvature(function, x):
    return gradients(lambda x: (gradients(function, x, create_graph=True)[0] * v + 0 * x).sum(), x)[
        0
    ]


def program(seed, views):
    """Steps are kept if the plain tape can differentiate them."""
    generator, steps = random.Random(seed), []
    for _ in range(STEPS):
        is_view = generator.random() < 0.55
        numbers = [generator.randrange(12) for _ in range(3 * is_view)]
        name = generator.choice(views if is_view else list(WRITES))
        step = name, generator.randrange(99), generator.randrange(99), numbers
        try:
            gradients(functools.partial(run, [*steps, step]), xs[0], w)
        except (RuntimeError, IndexError):
            continue
        steps.append(step)
    return steps


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed):
    # A write to what is detached changes values without a derivative's knowing, in either mode.
    views = [name for name in VIEWS if name not in OVERLAPPING and (name != "detach" or seed % 2)]
    f = functools.partial(run, program(seed, views))
    each = [torch.stack(column) for column in zip(*[gradients(f, x, w) for x in xs])]
    per_sample = vmap(grad(f, (0, 1)), (0, None))
    assert_close(vmap(f, (0, None))(xs, w), torch.stack([f(x, w) for x in xs]))
    assert_close(list(per_sample(xs, w)), each)
    if seed % 10 == 0:
        assert_close(list(torch.compile(per_sample)(xs, w)), each)
    if seed % 2:
        return
    through = gradients(lambda xs, w: vmap(f, (0, None))(xs, w).sum(), xs, w)
    assert_close(through, (each[0], each[1].sum(0)))
    assert_close(jvp(f, (xs[0], w), (v, w))[1], (each[0][0] * v).sum() + each[1][0] @ w)
    expected = curvature(lambda x: f(x, w), xs[0])
    assert_close(jvp(lambda x: grad(f)(x, w), (xs[0],), (v,))[1], expected)
    assert_close(grad(lambda x: (grad(f)(x, w) * v).sum())(xs[0]), expected)
    assert_close(grad(lambda x: jvp(lambda x: f(x, w), (x,), (v,))[1])(xs[0]), expected)
