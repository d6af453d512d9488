"""A program that never calls `compile`. It prints all that it can see, as JSON."""

import copy
import gc
import json
import pickle
import random
import warnings
import weakref

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def named(name, base=nn.Linear, **members):
    """The report has a line for each class."""
    return type(name, (base,), members)


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * random.random()


class Signs(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(parameter.grad.tanh(), alpha=-0.01)


class Transformed(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = named("Transform")(4, 4).requires_grad_(False)

    def __getitem__(self, index):
        return self.transform(torch.ones(4))


def train(model, optimizer, steps=16):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.MSELoss()(model(torch.randn(5, 4)), torch.ones(5, 1))
        loss.backward()
        optimizer.step()
        scheduler.step()
    return loss.item()


def what_is_seen():
    model, outputs = Net(), []
    optimizer = torch.optim.Adam(model.parameters())
    numbers = [train(model, optimizer)]
    handle = model[0].register_forward_hook(lambda module, args, output: outputs.append(model))
    model(torch.ones(5, 4))
    handle.remove()
    facts = [len(outputs), type(model) is Net, [*vars(model)], [*vars(optimizer)]]
    facts += [[*model.state_dict()], len(pickle.dumps(model)), len(pickle.dumps(optimizer))]
    twin = copy.deepcopy(model).eval()
    nn.init.zeros_(twin[0].weight)
    numbers += [each(torch.ones(5, 4)).sum().item() for each in (twin, model.eval())]
    return numbers, facts


def is_freed():
    model = named("Hooked")(4, 1)
    model.register_forward_hook(lambda module, args, output, model=model: output + model.bias)
    optimizer = Signs(model.parameters(), {"lr": 1})
    loss = train(model, optimizer)
    references = [weakref.ref(each) for each in (model, model.weight, optimizer)]
    del model, optimizer
    gc.collect()
    return loss, [each() is None for each in references]


def where_it_cannot_pay():
    x, noisy = torch.ones(4, requires_grad=True), Noisy(4, 1)
    meta = named("Meta")(4, 1, device="meta")
    names = "Mapped", "Checkpointed", "Disabled", "InClosure"
    mapped, saved, disabled, fitted = (named(name)(4, 1) for name in names)
    optimizer = torch.optim.SGD(fitted.parameters(), lr=0.1)
    for _ in range(12):
        meta(x.to("meta"))
        torch.vmap(mapped)(x[None])
        checkpoint(saved, x, use_reentrant=False).backward()
        torch.compiler.disable(lambda: disabled(x))()
        optimizer.step(lambda: fitted(x).backward())
    list(torch.utils.data.DataLoader(Transformed(), sampler=range(12)))
    return [sum(noisy(x).item() for _ in range(80)), fitted.bias.item(), *x.grad.tolist()]


def in_child(queue):
    model = named("InChild", forward=lambda self, x: x + torch.compiler.is_compiling())(1, 1)
    queue.put([model(torch.zeros(())).item() for _ in range(12)][-1])


if __name__ == "__main__":
    warnings.simplefilter("error")
    context = torch.multiprocessing.get_context("spawn")
    child = context.Process(target=in_child, args=(queue := context.SimpleQueue(),))
    child.start()
    torch.manual_seed(0), random.seed(0)
    (numbers, facts), (loss, freed) = what_is_seen(), is_freed()
    numbers += [loss, *where_it_cannot_pay()]
    child.join()
    assert child.exitcode == 0
    print(json.dumps({"numbers": numbers, "facts": facts, "freed": freed, "child": queue.get()}))
