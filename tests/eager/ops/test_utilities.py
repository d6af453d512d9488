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
