"""Programs with scans, sorts and scatters that reduce, which version 4 of the format stores.

The file must never be written again: every later release has to run it as it is.
"""

import shutil
from pathlib import Path

import pytest
import safetensors

import stridewise as torch
from stridewise.export import Dim
from tests.compiled import assert_same, noise
from tests.export.native import Built
from tests.export.test_export_files import rewritten

FILE = Path(__file__).with_name("version4.program")


def everything(x):
    totals = [x.cumsum(1), x.cumprod(0), x.logcumsumexp(1), *x.cummax(1), x.cummin(0).values]
    order = x.argsort(1, descending=True)
    ranks = [order, *x.topk(2, 1, largest=False), *x.median(1), *x.kthvalue(2, 0)]
    reduced = [x.scatter_reduce(1, order // 2, x, how) for how in ("prod", "amax", "amin")]
    return [
        each.contiguous() for each in (*totals, *ranks, *reduced, (x > 0).nonzero_static(size=5))
    ]


def exported():
    shapes = [{1: Dim("length", min=8, max=500)}]
    return torch.export.export(everything, (noise(3, 20),), dynamic_shapes=shapes)


def version_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()["version"]


def test_the_first_such_file_still_gives_the_same_results():
    module = torch.export.load(FILE).module()
    assert version_of(FILE) == "4"
    for x in (noise(3, 9), noise(3, 77).round(decimals=1)):
        assert_same(module(x), everything(x))


def test_only_programs_that_need_the_version_have_it(tmp_path):
    for function, version in [(torch.exp, "1"), (torch.msort, "4")]:
        torch.export.save(torch.export.export(function, (noise(3, 20),)), tmp_path / "program")
        assert version_of(tmp_path / "program") == version


def test_a_program_is_saved_and_loaded(tmp_path):
    torch.export.save(exported(), tmp_path / "program")
    x = noise(3, 300).round(decimals=1)
    assert_same(torch.export.load(tmp_path / "program").module()(x), everything(x))


@pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
def test_a_built_program_matches_at_every_size(tmp_path):
    built = Built(torch.export.load(FILE), tmp_path)
    for length in (8, 33, 500):
        x = noise(3, length).round(decimals=1)
        built.check([length], [x], tuple(everything(x)))


@pytest.mark.parametrize(
    ("op", "change", "problem"),
    [
        ("cumsum", {"dim": 2}, "bad dim"),
        ("recurrence", {"shape": [3, 8]}, "shapes or dtypes differ"),
        ("ranked", {"dim": 5}, "bad dim"),
        ("ranked", {"shape": [3, 9]}, "more elements than there are"),
        ("ranked", {"shape": [4, 2]}, "wrong shape"),
        ("ranked", {"finds_nan": True}, "only one rank"),
        ("ranked", {"dtype": "int32"}, "wrong dtype"),
        ("true_positions", {"shape": [5, 2]}, "needs vectors"),
        ("scatter_amax", {"shape": [3, 8]}, "changes its target"),
    ],
)
def test_a_malformed_operation_is_refused(op, change, problem):
    def edit(document):
        next(x for x in document["graphs"][0]["operations"] if x["op"] == op).update(change)

    with pytest.raises(RuntimeError, match=problem):
        torch.export.load(rewritten(FILE.read_bytes(), edit))
