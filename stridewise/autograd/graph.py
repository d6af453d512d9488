"""The tape's nodes, and what becomes of the tensors that they save."""

from stridewise.eager.autograd.nodes import Node
from stridewise.eager.autograd.saved import save_on_cpu, saved_tensors_hooks

__all__ = ["Node", "save_on_cpu", "saved_tensors_hooks"]
