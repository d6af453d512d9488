import errno
import os
import stat
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import stridewise as torch
from stridewise.codegen import disk_cache
from stridewise.codegen.cpu import jit, kernels, stored
from stridewise.codegen.cpu.running import driver
from stridewise.passes import pipeline
from tests.compiled import assert_compiles, noise

ROOT = Path(__file__).parents[2]
KEY, OTHER_KEY = disk_cache.key_for("one"), disk_cache.key_for("other")

# The second process first does other work, which must not change the text of any kernel.
PROGRAMS = """
import sys
import stridewise as torch
from stridewise.codegen.cpu import jit, stored
from tools import fuzz

if sys.argv[1] == "whole":
    stored.compile_graph = None
elif sys.argv[1] == "backwards":
    stored.key_for = lambda digest: None
seeds = range(4) if sys.argv[1] == "forwards" else reversed(range(4))
assert not any(fuzz.mismatch(fuzz.generate(seed)) for seed in seeds)
print(jit.Library.compiled)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    driver.runtime()
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compile_afresh(monkeypatch):
    """Checks a function as a new process would run it, and returns how many kernels compiled."""

    def run():
        monkeypatch.setattr(kernels, "_cache", type(kernels._cache)(kernels.MOST_KERNELS))
        monkeypatch.setattr(jit.Library, "_loaded", weakref.WeakValueDictionary())
        compiled = torch.compile(lambda x: (x * 3 + 1).sum())
        assert compiled(torch.arange(10.0)).item() == 145
        return torch.stats(compiled).kernels_compiled

    return run


def test_the_second_time_compiles_nothing(folder, compile_afresh):
    assert [compile_afresh(), compile_afresh()] == [1, 0]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


def test_two_processes_fill_it_and_a_third_compiles_nothing(folder):
    def start(order, hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", PROGRAMS, order]
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)

    def compiled_by(process):
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0
        return int(output)

    assert sum(map(compiled_by, [start("forwards", "1"), start("forwards", "2")])) > 10
    assert list(map(compiled_by, [start("backwards", "3"), start("whole", "4")])) == [0, 0]
    assert all(path.suffix == ".code" for path in folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
        lambda data: data + b"more",
    ],
    ids=["empty", "truncated", "one bit", "extended"],
)
def test_a_damaged_entry_is_replaced(folder, compile_afresh, damage):
    compile_afresh()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_afresh(), compile_afresh()] == [1, 0]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_folder_that_takes_no_more_still_serves(folder, compile_afresh, monkeypatch, number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    disk_cache.store(KEY, b"code")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compile_afresh(), compile_afresh()] == [1, 1]
    assert disk_cache.load(KEY) == b"code"
    assert os.listdir(folder) == [KEY]


def test_a_folder_that_cannot_exist(folder, compile_afresh):
    folder.write_text("a file")
    assert [compile_afresh(), compile_afresh()] == [1, 1]


def test_an_entry_under_another_name_is_a_miss(folder):
    disk_cache.store(KEY, b"code")
    (folder / KEY).rename(folder / OTHER_KEY)
    assert disk_cache.load(OTHER_KEY) is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("moved")])
def test_only_plain_files_are_read(folder, make):
    disk_cache.store(KEY, b"code")
    (folder / KEY).rename(folder / "moved")
    make(folder / KEY)
    assert disk_cache.load(KEY) is None


@pytest.mark.parametrize(("name", "mode"), [("", 0o770), ("", 0o707), (KEY, 0o620), (KEY, 0o602)])
def test_what_others_can_write_is_not_trusted(folder, name, mode):
    disk_cache.store(KEY, b"code")
    (folder / name).chmod(mode)
    assert disk_cache.load(KEY) is None


def test_what_another_user_owns_is_left_alone(folder, monkeypatch):
    disk_cache.store(KEY, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    disk_cache.store(OTHER_KEY, b"code")
    assert disk_cache.load(KEY) is None
    assert os.listdir(folder) == [KEY]


def test_the_least_recently_used_go(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 1 << 20)
    disk_cache.store(KEY, b"in use")
    disk_cache.store(OTHER_KEY, b"forgotten")
    (folder / "notes.txt").write_text("not ours")
    for number in range(600):
        disk_cache.store(disk_cache.key_for(str(number)), bytes(4096))
        assert disk_cache.load(KEY) == b"in use"
    assert disk_cache.load(OTHER_KEY) is None
    assert sum(path.stat().st_size for path in folder.iterdir()) < disk_cache.MOST_BYTES
    assert (folder / "notes.txt").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other places")
def test_the_default_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("STRIDEWISE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder() == str(tmp_path / "stridewise")


@pytest.fixture
def graphs(folder, monkeypatch):
    """Lets whole graphs be stored, and lists those that have to be compiled."""
    compiled, compile_graph = [], stored.compile_graph
    monkeypatch.setattr(pipeline, "verifies_each_pass", False)
    monkeypatch.setattr(stored, "compile_graph", lambda x: compiled.append(x) or compile_graph(x))
    return compiled


def sorted_halves(x, order=1):
    return (x[: len(x) // 2] + 2).polygamma(order).sort().values + 1


def test_a_stored_graph_has_the_sizes_and_eager_kernels_of_the_one_at_hand(graphs):
    for order in (1, 2):
        compiled = torch.compile(sorted_halves)
        for x in (noise(length, 5) for length in (6, 10, 14)):
            assert torch.equal(compiled(x, order), sorted_halves(x, order))
        assert len(graphs) == torch.stats(compiled).graphs_compiled == 2


def test_graphs_that_differ_a_little_are_kept_apart(graphs):
    x, functions = noise(4, 4), [lambda x: x * 0.0, lambda x: x * -0.0, lambda x: x.mul_(0.0)]
    functions += [lambda x: x[0] + x[1] - x[3], lambda x: x[0] + x[2] - x[3]]
    functions += [lambda x: x.t() * 0.0, lambda x: x.amax(0), lambda x: x.amax(1)]
    for function in functions * 2:
        assert_compiles(function, x, exact=True)
    assert len(graphs) == len(functions)


def test_a_stored_graph_can_be_explained_profiled_and_verified(graphs):
    def observe():
        with torch.profiler.profile() as profile:
            torch.compile(sorted_halves)(noise(6, 5))
        report = torch.explain(sorted_halves)(noise(6, 5))
        names = sorted(each.key for each in profile.key_averages())
        return names, str(report), [each.source for each in report.kernels], report.html()

    assert observe() == observe()
    assert_compiles(sorted_halves, noise(6, 5), verify=True)
    assert len(graphs) == 1


@pytest.mark.parametrize("change", ["source", "threads", "kernel gone", "damage"])
def test_when_a_graph_is_compiled_again(graphs, folder, compile_afresh, monkeypatch, change):
    compile_afresh()
    compile_afresh()
    assert len(graphs) == 1
    (kernel,) = [folder / each.library.key for each in stored.code_for(graphs[0]).kernels.values()]
    (graph,) = set(folder.iterdir()) - {kernel}
    if change == "source":
        monkeypatch.setattr(stored, "_source_digest", lambda: "edited")
    elif change == "threads":
        monkeypatch.setattr(kernels, "get_num_threads", lambda: 1000)
    elif change == "damage":
        graph.write_bytes(graph.read_bytes()[:-1])
    else:
        kernel.unlink()
    compile_afresh()
    compile_afresh()
    assert len(graphs) == 2
