"""The benchmark suites, a GPT's training and random programs, against eager mode on the CPU."""

import copy
import dataclasses

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from benchmarks.workloads import networks
from benchmarks.workloads.gpu_workloads import FEATURES
from stridewise.bench.workloads import Random
from tests.cuda import fuzz
from tests.cuda.comparing import WORKLOADS, assert_workload_matches, least_size
from tests.cuda.devices import ORDERS
from tools.fuzz import failure

# Large enough for several blocks, for several warps in a row, and for tiles; and none is round.
ODD_SIZES = {
    "gelu": (67, 259),
    "black_scholes": (10_007,),
    "layer_norm": (37, 1028),
    "softmax": (3, 131),
    "rotary": (3, 13, 192),
    "transposed_add": (101, 101),
    "column_sums": (777, 67),
    "stencil": (53, 132),
    "n_body": (151,),
    "small_ops": (1, 1001),
    "mlp_training": (75, 1, 301, 43, 2, 13),
    "block_inference": (3, 37, 45, 5),
    "block_token": (3, 133, 45, 5),
    "block_training": (3, 19, 45, 5),
    "small_cnn": (3, 17, 7, 2, 1, 13, 3),
    "unrolled_lstm": (5, 3, 11, 37),
    "gpt2_prefill": (3, 19, 45, 5, 1, 1013, 64),
    "gpt2_decode": (3, 61, 45, 5, 1, 1013, 64),
    "resnet18": (3, 37, 5, 2, 1, 11, 7),
}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_a_workload_at_its_least_size(gpu, workload):
    assert_workload_matches(workload, workload.arrays(least_size(workload)))


@pytest.mark.parametrize("workload", FEATURES, ids=lambda workload: workload.name)
def test_a_feature_at_its_least_size(gpu, workload):
    tolerance = 2e-3 if workload.name == "half_products" else 2e-4
    assert_workload_matches(workload, workload.arrays("tiny"), tolerance=tolerance)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", ODD_SIZES)
def test_a_workload_at_an_odd_size(gpu, name):
    workload = dataclasses.replace(WORKLOADS[name], dimensions={"tiny": ODD_SIZES[name]})
    assert_workload_matches(workload, workload.arrays("tiny"))


def test_a_gpt_trains_as_on_the_cpu(gpu):
    def train(model, tokens, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)

        @wrap
        def step(tokens):
            x = model.wte(tokens[:, :-1]) + model.wpe(torch.arange(9, device=tokens.device))
            for layer in model.h:
                x = F.dropout(layer(x), 0.1)
            logits = F.linear(model.ln_f(x), model.wte.weight)
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        torch.manual_seed(1)
        losses = []
        for order in [*ORDERS.values()] * (6 // len(ORDERS)):
            with order():
                losses.append(step(tokens).item())
        return step, losses, [each.detach().cpu() for each in model.parameters()]

    torch.manual_seed(0)
    model = networks.gpt2(torch, 24, 2, 2, 37, 16)
    tokens = torch.tensor(Random().generator.integers(37, size=(3, 10)))
    step, *got = train(copy.deepcopy(model).cuda(), tokens.cuda(), torch.compile)
    _, *expected = train(model, tokens, lambda function: function)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
    assert got[0][-1] < got[0][0] and torch.stats(step).direct_calls >= 2


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(gpu, seed):
    assert failure(seed, mismatch=fuzz.mismatch) is None
