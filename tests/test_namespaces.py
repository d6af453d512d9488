"""What a user gets from importing the package: which names, which types, and what is loaded."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import stridewise

ROOT = Path(stridewise.__file__).parent.parent
OUR_OWN = {
    "stridewise.benchmark",
    "stridewise.describe",
    "stridewise.explain",
    "stridewise.export.ExportError",
    "stridewise.export.build",
    "stridewise.install_as_torch",
    "stridewise.library.register_backend",
    "stridewise.use_generated_kernels",
    "stridewise.quantization.QuantizedConv1d",
    "stridewise.quantization.QuantizedConv2d",
    "stridewise.quantization.QuantizedConv3d",
    "stridewise.quantization.QuantizedEmbedding",
    "stridewise.quantization.QuantizedLinear",
    "stridewise.quantization.QuantizedWeight",
    "stridewise.quantization.quantize_",
    "stridewise.sparse.from_scipy",
    "stridewise.sparse.to_scipy",
    "stridewise.stats",
}


def public_names(module=stridewise):
    """Each public name with its dotted path, through every public namespace."""
    for name in module.__all__:
        member = getattr(module, name)
        yield f"{module.__name__}.{name}", member
        if isinstance(member, ModuleType) and member is not stridewise.ops:
            yield from public_names(member)


def python(*arguments, cwd=ROOT):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_every_public_name_is_one_of_pytorch():
    pytest.importorskip("torch")
    strangers = set()
    for path, _ in public_names():
        owner, _, name = path.replace("stridewise", "torch", 1).rpartition(".")
        if not hasattr(importlib.import_module(owner), name):
            strangers.add(path)
    assert strangers <= OUR_OWN


def test_completion_offers_only_public_names():
    for _, member in public_names():
        if isinstance(member, ModuleType) and member is not stridewise.ops:
            assert dir(member) == sorted(member.__all__)


def test_importing_and_training_load_nothing_slow():
    program = (
        "import sys, stridewise as torch; layer = torch.nn.Linear(2, 2); "
        "layer(torch.ones(2)).sum().backward(); torch.optim.Adam(layer.parameters()).step(); "
        "print(*sys.modules)"
    )
    loaded = {name.partition(".")[0] for name in python("-c", program).stdout.split()}
    assert "stridewise" in loaded
    assert not loaded & {"llvmlite", "scipy", "networkx", "ml_dtypes", "safetensors", "torch"}


USER_PROGRAM = """
from typing import assert_type

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import Tensor, nn
from stridewise.nn import Linear, Module
from stridewise.utils.data import DataLoader, TensorDataset


class Net(Module):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.body = nn.Sequential(Linear(2, 4, device=device, dtype=dtype), nn.GELU())
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(self.body(x) * self.scale, 0.1, self.training).softmax(dim=-1)


net = Net(torch.device("cpu"), torch.float32)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
for inputs, labels in DataLoader(TensorDataset(torch.randn(8, 2), torch.zeros(8).long()), 4):
    F.cross_entropy(net(inputs), labels).backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
with torch.no_grad():
    x = torch.arange(6.0).view(2, 3)
    x += 1
    assert_type((2 * x @ x.T)[0].max(0).indices, Tensor)
    assert_type(torch.fft.rfft(x), Tensor)
    assert_type(torch.linalg.svd(x).S, Tensor)
    assert_type(x.shape[0] + x.size(1), int)
torch.no_such_name  # type: ignore[attr-defined]
nn.NoSuchLayer  # type: ignore[attr-defined]
x.no_such_method()  # type: ignore[attr-defined]
F.relu("text")  # type: ignore[arg-type]
"""


def test_a_type_checker_sees_every_public_name(tmp_path):
    pytest.importorskip("mypy")
    names = [path for path, _ in public_names()]
    names += [f"Tensor.{name}" for name in dir(stridewise.Tensor) if not name.startswith("_")]
    program = "\n".join([USER_PROGRAM, "import stridewise", *names])
    (tmp_path / "program.py").write_text(program)
    checked = python("-m", "mypy", "--strict", "program.py", cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout
