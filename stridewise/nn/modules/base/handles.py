"""Tables of hooks, and the handles that take a hook out again."""

from __future__ import annotations

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stridewise.eager.autograd import nodes

Hook = Callable[..., Any]
if TYPE_CHECKING:
    HookTable = OrderedDict[int, Hook]
else:  # An alias with parameters would put itself in each table, and so in pickles.
    HookTable = OrderedDict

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
        self._extras = [extra_dict] if isinstance(extra_dict, dict) else [*(extra_dict or ())]
        self.id = next(_numbers)
        while self.id in hooks_dict:  # An unpickled table has another process's numbers.
            self.id = next(_numbers)

    def remove(self) -> None:
        for table in (self._hooks, *self._extras):
            table.pop(self.id, None)


@dataclasses.dataclass
class FlaggedHook:
    """A hook that was registered with options."""

    hook: Hook
    with_kwargs: bool = False
    always_call: bool = False
    with_module: bool = False

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)


def add_hook(table: HookTable, hook: Hook, prepend: bool = False, **flags: bool) -> RemovableHandle:
    handle = RemovableHandle(table)
    table[handle.id] = FlaggedHook(hook, **flags) if any(flags.values()) else hook
    table.move_to_end(handle.id, last=not prepend)
    return handle


def hooks_in(table: HookTable) -> list[FlaggedHook]:
    """A snapshot, since a hook may remove itself."""
    return [each if isinstance(each, FlaggedHook) else FlaggedHook(each) for each in table.values()]
