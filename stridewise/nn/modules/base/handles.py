"""The handle that registering a hook returns."""

from __future__ import annotations

import itertools
from typing import Any

from stridewise.eager.autograd import nodes

_numbers = itertools.count()


class RemovableHandle(nodes.RemovableHandle):
    """Reserves the key `id` in `hooks_dict`. `remove` deletes it there and in `extra_dict`."""

    def __init__(
        self,
        hooks_dict: dict[int, Any],
        *,
        extra_dict: dict[int, Any] | list[dict[int, Any]] | None = None,
    ) -> None:
        self._hooks = hooks_dict
        self._extras = [extra_dict] if isinstance(extra_dict, dict) else extra_dict or []
        self.id = next(_numbers)
        while self.id in hooks_dict:  # An unpickled table has another process's numbers.
            self.id = next(_numbers)

    def remove(self) -> None:
        for table in (self._hooks, *self._extras):
            table.pop(self.id, None)
