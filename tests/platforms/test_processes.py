"""Other processes, under every start method that this system has."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

METHODS = multiprocessing.get_all_start_methods()

LOADING = """
import sys
import stridewise as torch
from stridewise.utils import data

class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(data.get_worker_info().id, 4, 2))

def add_one(x):
    x += 1

if __name__ == "__main__":
    options = {"num_workers": 2, "multiprocessing_context": sys.argv[1]}
    x = torch.arange(6)
    loader = data.DataLoader(data.TensorDataset(x), 2, persistent_workers=True, **options)
    for epoch in range(2):
        assert [batch.tolist() for batch, in loader] == [[0, 1], [2, 3], [4, 5]]
    assert list(data.DataLoader(Stream(), None, **options)) == [0, 1, 2, 3]

    context = torch.multiprocessing.get_context(sys.argv[1])
    child = context.Process(target=add_one, args=(x.share_memory_(),))
    child.start()
    child.join()
    assert x.tolist() == [1, 2, 3, 4, 5, 6]
"""

ABANDONING = """
import os, sys
from stridewise.utils import data

if __name__ == "__main__":
    batches = iter(data.DataLoader(range(9), num_workers=2, multiprocessing_context=sys.argv[1]))
    next(batches), next(batches)
    os._exit(0)
"""


def run(program, method, folder):
    """It returns only once every process that has the program's output has ended."""
    (folder / "program.py").write_text(program)
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, folder / "program.py", method],
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("method", METHODS)
def test_workers_load_batches_and_children_share_memory(method, tmp_path):
    run(LOADING, method, tmp_path)


@pytest.mark.parametrize("method", METHODS)
def test_workers_do_not_outlive_a_main_process_that_dies(method, tmp_path):
    run(ABANDONING, method, tmp_path)
