"""The facts about storage, views and writes on which programs rely without saying so."""

import enum

import stridewise
from tests.eager.scenarios import as_in_pytorch, outcome


def placement(tensor, base):
    shared = tensor.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
    layout = tensor.stride(), tensor.storage_offset(), tensor.is_contiguous()
    return tensor, layout, shared and tensor.data_ptr() - base.data_ptr(), tensor is base


@as_in_pytorch
def test_what_is_a_view_and_what_is_a_copy(lib):
    x = lib.arange(30).view(5, 6)
    results = [x[2], x[1:, 2::3], x[-9:99, -1], x.t(), x[:, None], x[3:4].squeeze(), x[:1].t()]
    results += [x.t().view(3, 2, 5), x[:1].expand(4, 6), x.as_strided((3, 4), (2, 1), 5)]
    results += [x.reshape(-1), x.t().reshape(-1), x[:, ::2].flatten(), x[:, :2].flatten()]
    results += [x.contiguous(), x.t().contiguous(), x.t().clone(), x.t() + 1, x.detach()]
    results += [x.to(lib.int64), x.float(), x[[1, 1]], x[x > 27], x[1].view(lib.int32)]
    x[2, 2] = -1
    return [placement(result, x) for result in results]


@as_in_pytorch
def test_impossible_views_and_writes(lib):
    x, line = lib.zeros(2, 3), lib.zeros(6)
    return [
        outcome(x.t().view, 6),
        outcome(x.view, -1, -1),
        outcome(x.expand, 4, 3),
        outcome(line.as_strided, (3, 3), (2, 1)),
        outcome(line.__getitem__, slice(None, None, -1)),
        [outcome(x.__getitem__, index) for index in (2, (0, 0, 0), [0, 2], line)],
        outcome(line[:1].expand(3).add_, 1),
        outcome(line[1:].copy_, line[:-1]),
        outcome(line.add_, line.expand(2, 6)),
        outcome(line.long().mul_, 0.5),
    ]


@as_in_pytorch
def test_which_writes_the_version_counter_sees(lib):
    x, seen = lib.ones(3), []
    relatives = [x, x[:2], x.detach(), x.data, x.clone()]
    for relative in relatives:
        relative.add_(1)
        seen.append([each._version for each in relatives])
    x.numpy()[0] = 7
    return seen, x._version, relatives


@as_in_pytorch
def test_promotion_between_tensors_scalars_and_numbers(lib):
    dtypes = [lib.bool, lib.uint8, lib.int8, lib.int64, lib.float16, lib.bfloat16, lib.float64]
    vectors = [lib.ones(1, dtype=dtype) for dtype in dtypes]
    others = [*vectors, *[vector[0] for vector in vectors], False, 3, 0.5]
    return [[vector * other for other in others] for vector in vectors]


@as_in_pytorch
def test_overwriting_what_backward_needs(lib):
    seen = []
    for operation in (lib.exp, lib.cos, lib.neg):
        for victim in (0, 1):
            leaf = lib.zeros(2, requires_grad=True)
            hidden = leaf + 0
            result = operation(hidden)
            (hidden, result)[victim][1:].add_(1)
            seen += [outcome(result.sum().backward), leaf.grad]
    return seen, outcome(leaf.add_, 1), outcome(leaf[:1].zero_)


def test_subclasses_of_numbers_are_numbers():
    level, half = enum.IntEnum("Level", {"HIGH": 3}).HIGH, type("Share", (float,), {})(0.5)
    x = stridewise.tensor([2.0, 4.0])
    for result in (x.clamp(max=level) * half, (half * x.clone().mul_(level) / 3).clamp_(max=1.5)):
        assert result.tolist() == [1.0, 1.5]
