"""A little of each kind of generated code. It is short enough for an emulator, and portable."""

import concurrent.futures
import ctypes
import time

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.codegen import disk_cache
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.llvm import I64, POINTER, VOID, Module
from stridewise.codegen.cpu.running.driver import runtime
from stridewise.codegen.cpu.running.pool import Shared, Word
from stridewise.codegen.cpu.target import host
from stridewise.eager.ops.algebra import packed
from stridewise.eager.runtime import platform, threads
from stridewise.nn import functional as F
from tests.codegen import programs
from tests.compiled import assert_compiles, assert_same, assert_steps_agree, noise, whole


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 3)


@pytest.mark.parametrize("program", [programs.rows, programs.transposes, programs.lookups])
def test_loops(program):
    programs.check(program, (9, 21))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_our_functions_and_the_c_librarys(dtype):
    def functions(x):
        return x.exp() + x.sin(), x.lgamma() + x.erfc() + x.tan(), x.fmod(0.3), x.nextafter(-x)

    assert_compiles(functions, noise(37, dtype=dtype) / 2 + 0.75)


def test_half_types():
    def conversions(x):
        return x.half(), x.bfloat16(), x.float().half().double(), (x.half() * 3).long()

    assert_compiles(conversions, noise(37, dtype=torch.float64) * 100, exact=True)


def test_scans_and_sorts():
    assert_compiles(lambda x: (x.cumsum(1), *x.sort(stable=True)), whole(5, 11), exact=True)


def test_products_keep_large_tiles_on_the_stack():
    assert_compiles(lambda a, b: (a @ b).relu(), whole(70, 300), whole(300, 50), exact=True)


def test_convolution():
    assert_compiles(F.conv2d, whole(1, 3, 7, 7), whole(5, 3, 3, 3), exact=True)


def test_attention():
    assert_compiles(F.scaled_dot_product_attention, *(noise(1, 2, 9, 8, seed=x) for x in range(3)))


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_products(bits):
    torch.manual_seed(0)
    half, scales, x = 1 << bits - 1, whole(21, 1) / 4, whole(3, 64) * 30
    codes = torch.randint(-half, half, (21, 64))
    codes[0], codes[1], x[:, 0] = -half, half - 1, 127
    weight = packed.pack(codes, scales, bits)
    layer = torch.compile(
        lambda x: packed.packed_linear(packed.rounded_to_int8(x, 64), *weight, 21, bits)
    )
    assert_same(layer(x), x @ (codes * scales).t(), exact=True)


def test_a_training_step_comes_to_run_directly():
    def prepare():
        torch.manual_seed(0)
        model, x = nn.Linear(3, 2), noise(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return step, lambda step: step(x)

    assert assert_steps_agree(prepare, calls=5) > 0


def test_the_pool_runs_each_task_once_whether_workers_spin_or_sleep(three_threads):
    module = Module(host())
    function = module.define("count", VOID, counts=POINTER, begin=I64, end=I64)
    counts, begin, end = function.parameters
    with function.loop(begin, end) as task:
        Shared(counts).update("add", task, 1)
    library, pool = jit.Library.of(str(module), host(), ["count"]), runtime().pool
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)(runtime().run)
    pool.prepare()

    def count(rounds):
        counts = torch.zeros(5000, dtype=torch.int64)
        for _ in range(rounds):
            run(pool.address, library.address("count"), counts.data_ptr(), len(counts), 7)
        return counts.unique().tolist()

    words = (ctypes.c_int64 * Word.CURSORS).from_address(pool.address)
    for _ in range(3):
        while words[Word.SLEEPERS] < max(words[Word.STARTED], 2):
            time.sleep(0.005)
        words[Word.RESTING_UNTIL], generation = 0, words[Word.GENERATION]
        assert count(1) == [1] and words[Word.GENERATION] == generation + 1
    with concurrent.futures.ThreadPoolExecutor(2) as callers:
        assert list(callers.map(count, [40, 60])) == [[40], [60]]


def test_no_bit_depends_on_the_number_of_threads(three_threads):
    compiled, x = torch.compile(lambda x: (x * x).sum(1)), noise(400, 1000)
    shared = compiled(x)
    torch.set_num_threads(1)
    assert_same(shared, compiled(x), exact=True)


def test_the_disk_cache_keeps_code(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "SWEEPS", disk_cache.MOST_BYTES)  # At every store.
    key = disk_cache.key_for("a kernel")
    for code in (b"old\r\n\x1a", b"new\n"):
        disk_cache.store(key, code)
        assert disk_cache.load(key) == code


def test_a_mapped_checkpoint_is_private(tmp_path):
    torch.save(torch.arange(5), tmp_path / "numbers.pt")
    assert torch.load(tmp_path / "numbers.pt", mmap=True).add_(1).tolist() == [1, 2, 3, 4, 5]
    assert torch.load(tmp_path / "numbers.pt").tolist() == [0, 1, 2, 3, 4]


def test_the_machine_has_cores_and_memory():
    assert platform.usable_cores() and 2**26 < platform.physical_memory() < 2**50
