"""Whatever goes wrong on one rank, the job ends, and says why."""

import os
import subprocess
import sys
import time

import pytest

import stridewise as torch
from tests.distributed.jobs import environment, launch

START = """
import datetime, os, signal, sys, time
import stridewise as torch, stridewise.distributed as dist
dist.init_process_group()
rank, x = dist.get_rank(), torch.ones(100_000)
"""
FAULTS = {
    "an exception": (
        "if rank: raise KeyError('no such sample')\ntime.sleep(600)",
        ["Traceback", "rank 1 ends the job: KeyError: 'no such sample'"],
    ),
    "an exception that a program's own hook gets, after cleaning up": (
        "sys.excepthook = print\n"
        "try: 1 / (1 - rank), dist.all_reduce(x)\nfinally: dist.destroy_process_group()",
        ["rank 1 ends the job: ZeroDivisionError"],
    ),
    "an early exit": (
        "if rank: sys.exit(0)\ndist.all_reduce(x)",
        ["rank 0 waits in all_reduce(100000 x float32, SUM)", "rank 1 has reached the end"],
    ),
    "a deadlock": (
        "dist.recv(x, 0) if rank else dist.barrier()",
        ["rank 0 waits in barrier() at <string>:6", "rank 1 waits in recv("],
    ),
    "a timeout": (
        "group = dist.new_group(timeout=datetime.timedelta(seconds=0.1))\n"
        "time.sleep(600) if rank else dist.barrier(group)",
        ["rank 0 ends the job", "timed out after 0.1 s"],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sweep(one_in=3)
def test_a_fault_ends_the_job_with_a_message(fault):
    program, messages = FAULTS[fault]
    job = launch(2, "-c", START + program)
    assert job.returncode and "TIMED OUT" not in job.stdout + job.stderr
    assert all(message in job.stderr for message in messages), job.stderr


@pytest.mark.parametrize(
    ("fault", "seconds", "message"),
    [("open('absent')", 600, "rank 1 ends the job: FileNotFound"), ("sys.exit()", 1, "Timeout")],
)
def test_a_rank_that_never_joins_ends_the_job(fault, seconds, message):
    program = (
        "import datetime, os, sys, stridewise.distributed as dist\n"
        f"if os.environ['LOCAL_RANK'] == '1': {fault}\n"
        f"dist.init_process_group(timeout=datetime.timedelta(seconds={seconds}))"
    )
    job = launch(2, "-c", program)
    assert job.returncode and "TIMED OUT" not in job.stdout + job.stderr and message in job.stderr


def test_a_rank_may_take_its_time_and_leave_work_unfinished():
    program = (
        "time.sleep(2.5 * rank); dist.barrier(); dist.irecv(x, 1 - rank); "
        "dist.all_reduce(x, async_op=True); "
        "print(f'{torch.get_num_threads()} ', end='')"  # One write, or the ranks may interleave.
    )
    job = launch(2, "-c", START + program, OMP_NUM_THREADS="")
    assert (job.returncode, job.stderr) == (0, "")
    assert sum(map(int, job.stdout.split())) <= max(2, len(os.sched_getaffinity(0)))


FAILED_PASS = """
layers = [torch.nn.Linear(900, 900) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=3)
model(x[:900]).sum().backward()
layers[rank + 1].weight.register_hook(lambda gradient: 1 / 0)
try: model(x[:900]).sum().backward()
except ZeroDivisionError: dist.destroy_process_group()
"""


def test_a_job_ends_well_after_a_pass_that_failed_at_different_buckets():
    job = launch(2, "-c", START + FAILED_PASS)
    assert (job.returncode, job.stderr) == (0, "")


TRAINING = """
from pathlib import Path
path, fatal_step = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer, done = torch.optim.Adam(model.parameters(), 0.1), 0
if path.exists():
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["done"]
for step in range(done, 12):
    if (rank, step) == (1, fatal_step):
        print("killed at", time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(torch.arange(4.0).add(step + 100 * rank).sin()).square().sum().backward()
    optimizer.step()
    if rank == 0 and step % 4 == 3:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "done": step + 1}, path)
"""


def test_a_killed_rank_ends_the_job_and_the_last_checkpoint_resumes(tmp_path):
    resumed, unbroken = tmp_path / "resumed.pt", tmp_path / "unbroken.pt"
    job = launch(2, "-c", START + TRAINING, resumed, 6)
    assert time.time() - float(job.stdout.partition("killed at")[2].split()[0]) < 10
    assert job.returncode and "signal 9" in job.stdout + job.stderr
    assert torch.load(resumed)["done"] == 4
    for path in (resumed, unbroken):
        assert launch(2, "-c", START + TRAINING, path, -1).returncode == 0
    torch.testing.assert_close(
        torch.load(resumed)["model"], torch.load(unbroken)["model"], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"WORLD_SIZE": "2"}, "MPI sees no other process"), ({"PMI_RANK": "0"}, "stridewise[mpi]")],
)
def test_a_launcher_without_mpi_is_not_taken_for_a_world_of_one(variables, message):
    program = "import sys; sys.modules['mpi4py'] = None" + START
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    assert result.returncode and message in result.stderr
