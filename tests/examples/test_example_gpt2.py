import dataclasses
import json

import pytest

import stridewise as torch

pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

from examples import gpt2

TINY = gpt2.Config(vocab_size=26, n_positions=16, n_embd=16, n_head=2, n_layer=2)
DISTILGPT2 = "distilbert/distilgpt2"

# What transformers 5.27 generates greedily, on PyTorch 2.13.
CONTINUATIONS = [
    (
        [464, 3616, 286, 1204, 318],  # The meaning of life is
        [284, 307, 7247, 355, 257, 2187, 11, 290, 284, 307,
         7247, 355, 257, 2187, 11, 290, 284, 307, 7247, 355],
    ),
    (
        [818, 16450, 11, 262, 717, 5384, 11406, 319],  # In 1969, the first humans landed on
        [262, 8824, 13, 383, 717, 5384, 11406, 319, 262, 8824,
         13, 383, 717, 5384, 11406, 319, 262, 8824, 13, 383],
    ),
]  # fmt: skip


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = gpt2.GPT2(TINY)
    # With larger embeddings, a random model only repeats its last token.
    torch.nn.init.normal_(model.wte.weight, std=0.1)
    return model


@pytest.fixture
def folder(model, tmp_path):
    """The tiny model in the published layout, with a token for each letter."""
    safetensors = pytest.importorskip("safetensors.numpy")
    weights = {
        f"transformer.{name}": (weight.t() if ".c_" in name else weight).numpy().copy()
        for name, weight in model.state_dict().items()
    }
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    settings = {"model_type": "gpt2", **dataclasses.asdict(TINY)}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    vocabulary = {chr(ord("a") + token): token for token in range(TINY.vocab_size)}
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def generate_without_caching(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        length = len(tokens)
        logits = model(torch.tensor(tokens), torch.arange(length), model.new_caches(length))
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_cache_changes_no_token(model, compiled):
    step = torch.compile(gpt2.decode, fullgraph=True) if compiled else gpt2.decode
    expected = generate_without_caching(model, [3, 1, 4], 13)
    assert len(set(expected)) > 3
    assert gpt2.generate(model, step, [3, 1, 4], 13) == expected


def test_every_decoding_step_is_the_same_graph(model):
    caches = model.new_caches(8)
    with torch.no_grad():
        first, second = (
            torch.explain(gpt2.decode)(model, torch.tensor([n]), torch.tensor([n]), caches)
            for n in (2, 5)
        )
    assert not first.breaks
    assert len(first.graphs) == 1
    assert first.graphs == second.graphs


def test_the_command_continues_a_prompt(model, folder, capsys):
    gpt2.main(["dbe", "--tokens", "6", "--model", str(folder)])
    letters = [chr(ord("a") + token) for token in generate_without_caching(model, [3, 1, 4], 6)]
    assert capsys.readouterr().out.splitlines()[-1] == "dbe" + "".join(letters)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["abc", "--tokens", "0"], "at least 1"),
        (["abc", "--tokens", "14"], "3 tokens and 14 new ones are more than the 16"),
    ],
)
def test_bad_arguments_are_explained(folder, capsys, arguments, message):
    with pytest.raises(SystemExit):
        gpt2.main([*arguments, "--model", str(folder)])
    assert message in capsys.readouterr().err


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"config\.json does not exist"):
        gpt2.main(["--model", str(tmp_path)])


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        for filename in ("config.json", "model.safetensors"):
            gpt2.fetch(DISTILGPT2, filename)
    except Exception as error:  # Each version of the client has its own errors for the network.
        pytest.skip(f"cannot download {DISTILGPT2}: {error}")
    return gpt2.load_model(DISTILGPT2)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("prompt", "expected"), CONTINUATIONS)
@pytest.mark.sweep(one_in=2)
def test_distilgpt2_gives_the_tokens_of_transformers(distilgpt2, prompt, expected, compiled):
    step = torch.compile(gpt2.decode, fullgraph=True) if compiled else gpt2.decode
    assert gpt2.generate(distilgpt2, step, prompt, 20) == expected
