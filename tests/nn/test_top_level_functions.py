"""The functions of `nn` under their top-level names and parameters."""

import pytest

import stridewise as torch
from tests.compiled import assert_compiles, assert_steps_agree, noise
from tests.eager.ops.parity import assert_parity, assert_same_derivatives, cases

PAIR, SIGNS = "numbers(3, 4), numbers(3, 4)", "numbers(3).sign()"


@cases(f"""
    torch.binary_cross_entropy_with_logits({PAIR}, numbers(4), numbers(4))
    torch.cosine_embedding_loss({PAIR}, {SIGNS})
    torch.ctc_loss(numbers(5, 2, 3).log_softmax(2), t([[1, 2], [2, 2]]), [5, 4], [2, 1])
    torch.hinge_embedding_loss(numbers(3), {SIGNS})
    [torch.kl_div({PAIR}, *how, log_target=True) for how in ([], [0], [1], [2])]
    torch.kl_div({PAIR}, "mean")
    torch.margin_ranking_loss(numbers(3), numbers(3), {SIGNS})
    torch.poisson_nll_loss({PAIR}, True, False, 1e-8, 2)
    torch.triplet_margin_loss({PAIR}, numbers(3, 4))
    torch.adaptive_max_pool1d(numbers(2, 3, 7), 3)
    torch.max_pool1d_with_indices(numbers(2, 3, 7), 2)
    torch.affine_grid_generator(numbers(1, 2, 3), [1, 1, 2, 3], True)
    torch.grid_sampler(numbers(1, 2, 4, 4), numbers(1, 3, 3, 2), 2, 1, False)
    torch.convolution(numbers(1, 4, 7), numbers(2, 2, 3), numbers(2), [2], [1], [1], False, [0], 2)
    torch.convolution(numbers(1, 2, 3, 3), numbers(2, 3, 2, 2), None, [2], [1], [3], True, [1], 1)
    torch.conv_tbc(numbers(5, 2, 3), numbers(2, 3, 4), numbers(4), 1).contiguous()
    torch.embedding_renorm_(numbers(4, 3), t([0, 2]), 0.5, 2.0)
    torch.native_channel_shuffle(counting(1, 4, 2), 2)
    torch.native_dropout(numbers(3), 0.5, False), torch.native_dropout(numbers(3), 1.0, True)
    torch.feature_dropout(numbers(3), 0.5, True)
    torch.gru_cell({PAIR}, numbers(12, 4), numbers(12, 4), numbers(12))
    torch.lstm_cell(numbers(3, 2), ({PAIR}), numbers(16, 2), numbers(16, 4))
    [f({PAIR}, numbers(4, 4), numbers(4, 4)) for f in (torch.rnn_relu_cell, torch.rnn_tanh_cell)]
    torch.gru_cell(numbers(3, 4), numbers(1, 4), numbers(12, 4), numbers(12, 4))
""")
def test_as_pytorch(source):
    assert_parity(source)


@cases("""
    h = numbers(4, 3, 2); f = torch.gru; m = torch.nn.GRU(2, 2, 2, bidirectional=True)
    h = numbers(2, 3, 4); f = torch.rnn_tanh; m = torch.nn.RNN(2, 4, 2, bias=False)
    h = numbers(1, 3, 4); f = torch.rnn_relu; m = torch.nn.RNN(2, 4)
    h = numbers(1, 3, 1), numbers(1, 3, 4); f = torch.lstm; m = torch.nn.LSTM(2, 4, proj_size=1)
""")
def test_recurrent_layers(source):
    given = f"x = numbers(5, 3, 2); {source}; w = [numbers(*each.shape) for each in m.parameters()]"
    rest = "h, w, m.bias, m.num_layers, 0.5, False, m.bidirectional"
    assert_parity(f"{given}; f(x, {rest}, False)")
    assert_same_derivatives(f"{given}; f(x.flatten(0, 1)[:6], t([3, 2, 1]), {rest})[0]")


def test_a_recurrent_layer_is_compiled():
    def step(x):
        return torch.gru(x, state, weights, False, 1, 0.0, False, False, batch_first=True)

    state, weights = noise(1, 2, 2), [noise(6, 3), noise(6, 2)]
    assert_steps_agree(lambda: (step, lambda step: step(noise(2, 3, 3))))


@pytest.mark.parametrize(
    ("name", "counterpart"),
    [
        ("dropout", "dropout"),
        ("alpha_dropout", "alpha_dropout"),
        ("feature_dropout", "dropout2d"),
        ("feature_alpha_dropout", "feature_alpha_dropout"),
    ],
)
def test_dropout(name, counterpart):
    x, results = noise(4, 5, 2, 2), []
    calls = (
        getattr(torch.nn.functional, counterpart),
        *(getattr(torch, name + end) for end in ("", "_")),
    )
    for call in calls:
        torch.manual_seed(0)
        results.append(call(x, 0.5, True))
    assert results[2] is x
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def test_native_dropout_shows_its_mask():
    torch.manual_seed(0)
    result, kept = torch.native_dropout(torch.ones(100), 0.5, True)
    assert result.tolist() == (2.0 * kept).tolist()
    assert 30 < kept.sum() < 70


def test_autocast_reaches_a_convolution():
    def convolve(x):
        with torch.autocast("cpu"):
            return torch.convolution(x, x, None, [1], [0], [1], False, [0], 1)

    assert convolve(noise(1, 2, 3)).dtype is torch.bfloat16
    assert_compiles(convolve, noise(1, 2, 3))
