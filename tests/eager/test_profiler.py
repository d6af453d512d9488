import inspect
import json

import pytest

import stridewise as sw
from stridewise.eager.runtime import profiling
from stridewise.profiler import profile, record_function, schedule


def rows_of(profiler, **options):
    return {row.key: row for row in profiler.key_averages(**options)}


def test_operators_hold_their_kernels_and_bytes():
    x = sw.ones(10, 10)
    with profile() as profiler, record_function("block"):
        for _ in range(3):
            sw.add(x, x, alpha=2)
        x.t()
        x.mul_(2)
        with profiling.compiled_kernel("fused", 64):
            pass
    x + x
    rows = rows_of(profiler)
    assert [rows[key].count for key in ("aten::add", "kernel::add", "kernel::mul")] == [3, 3, 4]
    assert (rows["aten::add"].cpu_memory_usage, rows["aten::add"].self_cpu_memory_usage) == (
        2400,
        0,
    )
    assert rows["aten::t"].cpu_memory_usage == rows["aten::mul_"].cpu_memory_usage == 0
    assert rows["block"].cpu_memory_usage == 2464 and rows["compiled::fused"].count == 1
    assert profiler.key_averages().self_cpu_time_total == pytest.approx(
        rows["block"].cpu_time_total
    )
    table = profiler.key_averages().table(sort_by="cpu_memory_usage", row_limit=2)
    assert [line.split()[0] for line in table.splitlines()[2:4]] == ["block", "aten::add"]


def test_hidden_copies_name_the_users_line():
    x = sw.ones(4, 8)
    with profile() as profiler:
        x.reshape(-1), x.contiguous(), x.t().clone()
        line = inspect.currentframe().f_lineno
        x.t().reshape(-1), x.t().reshape(2, -1)
        x[:1, ::2].contiguous()
        x[:2].t().flatten()
    assert [(c.operator, str(c.source), c.calls, c.nbytes) for c in profiler.hidden_copies()] == [
        ("reshape", f"test_profiler.py:{line + 1}", 2, 256),
        ("flatten", f"test_profiler.py:{line + 3}", 1, 64),
        ("contiguous", f"test_profiler.py:{line + 2}", 1, 16),
    ]
    assert f"test_profiler.py:{line + 1}" in profiler.key_averages().table()


def test_the_backward_pass_and_the_chrome_trace(tmp_path):
    x = sw.ones(3, requires_grad=True)
    with profile(record_shapes=True) as profiler:
        x.sin().sum().backward()
    profiler.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"aten::sin", "aten::cos", "kernel::cos"} <= {event["name"] for event in events}
    assert rows_of(profiler, group_by_input_shape=True)["aten::sin"].input_shapes == [[3]]
    sw.testing.assert_close(x.grad, x.cos())


def test_a_schedule_records_only_its_active_steps():
    cycles = []

    def collect(profiler):
        cycles.append(rows_of(profiler)["aten::ones"].cpu_memory_usage // 4)

    plan = schedule(skip_first=1, wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=plan, on_trace_ready=collect) as profiler:
        for step in range(14):
            sw.ones(step)
            profiler.step()
    assert cycles == [3 + 4, 7 + 8]


def test_a_failure_ends_the_profile():
    with pytest.raises(RuntimeError, match="already running"), profile():
        profile().start()
    with pytest.raises(RuntimeError, match="broadcast"), profile() as profiler:
        sw.ones(2) + sw.ones(3)
    assert not profiling.is_active() and rows_of(profiler)["aten::add"].count == 1


def test_compiling_has_a_row_of_its_own():
    double, x = sw.compile(lambda x: x * 2), sw.ones(3)
    with profile() as profiler:
        double(x), double(x)
    assert rows_of(profiler)["compiling"].count == 1
