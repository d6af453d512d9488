"""What a program sees of a GPU in eager mode: copies, errors, streams, memory and interchange."""

import copy
import gc
import io
import pickle
import types

import numpy as np
import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise.eager.runtime import capsules
from tests.compiled import assert_same, noise, whole
from tests.cuda.comparing import assert_as_on_cpu

pytestmark = pytest.mark.usefixtures("gpu")

READERS = {
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "repr": repr,
    "numpy": lambda x: x.numpy(force=True),
    "copy_": lambda x: torch.empty(x.shape).copy_(x),
    "pickle": lambda x: pickle.dumps(x),
    "save": lambda x: torch.save(x, io.BytesIO()),
    "a kernel of the host": lambda x: x.unique(),
    "dlpack": lambda x: np.from_dlpack(x, device="cpu"),
    "verification": lambda x: torch.compile(lambda x: x.cumsum(0) + 1, verify=True)(x),
}


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn])
def test_dtypes_for_storing_data_are_refused(dtype):
    x, on_gpu = torch.ones(3, dtype=dtype), torch.ones(3, device="cuda")
    for refused in (x.cuda, lambda: on_gpu.to(dtype), lambda: on_gpu.copy_(x)):
        for call in (refused, torch.compile(refused)):
            with pytest.raises(NotImplementedError, match="not supported on CUDA"):
                call()


def test_storages_are_copied_resized_and_saved():
    x, file = torch.arange(3).byte().cuda(), io.BytesIO()
    assert x.untyped_storage().resize_(8).cpu().tolist()[:3] == x.add(0).tolist() == [0, 1, 2]
    torch.save(x, file, format="pytorch")
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), "cuda"), x)


def test_moving_keeps_values_layout_and_gradients():
    x = noise(70, 90).t().requires_grad_()
    y = x.cuda()
    assert (y.is_cuda, y.device, y.stride()) == (True, torch.device("cuda:0"), x.stride())
    assert y.cuda() is y and y.to("cuda") is y and y.type() == "torch.cuda.FloatTensor"
    assert x.type(y.double().type()).device == y.device
    assert_same(y.cpu().detach(), x.detach(), exact=True)
    (y * 2).sum().backward()
    assert x.grad.is_cpu and (x.grad == 2).all()
    assert torch.zeros(90, 70).copy_(y.detach()).equal(x)
    assert torch.zeros(2, 70, device="cuda").half().copy_(x[0]).cpu().equal(x[[0, 0]].half())


def test_values_reach_python():
    x = torch.tensor([[1.5, 2.0]], device="cuda")
    assert (x.tolist(), x[0, 1].item(), f"{x[0, 0]:.2f}") == ([[1.5, 2.0]], 2.0, "1.50")
    assert repr(x) == "tensor([[1.5000, 2.0000]], device='cuda:0')"
    assert x.numpy(force=True).tolist() == [[1.5, 2.0]]
    with pytest.raises(TypeError, match=r"use \.cpu\(\)"):
        x.numpy()


def test_copies_pickles_and_checkpoints():
    model = torch.nn.Linear(3, 2).cuda()
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, map_location="cuda")["weight"]
    for twin in (copy.deepcopy(model).weight, pickle.loads(pickle.dumps(model.weight)), loaded):
        assert (
            twin.is_cuda and twin.equal(model.weight) and twin.data_ptr() != model.weight.data_ptr()
        )


@pytest.mark.parametrize(
    "wrap", [lambda function: function, torch.compile], ids=["eager", "compiled"]
)
class TestInBothModes:
    @pytest.mark.parametrize(
        "operation",
        [torch.add, torch.matmul, torch.Tensor.mul_, torch.searchsorted, F.mse_loss, torch.maximum],
    )
    def test_mixed_devices_raise(self, wrap, operation):
        for first, second in (("cuda", "cpu"), ("cpu", "cuda")):
            with pytest.raises(RuntimeError, match="same device"):
                wrap(operation)(torch.ones(2, 2, device=first), torch.ones(2, 2, device=second))

    def test_a_cpu_number_or_index_goes_anywhere(self, wrap):
        def function(x, scale, index):
            x[index] = scale
            return x[index] * scale + x[index > 0].sum()

        x, rest = torch.ones(2, device="cuda"), (torch.tensor(3.0), torch.tensor([1, 1]))
        assert wrap(function)(x, *rest).tolist() == [13, 13]

    @pytest.mark.parametrize("bad", [3, -4, 2**40])
    def test_an_index_out_of_range_raises(self, wrap, bad):
        x, index = torch.ones(3, 2, device="cuda"), torch.tensor([0, bad], device="cuda")
        with pytest.raises(IndexError, match="out of bounds"):
            wrap(lambda x, index: x[index])(x, index)
        with pytest.raises(IndexError, match="out of bounds"):
            wrap(lambda x, index: x.index_put_((index + 0,), x.new_zeros(())))(x, index)
        with pytest.raises(IndexError):
            wrap(F.cross_entropy)(x.t(), index)
        assert x.sum() == 6

    def test_dividing_an_integer_by_zero_raises(self, wrap):
        x = torch.arange(3, device="cuda")
        for divisor in (x, 0):
            with pytest.raises(RuntimeError, match="ZeroDivision"):
                wrap(torch.remainder)(x, divisor)

    def test_a_custom_operator_gets_its_own_kernel(self, wrap):
        library = torch.library.Library("on_gpu", "FRAGMENT")
        library.define("scale(Tensor x, Tensor by) -> Tensor")
        library.impl("scale", lambda x, by: x * by + x.is_cuda + by.is_cpu, "CUDA")
        library.impl("scale", lambda x, by: torch.empty_like(x), "Meta")
        function = wrap(lambda x: torch.ops.on_gpu.scale(x.flip(0), torch.tensor(2.0)) + 1)
        assert function(torch.arange(3.0, device="cuda")).tolist() == [7, 5, 3]

    def test_autocast_follows_the_rules_for_cuda(self, wrap):
        @wrap
        def dtypes(x):
            with torch.autocast("cuda"):
                low = x @ x
                results = low, low.softmax(1), low.exp_(), x.cpu() @ x.cpu()
            return [each.dtype for each in results]

        expected = [torch.float16, torch.float32, torch.float16, torch.float32]
        assert dtypes(torch.ones(2, 2, device="cuda")) == expected

    @pytest.mark.parametrize("read", READERS.values(), ids=READERS)
    def test_reading_leaves_the_stream_alone(self, wrap, read):
        with torch.cuda.Stream() as side:
            x = whole(4, 4).cuda()
            for view in (x.t(), x[:, ::2], x[0].expand(4, 4)):
                wrap(read)(view)
                assert torch.cuda.current_stream() == side

    @pytest.mark.two_gpus
    def test_a_second_gpu(self, wrap):
        function = wrap(lambda x: (x.to("cuda") @ torch.ones(2, 2, device="cuda")).add_(1))
        for index in (0, 0, 0, 1, 1):
            with torch.cuda.device(index):
                result = function(torch.ones(2, 2, device="cuda:0"))
            assert result.get_device() == index and (result * 2).sum() == 24
        assert copy.deepcopy(result).equal(result) and torch.cuda.current_device() == 0
        with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
            wrap(torch.add)(result, result.to(0))


def test_an_indexed_write_reads_its_values_first():
    def shift(x, index):
        x[index] = x[:3, :1]
        return x.copy_(x.t().clone())

    assert_as_on_cpu(shift, whole(4, 4), torch.tensor([1, 2, 3]), exact=True, callee=shift)


def test_a_gradient_scaler_skips_an_overflow():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.5), torch.amp.GradScaler(init_scale=4.0)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [0.5, 0.5] and scaler.get_scale() == 2


def test_a_seed_gives_the_numbers_of_the_cpu():
    torch.manual_seed(5)
    expected = torch.rand(3001)
    torch.cuda.manual_seed(5)
    assert torch.rand(3001, device="cuda").cpu().equal(expected)


def test_devices_are_described():
    assert torch.cuda.is_available() and torch.accelerator.current_accelerator().type == "cuda"
    properties = torch.cuda.get_device_properties(0)
    assert torch.cuda.get_device_name("cuda:0") == properties.name
    assert torch.cuda.get_device_capability() == (properties.major, properties.minor)
    with pytest.raises(RuntimeError, match="invalid device 'cuda:99'"):
        torch.ones(1, device="cuda:99")
    with pytest.raises(ValueError, match="Expected a cuda device"):
        torch.cuda.set_device("cpu")


def test_streams_and_events():
    side, (start, end) = torch.cuda.Stream(), [torch.cuda.Event(True) for _ in range(2)]
    x = torch.ones(3, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        start.record()
        y = x * 2
        end.record()
    torch.cuda.current_stream().wait_event(end)
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and y.sum() == 6
    torch.cuda.synchronize()
    assert side.query() and end.query() and start.elapsed_time(end) >= 0
    with pytest.raises(ValueError, match="enable_timing"):
        side.record_event().elapsed_time(end)


def test_memory_figures():
    torch.cuda.init()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.empty(1 << 18, device="cuda")
    assert torch.cuda.memory_allocated() == before + x.nbytes
    y = x + 1
    del x, y
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() == before + (2 << 20)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved < torch.cuda.mem_get_info()[1]
    with pytest.raises(torch.cuda.OutOfMemoryError, match="out of memory"):
        torch.empty(1 << 39, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dlpack_shares_memory(dtype):
    x = torch.zeros(3, 4, dtype=dtype, device="cuda")
    assert x.__dlpack_device__() == (2, 0)
    for twin in (torch.from_dlpack(x[1:].t()), torch.from_dlpack(torch.to_dlpack(x[1:].t()))):
        assert (twin.device, twin.dtype, twin.stride()) == (x.device, dtype, (1, 4))
        twin += 1
    assert x.sum(1).tolist() == [0, 8, 8]
    del twin
    assert not x.untyped_storage().sharing.is_live()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_dlpack_copies_when_asked(dtype, max_version):
    x = whole(3, 4).to("cuda", dtype)[1:].t()
    capsule = x.__dlpack__(max_version=max_version, copy=True)
    assert not max_version or capsules.flags_of(capsule).value == capsules.IS_COPIED
    twin = torch.from_dlpack(capsule)
    assert (twin.device, twin.dtype) == (x.device, dtype) and twin.equal(x)
    assert (twin.add_(1) - x == 1).all() and x.untyped_storage().sharing is None


def test_dlpack_reaches_the_host_by_a_copy():
    x = whole(3, 4).cuda().t()
    for copies in (None, True):
        assert np.from_dlpack(x, device="cpu", copy=copies).tolist() == x.tolist()
    with pytest.raises(ValueError, match="copy"):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(BufferError):
        x.__dlpack__(dl_device=(2, 99), copy=True)


def foreign(tensor, **changes):
    """An array of some other library, over the tensor's memory."""
    interface = tensor.__cuda_array_interface__ | changes
    return types.SimpleNamespace(owner=tensor, __cuda_array_interface__=interface)


def test_read_only_memory_stays_so():
    x = torch.ones(3, device="cuda")
    guarded = torch.as_tensor(foreign(x, data=(x.data_ptr(), True)))
    assert guarded.__cuda_array_interface__["data"] == (x.data_ptr(), True)
    with pytest.raises(BufferError, match="read-only"):
        guarded.__dlpack__()
    assert torch.from_dlpack(guarded.__dlpack__(copy=True)).add_(1).sum() == 2 * x.sum()


@pytest.mark.two_gpus
def test_a_gpu_that_is_not_current_is_read_and_shared():
    with torch.cuda.Stream(1) as side:
        x = whole(3, 4).cuda().t()
        with torch.cuda.device(0):
            assert x.tolist() == x.cpu().tolist() == x.to(0).tolist() == whole(3, 4).t().tolist()
            assert x.__cuda_array_interface__["stream"] == side.cuda_stream
            for twin in (torch.as_tensor(foreign(x)), torch.from_dlpack(x)):
                assert (twin.device, twin.data_ptr()) == (x.device, x.data_ptr())
            assert torch.as_tensor(foreign(x[:0])).shape == (0, 3)


def test_the_array_interface_shares_memory():
    import cupy

    x = torch.zeros(2, 3, device="cuda")
    array = cupy.asarray(x[:, 1:])
    array += 1
    torch.as_tensor(array).mul_(3)
    torch.tensor(array).zero_()
    assert x.tolist() == [[0, 3, 3]] * 2 and not hasattr(x.cpu(), "__cuda_array_interface__")
    with pytest.raises(ValueError, match="negative"):
        torch.as_tensor(array[::-1])
