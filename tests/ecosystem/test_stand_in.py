"""The stand-in for `torch`, as a program meets it."""

import importlib
import shutil
import zipfile
from pathlib import Path

import pytest

import stridewise
from stridewise._stand_in.placeholders import PLACEHOLDERS
from stridewise._stand_in.substitutes import SUBSTITUTES

ROOT = Path(stridewise.__file__).parents[1]


def test_it_answers_as_the_release_that_it_follows(standing_in):
    standing_in("""
        import importlib.metadata, importlib.util
        import stridewise, torch
        from packaging.version import Version

        assert torch.__version__ == torch.version.__version__ == "2.13.0"
        assert (2, 6) <= torch.__version__ < "2.100" and Version(torch.__version__).minor == 13
        assert importlib.metadata.version("torch") == "2.13.0"
        assert "torch" in importlib.metadata.packages_distributions()["torch"]
        assert stridewise.__version__ == stridewise.version.__version__ != torch.__version__
        assert torch.Tensor is stridewise.Tensor and str(torch.float32) == "torch.float32"
        for name in ("torch", "torch.nn.functional", "torch.distributed", "torch.fx.node"):
            assert importlib.util.find_spec(name), name
        for name in ("torch.absent", "torch.nn.absent", "torch.nn.utils.absent", "torch_xla"):
            assert importlib.util.find_spec(name) is None, name
    """)


def test_children_have_it_too(standing_in):
    standing_in("""
        import multiprocessing, subprocess, sys
        import torch

        def doubled(x):
            return torch.__name__, torch.__version__, x * 2

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    name, version, y = pool.apply(doubled, [torch.ones(2)])
                assert (name, version, y.tolist()) == ("stridewise", "2.13.0", [2, 2]), method
            program = "import torch.nn as nn; print(nn.Linear.__module__)"
            assert subprocess.check_output([sys.executable, "-c", program]).startswith(b"stridew")
    """)


def test_an_application_installs_it_itself(python):
    program = """if True:
        import stridewise
        stridewise.install_as_torch()
        import torch
        stridewise.install_as_torch()
        import torch as again
        assert again is torch and torch.nn.Linear is stridewise.nn.Linear
    """
    python("-c", program)


def test_it_says_when_pytorch_came_first():
    pytest.importorskip("torch")
    with pytest.raises(RuntimeError, match="PyTorch has been imported already"):
        stridewise.install_as_torch()


def test_placeholders_can_be_named_but_not_used(standing_in):
    standing_in("""
        import importlib, typing
        import pytest, stridewise, torch
        from stridewise._stand_in.placeholders import PLACEHOLDERS

        for path, names in PLACEHOLDERS.items():
            module = importlib.import_module(path)
            assert eval(path) is module
            for name in names.split():
                with pytest.raises(NotImplementedError, match=f"{path}.{name} is only a"):
                    getattr(module, name)()

        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        class Sharded(FullyShardedDataParallel):
            kind: StateDictType | None = StateDictType.FULL_STATE_DICT
            other: typing.Optional[torch.fx.Node]

        assert not isinstance(torch.nn.Linear(1, 1), (Sharded, FullyShardedDataParallel))
        with pytest.raises(NotImplementedError, match="FullyShardedDataParallel"):
            Sharded()
        assert torch.jit.annotations.List is typing.List
        for name in ("fx", "_dynamo", "onnx", "Graph", "_foreach_add"):
            assert hasattr(torch, name) and not hasattr(stridewise, name), name
        assert not hasattr(stridewise.distributed, "fsdp") and "fx" not in dir(torch)
        assert not hasattr(stridewise.cuda, "CUDAGraph")
    """)


@pytest.mark.filterwarnings("ignore")
def test_it_adds_only_names_that_pytorch_has():
    pytest.importorskip("torch")
    added = [(path, names.split()) for path, names in PLACEHOLDERS.items()]
    strangers = [
        f"{path}.{name}"
        for path, names in [*added, *SUBSTITUTES.items()]
        for name in names
        if not hasattr(importlib.import_module(path), name)
    ]
    assert strangers == []


def test_missing_names_say_so(standing_in):
    standing_in("""
        import pytest, torch

        for name in ("torch.absent", "torch.fx.absent", "torch._C.absent"):
            with pytest.raises(AttributeError, match="absent.*Stridewise"):
                eval(name)
        for name in ("torch.absent", "torch.fx.absent", "torch.nn.utils.absent.deeper"):
            with pytest.raises(ModuleNotFoundError, match="absent.*Stridewise lacks"):
                __import__(name)
        with pytest.raises(OSError, match="built against PyTorch's C"):
            torch.ops.load_library("operators.so")
    """)


def test_patches_reach_us_and_can_be_undone(standing_in):
    standing_in("""
        from unittest import mock
        import stridewise, torch

        empty, register_fake = torch.empty, stridewise.library.register_fake
        with mock.patch("torch.empty") as patched, mock.patch("torch.library.register_fake"):
            assert torch.empty is stridewise.empty is patched
        assert torch.empty is stridewise.empty is empty
        assert stridewise.library.register_fake is register_fake

        import torch._inductor.config as config
        config.triton.cudagraphs = torch._dynamo.config.capture_scalar_outputs = True
        torch._dynamo.config.cache_size_limit *= 2
    """)


def test_pickles_open_without_it(standing_in, python, tmp_path):
    standing_in(f"""
        import copy, pickle, torch

        layer = torch.nn.Linear(2, 3)
        things = [layer, torch.float16, torch.Size([2]), torch.relu, torch.__version__]
        assert pickle.loads(pickle.dumps(things))[1:] == copy.deepcopy(things)[1:] == things[1:]
        assert pickle.loads(b"ctorch.nn.modules.linear\\nLinear\\n.") is torch.nn.Linear
        with open({str(tmp_path / "things")!r}, "wb") as file:
            pickle.dump(things, file)
    """)
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[1:3], *sys.modules)"
    output = python("-c", program, tmp_path / "things")
    assert output.startswith("[stridewise.float16, stridewise.Size([2])]")
    assert "torch" not in output.split()


def test_a_wheel_has_what_children_need(python, tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "stridewise", tmp_path / "stridewise", ignore=ignore)
    build = "import os, sys, setuptools.build_meta as m; os.chdir(sys.argv[1]); m.build_wheel('.')"
    python("-c", build, tmp_path)
    names = zipfile.ZipFile(*tmp_path.glob("*.whl")).namelist()
    assert "stridewise/_stand_in/site/torch.py" in names
    assert "stridewise/_stand_in/site/torch-2.13.0.dist-info/METADATA" in names
    assert not [name for name in names if name.startswith("torch")]
