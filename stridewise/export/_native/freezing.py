"""The weights of a built program, in the forms that its kernels read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from stridewise.capture.compile.translate import spec_of
from stridewise.eager.core.tensor import own
from stridewise.export._contents import Contents, Operation
from stridewise.export._graphs import Stage
from stridewise.passes.freezing.rewrite import freeze


class FrozenTensors:
    """The program's weights, and all that its stages have had prepared of them."""

    def __init__(self, contents: Contents, options: Mapping[str, Any]) -> None:
        self.tensors, self._options = contents.tensors, options
        written = {self.tensors[name]._storage for name in contents.written() & self.tensors.keys()}
        self._fixed = {name for name, x in self.tensors.items() if x._storage not in written}
        self._names: dict[object, str] = {}

    def freeze(self, stage: Stage) -> Stage:
        if not self._options.get("freezing", True):
            return stage
        given = zip(stage.graph.inputs, stage.takes)
        weights = [node for node, taken in given if taken.is_weight and taken.key in self._fixed]
        graph, preparations = freeze(stage.graph, weights, self._options.get("winograd", True))
        takes = list(stage.takes)
        for preparation, node in zip(preparations, graph.inputs[len(takes) :]):
            sources = tuple([takes[at].key for at in preparation.takes])
            if (name := self._names.get((preparation.key, sources))) is None:
                name = self._names[preparation.key, sources] = self._new_name()
                arrays = [self.tensors[x]._read("build() needs a weight's values") for x in sources]
                self.tensors[name] = own(preparation(arrays), spec_of(node))
            layout = node.shape, node.dtype, node.order
            takes.append(Operation("weight", (), *layout, {"name": name}, None))
        return Stage(graph, takes, stage.gives)

    def _new_name(self) -> str:
        names = (f"prepared:{number}" for number in itertools.count(len(self._names)))
        return next(name for name in names if name not in self.tensors)
