"""Finding the layers of a model that can be quantized, and changing them."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.hints import Tensor
from stridewise.nn.modules.module import Module
from stridewise.nn.modules.sparse import Embedding
from stridewise.nn.parameter import is_lazy
from stridewise.nn.utils.parametrize import _uncompiled
from stridewise.quantization._format import GROUP_STEP, Format, choose_format
from stridewise.quantization._layers import Quantized, quantized_class
from stridewise.quantization._weight import QuantizedWeight, quantize_weight

M = TypeVar("M", bound=Module)
Skip = Callable[[str, Module], bool] | Iterable[str] | str
BITS = {"int8": 8, "int4": 4}


def quantize_(
    model: M,
    weights: Literal["int8", "int4"] = "int8",
    activations: Literal["int8"] | None = None,
    *,
    skip: Skip = (),
    group_size: int | None = None,
) -> M:
    """Store the weights of linear layers, embeddings and convolutions as integers, in place.

    With `activations`, those layers round their inputs too, and compiled code multiplies integers.
    `skip` leaves layers in float: it is names of modules, which may have wildcards, or a function
    of a layer's name and the layer. At most `group_size` weights share a scale.

    It returns the model. If it raises, the model is as it was.
    """
    _check_arguments(model, weights, activations, group_size)
    ties = _tied_layers(model, _skipped_modules(model, skip))
    stored = [layers[0].quantized(BITS[weights], group_size) for layers in ties]
    for layers, weight in zip(ties, stored):
        for layer in layers:
            layer.adopt(weight, rounds_inputs=activations is not None)
    return model


def _check_arguments(model: object, weights: object, activations: object, group: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"quantize_ needs an nn.Module, not a {type(model).__name__}")
    if weights not in tuple(BITS):
        raise ValueError(f"weights must be 'int8' or 'int4', not {weights!r}")
    if activations not in (None, "int8"):
        raise ValueError(f"activations must be None or 'int8', not {activations!r}")
    if group is not None and not (isinstance(group, int) and group > 0 and group % GROUP_STEP == 0):
        raise ValueError(f"group_size must be a positive multiple of {GROUP_STEP}, not {group!r}")


def _skipped_modules(model: Module, skip: Skip) -> set[Module]:
    """A module that has several names is skipped if any of them is."""
    modules = list(model.named_modules(remove_duplicate=False))
    if callable(skip) and not isinstance(skip, (type, Module)):
        return {each for name, each in modules if _class_for(each) and skip(name, each)}
    skipped: set[Module] = set()
    is_many = isinstance(skip, Iterable) and not isinstance(skip, str)
    patterns: Any = skip if is_many else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must be a function or names of modules, but has {pattern!r}")
        matches = [each for name, each in modules if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"skip has {pattern!r}, but no module of the model has such a name")
        skipped.update(inner for each in matches for inner in each.modules())
    return skipped


def _class_for(module: Module) -> type[Quantized] | None:
    plain: Any = type(_uncompiled(module))
    return None if issubclass(plain, Quantized) else quantized_class(plain)


@dataclasses.dataclass
class _Layer:
    """A layer that is to be quantized."""

    name: str
    module: Module
    new_class: type[Quantized]

    @property
    def weight(self) -> Tensor:
        """With the outputs first."""
        weight: Tensor = self.module.weight.detach()
        return weight.t() if self.new_class._is_transposed else weight

    def quantized(self, bits: int, group_size: int | None) -> QuantizedWeight:
        format = choose_format(tuple(self.weight.shape), bits, group_size)
        return quantize_weight(self.weight, format, self.name)

    def adopt(self, weight: QuantizedWeight, rounds_inputs: bool) -> None:
        module, format = self.module, Format(*weight._layout)
        del module.weight
        module.__class__ = self.new_class
        module.quantized_weight = weight.train(module.training)
        has_inputs = format.can_round_inputs and not isinstance(module, Embedding)
        module._rounds_inputs = rounds_inputs and has_inputs


def _tied_layers(model: Module, skipped: set[Module]) -> list[list[_Layer]]:
    """The layers to quantize, with those that share a weight together.

    A weight stays in float if anything else holds it too, since the two would drift apart.
    """
    holders: dict[tuple[int, int], list[_Layer | None]] = {}
    for path, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and not isinstance(tensor, Wrapper):
                is_wanted = name == "weight" and module not in skipped
                layer = _as_layer(path, _uncompiled(module), tensor) if is_wanted else None
                holders.setdefault((id(tensor._storage), tensor._offset), []).append(layer)
    ties = [[each for each in layers if each] for layers in holders.values() if all(layers)]
    return [layers for layers in ties if len(layers) == 1 or _can_share(layers)]


def _as_layer(path: str, module: Module, weight: Tensor) -> _Layer | None:
    name, new_class = f"{path}.weight".lstrip("."), _class_for(module)
    if new_class is None:
        return None
    if is_lazy(weight):
        raise ValueError(f"cannot quantize {name}: it is not initialised; call the model once")
    rank = 2 + len(getattr(module, "kernel_size", ()))
    if not (weight.dtype.is_floating_point and weight.ndim == rank and weight.numel()):
        return None
    # These filters are a tiny part of a model, and each error in one spoils a whole channel.
    is_depthwise = rank > 2 and module.groups > 1 and weight.shape[1] == 1
    return None if is_depthwise else _Layer(name, module, new_class)


def _can_share(layers: list[_Layer]) -> bool:
    """Whether they see the same matrix, and none changes it, as `max_norm` does."""
    views = {(each.weight.shape, each.weight.stride(), each.weight.dtype) for each in layers}
    return len(views) == 1 and all(getattr(x.module, "max_norm", None) is None for x in layers)
