import dataclasses
import functools
import itertools

import pytest

import stridewise as torch

pytest.importorskip("tqdm")

from examples import char_gpt

TEXT = "the quick brown fox jumps over the lazy dog. " * 20
TINY = char_gpt.Config(
    alphabet="".join(sorted(set(TEXT))),
    steps=8,
    context=8,
    width=16,
    heads=2,
    layers=1,
    dropout=0.1,
    batch_size=4,
)
CODES = char_gpt.encode(TEXT, TINY.alphabet)


def new_run(seed=0, **changes):
    torch.manual_seed(seed)
    return char_gpt.Run(dataclasses.replace(TINY, **changes))


def new_step(compiled):
    return torch.compile(char_gpt.train_step, fullgraph=True) if compiled else char_gpt.train_step


def interrupted(step, after):
    calls = itertools.count()

    def stopping_step(*args):
        if next(calls) == after:
            raise KeyboardInterrupt
        return step(*args)

    return stopping_step


def outcome(run):
    return run.model.state_dict(), run.optimizer.state_dict()["state"], torch.get_rng_state()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(char_gpt, "CHECKPOINT_INTERVAL", 3)
    path = tmp_path / "run.ckpt"
    whole, step = new_run(), new_step(compiled)
    whole.train(step, CODES, None)
    expected = outcome(whole)

    with pytest.raises(KeyboardInterrupt):
        new_run().train(interrupted(step, after=4), CODES, path)
    resumed = new_run(seed=1)
    resumed.resume(path)
    assert resumed.steps_done == 3
    resumed.train(new_step(compiled), CODES, path)
    torch.testing.assert_close(outcome(resumed), expected, rtol=0, atol=0)


def test_compiled_training_follows_eager_training():
    losses = []
    for compiled in (False, True):
        run = new_run()
        run.train(new_step(compiled), CODES, None)
        losses.append(char_gpt.mean_loss(run.model, CODES))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_a_whole_step_is_one_graph():
    run = new_run()
    batch = char_gpt.random_batch(CODES, TINY)
    report = torch.explain(char_gpt.train_step)(run.model, run.optimizer, batch)
    assert not report.breaks
    assert len(report.graphs) == 1


def test_the_model_learns_a_sentence():
    run = new_run(steps=100, batch_size=16, learning_rate=0.03, dropout=0.0)
    run.train(char_gpt.train_step, CODES, None)
    assert char_gpt.sample(run.model, "the quick", 36, temperature=0.01) == TEXT[:45]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the example on a file of text, with a small model and a checkpoint."""
    monkeypatch.setattr(char_gpt, "Config", functools.partial(dataclasses.replace, TINY))
    text, checkpoint = tmp_path / "text.txt", tmp_path / "run.ckpt"
    text.write_text(TEXT)
    fixed = [str(text), "--checkpoint", str(checkpoint), "--no-compile", "--sample", "20"]
    return lambda *arguments: char_gpt.main([*fixed, *arguments])


def test_the_command_resumes_only_the_same_run(command, capsys):
    command("--steps", "2")
    first = capsys.readouterr().out
    command("--steps", "2", "--seed", "1")
    assert capsys.readouterr().out == first
    with pytest.raises(SystemExit, match="it has steps=2, and this run has 3"):
        command("--steps", "3")


@pytest.mark.parametrize(
    ("filename", "contents", "message"),
    [
        ("text.txt", b"short", "the text has 5 characters, and needs 90"),
        ("text.txt", b"\xff\xfe", "cannot read .* as UTF-8 text"),
        ("run.ckpt", b"some other kind of file", "cannot resume from .* not a checkpoint"),
    ],
)
def test_bad_files_are_explained(command, tmp_path, filename, contents, message):
    (tmp_path / filename).write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        command()


def test_another_checkpoint_is_not_overwritten(command, tmp_path):
    torch.save([1], tmp_path / "run.ckpt")
    with pytest.raises(SystemExit, match="not saved by this example"):
        command()
    assert torch.load(tmp_path / "run.ckpt") == [1]
