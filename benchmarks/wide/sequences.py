"""The parts of sequence models that are not dense layers."""

import numpy as np

from benchmarks.wide.program import as_a_sample, but_for_near_ties, integers, program
from stridewise.bench.measures import relative_error


@program(
    lambda random, *shape: [random.normal(*shape, 64), random.normal(*shape, 128)],
    tiny=(2, 3),
    usual=(16, 50),
    network=lambda torch: torch.nn.LSTM(64, 128, batch_first=True),
)
def lstm_gradients(torch, lstm, x, target):
    loss = torch.nn.functional.mse_loss(lstm(x)[0], target)
    return loss.detach(), *torch.autograd.grad(loss, list(lstm.parameters()))


def _utterances(random, frames, batch, letters):
    lengths = [frames - integers(random, frames // 4, batch), np.full(batch, letters)]
    return [random.normal(frames, batch, 30), 1 + integers(random, 29, batch, letters), *lengths]


@program(_utterances, tiny=(8, 2, 2), usual=(100, 16, 20), differentiated=1, tolerance=1e-3)
def ctc_gradients(torch, logits, targets, frames, letters):
    loss = torch.nn.functional.ctc_loss(logits.log_softmax(-1), targets, frames, letters)
    return loss.detach(), *torch.autograd.grad(loss, logits)


@program(
    lambda random, *shape: [2 * random.normal(*shape)],
    tiny=(30, 60),
    usual=(32, 32_000),
    measures=(relative_error, as_a_sample),
)
def top_k_sampling(torch, logits):
    best, tokens = logits.topk(50, dim=-1)
    probabilities = torch.softmax(best / 0.8, dim=-1)
    return probabilities, tokens.gather(-1, torch.multinomial(probabilities, 1))


@program(
    lambda random, *shape: [3 * random.normal(*shape)],
    tiny=(3, 20),
    usual=(4, 32_000),
    measures=(but_for_near_ties,),
    tolerance=1e-3,
)
def nucleus_filter(torch, logits):
    ordered, order = logits.sort(dim=-1, descending=True)
    probabilities = ordered.softmax(-1)
    is_beyond = probabilities.cumsum(-1) - probabilities > 0.9
    return logits.masked_fill(is_beyond.scatter(1, order, is_beyond), -1e9).softmax(-1)


def _experts(random, tokens, width):
    shapes = (width, 8), (8, width, 2 * width), (8, 2 * width, width)
    return [random.normal(tokens, width), *(random.normal(*each) / width**0.5 for each in shapes)]


@program(_experts, tiny=(20, 4), usual=(1024, 128), measures=(but_for_near_ties,))
def mixture_of_experts(torch, x, router, up, down):
    weights, chosen = (x @ router).softmax(-1).topk(2, dim=-1)
    weights = weights / weights.sum(-1, keepdim=True)
    out = torch.zeros_like(x)
    for expert in range(8):
        tokens, slots = torch.where(chosen == expert)
        hidden = torch.nn.functional.silu(x[tokens] @ up[expert])
        out.index_add_(0, tokens, hidden @ down[expert] * weights[tokens, slots, None])
    return out


def _heads(random, batch, length):
    angles = np.outer(np.arange(length), 1e4 ** -np.linspace(0, 1, 32))
    return [*random.normal(2, batch, length, 8, 64), np.exp(1j * angles).astype(np.complex64)]


@program(_heads, tiny=(2, 3), usual=(4, 512))
def complex_rotary(torch, queries, keys, turns):
    def rotate(x):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(3)

    return rotate(queries), rotate(keys)


@program(
    lambda random, *shape: [*random.normal(2, *shape), random.normal(shape[-1])],
    tiny=(30, 8),
    usual=(1024, 768),
    measures=(as_a_sample,),
)
def bfloat16_dropout(torch, x, residual, weight):
    functional = torch.nn.functional
    hidden = functional.dropout(functional.gelu(x.bfloat16()), 0.1) + residual.bfloat16()
    return functional.layer_norm(hidden, weight.shape, weight.bfloat16()).float().abs()
