"""The same programs on `stridewise.func` and on `torch.func`, eager and compiled."""

import collections
import copy
import functools

import numpy as np
import pytest

import stridewise

pytorch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")

Pair = collections.namedtuple("Pair", "first second")


class Kit:
    """One library, and inputs that are the same in both."""

    def __init__(self, library):
        self.torch, self.nn, self.F = library, library.nn, library.nn.functional
        self._random = np.random.default_rng(0)

    def __getattr__(self, name):
        return getattr(self.torch.func, name)

    def real(self, *shape):
        return self.torch.tensor(self._random.uniform(-1, 1, shape))

    def ints(self, high, *shape):
        return self.torch.tensor(self._random.integers(high, size=shape))

    def module(self, module):
        with self.torch.no_grad():
            for _, parameter in sorted(module.double().named_parameters()):
                parameter.copy_(self.real(*parameter.shape))
        return module


def described(value):
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [described(item) for item in value]
    if not hasattr(value, "requires_grad"):
        return value
    values = pytest.approx(value.detach().numpy().copy(), rel=1e-7, abs=1e-9)
    return str(value.dtype).partition(".")[2], tuple(value.shape), value.requires_grad, values


def settled(description):
    """With plain arrays, to stand on the left of a comparison."""
    if isinstance(description, dict):
        return {key: settled(item) for key, item in description.items()}
    if isinstance(description, (list, tuple)):
        return type(description)(map(settled, description))
    return getattr(description, "expected", description)


def assert_matches(program, prepare=lambda function: function):
    ours = prepare(functools.partial(program, Kit(stridewise)))()
    assert described(program(Kit(pytorch))) == settled(described(ours))


def as_in_pytorch(program):
    """Make a test of a function that takes a kit."""
    return lambda: assert_matches(program)


def tangle(x):
    """Views, writes, indexing and a reduction, from a vector of three to a scalar."""
    y = x.sin().outer(x) + 1
    y[0] = x * x
    y.diagonal().add_(x.exp())
    return (y.t() @ x.flip(0)).softmax(0)[[0, 2]].square().sum() + y.square().mean().sqrt()


def wrappers(k):
    """Each takes a function of a vector of three to another."""
    direction, shifts = k.real(3), k.real(2, 3)
    return {
        "grad": lambda f: k.grad(lambda x: f(x).sin().sum()),
        "jvp": lambda f: lambda x: k.jvp(f, (x,), (direction * x,))[1],
        "vmap": lambda f: lambda x: k.vmap(f)(x + shifts),
        "closure": lambda f: lambda x: k.vmap(lambda s: f(x) * s.sum() + f(x * s))(shifts),
        "jacrev": k.jacrev,
        "jacfwd": k.jacfwd,
    }


NAMES = ("grad", "jvp", "vmap", "closure", "jacrev", "jacfwd")
NESTINGS = [(outer, inner) for outer in NAMES for inner in NAMES]
NESTINGS += [(a, b, c) for a in NAMES[:3] for b in NAMES[:3] for c in NAMES[:3]]


def nested(names):
    def program(k):
        function, wrap = tangle, wrappers(k)
        for name in reversed(names):
            function = wrap[name](function)
        return function(k.real(3))

    return program


@pytest.mark.parametrize("names", NESTINGS, ids="-".join)
def test_transforms_nest(names):
    assert_matches(nested(names))


@pytest.mark.parametrize(
    "names", [("vmap", "grad"), ("grad", "vmap", "grad"), ("jacfwd", "jacrev")], ids="-".join
)
def test_nested_transforms_compile(names):
    assert_matches(nested(names), functools.partial(stridewise.compile, fullgraph=True))


@as_in_pytorch
def test_vmap_takes_trees_of_dimensions(k):
    def f(tree, y, scale, *, shift):
        return {"sum": tree["a"] + tree["b"].first * scale, "rest": Pair(y + shift, tree["b"][1])}

    tree = {"a": k.real(3, 4), "b": Pair(k.real(4, 3), k.real(2))}
    in_dims = ({"a": 1, "b": Pair(0, None)}, -1, None)
    out_dims = {"sum": -1, "rest": Pair(1, None)}
    return k.vmap(f, in_dims, out_dims)(tree, k.real(2, 4), 2.0, shift=k.real(2))


@as_in_pytorch
def test_vmap_in_chunks(k):
    x, y = k.real(3, 7), k.real(3)

    def f(x, y):
        return x * y, [x.sum(0, keepdim=True)]

    return [k.vmap(f, (1, None), 1, chunk_size=size)(x, y) for size in (1, 3, 7, 9)]


@as_in_pytorch
def test_vmap_of_constants_and_empty_batches(k):
    y = k.real(2)
    return k.vmap(lambda x: y)(k.real(3)), k.torch.vmap(lambda x: x.exp() * y)(k.real(0, 2))


@as_in_pytorch
def test_a_batch_of_scalars_promotes_as_a_scalar(k):
    narrow = k.ints(5, 3).float()
    return k.vmap(lambda x: (x * narrow, x.long() + narrow.int(), x > narrow))(
        k.ints(5, 4).double()
    )


@as_in_pytorch
def test_vmap_writes_to_its_arguments(k):
    x, y = k.real(3, 4), k.real(4, 2)

    def f(x, y):
        x[1:].mul_(y)
        x[0] = 5
        x.masked_fill_(x < 0, 0.5)
        out = x.new_zeros(2, 3)
        out[1] = x
        return out.t_()

    return k.vmap(f, (1, 0))(x, y), x


@as_in_pytorch
def test_vmap_indexes_with_batches(k):
    x, i, j = k.real(4, 5, 3, 2), k.ints(3, 4, 6), k.ints(2, 4)

    def f(x, i, j):
        z = k.torch.zeros_like(x)
        z[:, i] = 1.0
        picked = x[i], x[:, i, j.view(1)], x[i, :, j.view(1)], x.index_select(1, i)
        return *picked, z, x[0, 0].scatter_add(0, i % 2, x[i, 0, 0]), k.F.one_hot(i, 3)

    return k.vmap(f)(x, i, j)


@as_in_pytorch
def test_autograd_goes_through_vmap(k):
    x, w = k.real(4, 3).requires_grad_(), k.real(3, 3).requires_grad_()
    y = k.vmap(lambda x: tangle(w @ x) + (x * x.detach()).sum())(x)
    (first,) = k.torch.autograd.grad(y.sum(), w, create_graph=True)
    first.square().sum().backward()
    return y, first, x.grad, w.grad


@as_in_pytorch
def test_autograd_goes_through_grad(k):
    w = k.real(3).requires_grad_()
    inner = k.grad(lambda x: (x * w).sin().sum())
    inner(k.real(3)).sum().backward()
    with k.torch.no_grad():
        untracked = inner(k.real(3))
    return w.grad, untracked, k.grad(k.torch.sum)(w * 1)


@as_in_pytorch
def test_vmap_of_autograd(k):
    x = k.real(3).requires_grad_()
    y, basis = (x.exp() * x.flip(0))[1:], k.real(4, 2)
    grad = functools.partial(k.torch.autograd.grad, y, x, retain_graph=True)
    return k.vmap(grad)(basis), grad(basis, is_grads_batched=True)


@as_in_pytorch
def test_argnums_and_auxiliary_outputs(k):
    def f(a, b, c, *, power):
        value = (a["x"] * b[0]).pow(power).sum() * c
        return value, {"twice": a["x"] * 2}

    args = {"x": k.real(3), "unused": k.real(2)}, [k.real(3)], k.real()
    return [
        transform(f, argnums, has_aux=True)(*args, power=2)
        for transform in (k.grad, k.grad_and_value)
        for argnums in (0, -1, (2, 0), (1,))
    ]


@as_in_pytorch
def test_jacobians_of_trees(k):
    def f(a, b):
        return {"p": a["x"].outer(b), "q": (b.sum(), a["y"].exp())}, b * 2

    args = {"x": k.real(2), "y": k.real(1, 2)}, k.real(3)
    chunked = [functools.partial(k.jacrev, chunk_size=size) for size in (1, 4)]
    return [
        transform(f, argnums, has_aux=True)(*args)
        for transform in (k.jacrev, k.jacfwd, *chunked)
        for argnums in (1, (1, 0))
    ], k.hessian(lambda a, b: (a * b.sum()).sin().sum(), (0, 1))(k.real(2), k.real(3))


@as_in_pytorch
def test_vjp_can_be_called_again_and_under_other_transforms(k):
    out, pull_back, aux = k.vjp(
        lambda x, y: ([x * y, y.exp()], x), k.real(3), k.real(), has_aux=True
    )
    v = [k.real(3), k.real()]
    batched = k.vmap(pull_back)([k.real(4, 3), k.real(4)])
    return out, aux, pull_back(v), batched, k.jvp(pull_back, (v,), (v,))


@as_in_pytorch
def test_complex_derivatives(k):
    z, t = (k.torch.complex(k.real(3), k.real(3)) for _ in range(2))
    f = lambda z: (z.exp() * z.imag).conj() + z.abs()  # noqa: E731
    results = *k.jvp(f, (z,), (t,)), *k.vjp(f, z)[1](t), k.grad(lambda z: f(z).real.sum())(z)
    return [each.resolve_conj() for each in results]


@as_in_pytorch
def test_detach_and_no_grad_hold_at_every_level(k):
    def f(x):
        with k.torch.no_grad():
            constant = x * 2
        return (x**3 * constant * x.detach()).sum()

    x, t = k.real(3), k.real(3)
    return k.grad(f)(x), k.jacrev(k.grad(f))(x), k.jvp(f, (x,), (t,)), k.hessian(f)(x)


@as_in_pytorch
def test_levels_are_not_confused(k):
    x = k.real()
    forward = lambda f, x: k.jvp(f, (x,), (k.torch.ones_like(x),))[1]  # noqa: E731
    return (
        k.grad(lambda x: x * k.grad(lambda y: x + y)(x))(x),
        k.grad(lambda x: x * k.grad(lambda y: x * y)(x))(x),
        forward(lambda x: x * forward(lambda y: x + y, x), x),
        k.grad(lambda a, b: a * b * b, (0, 1))(x, x),
    )


@as_in_pytorch
def test_derivatives_at_an_expanded_point(k):
    x = k.real(1).expand(3)
    f = lambda x: x[0] * x[1] ** 2 + x[2].exp()  # noqa: E731
    return k.jacrev(k.jacrev(f))(x)


@as_in_pytorch
def test_forward_mode_allows_writes_that_a_tape_would_not(k):
    def f(x):
        y = x.exp()
        y.add_(x)
        z = y + 1
        z[0] = 0
        buffer = k.torch.zeros(2, 3, dtype=x.dtype)
        buffer[1] = y.sin_()
        return y, z, buffer, x.argmax()

    return k.jvp(f, (k.real(6)[::2],), (k.real(3),))


@as_in_pytorch
def test_new_tensors_can_be_filled_in(k):
    def f(x):
        rotation = k.torch.tensor([[1.0, 0.0], [0.0, 1.0]], dtype=x.dtype)
        rotation[0, 1] = x.sin()
        return rotation.sum() * x * x.item()

    return k.grad(k.grad(f))(k.real())


@as_in_pytorch
def test_a_norm_is_flat_at_zero_in_forward_mode_too(k):
    return k.jacfwd(k.torch.linalg.vector_norm)(k.real(3) * 0)


def layers(k):
    nn = k.nn
    return {
        "mlp": (nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 2)), (3,)),
        "cnn": (
            nn.Sequential(
                nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True),
                nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2, groups=2), nn.BatchNorm2d(2).eval(),
                nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(2),
            ),
            (2, 2, 4, 4),
        ),
        "transformer": (nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (1, 3, 4)),
        "embedding": (nn.Embedding(5, 3, padding_idx=1), None),
    }  # fmt: skip


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer", "embedding"])
def test_per_sample_gradients_and_ensembles(name):
    def program(k):
        layer, shape = layers(k)[name]
        xs = k.ints(5, 3, 4) if shape is None else k.real(3, *shape)
        params = {key: each.detach() for key, each in k.module(layer).named_parameters()}

        def loss(params, x, label):
            scores = k.functional_call(layer, params, (x,)).flatten()
            return k.F.cross_entropy(scores, label)

        gradients = k.vmap(k.grad(loss), (None, 0, 0))(params, xs, k.ints(2, 3))
        state = k.stack_module_state([k.module(copy.deepcopy(layer)) for _ in range(2)])
        outputs = k.vmap(lambda state: k.functional_call(layer, state, xs[0]))(state)
        outputs.sin().sum().backward()
        return gradients, outputs, {key: each.grad for key, each in state[0].items()}

    assert_matches(program)


@as_in_pytorch
def test_an_ensemble_keeps_its_own_running_statistics(k):
    models = [k.module(k.nn.BatchNorm1d(3)) for _ in range(2)]
    params, buffers = k.stack_module_state(models)
    call = lambda params, buffers, x: k.functional_call(models[0], (params, buffers), x)  # noqa: E731
    return k.vmap(call)(params, buffers, k.real(2, 4, 3)), buffers, models[0].running_mean


@as_in_pytorch
def test_batch_norm_without_running_statistics(k):
    model = k.replace_all_batch_norm_modules_(k.module(k.nn.Sequential(k.nn.BatchNorm1d(3))))
    return k.vmap(model)(k.real(2, 4, 3))


@as_in_pytorch
def test_functional_call_respects_ties_and_restores_the_module(k):
    model = k.module(k.nn.Sequential(k.nn.Linear(2, 2), k.nn.Linear(2, 2)))
    model[1].weight = model[0].weight
    state, x = {"0.weight": k.real(2, 2), "1.bias": None}, k.real(2)
    results = [k.functional_call(model, state, x, tie_weights=tie) for tie in (True, False)]
    return results, model(x), [type(each).__name__ for each in model.parameters()]


@as_in_pytorch
def test_meta_learning(k):
    model, x = k.module(k.nn.Linear(3, 1)), k.real(4, 2, 3)
    params = dict(model.named_parameters())
    loss = lambda params, x: k.functional_call(model, params, x).tanh().sum()  # noqa: E731

    def after_one_step(x):
        steps = k.grad(loss)(params, x)
        return loss({key: params[key] - 0.1 * steps[key] for key in params}, x * 2)

    k.vmap(after_one_step)(x).mean().backward()
    return model.weight.grad, model.bias.grad


def custom_functions(k):
    class Generated(k.torch.autograd.Function):
        """Its derivatives are deliberately not those of its forward pass."""

        generate_vmap_rule = True

        @staticmethod
        def forward(x, w, factor):
            return (x * w).exp(), x.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs[:2], output[0])
            ctx.save_for_forward(*inputs[:2], output[0])
            ctx.mark_non_differentiable(output[1])
            ctx.factor = inputs[2]

        @staticmethod
        def backward(ctx, grad, _):
            x, w, out = ctx.saved_tensors
            return grad * out * w * ctx.factor, grad * x, None

        @staticmethod
        def jvp(ctx, by_x, by_w, _):
            x, w, out = ctx.saved_tensors
            return by_x * out * w * ctx.factor + by_w * x, None

    class Sine(k.torch.autograd.Function):
        """It leaves the library, so it needs a rule of its own."""

        @staticmethod
        def forward(x):
            return k.torch.tensor(np.sin(x.detach().numpy()))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return grad * Sine.apply(ctx.saved_tensors[0] + np.pi / 2)

        jvp = backward

        @staticmethod
        def vmap(info, in_dims, x):
            return Sine.apply(x), in_dims[0]

    class Reversal(k.torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.view_as(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: -grad)

    w = k.real(3)
    return {
        "generated": lambda x: (
            Generated.apply(x, w * x.sum(), 3.0)[0] + Generated.apply(w, x, 2)[0]
        ),
        "rule": lambda x: Sine.apply(x * w),
        "view": lambda x: Reversal.apply(x) * x.exp(),
    }


@pytest.mark.parametrize("kind", ["generated", "rule", "view"])
def test_custom_functions(kind):
    def program(k):
        f, wrap, x = custom_functions(k)[kind], wrappers(k), k.real(3)
        names = [name for name in NAMES[:5] if kind != "view" or name != "jvp"]
        pairs = [(a, b) for a in names for b in names if (a, b) != ("jvp", "jvp")]
        results = {(a, b): wrap[a](wrap[b](f))(x) for a, b in pairs}
        xs = k.real(2, 3).requires_grad_()
        k.vmap(k.grad(lambda x: f(x).sum()))(xs).sum().backward()
        return results, xs.grad

    assert_matches(program)
