"""Weights that are views of one tensor: the model itself says what a program must do."""

import copy
import io
import random
import shutil
from pathlib import Path

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.export import Dim, ExportError, export, load
from stridewise.testing import assert_close
from tests.export.models import mlp, reloaded, saved
from tests.export.native import Built

SIZES = (1, 1, 5, 2, 8, 3)


class Views(nn.Module):
    """Its attributes are views of one tensor. The first letter of a name says of which kind."""

    def __init__(self, step, **views):
        super().__init__()
        self.step, pool = step, torch.arange(24.0)
        for name, view in views.items():
            if name.startswith("p"):
                self.register_parameter(name, nn.Parameter(view(pool), requires_grad=False))
            elif name.startswith("c"):
                setattr(self, name, view(pool))
            else:
                self.register_buffer(name, view(pool), persistent=name.startswith("b"))

    def forward(self, x):
        return self.step(self, x, x.shape[0]) * 1


def assigns(model, x, n):
    model.b = model.b + x.sum()
    return model.b + model.b_start


def totals():
    return Views(lambda m, x, n: m.b[:n].add_(x), b_head=lambda t: t[4:6], b=lambda t: t[4:12])


MODELS = {
    "a part has a second name": totals,
    "the names are hidden": lambda: Views(
        lambda m, x, n: m.c[:n].add_(x), c_head=lambda t: t[:2], c=lambda t: t[:8]
    ),
    "one is written and one is read": lambda: Views(
        lambda m, x, n: m.b[:n].add_(x) + m.n[:n], b=lambda t: t[3:11], n=lambda t: t[5:13]
    ),
    "the written one has gaps": lambda: Views(
        lambda m, x, n: m.b[:n].mul_(2) + x, b=lambda t: t[1::3], b_row=lambda t: t[3:9]
    ),
    "parameters lie side by side": lambda: Views(
        lambda m, x, n: x * m.p[:n] + m.p_more[:n], p=lambda t: t[:8], p_more=lambda t: t[16:]
    ),
    "a transpose is tied": lambda: Views(
        lambda m, x, n: x * m.p_back[:n, 1] + m.p[0, :n],
        p=lambda t: t.view(3, 8),
        p_back=lambda t: t.view(3, 8).t(),
    ),
    "other dtypes look on": lambda: Views(
        lambda m, x, n: m.b[:n].add_(x),
        b_bytes=lambda t: t.view(torch.uint8)[7:21],
        b=lambda t: t[2:10],
        b_long=lambda t: t.view(torch.int64)[2:],
        b_none=lambda t: t[5:5],
    ),
    "an assignment ends the sharing": lambda: Views(
        assigns, b=lambda t: t[:8], b_start=lambda t: t[:8]
    ),
    "a graph reads past the only name": lambda: Views(
        lambda m, x, n: m.b.as_strided((n,), (1,)).add_(x), b=lambda t: t[2:4]
    ),
}
EACH_MODEL = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def exported(model):
    return export(model, (torch.ones(3),), dynamic_shapes=[{0: Dim("n", max=8)}])


def assert_follows(module, model):
    for size in SIZES:
        x = torch.arange(1.0, size + 1)
        assert_close(module(x), model(x))
        assert_close(dict(module.state_dict()), dict(model.state_dict()))


@EACH_MODEL
@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["fresh", "reloaded"])
def test_results_and_state_follow_the_model(make, prepare):
    program = prepare(exported(make()))
    module, model = program.module(), make()
    assert_follows(module, model)
    assert_follows(*copy.deepcopy((module, model)))
    state = {name: torch.full_like(x, 3) for name, x in model.state_dict().items()}
    for each in (module, model):
        each.load_state_dict(state)
    assert_follows(module, model)


def test_each_module_has_its_own_memory():
    program = exported(totals())
    for _ in range(2):
        assert_follows(program.module(), totals())
    assert_close(program.state_dict, dict(totals().state_dict()))


@EACH_MODEL
@pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
def test_a_built_program_follows_the_model(make, tmp_path):
    built, model = Built(reloaded(exported(make())), tmp_path), make()
    for size in SIZES:
        x = torch.arange(1.0, size + 1)
        built.check([size], [x], model(x))


def test_replacing_a_shared_weight_is_an_error():
    module = exported(totals()).module()
    module.b_head = torch.zeros(2)
    with pytest.raises(RuntimeError, match="b_head was replaced"):
        module(torch.ones(1))


def test_an_assignment_that_changes_what_is_shared_is_refused():
    def parts(model, x, n):
        model.b = model.b.add_(1) + x.sum()
        return model.b_head

    with pytest.raises(ExportError, match="assigns to b, which shares memory with b_head"):
        exported(Views(parts, b=lambda t: t, b_head=lambda t: t[:2]))

    def joins(model, x, n):
        model.b_last = model.b.add_(x.sum())
        return model.b_last

    with pytest.raises(ExportError, match="makes b_last share memory with b"):
        exported(Views(joins, b=lambda t: t, b_last=torch.clone))


def test_a_weight_that_a_hook_assigns_does_not_overwrite_its_source():
    model, x = nn.utils.spectral_norm(nn.Linear(3, 3)).eval(), torch.ones(3)
    weight, module = model.weight, export(model, (x,)).module()
    assert model.weight is weight
    assert_close(module(x), model(x))
    assert_close(dict(module.state_dict()), dict(model.state_dict()))


def test_only_shared_memory_needs_version_2():
    assert b'"version":"2"' in saved(exported(totals()))
    apart = Views(lambda m, x, n: m.b[:n].add_(x), b=lambda t: t[:8], b_rest=lambda t: t[8:])
    for program in (exported(apart), export(mlp(), (torch.ones(1, 6),))):
        assert b'"version":"1"' in saved(program)


def test_a_file_of_version_2_still_opens():
    """It holds `totals`, and must never be written again."""
    assert_follows(load(Path(__file__).with_name("version2.program")).module(), totals())


def test_flipped_bits_are_noticed():
    data = saved(exported(totals()))
    for at in range(len(data)):
        damaged = bytearray(data)
        damaged[at] ^= 1 << random.Random(at).randrange(8)
        with pytest.raises(RuntimeError, match="cannot load the file"):
            load(io.BytesIO(damaged))
