"""llama-bench's two tests on our Llama. `prepare` and `measure` run in a process of their own."""

import stridewise as torch
from benchmarks.workloads.llama import Llama, Shape
from stridewise.bench.measures import seconds_per_call, timed

REPOSITORY, SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", Shape(576, 1536, 9, 3, 30, 49_152)
DECODING, PROMPT = "tg64", "pp128"
TOKENS = {DECODING: 64, PROMPT: 128}

_prepared = {}


def published_weights():
    from huggingface_hub import hf_hub_download

    stored = torch.load(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {name.removeprefix("model."): weight.float() for name, weight in stored.items()}


def load(shape, weights, number_format="float32"):
    network = Llama(shape).eval()
    network.load_state_dict(weights | {"lm_head.weight": weights["embed_tokens.weight"]})
    if number_format.startswith("int"):
        torch.quantization.quantize_(network, weights=number_format, activations="int8")
        return network
    return network.to(getattr(torch, number_format))


def bind(test, network, tokens, wrap=torch.compile):
    """A call that runs a test, and returns a list of logits. Its cache just holds its tokens."""
    forward, tokens = wrap(network), torch.tensor(tokens[None, : TOKENS[test]])
    caches = network.empty_caches(tokens.size(1))
    steps = [(tokens, caches)]
    if test == DECODING:
        steps = [
            (token.clone(), caches, torch.tensor([position]))
            for position, token in enumerate(tokens.split(1, dim=1))
        ]
    return torch.no_grad()(lambda: [forward(*step) for step in steps])


def reference(network, tokens, tests):
    """The eager logits of each test."""
    return {
        test: torch.cat(bind(test, network, tokens, lambda same: same)()).numpy() for test in tests
    }


def divergence(actual, expected):
    """The mean KL divergence of the next token's distribution from the expected one."""
    actual, expected = (logits.double().log_softmax(-1) for logits in (actual, expected))
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def prepare(shape, weights_path, number_format, tokens, expected):
    """Compile and check the tests in `expected`. Returns the bytes of weights, and facts."""
    network, facts = load(shape, torch.load(weights_path), number_format), {}
    for test, logits in expected.items():
        _prepared[test] = bind(test, network, tokens)
        first_call, _ = timed(_prepared[test])
        error = divergence(torch.cat(_prepared[test]()), torch.tensor(logits))
        facts[test] = {"first_call": first_call, "divergence": error}
    distinct = {
        id(tensor.untyped_storage()): tensor.nbytes for tensor in network.state_dict().values()
    }
    return sum(distinct.values()), facts


def measure(test):
    """Tokens a second. As in llama-bench, a prompt is run once beforehand."""
    if test == PROMPT:
        _prepared[test]()
    return TOKENS[test] / seconds_per_call(_prepared[test])
