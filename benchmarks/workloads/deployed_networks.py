"""The inference suite's networks, written as those in `networks.py` are."""

import itertools

from benchmarks.workloads import networks

# For each stage: the expansion, the channels, the number of blocks, and the first one's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def encoder_layer(torch, width, heads):
    nn, functional = torch.nn, torch.nn.functional

    class EncoderLayer(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
            self.mix_norm = nn.LayerNorm(width, 1e-12)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.down_norm = nn.LayerNorm(width, 1e-12)

        def forward(self, x, mask):
            batch, length, _ = x.shape
            query, key, value = (
                projection(x).view(batch, length, heads, width // heads).transpose(1, 2)
                for projection in (self.query, self.key, self.value)
            )
            mixed = functional.scaled_dot_product_attention(query, key, value, mask)
            x = self.mix_norm(self.mix(mixed.transpose(1, 2).reshape(batch, length, width)) + x)
            return self.down_norm(self.down(functional.gelu(self.up(x))) + x)

        def multiply_adds(self, x, mask):
            return 2 * x.numel() * x.size(1)

    return EncoderLayer()


def bert(torch, width, heads, depth, words, positions):
    nn = torch.nn

    class Bert(nn.Module):
        def __init__(self):
            super().__init__()
            self.word_embeddings = nn.Embedding(words, width)
            self.position_embeddings = nn.Embedding(positions, width)
            self.token_type_embeddings = nn.Embedding(2, width)
            self.norm = nn.LayerNorm(width, 1e-12)
            self.layer = nn.ModuleList(encoder_layer(torch, width, heads) for _ in range(depth))

        def forward(self, tokens, types, is_token):
            """The last hidden states. `is_token` is 0 where a sequence is padded, and else 1."""
            x = self.word_embeddings(tokens) + self.token_type_embeddings(types)
            x = self.norm(x + self.position_embeddings(torch.arange(tokens.size(1))))
            mask = (1.0 - is_token[:, None, None, :].to(x.dtype)) * -10_000.0
            for layer in self.layer:
                x = layer(x, mask)
            return x

    return Bert()


def bottleneck(torch, inputs, outputs):
    """One that doubles the channels also halves the image."""
    nn, narrow, stride = torch.nn, outputs // 4, 2 if outputs == 2 * inputs else 1

    class Bottleneck(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, narrow, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(narrow)
            self.conv2 = nn.Conv2d(narrow, narrow, 3, stride, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(narrow)
            self.conv3 = nn.Conv2d(narrow, outputs, 1, bias=False)
            self.bn3 = nn.BatchNorm2d(outputs)
            self.downsample = nn.Identity()
            if inputs != outputs:
                self.downsample = nn.Sequential(*_normalised(nn, inputs, outputs, 1, stride))

        def forward(self, x):
            y = self.bn1(self.conv1(x)).relu_()
            y = self.bn3(self.conv3(self.bn2(self.conv2(y)).relu_()))
            y += self.downsample(x)
            return y.relu_()

    return Bottleneck()


def bottleneck_resnet(torch, width, classes, *depths):
    stages = [[4 * width * 2**stage] * depth for stage, depth in enumerate(depths)]
    return networks.residual_network(torch, bottleneck, width, stages, classes, stem=7)


def inverted_residual(torch, inputs, outputs, expansion, stride):
    nn, wide = torch.nn, inputs * expansion

    class InvertedResidual(nn.Module):
        def __init__(self):
            super().__init__()
            expand = [*_normalised(nn, inputs, wide, 1), nn.ReLU6(True)] if expansion > 1 else []
            depthwise = [*_normalised(nn, wide, wide, 3, stride, groups=wide), nn.ReLU6(True)]
            self.layers = nn.Sequential(*expand, *depthwise, *_normalised(nn, wide, outputs, 1))

        def forward(self, x):
            return x + self.layers(x) if (stride, inputs) == (1, outputs) else self.layers(x)

    return InvertedResidual()


def mobilenet_v2(torch, stages, features, classes):
    nn, channels = torch.nn, 32
    layers = [*_normalised(nn, 3, channels, 3, 2), nn.ReLU6(True)]
    for expansion, outputs, blocks, first_stride in MOBILENET_STAGES[:stages]:
        for stride in [first_stride, *[1] * (blocks - 1)]:
            layers.append(inverted_residual(torch, channels, outputs, expansion, stride))
            channels = outputs
    layers += [*_normalised(nn, channels, features, 1), nn.ReLU6(True), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(features, classes))


def unet(torch, width, levels, classes):
    """An image's side is a multiple of `2**levels`."""
    nn, widths = torch.nn, [width * 2**level for level in range(levels + 1)]

    def double_convolution(inputs, outputs):
        first, second = _normalised(nn, inputs, outputs, 3), _normalised(nn, outputs, outputs, 3)
        return nn.Sequential(*first, nn.ReLU(True), *second, nn.ReLU(True))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            down, up = itertools.pairwise([3, *widths]), list(itertools.pairwise(widths[::-1]))
            self.encoders = nn.ModuleList(double_convolution(*pair) for pair in down)
            self.pool = nn.MaxPool2d(2)
            self.enlargers = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in up)
            self.decoders = nn.ModuleList(double_convolution(*pair) for pair in up)
            self.head = nn.Conv2d(width, classes, 1)

        def forward(self, x):
            skipped = []
            for encoder in self.encoders[:-1]:
                skipped.append(encoder(x))
                x = self.pool(skipped[-1])
            x = self.encoders[-1](x)
            for enlarge, decoder in zip(self.enlargers, self.decoders):
                x = decoder(torch.cat([skipped.pop(), enlarge(x)], dim=1))
            return self.head(x)

    return UNet()


def _normalised(nn, inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return convolution, nn.BatchNorm2d(outputs)
