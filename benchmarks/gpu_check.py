"""Check the CUDA back end on a real GPU: the numeric tests, then the suites against PyTorch.

It installs and downloads nothing. A skipped test, an interpreted graph and a result that there was
no time for are failures.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import importlib.util
import itertools
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import gpu_parts
from benchmarks.harness.processes import caches_in

# What pip calls each module. Nothing that needs one is imported before it has been looked for.
PRODUCT = ("cachetools", "llvmlite", "ml_dtypes", "networkx", "numpy", "platformdirs", "scipy")
FOR_ALL = {name: name for name in (*PRODUCT, "torch")}
FOR_TESTS = {"expecttest": "expecttest", "pytest": "pytest", "xdist": "pytest-xdist"}
FOR_A_GPU = {"cupy": "cupy-cuda13x"}

# Shares of the time. What one part leaves goes to the next.
TEST_SHARES = {"tests": 38}
TIMING_SHARES = {"compiling": 18, "compiled": 10, "eager": 8, "torch": 8, "torch.compile": 18}
# Those that compile without a GPU, or check this very command, would show nothing new.
IGNORED = ("tests/cuda/test_cuda_nvrtc.py", "tests/cuda/test_cuda_check.py")
COMPILERS = ("torch.compile", "compiled", "eager")  # In eager mode, CuPy compiles its kernels.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=540, help="for the whole check (default: %(default)s)")
    add("--output", type=Path, default=gpu_parts.ROOT / "benchmarks" / "results", metavar="FOLDER")
    add("--only", choices=("tests", "timing"), help="give all the time to one half")
    add("--tests", nargs="+", default=["tests/cuda"], metavar="PATH")
    add("--workloads", nargs="+", metavar="NAME")
    add("--emulated", action="store_true", help="rehearse at tiny sizes, without a GPU")
    return parser.parse_args(arguments)


def packages_for(options):
    for_tests = FOR_TESTS if options.only != "timing" else {}
    return FOR_ALL | for_tests | ({} if options.emulated else FOR_A_GPU)


def obstacle(options):
    """Why the check cannot start, if it cannot."""
    packages = packages_for(options)
    if missing := [name for each, name in packages.items() if not importlib.util.find_spec(each)]:
        return f"gpu-check needs packages that {sys.executable} lacks: {' '.join(missing)}"
    if options.emulated:
        return None if shutil.which("g++") else "the emulator needs g++"
    import stridewise

    try:
        stridewise.cuda.init()
    except RuntimeError as error:
        return f"gpu-check needs a GPU. {error}"
    if options.only != "timing" and (missing := _lacking_for_nccl(stridewise)):
        return f"the tests of NCCL need {' '.join(missing)}; install that, or use `--only timing`"
    if options.only != "tests":
        import torch

        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} cannot use the GPU; use `--only tests`"
    return None


def _lacking_for_nccl(stridewise):
    missing = [] if stridewise.distributed.is_nccl_available() else ["nvidia-nccl-cu13"]
    if stridewise.cuda.device_count() > 1:
        search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        missing += ["mpi4py"] * (not importlib.util.find_spec("mpi4py"))
        missing += ["mpich"] * (not shutil.which("mpiexec", path=search))
    return missing


def heading(options):
    import stridewise

    device = "the emulator" if options.emulated else stridewise.cuda.get_device_name()
    names = importlib.metadata.packages_distributions()
    found = [names[each][0] for each in packages_for(options) if each in names]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in found)
    machine = f"{CORES} cores, Python {platform.python_version()}, {versions}."
    caveat = " **The times mean nothing**, and PyTorch ran on the CPU." * options.emulated
    return f"# Stridewise {stridewise.__version__} on {device}\n\n{machine}{caveat}"


def deadlines(options, start):
    shares = {} if options.only == "timing" else TEST_SHARES
    shares = shares if options.only == "tests" else shares | TIMING_SHARES
    unit = options.seconds / sum(shares.values())
    ends = itertools.accumulate(shares.values())
    return {part: start + unit * end for part, end in zip(shares, ends)}


class Check:
    def __init__(self, options, findings, caches):
        self.options, self.findings = options, findings
        self.settings = caches_in(caches)

    def run_tests(self, deadline):
        command = ["pytest", "-q", "--tb=short", "--no-summary", "-p", "tests.cuda.streaming"]
        # Neighbouring tests take alike, so in large batches the slow ones would share a core.
        command += [f"--numprocesses={CORES}", "--maxschedchunk=1"]
        command += [*[f"--ignore={each}" for each in IGNORED], *self.options.tests]
        device = {"STRIDEWISE_TEST_GPU": "" if self.options.emulated else "1"}
        findings, settings = self.findings, self.settings | device | {"OMP_NUM_THREADS": "1"}
        findings.status = gpu_parts.run(
            command, deadline, findings.note_test, findings.say, settings
        )

    def fill_caches(self, deadline):
        """Compile on all cores, so that the timing, which must be alone, has little to wait for."""

        def first_call(job):
            command, quietly = self._timing(*job), functools.partial(self.findings.say, aloud=False)
            settings = self.settings | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
            gpu_parts.run([*command, "--untimed"], deadline, lambda _: None, quietly, settings)

        workloads = self.findings.workloads[:0:-1]  # The models take longest, and a copy no time.
        with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
            jobs = [(engine, name) for name in workloads for engine in COMPILERS]
            list(pool.map(first_call, jobs))

    def time_engine(self, engine, deadline):
        """If a workload ends the process, another takes up the rest."""
        findings = self.findings
        note = functools.partial(findings.note_figures, engine)
        while left := self._untimed(engine):
            command = self._timing(engine, *left)
            status = gpu_parts.run(command, deadline, note, findings.say, self.settings)
            if status is gpu_parts.OUT_OF_TIME:
                findings.say(f"No time is left for {engine}")
                return
            if self._untimed(engine) == left:
                note({"workload": left[0], "error": f"its process ended with status {status}"})

    def _untimed(self, engine):
        return [
            each for each in self.findings.workloads if each not in self.findings.figures[engine]
        ]

    def _timing(self, engine, *workloads):
        emulated = ["--emulated"] * self.options.emulated
        return ["benchmarks.harness.gpu_timing", engine, *workloads, *emulated]


def main(arguments=()):
    start, options = time.monotonic(), parse(arguments)
    if problem := obstacle(options):
        return problem
    from benchmarks.harness import gpu_report, gpu_timing

    known = [gpu_timing.COPY, *[workload.name for workload, _ in gpu_timing.suites()]]
    if unknown := set(options.workloads or ()).difference(known):
        return f"there is no workload {', '.join(sorted(unknown))}; choose from {', '.join(known)}"
    chosen = [name for name in known if name in (gpu_timing.COPY, *(options.workloads or known))]
    workloads, has_tests = chosen * (options.only != "tests"), options.only != "timing"
    findings = gpu_report.Findings(options.output, heading(options), workloads, has_tests)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        check = Check(options, findings, caches)
        parts = {"tests": check.run_tests, "compiling": check.fill_caches}
        parts |= {name: functools.partial(check.time_engine, name) for name in gpu_timing.NAMES}
        for name, deadline in deadlines(options, start).items():
            findings.say(f"Starting on {name}, until {deadline - start:.0f} s at most")
            parts[name](deadline)
            findings.write()
    print(f"\n{findings.write()}\nWritten to {findings.path}")
    return "gpu-check found problems" if findings.problems() else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
