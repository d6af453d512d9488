"""Tensors in memory that processes share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import stridewise as torch

ROOT = Path(torch.__file__).parent.parent

# Importing `torch.multiprocessing` changes how the whole process sends tensors, so each of these
# runs in its own.
PRELUDE = """
import os, pickle, signal, sys, threading
import stridewise as torch
"""


def run(tmp_path, program, *arguments):
    (tmp_path / "program.py").write_text(PRELUDE + program)
    done = subprocess.run(
        [sys.executable, tmp_path / "program.py", *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert not done.returncode, done.stderr
    return done


SENDING = """
import stridewise.multiprocessing as mp

class Tagged(torch.Tensor):
    pass

def child(argument, inbox, outbox):
    argument += 1
    whole, column, weight, tagged, empty = inbox.get()
    column.fill_(7)
    assert whole[1, 1] == 7 and type(weight) is torch.nn.Parameter and weight.requires_grad
    weight.data += 1
    tagged += 1
    outbox.put((torch.full((2,), 5), whole))
    inbox.get()

if __name__ == "__main__":
    mp.set_sharing_strategy(sys.argv[2])
    context = mp.get_context(sys.argv[1])
    inbox, outbox = context.Queue(), context.Queue()
    argument, whole = torch.zeros(3).share_memory_(), torch.zeros(100, 100)
    weight, tagged = torch.nn.Parameter(torch.ones(1)), torch.ones(1).as_subclass(Tagged)
    row = whole[0]
    assert not row.any()
    process = context.Process(target=child, args=(argument[1:], inbox, outbox))
    process.start()
    inbox.put((whole, whole[:, 1], weight, tagged, torch.ones(0)))
    made, again = outbox.get(timeout=100)
    inbox.put(None)
    process.join()
    assert argument.tolist() == [0, 1, 1] and row[:3].tolist() == [0, 7, 0] and row.sum() == 7
    assert weight == 2 and tagged == 2 and made.tolist() == [5, 5] and made.is_shared()
    again[0, 0] = 3
    assert row[0] == 3
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_tensors_that_are_sent_share_memory(tmp_path, method):
    assert not run(tmp_path, SENDING, method, "file_descriptor").stderr


NAMED = """
import stridewise.multiprocessing as mp

def child(outbox):
    made = torch.arange(3).share_memory_()
    outbox.put((made, made.untyped_storage().sharing.mapping.link))

if __name__ == "__main__":
    mp.set_sharing_strategy("file_system")
    assert mp.get_sharing_strategy() in mp.get_all_sharing_strategies()
    context = mp.get_context("fork")
    outbox = context.Queue()
    process = context.Process(target=child, args=(outbox,))
    process.start()
    process.join()
    made, theirs = outbox.get()
    ours = made.untyped_storage().sharing.mapping.link
    assert made.tolist() == [0, 1, 2] and not os.path.exists(theirs) and os.path.exists(ours)
    del made
    assert not os.path.exists(ours)
    kept = torch.ones(1).share_memory_()
    print(kept.untyped_storage().sharing.mapping.link, end="", flush=True)
    if not os.fork():
        last = torch.ones(1).share_memory_()
        print("", last.untyped_storage().sharing.mapping.link, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
"""


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no such strategy here")
def test_named_memory_outlives_its_sender_and_leaves_no_files(tmp_path):
    assert not run(tmp_path, SENDING, "spawn", "file_system").stderr
    links = run(tmp_path, NAMED).stdout.split()  # Its output ends when the tracker has ended too.
    assert len(links) == 2 and not any(map(os.path.exists, links))


STANDARD_LIBRARY = """
import multiprocessing

def child(inbox):
    for tensor in inbox.get():
        tensor += 1

if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    inbox = context.SimpleQueue()
    process = context.Process(target=child, args=(inbox,))
    process.start()
    mapped = torch.from_file(sys.argv[1], shared=True, size=1)
    tensors = [torch.zeros(1).share_memory_(), mapped, torch.zeros(1)]
    inbox.put(tensors)
    process.join()
    assert torch.cat(tensors).tolist() == [1, 1, 0]
"""


def test_the_standard_library_shares_only_what_is_shared_already(tmp_path):
    run(tmp_path, STANDARD_LIBRARY, tmp_path / "file")


HOGWILD = """
import stridewise.multiprocessing as mp

def train(rank, model, turns):
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        (model(x) - x @ torch.tensor([[2.0], [-1.0]])).square().mean().backward()
        optimizer.step()

    step = torch.compile(step) if sys.argv[1] == "compiled" else step
    for turn in range(12):
        turns[rank].acquire()
        step(torch.randn(16, 2))
        turns[1 - rank].release()

if __name__ == "__main__":
    torch.manual_seed(5)
    model = torch.nn.Linear(2, 1).share_memory()
    turns = [mp.get_context("fork").Semaphore(count) for count in (1, 0)]
    mp.start_processes(train, (model, turns), nprocs=2, start_method="fork")
    print(*model.weight[0].tolist())
"""


def test_processes_train_one_model(tmp_path):
    eager, compiled = (
        list(map(float, run(tmp_path, HOGWILD, mode).stdout.split()))
        for mode in ("eager", "compiled")
    )
    assert eager == pytest.approx([2, -1], abs=0.05)  # The steps of one alone get less near.
    assert compiled == pytest.approx(eager, abs=1e-5)


FAILING = """
import pytest
import stridewise.multiprocessing as mp

def write(rank, results):
    results[rank] = rank + 1

def fail(rank, how):
    if rank == 0:
        threading.Event().wait()
    if how == "raise":
        raise ValueError("long " * 100_000)
    sys.exit(3) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)

def failure(how):
    context = mp.start_processes(fail, (how,), 2, join=False, start_method="fork")
    with pytest.raises(Exception) as caught:
        while not context.join():
            pass
    assert not any(process.is_alive() for process in context.processes)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.error_index, error.error_pid) == (1, context.pids()[1])
    return error

if __name__ == "__main__":
    results = torch.zeros(2)
    assert mp.spawn(write, (results,), nprocs=2) is None and results.tolist() == [1, 2]
    raised = failure("raise")
    assert type(raised) is mp.ProcessRaisedException and "ValueError: long" in str(raised)
    assert failure("exit").exit_code == 3 and failure("kill").signal_name == "SIGKILL"
    with pytest.raises(RuntimeError, match="detach"):
        mp.SimpleQueue().put(torch.ones(1, requires_grad=True) * 2)
    with pytest.raises(ValueError, match="strategy must be"):
        mp.set_sharing_strategy("post")
"""


def test_spawn_joins_its_processes_and_raises_their_failures(tmp_path):
    run(tmp_path, FAILING)
