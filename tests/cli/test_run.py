import os
import subprocess
import sys
from pathlib import Path

import pytest

import stridewise

SCRIPT = """
import sys
import torch, torch.nn.functional as F, torch.bench
from torch.autograd.gradcheck import gradcheck
from torch.utils.data.dataloader import DataLoader
from torch.utils.checkpoint import checkpoint
from torch.distributed import init_process_group
from torch.nn.parallel import DistributedDataParallel
import neighbour, stridewise

assert __name__ == "__main__" and torch.autograd.gradcheck is gradcheck
assert not torch.distributed.is_initialized()
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "torch":
        assert module is sys.modules[module.__spec__.name], name
        ours = sys.modules[name.replace("torch", "stridewise", 1)]
        assert module.__name__ == ours.__name__
        functions = [each for each in dir(ours) if callable(getattr(ours, each))]
        assert all(getattr(module, each) is getattr(ours, each) for each in functions), name
try:
    import torch.nn.quantized
except ModuleNotFoundError as error:
    print(error)
print(F.relu(neighbour.x).tolist(), sys.argv[1:])
sys.exit(7)
"""


def run(folder, source, *args):
    (folder / "script.py").write_text(source)
    return subprocess.run(
        [sys.executable, "-m", "stridewise", "run", str(folder / "script.py"), *args],
        env={**os.environ, "PYTHONPATH": str(Path(stridewise.__file__).parents[1])},
        capture_output=True,
        text=True,
    )


def test_a_script_sees_us_as_torch(tmp_path):
    (tmp_path / "neighbour.py").write_text("from torch import tensor\nx = tensor([-1, 2])")
    result = run(tmp_path, SCRIPT, "--help", "--", "-x")
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout.splitlines() == [
        "No module named 'torch.nn.quantized': Stridewise lacks this part of PyTorch",
        "[0, 2] ['--help', '--', '-x']",
    ]


@pytest.mark.parametrize("source", ["from torch.nn import Absent", "import torch; torch.nn.Absent"])
def test_a_missing_name_is_said_to_be_lacking(tmp_path, source):
    result = run(tmp_path, source)
    assert result.returncode == 1 and "lacks this name" in result.stderr
    assert "Absent" in result.stderr and "runpy" not in result.stderr
