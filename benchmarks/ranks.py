"""How training scales from one rank to several, at one thread each, on the GPT example.

    python -m benchmarks.ranks

Each figure is the time of one compiled step: forward, backward, averaging, clipping and AdamW.
One rank runs the example's own step, without DistributedDataParallel. The jobs take turns, and
the best median of each is kept.
"""

import argparse
import dataclasses
import json
import os
import shutil
import statistics
import string
import subprocess
import sys
import time
from pathlib import Path

import stridewise as torch
import stridewise.distributed as dist
from examples import char_gpt
from stridewise.nn.parallel import DistributedDataParallel

WARM_UP = 6  # Steps. By then they are in the direct tier.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def measure(batch_size, steps):
    """What each rank runs. The first prints its median step time, and its share of direct calls."""
    dist.init_process_group()
    config = char_gpt.Config(string.printable, steps, batch_size=batch_size)
    torch.manual_seed(dist.get_rank())
    codes, run = torch.randint(len(config.alphabet), (100_000,)), char_gpt.Run(config)
    model = DistributedDataParallel(run.model) if dist.get_world_size() > 1 else run.model
    step, times = torch.compile(char_gpt.train_step, fullgraph=True), []
    for _ in range(WARM_UP + steps):
        batch, start = char_gpt.random_batch(codes, config), time.perf_counter()
        step(model, run.optimizer, batch)
        times.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        is_direct = torch.stats(step).direct_calls >= steps
        print(json.dumps([statistics.median(times[WARM_UP:]), is_direct]))


@dataclasses.dataclass
class Case:
    name: str
    ranks: int
    batch_size: int  # On each rank.
    seconds: float = float("inf")
    is_direct: bool = True

    @property
    def samples_per_second(self):
        return self.ranks * self.batch_size / self.seconds

    def run(self, mpiexec, steps):
        command = [mpiexec, "-n", str(self.ranks), sys.executable, "-m", "benchmarks.ranks"]
        command += ["--as-rank", f"--batch-size={self.batch_size}", f"--steps={steps}"]
        output = subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True)
        seconds, is_direct = json.loads(output.splitlines()[-1])
        self.seconds, self.is_direct = min(self.seconds, seconds), self.is_direct and is_direct


def find_mpiexec():
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which("mpiexec", path=search) or sys.exit('run pip install ".[mpi]" mpich')


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=char_gpt.Config.batch_size)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.as_rank:
        return measure(args.batch_size, args.steps)
    if min(args.ranks, args.batch_size, args.steps, args.rounds) < 1:
        parser.error("every count must be at least 1")
    if args.batch_size % args.ranks:
        parser.error("--batch-size must be a multiple of --ranks")
    cases = [
        Case("one process", 1, args.batch_size),
        Case("the batch divided", args.ranks, args.batch_size // args.ranks),
        Case("a batch for each", args.ranks, args.batch_size),
    ]
    mpiexec = find_mpiexec()
    for case in cases * args.rounds:
        case.run(mpiexec, args.steps)
    print("| Case | Ranks | Batch on each | Tier | Step (ms) | Samples/s | Scaling |")
    print("|---|---:|---:|---|---:|---:|---:|")
    for case in cases:
        rate, tier = case.samples_per_second, "direct" if case.is_direct else "replay"
        print(
            f"| {case.name} | {case.ranks} | {case.batch_size} | {tier} | {case.seconds * 1e3:.1f} "
            f"| {rate:.0f} | {rate / cases[0].samples_per_second:.2f}x |"
        )


if __name__ == "__main__":
    main()
