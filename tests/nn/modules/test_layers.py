"""Every layer against PyTorch's: keys, repr, initial spread, outputs, gradients and buffers."""

import numpy as np
import pytest

import stridewise
from tests.compiled import assert_steps_agree

torch = pytest.importorskip("torch")

LINE, IMAGE, VOLUME, TOKENS = (2, 4, 7), (2, 4, 6, 6), (2, 4, 4, 5, 4), (5, 3, 8)
ROWS = (4, 5)
CLASSES = np.array([1, 0, 4, 1])
SIGNS = np.array([1.0, -1.0, -1.0, 1.0])
PROBABILITIES = np.linspace(0.05, 0.95, 20).reshape(ROWS)
UNIT = object()  # Stands for probabilities that require grad.
FUTURE = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [3], [4]])


def case(source, *inputs, **keywords):
    """A tuple of sizes stands for a random input of that shape, and a list for a tuple."""
    return pytest.param(source, inputs, keywords, id=source)


ACTIVATIONS = """
    ReLU() ReLU6() LeakyReLU(0.2) Threshold(0.1,2.0) Hardtanh(-0.5,0.7) ELU(0.5) CELU(0.5) SELU()
    SiLU() Mish() Hardsigmoid() Hardswish() GELU() GELU('tanh') GLU(1) Sigmoid() LogSigmoid() Tanh()
    Tanhshrink() Softsign() Softplus(2.0,1.0) Hardshrink() Softshrink(0.2) Softmax(1) Softmin(-1)
    LogSoftmax(0) Softmax2d() PReLU(4) RReLU().eval() Identity(1,a=2)
"""
OF_IMAGES = """
    Linear(6,3) Linear(6,3,bias=False) Dropout(0.3).eval() Dropout2d(0.0) AlphaDropout().eval()
    Conv2d(4,6,3) Conv2d(4,6,(3,2),2,1,groups=2,bias=False) Conv2d(4,2,3,padding='same',dilation=2)
    Conv2d(4,2,3,padding=(1,2),padding_mode='reflect') ConvTranspose2d(4,6,3,2,1,1,groups=2)
    Conv2d(4,2,(2,3),padding='same',padding_mode='circular') MaxPool2d(2)
    MaxPool2d(3,2,1,ceil_mode=True) MaxPool2d(2,return_indices=True) AvgPool2d(2)
    AvgPool2d(3,2,1,count_include_pad=False) LPPool2d(2,2) AdaptiveAvgPool2d((None,4))
    AdaptiveMaxPool2d(4) BatchNorm2d(4) BatchNorm2d(4).eval() BatchNorm2d(4,momentum=None)
    BatchNorm2d(4,affine=False,track_running_stats=False).eval() InstanceNorm2d(4)
    InstanceNorm2d(4,affine=True,track_running_stats=True) GroupNorm(2,4) LayerNorm(6)
    LayerNorm((6,6),bias=False) LayerNorm(6,elementwise_affine=False) RMSNorm(6)
    LocalResponseNorm(2) ZeroPad2d(1) ConstantPad2d((1,0,2,1),3.5) ReflectionPad2d(2)
    ReplicationPad2d(1) CircularPad2d(1) Flatten() Unflatten(1,(2,2)) PixelShuffle(2)
    PixelUnshuffle(2) ChannelShuffle(2) Unfold(2,stride=2) Upsample(scale_factor=2)
    Upsample((5,9),mode='bilinear') UpsamplingBilinear2d(scale_factor=2) UpsamplingNearest2d(8)
    Sequential(nn.Linear(6,6),nn.ReLU(True),nn.Sequential(nn.Linear(6,2),nn.ELU(inplace=True)))
"""
OF_LINES = """
    Conv1d(4,3,3,2) ConvTranspose1d(4,3,3,2) MaxPool1d(2) AvgPool1d(2) AdaptiveAvgPool1d(3)
    AdaptiveMaxPool1d(3) BatchNorm1d(4) InstanceNorm1d(4) ReflectionPad1d(2) ConstantPad1d(1,2.0)
"""
OF_VOLUMES = """
    Conv3d(4,2,2) ConvTranspose3d(4,2,2) MaxPool3d(2) AvgPool3d(2) AdaptiveAvgPool3d(2)
    BatchNorm3d(4) ReplicationPad3d(1)
"""
OF_TOKENS = """
    RNN(8,4) RNN(8,4,2,'relu',bias=False) GRU(8,4,2,bidirectional=True) LSTM(8,4,batch_first=True)
    LSTM(8,4,2,bidirectional=True,proj_size=3) LSTM(8,4,2,dropout=0.5).eval()
    TransformerEncoderLayer(8,2,16,0.0) TransformerEncoderLayer(8,2,16,0.0,'gelu',norm_first=True)
"""
OF_PAIRS = """
    L1Loss() MSELoss(reduction='sum') SmoothL1Loss(beta=0.5) HuberLoss('none',0.5)
    PoissonNLLLoss() KLDivLoss(reduction='batchmean',log_target=True) CosineSimilarity()
    PairwiseDistance() Bilinear(5,5,3)
"""
CASES = [
    *[case(source, IMAGE) for source in (ACTIVATIONS + OF_IMAGES).split()],
    *[case(source, LINE) for source in OF_LINES.split()],
    *[case(source, VOLUME) for source in OF_VOLUMES.split()],
    *[case(source, TOKENS) for source in OF_TOKENS.split()],
    *[case(source, ROWS, ROWS) for source in OF_PAIRS.split()],
    case("InstanceNorm2d(4, affine=True)", IMAGE[1:]),
    case("ConvTranspose2d(4, 2, 3, stride=2)", IMAGE, output_size=(14, 13)),
    case("Fold((4, 5), 2)", (2, 8, 12)),
    case("MaxUnpool1d(2)", (1, 1, 3), np.array([[[1, 2, 5]]])),
    case("Embedding(5, 3)", CLASSES),
    case("Embedding(5, 3, padding_idx=-1, max_norm=1.0)", CLASSES),
    case("EmbeddingBag(5, 3)", CLASSES, np.array([0, 3])),
    case("CrossEntropyLoss(lib.arange(5.0), label_smoothing=0.1, ignore_index=4)", ROWS, CLASSES),
    case("NLLLoss(reduction='none')", ROWS, CLASSES),
    case("MultiMarginLoss(2)", ROWS, CLASSES),
    case("BCELoss(lib.arange(5.0))", UNIT, PROBABILITIES),
    case("BCEWithLogitsLoss(pos_weight=lib.arange(5.0))", ROWS, PROBABILITIES),
    case("MultiLabelSoftMarginLoss()", ROWS, PROBABILITIES),
    case("GaussianNLLLoss(full=True)", ROWS, ROWS, PROBABILITIES),
    case("SoftMarginLoss()", (4,), SIGNS),
    case("HingeEmbeddingLoss()", (4,), SIGNS),
    case("MarginRankingLoss(0.5)", (4,), (4,), SIGNS),
    case("CosineEmbeddingLoss()", ROWS, ROWS, SIGNS),
    case("TripletMarginLoss(swap=True)", ROWS, ROWS, ROWS),
    case("LSTM(8, 4, 2)", TOKENS, [(2, 3, 4), (2, 3, 4)]),
    case("LSTM(8, 4, batch_first=True)", (5, 8), [(1, 4), (1, 4)]),
    case("GRU(8, 4)", TOKENS, (1, 3, 4)),
    case("RNNCell(5, 3, False, 'relu')", ROWS, (4, 3)),
    case("GRUCell(5, 3)", (5,), (3,)),
    case("LSTMCell(5, 3)", ROWS),
    case("MultiheadAttention(8, 2)", TOKENS, TOKENS, TOKENS, PADDING, attn_mask=FUTURE),
    case("MultiheadAttention(8, 2, bias=False)", (5, 8), (5, 8), (5, 8), PADDING[1]),
    case("MultiheadAttention(8, 2, 0.0)", *[TOKENS] * 3, None, True, (6, 5, 5), False),
    case("MultiheadAttention(8, 2, 0, True, True, True)", *[TOKENS] * 3, PADDING, False),
    case("MultiheadAttention(8, 4, kdim=3, vdim=2, batch_first=True)", (2, 4, 8),
         (2, 6, 3), (2, 6, 2)),
    case("TransformerEncoderLayer(8, 2, 16, 0.0)", TOKENS, FUTURE, is_causal=True),
    case("TransformerDecoderLayer(8, 2, 16, 0.0, bias=False)", TOKENS, (4, 3, 8), FUTURE),
    case("Transformer(8, 2, 2, 2, 16, 0.0)", TOKENS, TOKENS, None, FUTURE, None, PADDING),
]  # fmt: skip


def build(lib, source):
    lib.manual_seed(0)
    return eval(f"nn.{source}", {"nn": lib.nn, "lib": lib}).double()


def materialise(lib, value, random):
    if value is UNIT:
        return lib.tensor(random.uniform(size=ROWS), requires_grad=True)
    if isinstance(value, list):
        return tuple(materialise(lib, part, random) for part in value)
    if isinstance(value, tuple):
        return lib.tensor(random.standard_normal(value), requires_grad=True)
    return lib.tensor(value.copy()) if isinstance(value, np.ndarray) else value


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [value] if hasattr(value, "shape") else []


def arguments(lib, inputs, keywords, random):
    args = materialise(lib, list(inputs), random)
    kwargs = {
        name: materialise(lib, value, random) if isinstance(value, np.ndarray) else value
        for name, value in keywords.items()
    }
    return args, kwargs


def observe(lib, layer, inputs, keywords):
    """Outputs, gradients and state, after two calls."""
    random = np.random.default_rng(1)
    for _ in range(2):
        args, kwargs = arguments(lib, inputs, keywords, random)
        outputs = leaves(layer(*args, **kwargs))
        sum((y * lib.tensor(random.standard_normal(y.shape))).sum() for y in outputs).backward()
    gradients = [each.grad for each in (*leaves(args), *layer.parameters()) if each.requires_grad]
    return [each.detach().numpy() for each in (*outputs, *gradients, *layer.state_dict().values())]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize(("source", "inputs", "keywords"), CASES)
def test_layer_matches_pytorch(source, inputs, keywords):
    ours, theirs = build(stridewise, source), build(torch, source)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    ours.load_state_dict({k: stridewise.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    got, expected = (
        observe(*side, inputs, keywords) for side in [(stridewise, ours), (torch, theirs)]
    )
    for mine, reference in zip(got, expected, strict=True):
        np.testing.assert_allclose(mine, reference, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize(("source", "inputs", "keywords"), CASES)
@pytest.mark.sweep(one_in=3)
def test_layer_is_the_same_when_compiled(source, inputs, keywords):
    def prepare():
        layer, random = build(stridewise, source), np.random.default_rng(1)
        differentiates = getattr(layer, "num_layers", 1) == 1  # Stacks take seconds to compile.

        def step(*args, **kwargs):
            layer.zero_grad()
            outputs = layer(*args, **kwargs)
            first = outputs[0] if isinstance(outputs, tuple) else outputs
            if differentiates:
                first.backward(first.detach())
            return first.detach()

        def run(step):
            args, kwargs = arguments(stridewise, inputs, keywords, random)
            output = step(*args, **kwargs)
            gradients = [each.grad for each in (*leaves(args), *layer.parameters())]
            return output, gradients, layer.state_dict()

        return step, run

    assert_steps_agree(prepare)


@pytest.mark.parametrize(
    "source",
    [
        "Linear(300,900)",
        "Bilinear(9,9,900)",
        "Conv2d(8,900,3,groups=2)",
        "ConvTranspose2d(8,900,3)",
        "PReLU(3)",
        "Embedding(90,90,0)",
        "LSTM(20,200)",
        "GRUCell(20,300)",
        "BatchNorm1d(3)",
        "RMSNorm(3)",
        "GroupNorm(1,3)",
        "MultiheadAttention(64,2)",
        "MultiheadAttention(64,2,kdim=32)",
    ],
)
def test_initial_values_are_spread_as_in_pytorch(source):
    ours, theirs = (build(lib, source).state_dict().values() for lib in (stridewise, torch))
    for mine, reference in zip(ours, theirs, strict=True):
        spread = np.sqrt(np.mean(reference.numpy() ** 2))
        assert np.sqrt(np.mean(mine.numpy() ** 2)) == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize(
    "source", ["GRU(3,4,2,bidirectional=True)", "LSTM(3,4,bidirectional=True)"]
)
def test_packed_sequences_match_pytorch(source):
    def run(lib, layer):
        x = materialise(lib, (4, 6, 3), np.random.default_rng(0))
        packed = lib.nn.utils.rnn.pack_padded_sequence(x, [2, 5, 1, 3], True, enforce_sorted=False)
        output, state = layer(packed, layer(packed)[1])
        padded, lengths = lib.nn.utils.rnn.pad_packed_sequence(output, True, -1.0, total_length=6)
        ((padded**2).sum() + leaves(state)[-1].sum()).backward()
        return [
            each.detach().numpy() for each in (*packed, padded, lengths, *leaves(state), x.grad)
        ]

    ours, theirs = build(stridewise, source), build(torch, source)
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    for mine, reference in zip(run(stridewise, ours), run(torch, theirs), strict=True):
        np.testing.assert_allclose(mine, reference, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        "Conv2d(3, 4, 1, groups=2)",
        "Conv2d(3, 4, 1, 2, 'same')",
        "ConvTranspose2d(3, 4, 1, padding_mode='reflect')",
        "ConvTranspose1d(1, 1, 1)(lib.ones(1, 1, 3), output_size=[9])",
        "Dropout(1.5)",
        "ReLU(1, 2)",
        "GroupNorm(2, 3)",
        "Embedding(3, 2, padding_idx=3)",
        "BatchNorm2d(3)(lib.ones(2, 3))",
        "MultiheadAttention(5, 2)",
        "GRU(2, 3, proj_size=1)",
        "LSTM(2, 3)(lib.ones(4, 1, 5))",
        "GRU(2, 3)(lib.ones(4, 2, 2), lib.ones(1, 1, 3))",
        "Module()(1)",
        "Linear(1, 1).to(lib.int32)",
        "Sequential(1)",
        "Sequential()[0]",
        "utils.rnn.pack_padded_sequence(lib.ones(3, 2), [1, 2])",
    ],
)
def test_bad_input_raises_what_pytorch_raises(source):
    with pytest.raises(Exception) as expected:
        build(torch, source)
    with pytest.raises(expected.type):
        build(stridewise, source)


def test_a_batch_norm_counts_batches_without_its_statistics():
    layer = stridewise.nn.BatchNorm1d(3)
    layer.running_mean = layer.running_var = None
    layer(stridewise.ones(2, 3))
    assert layer.num_batches_tracked == 1
