"""What programs are built from. Each program gets a copy of the definitions that it names."""
# ruff: noqa: F401
# mypy: ignore-errors

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import os
import random
import sys
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextvars import ContextVar
from fractions import Fraction
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

import stridewise as torch
from stridewise import nn, optim
from stridewise.nn import functional as F
from stridewise.optim import lr_scheduler


def batch(shift=0, rows=3):
    """Small multiples of 1/4, whose products and sums are exact."""
    return torch.tensor([[1.0, -2.0], [0.5, 3.0], [1.5, 0.25], [2.0, 1.0]] * 4)[:rows] + shift


def resized(x, rows):
    return batch(rows=rows).requires_grad_(x.requires_grad)


def weight(value=1.3):
    """It is float64, so that a training run cannot magnify rounding into a mismatch."""
    return nn.Parameter(torch.tensor([value, -0.7], dtype=torch.float64))


def tracked(result):
    items = result if isinstance(result, (list, tuple)) else ()
    return [each for each in items if isinstance(each, torch.Tensor) and each.requires_grad]


def differentiate(result):
    for each in tracked(result):
        each.backward(torch.ones_like(each), retain_graph=True)


def differentiate_hooked(result):
    with contextlib.ExitStack() as hooks:
        for each in tracked(result)[::2]:
            hooks.enter_context(each.register_hook(lambda grad: grad if grad is None else grad * 2))
        differentiate(result)


def differentiate_twice(result):
    for each in tracked(result)[-1:]:
        differentiate(
            torch.autograd.grad(each, tracked(result), each, True, True, allow_unused=True)
        )


def differentiate_partly(result):
    for each in tracked(result):
        found = torch.autograd.grad(each.sum(), tracked(result), None, True, allow_unused=True)
        result[:0] = [None if grad is None else grad.tolist() for grad in found]


def use_up(result):
    """A pass fails if it needs what an earlier one has freed."""
    for each in tracked(result):
        each.backward(torch.ones_like(each))


def overwrite(result):
    for each in result if isinstance(result, (list, tuple)) else ():
        if isinstance(each, torch.Tensor) and each.is_floating_point() and not each.requires_grad:
            each.add_(1)


def install_settings(a):
    sys.modules["fuzzed_settings"] = having(ModuleType("fuzzed_settings"), a)


def extended(items):
    (found := []).extend(items)
    return found


def late(a):
    """An iterator that is older than the item which it will convert."""
    iterator = map(float, items := [])
    items.append(a)
    return iterator


def cell(function, name):
    return function.__closure__[function.__code__.co_freevars.index(name)]


def identity(a):
    return a


def constant(value):
    return lambda *_: value


def having(owner, a):
    owner.a = a
    return owner


def class_of(base, **members):
    return type("Custom", (base,), {"__module__": __name__, **members})


def class_with(a):
    return class_of(object, a=staticmethod(a) if callable(a) else a)


def subclass(base):
    return class_of(base)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def replaced(table, key, value):
    saved, table[key] = table[key], value
    try:
        yield
    finally:
        table[key] = saved


class Plain:
    def __init__(self, a):
        self.a = a

    def get(self):
        return self.a

    def generate(self):
        yield self.a


class Derived(Plain):
    def get(self):
        return super().get()


class Indexed(Plain):
    def __getitem__(self, key):
        return self.a

    def __call__(self):
        return self.a


class Quantity(Plain):
    def __float__(self):
        return float(self.a)

    def __bool__(self):
        return self.a > 2

    def __index__(self):
        return self.a

    def __len__(self):
        return self.a

    def __eq__(self, other):
        return self.a == other

    def __format__(self, form):
        return str(self.a)


class Slotted:
    __slots__ = ("a", "b")

    def __init__(self, a):
        self.a = a


@dataclasses.dataclass
class Record:
    a: object
    b: int = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object


@dataclasses.dataclass
class Output(OrderedDict):
    a: object

    def __post_init__(self):
        self["a"] = self.a


Pair = namedtuple("Pair", "a b")


class Mode(enum.Enum):
    FAST = 2
    EXACT = 3


class Level(enum.IntEnum):
    LOW = 2
    HIGH = 3


class Managed:
    def __init__(self, a):
        self.kept = a

    @property
    def a(self):
        return self.kept

    @a.setter
    def a(self, value):
        self.kept = value


class Field:
    def __get__(self, instance, owner):
        return instance.kept

    def __set__(self, instance, value):
        instance.kept = value


class Described(Plain):
    a = Field()


class Cached:
    def __init__(self, a):
        self.kept = a

    @functools.cached_property
    def a(self):
        return self.kept


class Fallback:
    def __init__(self, **table):
        self.table = table

    def __getattr__(self, name):
        if name in self.table:
            return self.table[name]
        raise AttributeError(name)


class Intercepting:
    def __init__(self, **table):
        self.table = table

    def __getattribute__(self, name):
        table = super().__getattribute__("table")
        return table[name] if name in table else super().__getattribute__(name)


class AttributeDict(dict):
    def __getattr__(self, name):
        if name in self:
            return self[name]
        raise AttributeError(name)


class Untracked:
    """A context of the user's own, over one of the library's."""

    def __enter__(self):
        self.was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)

    def __exit__(self, *error):
        torch.set_grad_enabled(self.was_enabled)


class Tagged(torch.Tensor):
    def relu(self):
        return self + 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, grad):
        return grad * 3


class Scaled(torch.autograd.Function):
    factor = 2

    @classmethod
    def forward(cls, context, x):
        context.save_for_backward(x)
        context.scale = cls.factor * len(x)
        return x * cls.factor

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0] * context.scale


class Split(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2, x + 1

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(context, grad, _):
        return grad * 3


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.operand, context.parts = x, {"doubled": x * 2, "rows": [len(x)]}
        context.save_for_backward(result := x + 1, x * 3, torch.tensor(2.0))
        return result

    @staticmethod
    def backward(context, grad):
        result, tripled, two = context.saved_tensors
        context.parts["rows"].append(1)
        kept = context.operand + context.parts["doubled"] * sum(context.parts["rows"])
        return grad * (result + tripled * two + kept)


class Overwriting(Doubled):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.add_(1)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = weight(), 2

    def forward(self, x):
        return x * self.weight * (self.gain if self.training else 1)


class Shifted(Scale):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(2, dtype=torch.float64))

    def forward(self, x):
        return super().forward(x) + self.shift


class Averaging(Shifted):
    def forward(self, x):
        self.shift.mul_(0.5).add_(x.detach()[0])
        return super().forward(x)


class Rebinding(Shifted):
    def forward(self, x):
        self.shift = self.shift * 0.5 + x.detach()[0]
        return super().forward(x)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


class Wide(nn.Module):
    """It gets frozen: its weight is large enough to be packed, and its buffer is scaled."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(10, 12, dtype=torch.float64).triu() / 8, False)
        self.register_buffer("shift", torch.ones(2, dtype=torch.float64))
        self.last, self.gain = Scale(), 2

    def forward(self, x):
        wide = torch.cat([x] * 5, -1) @ self.weight
        return self.last(wide[..., -2:] + self.shift * self.gain)


class Descent(optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param -= (param.grad + param * group["weight_decay"]) * group["lr"]


def halving(base):
    class Halving(base):
        factor = 0.5

        def step(self, closure=None):
            for param in self.param_groups[0]["params"]:
                if param.grad is not None:
                    param.grad.mul_(self.factor)
            return super().step(closure)

    return Halving


def keeping(base):
    class Keeping(base):
        def zero_grad(self, set_to_none=True):
            super().zero_grad(set_to_none=False)

    return Keeping


def counting(base):
    class Counting(base):
        steps = 0

        def step(self, closure=None):
            self.steps += 1
            return super().step(closure)

    return Counting


def closure_of(optimizer, model, x):
    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return closure
