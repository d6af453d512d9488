"""The model suite's networks. Each function takes `torch` or `stridewise`, and returns a module.

Layers are named as in the published weights. A module that multiplies matrices without `nn.Linear`
or `nn.Conv2d` counts that work in `multiply_adds`, which takes the arguments of `forward`.
"""

import collections
import itertools


def mlp(torch, features, width, depth, classes):
    nn, widths = torch.nn, [features, *[width] * depth]
    hidden = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(width, classes))


def causal_attention(torch, width, heads):
    nn, attend = torch.nn, torch.nn.functional.scaled_dot_product_attention

    class CausalAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.c_attn = nn.Linear(width, 3 * width)
            self.c_proj = nn.Linear(width, width)

        def forward(self, x, cache=None, position=None):
            """Without a position, `x` is a whole sequence. With one, it is the next token."""
            batch, length, _ = x.shape
            query, key, value = (
                part.view(batch, length, heads, -1).transpose(1, 2)
                for part in self.c_attn(x).split(width, dim=-1)
            )
            if position is None:
                if cache is not None:
                    cache[0][:, :, :length] = key
                    cache[1][:, :, :length] = value
                mixed = attend(query, key, value, is_causal=True)
            else:
                keys, values = cache
                keys[:, :, position] = key
                values[:, :, position] = value
                # A mask, instead of a slice, gives every step the same shapes.
                visible = torch.arange(keys.size(2), device=x.device) <= position[:, None]
                mixed = attend(query, keys, values, attn_mask=visible)
            return self.c_proj(mixed.transpose(1, 2).reshape(batch, length, width))

        def multiply_adds(self, x, cache=None, position=None):
            keys_seen = (x.size(1) + 1) / 2 if position is None else cache[0].size(2)
            return 2 * x.numel() * keys_seen

    return CausalAttention()


def block(torch, width, heads):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.ln_1 = nn.LayerNorm(width)
            self.attn = causal_attention(torch, width, heads)
            self.ln_2 = nn.LayerNorm(width)
            layers = collections.OrderedDict(
                c_fc=nn.Linear(width, 4 * width),
                gelu=nn.GELU("tanh"),
                c_proj=nn.Linear(4 * width, width),
            )
            self.mlp = nn.Sequential(layers)

        def forward(self, x, cache=None, position=None):
            x = x + self.attn(self.ln_1(x), cache, position)
            return x + self.mlp(self.ln_2(x))

    return Block()


def gpt2(torch, width, heads, depth, words, positions):
    nn = torch.nn

    class GPT2(nn.Module):
        def __init__(self):
            super().__init__()
            self.wte = nn.Embedding(words, width)
            self.wpe = nn.Embedding(positions, width)
            self.h = nn.ModuleList(block(torch, width, heads) for _ in range(depth))
            self.ln_f = nn.LayerNorm(width)

        def forward(self, tokens, caches, position=None):
            """The logits of the token that follows."""
            is_prompt = position is None
            places = torch.arange(tokens.size(1), device=tokens.device) if is_prompt else position
            x = self.wte(tokens) + self.wpe(places)
            for layer, cache in zip(self.h, caches):
                x = layer(x, cache, position)
            return nn.functional.linear(self.ln_f(x[:, -1]), self.wte.weight)

        def multiply_adds(self, tokens, caches, position=None):
            return len(tokens) * words * width

    return GPT2()


def residual_block(torch, inputs, outputs):
    """One that widens also halves the image."""
    nn, stride = torch.nn, 1 if inputs == outputs else 2

    class ResidualBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(outputs)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(outputs)
            self.downsample = nn.Identity()
            if stride > 1:
                projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
                self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
            y += self.downsample(x)
            return y.relu_()

    return ResidualBlock()


def resnet(torch, width, stages, blocks, classes, stem):
    widths = [[width * 2**stage] * blocks for stage in range(stages)]
    return residual_network(torch, residual_block, width, widths, classes, stem)


def residual_network(torch, block, width, stages, classes, stem):
    """A stage lists its blocks' widths. A stem wider than 3 also shrinks the image."""
    nn, shrinks = torch.nn, stem > 3
    layers = collections.OrderedDict(
        conv1=nn.Conv2d(3, width, stem, 2 if shrinks else 1, stem // 2, bias=False),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1) if shrinks else nn.Identity(),
    )
    channels = width
    for number, widths in enumerate(stages, 1):
        layers[f"layer{number}"] = nn.Sequential(
            *(block(torch, *pair) for pair in itertools.pairwise([channels, *widths]))
        )
        channels = widths[-1]
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(channels, classes))
    return nn.Sequential(layers)


def lstm(torch, features, width):
    nn = torch.nn

    class LSTM(nn.Module):
        def __init__(self):
            super().__init__()
            self.input = nn.Linear(features, 4 * width)
            self.recurrent = nn.Linear(width, 4 * width, bias=False)

        def forward(self, sequence, hidden, cell):
            outputs = []
            for from_input in self.input(sequence).unbind():
                admit, forget, new, emit = (from_input + self.recurrent(hidden)).chunk(4, dim=1)
                cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
                hidden = emit.sigmoid() * cell.tanh()
                outputs.append(hidden)
            return torch.stack(outputs), cell

    return LSTM()
