"""Running programs under a real `mpiexec`, with every rank on this host."""

import json
import os
import shutil
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # Seconds. Only a job that hangs comes near it.
LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"} if sys.platform == "linux" else {}


def command(ranks, *arguments):
    pytest.importorskip("mpi4py")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    mpiexec = shutil.which("mpiexec", path=search) or pytest.skip("needs mpiexec")
    return [mpiexec, "-n", str(ranks), sys.executable, *map(str, arguments)]


def environment(**settings):
    # The launcher's own limit ends the ranks too, which killing the launcher might not.
    own = {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": str(PATIENCE)}
    return {**os.environ, **LOOPBACK, **own, **settings}


def launch(ranks, *arguments, **settings):
    return subprocess.run(
        command(ranks, *arguments),
        env=environment(**settings),
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


class Scenarios(dict):
    """Functions that every rank runs. Starting a job is slow, so one job runs them all."""

    def __init__(self, module):
        self.module, self._jobs = module, {}

    def add(self, function):
        self[function.__name__] = function
        return function

    def check(self, name, ranks, tmp_path_factory):
        if ranks not in self._jobs:
            folder = tmp_path_factory.mktemp("job")
            self._jobs[ranks] = folder, (job := launch(ranks, "-m", self.module, folder))
            assert (job.returncode, job.stderr) == (0, "")
        folder, job = self._jobs[ranks]
        outcomes = [json.loads(path.read_text()) for path in folder.glob(f"{name}.*")]
        assert outcomes == ["passed"] * ranks, "\n".join([*outcomes, job.stderr[:2000]])

    def run_as_rank(self):
        import stridewise as torch
        import stridewise.distributed as dist

        warnings.filterwarnings("error", module="stridewise")
        warnings.filterwarnings("error", category=UserWarning)
        for name, scenario in self.items():
            dist.init_process_group()
            rank = dist.get_rank()
            torch.manual_seed(0)
            try:
                scenario(rank, dist.get_world_size())
                outcome = "passed"
            except (Exception, pytest.fail.Exception):
                outcome = f"rank {rank}: {traceback.format_exc()}"
            Path(sys.argv[1], f"{name}.{rank}").write_text(json.dumps(outcome))
            dist.destroy_process_group()
