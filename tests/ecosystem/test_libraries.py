"""transformers, accelerate and peft on tiny random models. Nothing is downloaded."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

for package in ("torch", "transformers", "accelerate", "peft"):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed", allow_module_level=True)


def test_a_model_matches_pytorch(python, tmp_path):
    output = python("-m", "tools.sweep_models", "llama", "--cache", tmp_path, "--modes", "compiled")
    assert "1 of 1 types match" in output


@pytest.mark.slow
def test_models_match_pytorch(python, tmp_path):
    def sweep(types, mode):
        options = ["--cache", tmp_path, "--modes", mode]
        return python("-m", "tools.sweep_models", *types.split(), *options)

    dozen = "bart bert clip gpt2 llama mamba mixtral resnet t5 vit wav2vec2 whisper"
    output = sweep(dozen, "eager")
    assert "12 of 12 types match" in output and output.count("with tokens") >= 7
    assert "2 of 2 types match" in sweep("llama vit", "compiled")


def test_the_sweep_notices_differences():
    from tools.sweep_models import first_difference

    expected = {"output": np.array([1.0, -1e38]), "greedy tokens": np.array([5000])}
    assert first_difference(expected | {"output": np.array([1.0001, -1e38])}, expected) is None
    for wrong in ([1.01, -1e38], [np.nan, -1e38], [1.0, 0.0], [1.0], np.ones(2, np.float32)):
        assert "output" in first_difference(expected | {"output": np.array(wrong)}, expected)
    assert "tokens" in first_difference(expected | {"greedy tokens": np.array([5001])}, expected)
    assert "only one side" in first_difference({}, expected)


def test_fine_tuning(python, tmp_path):
    python(HERE / "fine_tuning.py", tmp_path / "theirs")
    python("-m", "stridewise", "run", HERE / "fine_tuning.py", tmp_path / "ours")
    ours, theirs = (dict(np.load(tmp_path / f"{side}.npz")) for side in ("ours", "theirs"))
    for name in theirs.keys() - {"unbroken", "resumed"}:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, err_msg=name)
    np.testing.assert_array_equal(ours["resumed"], ours["unbroken"])
    np.testing.assert_allclose(ours["merged"], ours["adapted"], atol=1e-5)
    for name in ("trained", "resumed", "adapted"):
        assert np.abs(ours[name] - ours["untrained"]).max() > 0.01, name


def test_the_example_and_the_pages_chat(standing_in):
    """The blocks marked `py` need a process of their own, so `test_docs.py` leaves them out."""
    text = (ROOT / "README.md").read_text() + (ROOT / "docs/ecosystem.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    blocks = [block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny") for block in blocks]
    output = standing_in(f"""
        import runpy, sys, tokenizers, transformers
        from tools import tiny_models

        words = {{f"w{{token}}": token for token in range(tiny_models.VOCABULARY)}}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w5")),
            chat_template="{{{{ messages[0].content }}}}",
        )
        tokenizer.save_pretrained("tiny")
        model = tiny_models.build("llama").model
        model.generation_config.eos_token_id = None
        model.save_pretrained("tiny")
        for more in ([], ["--compile"], ["--weights", "int8", "--compile"]):
            sys.argv[1:] = ["w7", "--model", "tiny", "--tokens", "2", *more]
            runpy.run_path({str(ROOT / "examples/chat.py")!r}, run_name="__main__")
        for block in {blocks!r}:
            exec(block)
    """)
    eager, compiled, quantized, *pages = output.splitlines()
    assert re.fullmatch(r"w\d+ w\d+", eager) and compiled == quantized == eager
    assert len(pages) == len(blocks) > 0 and all(re.match(r" ?w\d+ ", each) for each in pages)


@pytest.mark.slow
def test_quantized_models(python):
    python("-m", "stridewise", "run", HERE / "quantized_models.py")


@pytest.mark.slow
def test_compiled_models_are_accepted(python):
    python("-m", "stridewise", "run", HERE / "compiled_models.py")
