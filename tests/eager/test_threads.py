"""The default number of threads, under affinity masks and made-up control groups."""

import os
import subprocess
import sys

import pytest

from stridewise.eager.runtime import threads
from stridewise.eager.runtime.cgroups import cpu_quotas
from stridewise.eager.runtime.threads import Allowance

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


SYSTEMS = {
    "v2 in a container": ("0::/", [("/", "fs", V2)], {"fs/cpu.max": "150000 100000"}, [1.5]),
    "v2 unlimited": ("0::/", [("/", "fs", V2)], {"fs/cpu.max": "max 100000"}, []),
    "v2 nested": (
        "0::/pods/pod/app",
        [("/", "fs", V2)],
        {
            "fs/pods/cpu.max": "400000 50000",
            "fs/pods/pod/cpu.max": "200000 100000",
            "fs/pods/pod/app/cpu.max": "max 100000",
            "fs/pods/neighbour/cpu.max": "100000 100000",
        },
        [2, 8],
    ),
    "v2 outside its namespace": (
        "0::/../other",
        [("/", "fs", V2)],
        {"fs/cpu.max": "300000 100000", "other/cpu.max": "100000 100000"},
        [3],
    ),
    "v1 in a container": (
        "4:cpu,cpuacct:/docker/1f/inner\n3:cpuset:/",
        [("/docker/1f", "fs", V1)],
        v1("fs", 300_000) | v1("fs/inner", 50_000),
        [0.5, 3],
    ),
    "v1 unlimited": ("4:cpu,cpuacct:/", [("/", "fs", V1)], v1("fs", -1), []),
    "v1 beside v2 and other controllers": (
        "5:cpuset:/elsewhere\n4:cpu,cpuacct:/a:b/job\n0::/user",
        [("/", "sets", "cgroup cgroup rw,cpuset"), ("/", r"c\040pu", V1), ("/", "unified", V2)],
        v1("c pu/a:b", 200_000) | v1("c pu/a:b/job", -1) | v1("sets", 100_000),
        [2],
    ),
    "damaged": ("nonsense", [("/", "fs", V2)], {"fs/cpu.max": "100000 100000"}, []),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_quotas_are_found_in_every_enclosing_group(tmp_path, name):
    membership, mounts, files, expected = SYSTEMS[name]
    table = ["1 0 8:1 / / rw shared:1 - ext4 /dev/root rw"]
    table += [f"2 1 0:3 {root} {tmp_path}/{place} rw - {kind}" for root, place, kind in mounts]
    for path, text in {"cgroup": membership, "mountinfo": "\n".join(table), **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert list(cpu_quotas(tmp_path).values()) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quotas(tmp_path) == {}


def allowed(cores, **quotas):
    return Allowance(frozenset(cores), quotas)


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (allowed(range(8)), [], 8),
        (allowed(range(8), inner=6, outer=2.5), [], 3),
        (allowed(range(2), outer=6), [], 2),
        (allowed(range(8), inner=0.1), [], 1),
        (allowed(range(6)), [allowed(range(6))] * 2, 2),
        (allowed(range(2)), [allowed(range(2))] * 2, 1),
        (allowed(range(4)), [allowed(range(4, 8))], 4),
        (allowed(range(4)), [allowed(range(2, 6))], 3),
        (allowed(range(64), job=8), [allowed(range(64), job=8)], 4),
        (allowed(range(64), first=8), [allowed(range(64), second=8)], 8),
    ],
)
def test_cores_and_quotas_are_shared_among_those_who_have_them(own, others, expected):
    assert own.threads_beside(others) == expected


@pytest.mark.parametrize(("variable", "expected"), [("", 3), ("0", 3), ("7", 7), ("5,2", 5)])
def test_what_the_user_asks_for_comes_before_the_allowance(monkeypatch, variable, expected):
    monkeypatch.setattr(Allowance, "of_this_process", lambda: allowed(range(8), job=3))
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(threads, "_default", None)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.get_num_threads() == expected
    threads.set_num_threads(6)
    threads.share_host([allowed(range(8), job=3)])
    assert threads.get_num_threads() == 6


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_a_process_bound_to_one_core_has_one_thread():
    program = (
        "import os, stridewise; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        "print(stridewise.get_num_threads())"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": ""}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"1\n"
