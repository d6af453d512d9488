"""Views, joins, copies and factories."""

import random

import pytest

import stridewise
from stridewise.eager.core.primitive import PRIMITIVES
from tests.eager.ops.parity import assert_parity, assert_same_derivatives, cases, evaluate, torch


def random_view(rng, shape):
    """The text of a method call that often, but not always, suits the shape."""
    rank = len(shape)

    def dim():
        return rng.randint(-rank, max(rank - 1, 0))

    def small():
        return rng.randint(0, 3)

    sizes = [*shape, *[1] * rng.randint(0, 2)]
    if rng.random() < 0.5:
        rng.shuffle(sizes)
    if len(sizes) > 1 and rng.random() < 0.6:
        at = rng.randrange(len(sizes) - 1)
        sizes[at : at + 2] = [rng.choice([-1, sizes[at] * sizes[at + 1]])]
    wider = [rng.choice([-1, 2]) if size == 1 else size for size in shape]
    return rng.choice(
        [
            f".view({sizes})",
            f".reshape({sizes})",
            f".permute({rng.sample(range(rank), rank)})",
            f".transpose({dim()}, {dim()})",
            f".movedim({dim()}, {dim()})",
            f".expand({[rng.randint(1, 2)] * rng.randint(0, 1) + wider})",
            f".unsqueeze({dim()})",
            f".squeeze({rng.choice(['', dim()])})",
            f".select({dim()}, {small() - 1})",
            f".narrow({dim()}, {small() - 1}, {small()})",
            f".diagonal({small() - 1}, {dim()}, {dim()})",
            f".unfold({dim()}, {small()}, {small()})",
            f".flatten({dim()}, {dim()})",
            f".unflatten({dim()}, {rng.choice([(2, -1), (-1, 1), (1, 3)])})",
            f".chunk({small()}, {dim()})[-1]",
            f".split({small()}, {dim()})[-1]",
            f".tensor_split({small()}, {dim()})[-1]",
            f"[..., {small() - 2}:{small() + 2}:{small() + 1}]",
            f"[None, {small()}:]",
            "[...]",
            ".contiguous()",
            ".clone()",
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_chains_of_views_have_pytorchs_layout_and_share_as_it_does(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 4, 6]) for _ in range(rng.randint(0, 4))]
    source = f"base = counting(*{shape}); x = base"
    for _ in range(6):
        longer = source + random_view(rng, shape)
        assert_parity(
            f"{longer}; (x.stride(), x.storage_offset(), x.is_contiguous(), x + 0, x.fill_(-1), base)"
        )
        try:
            shape, source = evaluate(torch, f"{longer}; list(x.shape)"), longer
        except (IndexError, RuntimeError):
            continue


@cases("""
    counting(2, 3).view()
    counting(2, 3).view(2.0, 3)
    counting(2, 4).view(torch.int64), counting(2, 4)[:, 1:].view(torch.int16)
    counting(2, 3).view(torch.float64)
    counting(2, 3).expand(-1, 2, 3)
    counting(2, 3).permute(0, 0)
    counting(2, 3).as_strided((3, 3), (3, 1))
    counting(2, 3).squeeze(2)
    counting(6).narrow(0, t(2), 2)
    counting(6).split([2, 5])
    counting(6).split(torch.Size([2, 4])), torch.split(counting(6), split_size_or_sections=4)
    counting(6).tensor_split([4, 2, -1, 9]), counting(6).tensor_split(t([1, 3]))
    counting(0, 2).chunk(3), counting(0, 2).split(0), counting(0, 2).unbind()
    t(1.0).unbind()
    counting(4, 6).hsplit(4)
    torch.meshgrid(counting(2), counting(3), t(1.0), indexing="xy")
    torch.atleast_3d(counting(2), t(1.0), counting(2, 3)), torch.atleast_1d([t(1)])
    torch.broadcast_shapes((2, 1), 3, ())
    torch.broadcast_shapes((2,), (3,))
    torch.broadcast_shapes((-1,), (3,))
    torch.cat([channels_last(2, 3, 2, 2), channels_last(2, 6, 2, 2)[:, ::2]], 1)
    torch.cat([channels_last(2, 3, 2, 2), counting(2, 3, 2, 2)])
    torch.cat([channels_last(1, 2, 3, 2)[None].to(memory_format=torch.channels_last_3d)] * 2, 1)
    torch.cat([t([1]), t([1.5]).half(), t([True])]), torch.cat([t([]), t([[1]])], 1)
    torch.cat([counting(2, 3).T, counting(2, 3).T], axis=1)
    torch.cat([])
    torch.cat([counting(2, 3), counting(3)])
    torch.cat([counting(2), 1])
    torch.cat(counting(2, 3))
    torch.stack([channels_last(2, 3, 2, 2)] * 2, 2), torch.stack([counting(2, 3).T] * 2, -1)
    torch.stack([counting(3, 2, 2).permute(2, 0, 1)] * 2)
    torch.stack([counting(2), counting(3)])
    torch.stack([counting(2)], 2)
    torch.block_diag(t(1), counting(2), counting(2, 2)), torch.combinations(counting(4), 3)
    counting(2, 3).T.flip(0), counting(2, 1).expand(2, 3).flip(1), channels_last(2, 3, 2, 2).flip(2)
    x = counting(1); x.flip(0).add_(1), x.repeat(1).add_(1), x.roll(0).add_(1), x.tile(()).add_(1), x
    counting(2, 3).flip(0, -2)
    counting(2, 3).T.roll((3, 1, 1), (0, 1, -1)), counting(0, 2).roll(1, 0), t(1.0).roll(1)
    counting(2, 3).roll(1, 2)
    counting(2, 3).T.roll((1, -4), (0, 1)), counting(2, 3).T.roll(2), channels_last(2, 3, 2, 2).roll(1, 2)
    counting(2, 3).rot90(), counting(2, 3).rot90(-1), counting(2, 3).T.rot90(4)
    counting(2, 3).T.repeat(2, 1, 2), counting(2).repeat(0), t(1).repeat([])
    counting(2, 3).repeat(2)
    counting(2, 3).T.repeat_interleave(2, 0), counting(2, 3).repeat_interleave(t([1, 0, 2]), -1)
    t(2.0).repeat_interleave(3), torch.repeat_interleave(t([2, 1], dtype=torch.int32))
    counting(2).repeat_interleave(t([1, -1]))
    counting(2).repeat_interleave(t([1, 2]), output_size=4)
    torch.constant_pad_nd(channels_last(2, 3, 2, 2), (1, 0, -1, 2), 1.5)
    torch.constant_pad_nd(counting(2, 3).T.long(), (1, 1), 2.7), torch.constant_pad_nd(counting(0), (1, 2))
    torch.constant_pad_nd(counting(2), (-3, 3))
    counting(3, 4).T.tril(-1), counting(2, 3, 3).bool().triu(1), counting(3, 3).tril(2**40)
    x = torch.full((3, 3), float("nan")); x.triu_(1), x.bfloat16().tril()
    counting(3).tril()
    counting(2, 3).diag_embed(-1, 0, 2), t([float("inf"), 1.0]).diag(1), counting(3, 4).diag(-1)
    counting(7, 3).fill_diagonal_(-1, wrap=True), counting(2, 2, 2).fill_diagonal_(9)
    torch.eye(2, 3, dtype=torch.bool), torch.eye(0), torch.triu_indices(3, 4, 1)
    torch.eye(-1)
    x = counting(2, 1, 3); x.squeeze_(1).t_().unsqueeze_(0).transpose_(0, 2), x._version
    x = counting(2, 3).requires_grad_(); x.t_()
    x = counting(2, 3); x.resize_(2, 2).clone(), x.resize_(5).stride(), x.resize_(4, 4).view(-1)[:6]
    x = counting(6); y = x[2:].resize_(2, 2); y.zero_(), x
    counting(2).requires_grad_().resize_(3)
    x, y = counting(6), torch.empty(0); y.set_(x).add_(1), x, y.is_set_to(x), y.set_().shape
    x = counting(6); torch.empty(0).set_(x.untyped_storage(), 1, (2, 2), (1, 2))
    counting(2).set_(t([1]))
    x = torch.empty(0); torch.cat([counting(2), counting(3)], out=x), x
    channels_last(2, 3, 2, 2).double(), channels_last(2, 3, 2, 2)[:, :2].clone()
    channels_last(2, 3, 1, 1).contiguous().stride(), channels_last(2, 1, 2, 2).stride()
    x = counting(3, 4).T; x.to(memory_format=torch.contiguous_format) is x, x.to(x) is x
    x = counting(3); x.to(torch.float32, copy=True) is x, x.to("cpu", torch.float32) is x
    counting(2, 3).contiguous(memory_format=torch.channels_last)
    counting(2, 3).T.contiguous(memory_format=torch.preserve_format)
    t([-1.7, 2.9, 300.0]).to(torch.int16), t([0.1, 0.0]).bool(), t([1j]).bool(), t([257]).byte()
    counting(3, 2000).T.contiguous(), counting(3000).repeat_interleave(2)
    counting(2, 3).copy_(counting(2))
    counting(1).expand(3).copy_(counting(3))
    x = counting(4); x[1:].copy_(x[:-1])
    x = counting(3, 3); x[:, 0].copy_(x[:, 1]), x.long().fill_(2.9), x.copy_(t(2))
    torch.zeros(2, dtype=torch.uint8).fill_(256)
    torch.zeros(2, -1)
    torch.zeros(2.0)
    torch.zeros()
    torch.zeros(2**62, 4)
    torch.ones((), dtype=int), torch.ones(size=[2]), torch.ones(t(2), np.int64(1))
    torch.full((2,), True), torch.full((2,), 1j), torch.full((2,), t(2)), torch.full([1], np.float32(2))
    torch.full((2,), "a")
    torch.full(2, 1.0)
    torch.zeros(2, dtype=torch.int64, requires_grad=True)
    torch.zeros(2, colour=1)
    torch.zeros_like(counting(3, 4).T), torch.ones_like(counting(3, 4).T[::2]), counting(2).T.new_ones(2, 1)
    torch.zeros_like(counting(3, 1).expand(3, 2)), torch.rand_like(counting(3, 4).T).stride()
    torch.empty(2, 3, 2, 2, memory_format=torch.channels_last).stride()
    torch.empty_strided((2, 3), (1, 5)).fill_(2), torch.empty_permuted((2, 3, 4), (1, 2, 0)).zero_()
    torch.arange(5), torch.arange(1, 2, 0.3), torch.arange(5, 0, -2), torch.arange(end=2.0), torch.arange(0)
    torch.arange(0.5, 4, 1.5, dtype=torch.int64), torch.arange(t(3))
    torch.arange(3, 0)
    torch.arange(0, 1, 0)
    torch.arange(float("inf"))
    torch.linspace(-1, 1, 5), torch.linspace(2, 3, 1), torch.linspace(0, 9.5, 4, dtype=torch.int64)
    torch.linspace(t(0.0), 1j, 3), torch.linspace(0, 1, 0), torch.logspace(0, 2, 3, base=2)
    torch.linspace(0, 1, -1)
""")
def test_behaves_as_pytorch(source):
    assert_parity(source)


@cases("""
    x = numbers(4, 6); x.split([1, 2, 3], 1)[1] * x.unbind(1)[0][:, None]
    x = numbers(4, 3); sum(row * row for row in x)
    x = numbers(2, 7); x.unfold(1, 3, 2).sin()
    x = numbers(6); x.as_strided((3, 3), (1, 1), 1)
    x = numbers(3, 4); x.flip(0).roll(1, 1).tril().repeat(2, 1)
    x = numbers(3, 4); torch.constant_pad_nd(x, (2, -1, 1, 1), 2.0)
    x = numbers(3); x.repeat_interleave(t([2, 0, 1])).diag_embed(1)
    x = numbers(2, 3); y = x * 2; row = y[0]; y.t_().unsqueeze_(0).mul_(3); y * row[:, None]
    x = numbers(2, 3); y = x * 2; y[1].unsqueeze_(1).mul_(3); y
    x = numbers(3, 3); x.diagonal_scatter(x[0] * 2).slice_scatter(x[:2] ** 2, 0, 0, 3, 2)
""")
def test_differentiates_as_pytorch(source):
    assert_same_derivatives(source)


@pytest.mark.parametrize("name", ["roll", "eye", "constant_pad"])
def test_a_decomposition_agrees_with_its_kernel(name):
    x = stridewise.arange(24.0).view(2, 3, 4)
    operands, attrs = {
        "roll": ([x], {"shifts": (1, 0, 3)}),
        "eye": ([], {"like": x[0]._spec}),
        "constant_pad": ([x, x[1, 1, 1]], {"margins": ((0, 0), (2, 0), (1, 3))}),
    }[name]
    primitive = PRIMITIVES[name]
    decomposed = primitive.decomposition(*operands, **attrs)
    assert decomposed.tolist() == primitive(*operands, **attrs).tolist()


@cases("""
    torch.zeros(10**7, 10**7)
    torch.arange(10**15)
    torch.eye(10**8)
    torch.rand(10**14)
    torch.linspace(0, 1, 10**14)
    torch.tril_indices(10**9, 10**9)
    torch.ones(1).expand(10**15).contiguous()
    torch.ones(2).repeat(10**14)
    torch.ones(2).repeat_interleave(t([10**14, 1]))
    torch.ones(2).resize_(10**14)
    torch.constant_pad_nd(torch.ones(2), (10**14, 0))
""")
def test_an_absurd_size_is_refused(source):
    with pytest.raises(RuntimeError, match="allocate"):
        evaluate(stridewise, source)
