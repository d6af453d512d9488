"""The processes of `make gpu-check`. They send their results line by line, so a kill loses none."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
MARK = "gpu-check record: "
OUT_OF_TIME = None  # In place of an exit status.


def send(**record):
    # One write, or another process's output could come before the newline and spoil the record.
    print(f"{MARK}{json.dumps(record)}\n", end="", flush=True)


def run(arguments, deadline, on_record, on_text, settings=()):
    """Run `python -m` until the deadline at most, and give its exit status."""
    if time.monotonic() >= deadline:
        return OUT_OF_TIME
    process = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", "-m", *arguments],
        cwd=ROOT,
        env=os.environ | dict(settings),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    reader = threading.Thread(target=_read, args=(process.stdout, on_record, on_text), daemon=True)
    reader.start()
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return OUT_OF_TIME
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With the workers and compilers of its own.
        process.wait()
        reader.join(5)


def _read(output, on_record, on_text):
    with output:
        for line in output:
            text, _, record = line.partition(MARK)
            if text.strip():
                on_text(text.rstrip())
            with contextlib.suppress(json.JSONDecodeError):  # There is none, or a kill cut it.
                on_record(json.loads(record))
