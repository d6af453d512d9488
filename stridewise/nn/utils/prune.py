"""Setting some weights to zero, and keeping them so.

A pruned parameter `name` becomes the parameter `name_orig` and the buffer `name_mask`. Before each
forward pass, a hook sets `name` to their product.
"""

from __future__ import annotations

import abc
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from stridewise import linalg
from stridewise.eager import functions
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.module import Module
from stridewise.nn.utils.reparametrize import as_matrix

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured",
    "PruningContainer", "RandomStructured", "RandomUnstructured", "custom_from_mask",
    "global_unstructured", "identity", "is_pruned", "l1_unstructured", "ln_structured",
    "random_structured", "random_unstructured", "remove",
]  # fmt: skip

M = TypeVar("M", bound=Module)


class BasePruningMethod(abc.ABC):
    """Subclass it, define `compute_mask`, and set `PRUNING_TYPE`.

    That says what the method is shown of a tensor that has been pruned before: the elements that
    are left ("unstructured"), the slices along `self.dim` that are left ("structured"), or all of
    it ("global").
    """

    PRUNING_TYPE: str
    _tensor_name: str

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @abc.abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """A mask for the scores `t`, which is zero wherever `default_mask` is."""

    def apply_mask(self, module: Module) -> Tensor:
        weight: Tensor = getattr(module, f"{self._tensor_name}_orig")
        mask: Tensor = getattr(module, f"{self._tensor_name}_mask")
        return mask.to(weight.dtype) * weight

    @classmethod
    def apply(
        cls,
        module: Module,
        name: str,
        *args: Any,
        importance_scores: Tensor | None = None,
        **kwargs: Any,
    ) -> BasePruningMethod:
        """Prune a parameter, or prune it further, with `cls(*args, **kwargs)`. Returns the hook."""
        method, tensor, key = cls(*args, **kwargs), getattr(module, name), _hook_key(module, name)
        method._tensor_name, scores = name, _scores(tensor, importance_scores)
        if key is None:
            module.get_parameter(name)  # Refuses anything else while the module is still whole.
            mask = method.compute_mask(scores, default_mask=functions.ones_like(tensor))
            del module._parameters[name]
            module.register_parameter(f"{name}_orig", tensor)
        else:
            earlier: Any = module._forward_pre_hooks[key]
            history = earlier if isinstance(earlier, PruningContainer) else [earlier]
            method = PruningContainer(*history, method)
            mask = method.compute_mask(scores, getattr(module, f"{name}_mask").detach().clone())
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        module.register_forward_pre_hook(method)
        return method

    def prune(
        self,
        t: Tensor,
        default_mask: Tensor | None = None,
        importance_scores: Tensor | None = None,
    ) -> Tensor:
        """A pruned copy of a tensor."""
        mask = functions.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), default_mask=mask)

    def remove(self, module: Module) -> None:
        """Make the parameter an ordinary one again, with its zeros."""
        name = self._tensor_name
        parameter = module.get_parameter(f"{name}_orig")
        parameter.data = self.apply_mask(module)
        for suffix in ("_orig", "_mask"):
            delattr(module, name + suffix)
        setattr(module, name, parameter)


def _hook_key(module: Module, name: str) -> int | None:
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return key
    return None


def _scores(tensor: Tensor, given: Tensor | None) -> Tensor:
    if given is not None and given.shape != tensor.shape:
        raise AssertionError(
            f"importance_scores has shape {list(given.shape)}, not {list(tensor.shape)}"
        )
    return tensor if given is None else given


class PruningContainer(BasePruningMethod):
    """The methods that have pruned one tensor, in order. Its mask adds the work of the last."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        if args and hasattr(args[0], "_tensor_name"):
            self._tensor_name = args[0]._tensor_name
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"{type(method).__name__} is not a BasePruningMethod")
        names = [getattr(each, "_tensor_name", None) for each in (self, method)]
        if names[0] != names[1]:
            raise ValueError(f"a container for '{names[0]}' cannot take a method for '{names[1]}'")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        mask = default_mask.to(t.dtype, copy=True)
        left = _still_open(self[-1], mask)
        mask[left] = self[-1].compute_mask(t[left], default_mask=mask[left]).to(mask.dtype)
        return mask


def _still_open(method: Any, mask: Tensor) -> Any:
    """An index of the part of a tensor that this method may still prune."""
    if method.PRUNING_TYPE == "unstructured":
        return mask == 1
    if method.PRUNING_TYPE == "structured":
        dim = _slicing_dim(mask, method.dim)
        return (*[slice(None)] * dim, as_matrix(mask, dim).any(1))
    if method.PRUNING_TYPE == "global":
        return ...
    raise ValueError(f"unknown PRUNING_TYPE {method.PRUNING_TYPE!r}")


def _slicing_dim(tensor: Tensor, dim: int) -> int:
    if tensor.ndim < 2:
        raise ValueError(f"structured pruning needs several dimensions, not {list(tensor.shape)}")
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"dim {dim} is out of range for shape {list(tensor.shape)}")
    return dim % tensor.ndim


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    """Prunes where a given mask is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != t.shape:
            raise AssertionError(f"the mask has shape {list(self.mask.shape)}, not {list(t.shape)}")
        return default_mask * self.mask.to(default_mask.dtype)


class _ByAmount(BasePruningMethod):
    """`amount` is a count if it is an integer, and otherwise a share."""

    def __init__(self, amount: float) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"amount must be an int or a float, not {type(amount).__name__}")
        if not (amount >= 0 and (isinstance(amount, numbers.Integral) or amount <= 1)):
            raise ValueError(f"amount must be a count, or a share from 0 to 1, not {amount}")
        self.amount: float = amount

    def _spared(self, scores: Tensor) -> Tensor:
        """False for the lowest of the scores."""
        total, amount = scores.numel(), self.amount
        count = int(amount) if isinstance(amount, numbers.Integral) else round(amount * total)
        if count > total:
            raise ValueError(f"cannot prune {count} of {total}")
        flat = scores.detach().flatten()
        lowest = flat.topk(count, largest=False).indices
        return functions.ones_like(flat).index_fill(0, lowest, 0).view(scores.shape).bool()


class RandomUnstructured(_ByAmount):
    """Prunes elements at random."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask * self._spared(functions.rand(t.shape, device=t.device))


class L1Unstructured(_ByAmount):
    """Prunes the elements that are nearest to zero."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask * self._spared(t.abs())


class _Structured(_ByAmount):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    @abc.abstractmethod
    def _score_rows(self, rows: Tensor) -> Tensor: ...

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        dim = _slicing_dim(t, self.dim)
        spared = self._spared(self._score_rows(as_matrix(t, dim)))
        return default_mask * spared.view(-1, *[1] * (t.ndim - 1 - dim))


class RandomStructured(_Structured):
    """Prunes whole slices along `dim` at random."""

    def _score_rows(self, rows: Tensor) -> Tensor:
        return functions.rand(len(rows), device=rows.device)


class LnStructured(_Structured):
    """Prunes the slices along `dim` that have the least norm of order `n`."""

    def __init__(self, amount: float, n: float | str, dim: int = -1) -> None:
        super().__init__(amount, dim)
        self.n = n

    def _score_rows(self, rows: Tensor) -> Tensor:
        return linalg.vector_norm(rows, 2 if self.n == "fro" else float(self.n), 1)


def identity(module: M, name: str) -> M:
    """Give a parameter a mask of ones, so that a pruned state dict can be loaded."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: M, name: str, amount: float) -> M:
    """Apply `RandomUnstructured` to a parameter."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(
    module: M, name: str, amount: float, importance_scores: Tensor | None = None
) -> M:
    """Apply `L1Unstructured` to a parameter."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: M, name: str, amount: float, dim: int) -> M:
    """Apply `RandomStructured` to a parameter."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: M,
    name: str,
    amount: float,
    n: float | str,
    dim: int,
    importance_scores: Tensor | None = None,
) -> M:
    """Apply `LnStructured` to a parameter."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: M, name: str, mask: Tensor) -> M:
    """Apply `CustomFromMask` to a parameter."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several parameters as one vector, with `pruning_method(**kwargs)`."""
    method, places = pruning_method(**kwargs), list(parameters)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(
            f"global pruning must be unstructured, but {pruning_method.__name__} is not"
        )
    scores, masks = [], []
    for module, name in places:
        tensor = getattr(module, name)
        scores.append(_scores(tensor, (importance_scores or {}).get((module, name))).flatten())
        masks.append(getattr(module, f"{name}_mask", functions.ones_like(tensor)).flatten())
    joint = PruningContainer(method).compute_mask(functions.cat(scores), functions.cat(masks))
    for (module, name), mask in zip(places, joint.split([len(each) for each in masks])):
        custom_from_mask(module, name, mask.view(getattr(module, name).shape))


def remove(module: M, name: str) -> M:
    """Make the pruning of a parameter permanent: its zeros stay, and its mask and hook go."""
    if (key := _hook_key(module, name)) is None:
        raise ValueError(f"'{name}' of {type(module).__name__} has not been pruned")
    hook: Any = module._forward_pre_hooks.pop(key)
    hook.remove(module)
    return module


def is_pruned(module: Module) -> bool:
    """Whether any parameter of the module or of its descendants has a mask."""
    hooks = (hook for each in module.modules() for hook in each._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
