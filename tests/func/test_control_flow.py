"""`cond`, `while_loop`, the scans, and the transforms that have no level."""

import pytest

import stridewise as torch
from stridewise._higher_order_ops import associative_scan, scan
from stridewise.func import debug_unwrap, functionalize, grad, jvp, linearize, vmap
from tests.compiled import assert_compiles, assert_same, assert_steps_agree, leaf, noise

close = torch.testing.assert_close


def root_or_square(x, weight):
    return torch.cond(x > 0, lambda x: (x * weight).sqrt(), lambda x: x * x, (x,))


def test_cond_follows_the_predicate_in_every_compiled_call():
    compiled = torch.compile(root_or_square)
    for value, result, slope in [(4.0, 2, 0.25)] * 4 + [(-3.0, 9, -6)] * 2:
        x = torch.tensor(value, requires_grad=True)
        y = compiled(x, 1.0)
        y.backward()
        assert (y.item(), x.grad.item()) == (result, slope)


def test_the_branch_not_taken_leaves_a_batchs_gradients_alone():
    x = torch.tensor([[4.0, -3.0, 0.0], [-1.0, -2.0, 0.0]], requires_grad=True)
    weight = torch.tensor(1.0, requires_grad=True)
    slopes = [[0.25, -6, 0], [-2, -4, 0]]

    def everywhere(function):
        return vmap(vmap(lambda x: function(x, weight)))

    everywhere(root_or_square)(x).sum().backward()
    assert (x.grad.tolist(), weight.grad.item()) == (slopes, 1)
    assert everywhere(grad(root_or_square))(x).tolist() == slopes
    assert jvp(everywhere(root_or_square), (x,), (torch.ones(2, 3),))[1].tolist() == slopes
    assert_compiles(everywhere(root_or_square), x)


@pytest.mark.parametrize("places", [[1, 7, 0], [7, 8, 9], [0, 1, 1]])
def test_the_branch_not_taken_does_not_raise(places):
    table = torch.tensor([10, 20])

    def look_up(i):
        return torch.cond(i < 2, lambda i: table.gather(0, i), torch.neg, (i,))

    found = vmap(look_up)(torch.tensor(places).unsqueeze(1))
    assert found.flatten().tolist() == [[10, 20][i] if i < 2 else -i for i in places]


def doubled_past_ten(x):
    start = (torch.tensor(0), {"x": x})
    return torch.while_loop(
        lambda n, s: s["x"] < 10, lambda n, s: (n + 1, {"x": 2 * s["x"]}), start
    )


def test_while_loop():
    x = torch.tensor([1.0, 6.0, 11.0])
    count, state = vmap(doubled_past_ten)(x)
    assert (count.tolist(), state["x"].tolist()) == ([4, 1, 0], [16, 12, 11])
    assert vmap(grad(lambda x: doubled_past_ten(x)[1]["x"]))(x).tolist() == [16, 2, 1]
    assert_compiles(doubled_past_ten, x[0])


def chained(first, second):
    return first[0] @ second[0], first[1] + second[1]


@pytest.mark.parametrize("length", [1, 2, 5, 8])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_scans_agree_with_a_loop(length, reverse):
    xs = noise(2, length, 2), noise(3, length, seed=1)
    prefixes = []
    for at in range(length)[:: -1 if reverse else 1]:
        each = xs[0][:, at], xs[1][:, at]
        prefixes.append(chained(prefixes[-1], each) if prefixes else each)
    expected = [torch.stack(part[:: -1 if reverse else 1], 1) for part in zip(*prefixes)]
    close(associative_scan(chained, xs, 1, reverse, "generic"), expected)
    start = torch.eye(2), torch.zeros(3)
    last, ys = scan(lambda a, b: (chained(a, b),) * 2, start, xs, dim=1, reverse=reverse)
    close((last, ys), (prefixes[-1], expected))


@pytest.mark.parametrize(
    "products",
    [
        lambda x: associative_scan(torch.mul, x, 0),
        lambda x: scan(lambda a, b: (a * b, a * b), torch.ones_like(x[0]), x)[1],
    ],
)
def test_scans_under_transforms(products):
    assert torch.autograd.gradcheck(products, leaf(5, 2))
    close(vmap(products)(noise(3, 5)), noise(3, 5).cumprod(1))
    assert_compiles(grad(lambda x: products(x).sum()), noise(5, 2))


def test_a_compiled_scan_runs_directly_and_follows_its_closure():
    def prepare():
        decay, calls = [0.5], []

        def step(x):
            return associative_scan(lambda a, b: a + b * decay[0], x, 0)

        def run(step):
            calls.append(None)
            decay[0] = 0.5 if len(calls) < 5 else 2.0
            return step(noise(5))

        return step, run

    assert assert_steps_agree(prepare)


def test_mismatches_are_errors():
    x = noise(3)
    for message, call in {
        "one element": lambda: torch.cond(x > 0, torch.neg, torch.neg, (x,)),
        "must be a tuple": lambda: torch.cond(True, torch.neg, torch.neg, x),
        "must be alike": lambda: torch.while_loop(lambda x: True, lambda x: (x[1:],), (x,)),
        "one structure": lambda: scan(lambda a, b: ((a, a), b), x[0], x),
        "one length": lambda: associative_scan(chained, (x, x[1:]), 0),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def test_linearize_runs_the_function_once():
    calls, primals = [], (noise(2, 3), {"w": noise(3, seed=1)})

    def function(x, rest):
        calls.append(x)
        return (x @ rest["w"]).tanh(), torch.fft.fft(x), torch.ones(2)

    output, push = linearize(function, *primals)
    tangents = [(noise(2, 3, seed=n), {"w": noise(3, seed=n)}) for n in (2, 3)]
    products = [(output, push(*each)) for each in tangents]
    assert len(calls) == 1
    close(products, [jvp(function, primals, each) for each in tangents])


def test_functionalize_keeps_writes_to_arguments():
    x = torch.zeros(2)
    assert functionalize(lambda x: x[1:].add_(1) * 2)(x).tolist() == [2]
    assert x.tolist() == [0, 1]


def test_debug_unwrap_shows_the_batch():
    x, seen = noise(3, 2), []
    vmap(grad(lambda x: seen.append(debug_unwrap(x)) or x.sum()))(x)
    assert_same(seen, [x])
