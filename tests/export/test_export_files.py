"""Saved programs: they outlive their source and this release, and damage is always noticed."""

import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import stridewise as torch
from stridewise.export import Dim, _format, _vocabulary, export, load, save
from stridewise.serialization import container
from tests.export.models import MODELS, Cache, mlp, saved

HERE = Path(__file__).parent


def test_a_fresh_process_runs_it_without_the_source(tmp_path):
    model, x = mlp(), torch.randn(5, 6)
    save(export(model, (x[:2],), dynamic_shapes=[{0: Dim("n")}]), tmp_path / "mlp.program")
    torch.save((x, model(x).detach()), tmp_path / "data")
    script = (
        f"import sys; sys.path.insert(0, {str(HERE.parent.parent)!r}); import stridewise as torch;"
        "x, y = torch.load('data');"
        "torch.testing.assert_close(torch.export.load('mlp.program').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


STORED_INSTRUCTIONS = {
    1: """convert neg abs floor ceil trunc round signbit bitwise_not sqrt exp exp2 expm1 log log2
        log10 log1p erf erfc lgamma sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh""",
    2: """add sub mul div pow maximum minimum eq ne lt le gt ge floor_divide trunc_divide remainder
        fmod atan2 hypot copysign nextafter bitwise_and bitwise_or bitwise_xor bitwise_left_shift
        bitwise_right_shift""",
    3: "where",
}


def test_the_instructions_that_files_hold_keep_their_names():
    for arity, names in STORED_INSTRUCTIONS.items():
        assert {tuple(_vocabulary.FORMS[name].inputs) for name in names.split()} == {(arity,)}
    assert "philox" not in _vocabulary.FORMS


def test_extra_files_come_back():
    file, texts = io.BytesIO(), {}
    save(export(lambda x: x + 1, (torch.ones(1),)), file, extra_files={"labels": "caf\xe9"})
    file.seek(0)
    load(file, extra_files=texts)
    assert texts == {"labels": "caf\xe9"}


@pytest.fixture(scope="module")
def files():
    """Between them, they have every kind of operation."""
    result = {"cache": saved(export(Cache(), (torch.ones(1, 3), torch.tensor([0]))))}
    for name, (make, make_input, example, dynamic, _) in MODELS.items():
        result[name] = saved(export(make(), (make_input(*example),), dynamic_shapes=[dynamic]))
    return result


def rewritten(data, change):
    """The file with another program, and the checksum to match."""
    metadata, entries = container.read(io.BytesIO(data), len(data), True)
    arrays = {name: x.data.view(x.dtype).reshape(x.shape) for name, x in entries.items()}
    document = json.loads(metadata["program"])
    weights = [arrays[name] for name in _format._entry_names(document)]
    change(document)
    text = json.dumps(document)
    metadata.update(program=text, checksum=_format.checksum(text, weights))
    header, parts = container.lay_out(metadata, arrays)
    return io.BytesIO(b"".join([header, *map(bytes, parts)]))


def test_truncation_and_flipped_bits_are_noticed(files):
    data, generator = files["mlp"], random.Random(0)
    for end in (0, 5, 100, len(data) - 1):
        with pytest.raises(RuntimeError, match=r"cannot load the file: it is (not a|truncated)"):
            load(io.BytesIO(data[:end]))
    for at in (*generator.sample(range(len(data)), 200), len(data) - 1):
        damaged = bytearray(data)
        damaged[at] ^= 1 << generator.randrange(8)
        with pytest.raises(RuntimeError, match="cannot load the file"):
            load(io.BytesIO(damaged))


def test_other_files_are_told_apart(files, tmp_path):
    torch.save({"x": torch.ones(1)}, tmp_path / "checkpoint")
    with pytest.raises(RuntimeError, match=r"checkpoint': it holds no exported program"):
        load(tmp_path / "checkpoint")
    with pytest.raises(RuntimeError, match="has version 9, and this release reads 1"):
        load(io.BytesIO(files["mlp"].replace(b'"version":"1"', b'"version":"9"')))


def operation(document, op, nth=0):
    return [each for each in document["graphs"][-1]["operations"] if each["op"] == op][nth]


def widen(document):
    document["dims"][-1]["max"] += 1
    document["graphs"][-1]["ranges"][document["dims"][-1]["name"]][1] += 1


def hundreds(shift):
    return {"divide": [[1, "width"], [shift]], "by": 100}


SPIKE = [[100, hundreds(1)], [-100, hundreds(0)]]  # It is 0 for all but a few widths.


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mlp", lambda d: operation(d, "as_strided").update(offset=1), "beyond the end"),
        ("mlp", lambda d: operation(d, "as_strided").update(offset=-1), "before the start"),
        ("mlp", lambda d: operation(d, "as_strided").update(offset=2**64), "too large"),
        ("mlp", lambda d: operation(d, "as_strided", 1).update(strides=[1, 1]), "beyond the end"),
        ("mlp", lambda d: operation(d, "matmul").update(inputs=[0, 1]), "inner sizes differ"),
        ("mlp", lambda d: operation(d, "add").update(inputs=[0, 99]), "does not come before"),
        ("mlp", lambda d: operation(d, "add").update(op="eval"), "unknown operation 'eval'"),
        ("mlp", lambda d: operation(d, "weight").update(shape=[17, 6]), "not the weight's"),
        ("mlp", lambda d: d["inputs"][0].update(shape=[[[1, "batch"]], 5]), "lacks the shape"),
        ("cnn", lambda d: operation(d, "convolution").update(padding=[1, 0]), "wrong shape"),
        ("cnn", lambda d: operation(d, "convolution").update(groups=2), "channels do not agree"),
        ("cnn", lambda d: operation(d, "as_strided").update(offset=SPIKE), "width=99"),
        ("cache", lambda d: d["graphs"][0]["writes"][0].__setitem__(0, 0), "from its target"),
    ],
)
def test_a_graph_that_could_leave_its_tensors_is_refused(files, name, change, message):
    with pytest.raises(RuntimeError, match=f"cannot load the file: .*{message}"):
        load(rewritten(files[name], change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 1}, "beyond its data"),
        ({"strides": [0]}, "gaps"),
        ({"memory": "x"}, "malformed"),
    ],
)
def test_a_weight_that_could_leave_its_memory_is_refused(change, message):
    data = (HERE / "version2.program").read_bytes()
    with pytest.raises(RuntimeError, match=f"cannot load the file: .*{message}"):
        load(rewritten(data, lambda d: d["weights"]["b"].update(change)))


def test_a_wider_range_than_a_table_has_is_refused():
    table, shapes = torch.randn(9), [{0: Dim("n", max=9)}]
    data = saved(export(lambda x: x + table[: x.shape[0]], (torch.ones(4),), dynamic_shapes=shapes))
    with pytest.raises(RuntimeError, match="beyond the end of its source when n=10"):
        load(rewritten(data, widen))


def test_without_its_checks_a_gather_still_stays_inside():
    data = saved(export(lambda x, at: x[at], (torch.ones(3), torch.tensor([0, 1]))))
    module = load(rewritten(data, lambda d: d["graphs"][0].update(checks=[]))).module()
    picked = module(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2**40, -(2**40)]))
    assert set(picked.tolist()) <= {1, 2, 3}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


def mutate(document, generator):
    container, key = generator.choice(list(places(document)))
    old = container[key]
    similar = [old + 1, old - 1, old * 2] if type(old) is int else []
    others = [None, "x", "int64", -1, 0, 1, 2**70, 1.5, True, [], {}, [[1, "x"]], [old]]
    container[key] = generator.choice(similar * 4 + others)


@pytest.mark.parametrize("name", [*MODELS, "cache"])
def test_any_change_gives_a_clear_error_or_a_valid_program(files, name):
    generator, refused = random.Random(1), 0
    for _ in range(40):
        try:
            assert str(load(rewritten(files[name], lambda d: mutate(d, generator))))
        except RuntimeError as error:
            assert str(error).startswith("cannot load the file: ")
            refused += 1
    assert refused > 25
