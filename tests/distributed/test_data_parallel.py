"""Several ranks, each on its share of the data, against one process on all of it."""

import contextlib
import copy
import pickle
import types

import pytest

import stridewise as torch
import stridewise.distributed as dist
import stridewise.nn.functional as F
from stridewise import nn
from stridewise.distributed.algorithms import Join
from stridewise.nn.parallel import DistributedDataParallel
from stridewise.testing import assert_close
from stridewise.utils.checkpoint import checkpoint
from stridewise.utils.data import DistributedSampler
from tests.compiled import noise
from tests.cuda.devices import chosen_gpu
from tests.distributed.jobs import Scenarios

PAIR = Scenarios("tests.distributed.test_data_parallel")
TRIO = Scenarios("tests.distributed.test_data_parallel")


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def batch(number, rows=8):
    return noise(rows, 6, seed=number, dtype=torch.float64)


def loss_of(model, x):
    return F.mse_loss(model(x), x[:, :3])


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_ranks_agree(value):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), value)
    for theirs in everyone:
        assert_close(theirs, value, rtol=0, atol=0)


def assert_direct(compiled):
    function = getattr(compiled, "_compiled", compiled)
    assert torch.stats(compiled).direct_calls, function._trace_cache.replay_reason


def assert_trains_as_one(rank, size, wrap, step=train_step):
    whole, model = network(), wrap(network(seed=rank))
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (whole, model)]
    for number in range(20):
        train_step(whole, optimizers[0], batch(number))
        step(model, optimizers[1], batch(number).chunk(size)[rank])
    assert_close(list(model.parameters()), list(whole.parameters()), rtol=1e-9, atol=1e-11)
    assert_ranks_agree(model.state_dict())
    return model


@PAIR.add
def half_batches_eager(rank, size):
    model = assert_trains_as_one(rank, size, DistributedDataParallel)
    assert next(iter(model.state_dict())) == "module.0.weight"
    assert_trains_as_one(rank, size, lambda x: DistributedDataParallel(x, bucket_cap_mb=1e-4))


@PAIR.add
def half_batches_with_the_whole_step_compiled(rank, size):
    step = torch.compile(train_step, fullgraph=True)
    for _ in range(2):  # The second model passes every guard but that on its number.
        assert_trains_as_one(rank, size, DistributedDataParallel, step)
    assert torch.stats(step).direct_calls >= 30, step._trace_cache.replay_reason


@PAIR.add
def half_batches_with_the_model_compiled(rank, size):
    outside = assert_trains_as_one(rank, size, lambda x: torch.compile(DistributedDataParallel(x)))
    inside = assert_trains_as_one(rank, size, lambda x: DistributedDataParallel(torch.compile(x)))
    assert_direct(outside)
    assert_direct(inside.module)


@PAIR.add
def one_compiled_forward_serves_two_models(rank, size):
    loss, whole = torch.compile(loss_of), network()
    loss_of(whole, batch(0)).backward()
    models = [DistributedDataParallel(network()) for _ in range(2)]
    for model in [models[0]] * 4 + [models[1]] * 4:
        model.zero_grad()
        loss(model, batch(0).chunk(size)[rank]).backward()
        assert_close(gradients(model), gradients(whole))
    assert_direct(loss)


@PAIR.add
def no_sync_accumulates_and_sends_nothing(rank, size):
    @torch.compile(fullgraph=True)
    def backward(model, x):
        loss_of(model, x).backward()

    def accumulate(model, x, is_last):
        with contextlib.nullcontext() if is_last else model.no_sync():
            backward(model, x)

    for function in (accumulate, torch.compile(accumulate)):
        model = DistributedDataParallel(network())
        for number in range(4):
            whole = network()
            model.zero_grad()
            for each in range(size):  # Rank r has r + 2 batches.
                for at in range(each + 2):
                    x = batch(100 * number + 10 * each + at)
                    (loss_of(whole, x) / size).backward()
                    if each == rank:
                        function(model, x, at == rank + 1)
            assert_close(gradients(model), gradients(whole))
    assert_direct(backward)


@PAIR.add
def the_forward_pass_decides_whether_to_average(rank, size):
    model, alone, whole = DistributedDataParallel(network()), network(), network()
    loss_of(alone, x := batch(0).chunk(size)[rank]).backward()
    loss_of(whole, batch(0)).backward()
    with model.no_sync():
        loss = loss_of(model, x)
    loss.backward()
    assert_close(gradients(model), gradients(alone))
    model.zero_grad()
    loss_of(model.module, x).backward()
    assert_close(gradients(model), gradients(alone))
    model.zero_grad()
    loss = loss_of(model, x)
    if rank == 0:  # Neither of these is the model's backward pass.
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        loss_of(alone, x).backward()
    with model.no_sync():
        loss.backward()
    assert_close(gradients(model), gradients(whole))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, x, branch):
        return types.SimpleNamespace(y=self.layers[branch](x.float()) * self.frozen)


@PAIR.add
def unused_parameters(rank, size):
    def backward(model, x, branch):
        model(x, branch=branch).y.square().sum().backward()

    for function in (backward, torch.compile(backward)):
        model = DistributedDataParallel(Branches(), find_unused_parameters=True)
        for number in range(4):
            whole = copy.deepcopy(model.module)
            for each in (model, whole):
                each.zero_grad()
            function(model, batch(rank), (rank + number) % 3)
            for each in range(size):
                backward(whole, batch(each), (each + number) % 3)
            assert_close(gradients(model), [x if x is None else x / size for x in gradients(whole)])
            assert sum(each is None for each in gradients(model)) == 1 + 2 * (3 - size)


class Mixed(nn.Module):
    """Several dtypes and layouts, a tied weight, and backward passes inside the backward pass."""

    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(context, x, layer):
            context.x, context.layer = x.detach().requires_grad_(), layer
            return layer(x)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                context.layer(context.x).backward(gradient)
            return context.x.grad, None

    def __init__(self):
        super().__init__()
        self.early, self.first, self.tied, self.last = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.first.weight
        self.narrow = nn.Parameter(torch.ones(6, dtype=torch.bfloat16))
        self.turned = nn.Parameter(torch.randn(6, 6, dtype=torch.float64).t())

    def forward(self, x):
        x = self.tied(checkpoint(self.first, self.early(x), use_reentrant=False))
        return self.Nested.apply(x * self.narrow, self.last).double() @ self.turned


@PAIR.add
def mixed_models(rank, size):
    model = DistributedDataParallel(Mixed())
    copies = [copy.deepcopy(model.module) for _ in range(size)]
    for each, own in [(rank, model), *enumerate(copies)]:
        own(batch(each).float()).sum().backward()
    assert_close(gradients(model), [sum(x) / size for x in zip(*map(gradients, copies))])
    assert model.module.turned.grad.stride() == (1, 6)


@PAIR.add
def buffers_follow_the_first_rank(rank, size):
    def step(model, x):
        model.zero_grad()
        (model(x) + model(x * 2)).square().sum().backward()

    for function in (step, compiled := torch.compile(step, fullgraph=True)):
        model, first = DistributedDataParallel(nn.BatchNorm1d(6).double()), nn.BatchNorm1d(6)
        for number in range(5):
            function(model, batch(number + 10 * rank))
            step(first.double(), batch(number))
        with torch.no_grad():
            assert_close(model.eval()(batch(0)), first.eval()(batch(0)))
            if rank:  # Only the first evaluation communicates.
                model(batch(0))
        assert_close(list(model.buffers()), list(first.buffers()))
    assert_direct(compiled)
    apart = DistributedDataParallel(nn.BatchNorm1d(1, momentum=1.0), broadcast_buffers=False)
    apart(torch.full((2, 1), float(rank)))
    apart.eval()(torch.ones(2, 1))
    assert apart.module.running_mean == rank


@PAIR.add
def synchronised_batch_norm_sees_the_whole_batch(rank, size):
    def backward(model, x, scale):
        ((y := model(x)).sin().sum() * scale).backward()
        return y.detach()

    for function, momentum in ((backward, None), (torch.compile(backward, fullgraph=True), 0.1)):
        whole = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, momentum=momentum)).double()
        model = DistributedDataParallel(
            nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
        )
        assert isinstance(model.module[1], nn.SyncBatchNorm)
        for number, cut in enumerate((3, 3, 0)):  # The ranks' shares differ, and one is empty.
            own = slice(None) if size == 1 else slice(cut, None) if rank else slice(cut)
            x = batch(number).view(8, 2, 3) + 100
            assert_close(function(model, x[own], size), backward(whole, x, 1)[own])
        assert_close(gradients(model), gradients(whole))
        assert_close(model.module.state_dict(), whole.state_dict())
        assert_close(model.module.eval()(x), whole.eval()(x))


@PAIR.add
def copies_average_their_own_gradients(rank, size):
    for duplicate in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        assert_trains_as_one(rank, size, lambda x, f=duplicate: f(DistributedDataParallel(x)))


@PAIR.add
def the_sampler_knows_its_share(rank, size):
    sampler = DistributedSampler(range(10))
    dist.all_gather_object(shares := [None] * size, list(sampler))
    assert sorted(index for share in shares for index in share) == list(range(10))


ALONE_TOO = list(PAIR)


@PAIR.add
def different_models_are_refused(rank, size):
    with pytest.raises(RuntimeError, match=r"weight is \[3, 2\] x float32 on rank 0, but \[2, 3\]"):
        DistributedDataParallel(nn.Linear(2 + rank, 3 - rank))
    with pytest.raises(RuntimeError, match="rank 0 has 1 parameters, but rank 1 has 2"):
        DistributedDataParallel(nn.Linear(2, 2, bias=bool(rank)))
    with pytest.raises(RuntimeError, match="requires grad"):
        DistributedDataParallel(nn.ReLU())


LENGTHS = (2, 7, 5)


def plain_step(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    optimizer.step()


@TRIO.add
def uneven_data(rank, size):
    compiled = torch.compile(plain_step, fullgraph=True)
    for step, by_all in ((plain_step, True), (plain_step, False), (compiled, True)):
        whole, model = network(), DistributedDataParallel(network(rank), bucket_cap_mb=1e-4)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (whole, model)]
        with model.join(divide_by_initial_world_size=by_all):
            for number in range(LENGTHS[rank]):
                step(model, optimizers[1], batch(10 * number + rank))
        for number in range(max(LENGTHS)):
            active = [each for each in range(size) if number < LENGTHS[each]]
            optimizers[0].zero_grad()
            loss = sum(loss_of(whole, batch(10 * number + each)) for each in active)
            (loss / (size if by_all else len(active))).backward()
            optimizers[0].step()
        assert_close(list(model.parameters()), list(whole.parameters()))
    if rank:
        assert_direct(compiled)


@TRIO.add
def uneven_data_with_buffers_accumulation_and_two_models(rank, size):
    models = [DistributedDataParallel(each) for each in (nn.BatchNorm1d(6).double(), network())]
    optimizer = torch.optim.SGD(nn.Sequential(*models).parameters(), 0.1)
    with Join(models):
        for number in range(LENGTHS[rank] - 2):
            with models[0].no_sync() if number % 2 else contextlib.nullcontext():
                loss_of(nn.Sequential(*models), batch(number + rank)).backward()
            optimizer.step()
    assert models[0].module.num_batches_tracked == max(LENGTHS) - 2
    assert_ranks_agree([each.state_dict() for each in models])
    loss_of(nn.Sequential(*models), batch(rank)).backward()


@TRIO.add
def uneven_data_can_stop_all_ranks(rank, size):
    model, steps = DistributedDataParallel(network()), 0
    with pytest.raises(RuntimeError, match="run out"), model.join(throw_on_early_termination=True):
        for _ in range(LENGTHS[rank]):
            loss_of(model, batch(0)).backward()
            steps += 1
    assert steps == min(LENGTHS)


@TRIO.add
def a_dataset_that_does_not_divide(rank, size):
    model = DistributedDataParallel(network(rank))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sampler = DistributedSampler(data := batch(0, rows=17))
    for x in torch.utils.data.DataLoader(data, batch_size=4, sampler=sampler):
        plain_step(model, optimizer, x)
    assert_ranks_agree(model.state_dict())


@TRIO.add
def a_model_in_a_smaller_group(rank, size):
    group = dist.new_group([1, 2])
    if rank:
        model, whole = DistributedDataParallel(network(rank), process_group=group), network(1)
        loss_of(model, batch(0).chunk(2)[rank - 1]).backward()
        loss_of(whole, batch(0)).backward()
        assert_close(gradients(model), gradients(whole))


@pytest.mark.parametrize("compile", [lambda step: step, torch.compile], ids=["eager", "compiled"])
def test_cuda_tensors_go_through_the_host(compile):
    dist.init_process_group()
    try:
        with chosen_gpu():
            whole, model = network(), DistributedDataParallel(network().cuda(), device_ids=[0])
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (whole, model)]
            step = compile(plain_step)
            for number in range(2):
                plain_step(whole, optimizers[0], batch(number))
                step(model, optimizers[1], batch(number).cuda())
            dist.all_gather([gathered := torch.empty(8, 3).double().cuda()], model(batch(0)))
            assert_close(gathered.cpu(), whole(batch(0)))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", PAIR)
def test_two_ranks(name, tmp_path_factory):
    PAIR.check(name, 2, tmp_path_factory)


@pytest.mark.parametrize("name", TRIO)
def test_three_ranks(name, tmp_path_factory):
    TRIO.check(name, 3, tmp_path_factory)


@pytest.mark.parametrize("name", ALONE_TOO)
def test_a_world_of_one(name):
    dist.init_process_group()
    try:
        PAIR[name](0, 1)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    dist.init_process_group()
    scenarios = PAIR if dist.get_world_size() == 2 else TRIO
    dist.destroy_process_group()
    scenarios.run_as_rank()
