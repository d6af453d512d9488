"""Depth, memory and threads."""

import gc
import sys
import threading
import tracemalloc
import weakref

import pytest

import stridewise as sw


@pytest.fixture(autouse=True)
def without_the_cycle_collector():
    gc.disable()
    yield
    gc.enable()


class Exp(sw.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1]


def written_through_a_view(y):
    y[0].add_(1)
    return y


@pytest.mark.parametrize(
    ("step", "depth"),
    [
        (lambda y: y + 1, 100_000),
        (lambda y: y.t(), 20_000),
        (lambda y: y.add_(1), 20_000),
        (written_through_a_view, 5_000),
    ],
)
def test_a_deep_tape_is_differentiated_and_freed(step, depth):
    x = sw.zeros(2, 2, requires_grad=True)
    y = x.clone()
    oldest = weakref.ref(y.grad_fn)
    for _ in range(depth):
        y = step(y)
    y.sum().backward()
    assert x.grad.tolist() == [[1, 1], [1, 1]]
    del y
    assert oldest() is None


@pytest.mark.parametrize("operation", [sw.exp, Exp.apply, lambda x: x.clone().exp_()])
@pytest.mark.parametrize("runs_backward", [True, False])
def test_saved_tensors_go_with_the_pass_or_with_the_tape(operation, runs_backward):
    hidden = operation(sw.ones(3, requires_grad=True))
    loss, storage = hidden.sum(), weakref.ref(hidden.untyped_storage())
    del hidden
    assert storage() is not None
    if runs_backward:
        loss.backward()
    else:
        del loss
    assert storage() is None


def test_training_leaves_nothing_behind():
    weight, data = sw.ones(3, 3, requires_grad=True), sw.ones(2, 3)
    optimizer = sw.optim.SGD([weight], momentum=0.9)

    def blocks_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            hidden = data @ weight.t()
            hidden.retain_grad()
            hidden[0].tanh_()
            Exp.apply(-hidden).sum().backward()
            optimizer.step()
        return sys.getallocatedblocks()

    before = blocks_after(500)
    assert blocks_after(10_000) - before < 1_000  # One leak a step would be ten times that.


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_rows_are_differentiated_in_one_buffer():
    x = sw.ones(40, 10_000, requires_grad=True)
    out = sw.zeros(x.shape)
    for row in range(len(x)):
        out[row] = x[row] * row
    # One buffer for each of the two tensors, and nothing of that size besides.
    assert peak_bytes(out.sum().backward) < 2.5 * x.untyped_storage().nbytes()
    assert x.grad[:, -1].tolist() == list(range(40))


def test_a_fresh_gradient_becomes_grad_without_a_copy():
    x = sw.ones(300, 300, requires_grad=True)
    y, seed = x.t() * 2, sw.ones(300, 300).t()
    assert peak_bytes(lambda: y.backward(seed)) < 1.5 * 4 * x.numel()


def test_threads_share_a_variable_but_not_a_mode():
    x, found = sw.ones(3, requires_grad=True), []

    def work():
        for _ in range(200):
            (x + x).sum().backward()
            found.extend(sw.autograd.grad((x * x).sum(), x)[0].tolist())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with sw.no_grad():
            threads = [threading.Thread(target=work) for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert x.grad.tolist() == [1600] * 3 and found == [2] * 2400


def test_the_backward_pass_reads_no_values():
    x = sw.ones(4, 4, device="meta", requires_grad=True)
    z = x + 1
    windows = z.unfold(0, 2, 1)
    z[1:].mul_(x[0])
    z.diagonal().copy_(x[0])
    (first,) = sw.autograd.grad(windows.sin().sum(), x, create_graph=True)
    first.sum().backward()
    assert x.grad.is_meta and x.grad.shape == x.shape


def test_an_anomaly_names_the_forward_call():
    x = sw.zeros(1, requires_grad=True)
    with sw.autograd.detect_anomaly():
        y = x.sqrt() * 0
        with (
            pytest.warns(UserWarning, match=r"y = x\.sqrt\(\) \* 0"),
            pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan values in its 0th"),
        ):
            y.backward()
    assert not sw.is_anomaly_enabled()
