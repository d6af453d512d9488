import argparse
import sys

import numpy as np
import pytest

import stridewise
from benchmarks import language
from benchmarks.harness import bandwidth
from benchmarks.harness.llama_cpp import PROGRAMS, LlamaCpp
from benchmarks.workloads import language_workloads as workloads
from benchmarks.workloads.language_workloads import DECODING, PROMPT, TOKENS
from benchmarks.workloads.llama import Llama, Shape

SHAPE = Shape(width=64, hidden=96, heads=4, key_heads=2, depth=2, words=37)
TEXT = np.random.default_rng(0).integers(SHAPE.words, size=max(TOKENS.values()))


@pytest.fixture
def weights():
    stridewise.manual_seed(0)
    weights = Llama(SHAPE).state_dict()
    weights["embed_tokens.weight"] = weights.pop("lm_head.weight") / 8
    return weights


def test_the_network_is_transformers_llama(weights):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    settings = transformers.LlamaConfig(
        vocab_size=SHAPE.words,
        hidden_size=SHAPE.width,
        intermediate_size=SHAPE.hidden,
        num_hidden_layers=SHAPE.depth,
        num_attention_heads=SHAPE.heads,
        num_key_value_heads=SHAPE.key_heads,
        rms_norm_eps=SHAPE.epsilon,
        rope_theta=SHAPE.rope_base,
        tie_word_embeddings=True,
    )
    theirs = transformers.LlamaForCausalLM(settings).requires_grad_(False)
    theirs.model.load_state_dict({name: torch.tensor(x.numpy()) for name, x in weights.items()})
    (expected,) = theirs(torch.tensor(TEXT[None])).logits.numpy()
    ours = workloads.reference(workloads.load(SHAPE, weights), TEXT, TOKENS)
    np.testing.assert_allclose(ours[DECODING], expected[: TOKENS[DECODING]], atol=1e-5)
    np.testing.assert_allclose(ours[PROMPT], expected[-1:], atol=1e-5)


@pytest.mark.slow
def test_a_run_checks_and_times_each_format(weights, monkeypatch):
    monkeypatch.setattr(bandwidth, "BYTES_PER_TRIAL", 1)
    options = argparse.Namespace(llama=None, formats=list(language.FORMATS), tests=TOKENS, rounds=2)
    rows = language.run(options, SHAPE, weights, TEXT)
    assert [len(row["ours"]) for row in rows] == [2] * 8
    assert language.faults(rows) == []
    sizes = [row["bytes"] for row in rows if row["test"] == PROMPT]
    assert sizes[0] == sum(weight.nbytes for weight in weights.values())
    assert sizes == sorted(set(sizes), reverse=True)


def test_the_best_setting_counts_and_a_wrong_result_is_a_fault():
    row = {"format": "bfloat16", "test": DECODING, "bytes": 1, "first_call": 1, "divergence": 0.5}
    rates = {"ours": [30], "llama.cpp": {"F16": [9, 10, 99], "BF16 flash": [20, 20, 20]}}
    text = "\n".join(language.sections([row | rates | {"bandwidth_limit": 40}]))
    assert "20.0 | BF16 flash | 1.50x | 40 |" in " ".join(text.split())
    assert "FAULT: bfloat16 tg64 diverges from float32 by 0.5" in text


def test_missing_binaries_are_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        language.main([f"--llama={tmp_path}"])
    assert f"there is no llama-bench in {tmp_path}" in capsys.readouterr().err


def test_a_failure_of_llama_cpp_gives_its_message(tmp_path):
    program = tmp_path / PROGRAMS[0]
    program.write_text(f"#!{sys.executable}\nraise SystemExit('no such instruction')")
    program.chmod(0o700)
    with pytest.raises(RuntimeError, match="llama-bench failed with status 1:\nno such instr"):
        LlamaCpp(tmp_path, tmp_path)
