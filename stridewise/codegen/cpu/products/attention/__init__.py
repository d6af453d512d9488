"""FlashAttention: a block of queries and keys at a time, so that the scores never leave the cache.

Vectors run across queries, and a matrix on the stack has a column for each. So a softmax combines
whole vectors, never lanes, and keys and values are read as scalars, just where they are.
"""

from stridewise.codegen.cpu.products.attention.backward import Backward
from stridewise.codegen.cpu.products.attention.forward import Forward

# By the name of the primitive, in `eager/ops/neural/attention.py`.
EMITTERS: dict[str, type[Forward | Backward]] = {
    "attention": Forward,
    "attention_gradients": Backward,
}
