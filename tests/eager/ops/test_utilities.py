"""Assertions, settings and the other functions that compute no tensor."""

import threading

import pytest

import stridewise as torch
from tests.eager.ops.parity import assert_parity, cases


@cases("""
    torch._check(True), torch._assert(1, ""), torch._assert(t(True), ""), torch._check_is_size(0)
    torch._check(False, lambda: "why")
    torch._check(t(True))
    torch._check_index(False)
    torch._check_value(False)
    torch._check_type(False)
    torch._check_is_size(3, max=2)
    torch._check_tensor_all(t([True, False]))
    torch._check_tensor_all_with(ValueError, t([True, False]))
    torch._assert_async(t(0.0))
    torch._assert(t([1, 1]), "")
    repr([torch.sym_max(1, 0.5), torch.sym_min(1, 2), torch.sym_int(-2.5), torch.sym_float(2)])
    torch.sym_not(True), torch.sym_ite(False, 1, 2), torch.sym_sqrt(4), torch.sym_sum([1, 2])
    torch.sym_constrain_range(3, min=4)
    torch.sym_constrain_range_for_size(-1)
    isinstance(numbers(2).shape[0], (torch.SymInt, torch.SymFloat, torch.SymBool))
    torch.get_device_module("cpu") is torch.cpu, torch.cpu.device_count()
    torch.get_device_module("meta")
    torch.OutOfMemoryError is torch.cuda.OutOfMemoryError
""")
def test_as_pytorch(source):
    assert_parity(source)


def test_an_assertion_on_a_tensor_holds_in_every_compiled_call():
    @torch.compile
    def root(x):
        torch._assert((x >= 0).all(), "{x} is negative")
        return x.sqrt()

    for _ in range(4):
        assert root(torch.tensor([4.0])).item() == 2
    with pytest.raises(AssertionError, match=r"\{x\} is negative"):
        root(torch.tensor([-4.0]))


def test_autocast_is_set_piece_by_piece_for_one_thread():
    x, seen = torch.ones(2, 2), []

    @torch.compile
    def product(x):
        with torch.autocast("cpu"):
            return x @ x

    def work():
        seen.extend(product(x).dtype for _ in range(4))
        torch.set_autocast_dtype("cpu", torch.float16)
        seen.extend([product(x).dtype, (x @ x).dtype])
        torch.set_autocast_enabled("cpu", True)
        seen.append((x @ x).dtype)
        torch.set_autocast_cpu_enabled(False)
        seen.append((x @ x).dtype)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [torch.bfloat16] * 4 + [torch.float16, torch.float32] * 2
    assert torch.get_autocast_cpu_dtype() is product(x).dtype is torch.bfloat16


def test_save_on_cpu_can_be_entered_again():
    x, context = torch.tensor([3.0], requires_grad=True), torch.autograd.graph.save_on_cpu()
    for _ in range(2):
        with context:
            y = x * x
        y.backward()
    assert x.grad.item() == 12


@cases("""
    x = numbers(3); torch.abs_(x) is x, torch.clamp_(x, max=0.5), torch.arcsin_(x), torch.xlogy_(x, 2)
    x = numbers(3).requires_grad_(); torch.autograd.grad(torch.tanh_(x * 2).sum(), x)
    torch.exp_(numbers(3).requires_grad_())
    torch.index_put_(counting(3), (t([0]),), t(5.0)), torch.detach_(numbers(1).requires_grad_())
    t([[1, 2], [3, 4]]).T.apply_(lambda x: x + 0.5), counting(2, 2).map_(counting(2), max)
    counting(2).map2_(counting(2), counting(1), lambda x, y, z: x * y + z + 1)
    counting(2).map_(t([1]), max)
    counting(2).requires_grad_().apply_(abs)
    [torch.typename(x) for x in (t(1.0), 3, len, np.random.Generator, t)][:4]
    x = counting(2); x.to_dense(), x.dense_dim(), x.sparse_dim(), x.is_inference(), torch.get_device(x)
    x = counting(2); x.const_data_ptr() == x.data_ptr(), torch.is_same_size(x, x[:1])
    [x.dim_order() for x in (counting(2, 1, 3, 1), counting(2, 3, 4, 5).permute(2, 0, 3, 1))]
    [x.dim_order() for x in (channels_last(2, 1, 4, 5), channels_last(2, 3, 4, 5)[..., ::2])]
    counting(3).expand(2, 3).dim_order(), counting(2, 3).T.dim_order(ambiguity_check=True)
    counting(2, 1, 3).dim_order(ambiguity_check=True)
    counting(2, 1, 3).dim_order(ambiguity_check=[torch.contiguous_format])
    torch.set_default_tensor_type(torch.LongTensor)
""")
def test_forms_and_queries(source):
    assert_parity(source)


def test_the_default_tensor_type():
    try:
        torch.set_default_tensor_type("torch.DoubleTensor")
        assert torch.ones(1).dtype is torch.float64
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).dtype is torch.float32


@pytest.mark.parametrize(
    ("setter", "getter", "value"),
    [
        (torch.set_warn_always, torch.is_warn_always_enabled, True),
        (torch.set_num_interop_threads, torch.get_num_interop_threads, 3),
        (torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled, False),
        (torch.set_anomaly_enabled, torch.is_anomaly_enabled, True),
        (
            torch.autograd.set_multithreading_enabled,
            torch.autograd.is_multithreading_enabled,
            False,
        ),
    ],
)
def test_a_setting_is_read_back(setter, getter, value):
    before = getter()
    try:
        setter(value)
        assert getter() == value != before
    finally:
        setter(before)
