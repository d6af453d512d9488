"""Control flow as functions, in the modules from which libraries import them."""

from stridewise._higher_order_ops.associative_scan import associative_scan
from stridewise._higher_order_ops.cond import cond
from stridewise._higher_order_ops.scan import scan
from stridewise._higher_order_ops.while_loop import while_loop

__all__ = ["associative_scan", "cond", "scan", "while_loop"]
