"""The gated recurrences, over all steps in one kernel.

A step is too little work for a dozen tensor operations and their nodes on the tape, so eager mode
runs the loop on arrays. Backwards, only a linear recursion is left in the loop: the gates are
computed again for all steps at once, and so is the weight's gradient.

`inputs` are the affine maps of each step's input, as (steps, batch, gates * width).
"""

from __future__ import annotations

import types

import numpy as np

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.devices import CPU
from stridewise.eager.core.overrides import PLAIN_TYPES
from stridewise.eager.core.primitive import Primitive, as_it_is
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.state import local
from stridewise.eager.generated.primitives import kernel_for
from stridewise.eager.hints import Any, Callable, Sequence, Tensor
from stridewise.eager.ops.algebra.products import MATMUL
from stridewise.eager.ops.copying.joins import cat, stack

LEAST_STEPS = 4  # For fewer, one kernel saves less than its backward pass computes again.
_TENSOR_LIBRARY = types.SimpleNamespace(concatenate=cat, stack=stack)


@trusted
def suits_a_kernel(sizes: Sequence[int], inputs: Tensor, *others: Tensor | None) -> bool:
    """`sizes` has each step's batch. A graph rolls the loop, and other modes must see each step."""
    state = local.state
    if state.recorder or state.level or state.autocast is not None:
        return False
    are_alike = all(
        type(x) in PLAIN_TYPES and x.is_cpu and x.dtype is inputs.dtype
        for x in (inputs, *others)
        if x is not None
    )
    is_regular = len(sizes) >= LEAST_STEPS and sizes[0] == sizes[-1] > 0
    return is_regular and are_alike and inputs.dtype in (dtypes.float32, dtypes.float64)


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _times(matrix: Any, count: int) -> Callable[[Any], Any]:
    """Multiplies so many rows by a matrix. BLAS's threads would fight ours over a large one."""
    if not isinstance(matrix, Tensor):
        matrix, dtype = np.ascontiguousarray(matrix), dtypes.from_numpy(matrix.dtype)
        specs = [make_spec(shape, dtype, CPU) for shape in ((count, len(matrix)), matrix.shape)]
        _, is_large = MATMUL.plan(specs, {})
        if is_large and (kernel := kernel_for(as_it_is, MATMUL, specs, {}, [matrix, matrix])):
            return lambda rows: kernel.returned(
                kernel([np.ascontiguousarray(rows), matrix]), ()
            )._raw_array()
    return lambda rows: rows @ matrix


def _before(first: Tensor, states: Tensor) -> Tensor:
    """The state that each step starts from."""
    return cat([first.unsqueeze(0), states[:-1]])


def _carried_back(recursion: Primitive, *operands: Tensor) -> Any:
    """Gradients that are differentiated again run the same kernel on tensors."""
    if any(map(is_tracked, operands)):
        return recursion.kernel(_TENSOR_LIBRARY, *operands)
    return recursion(*operands)


def _lstm_kernel(xp: Any, inputs: Any, weight: Any, bias: Any, hidden: Any, cell: Any) -> Any:
    hiddens, cells, width, across = [], [], hidden.shape[1], _times(weight.T, len(hidden))
    for step in inputs:
        total = step + (across(hidden) + bias)
        gates, candidate = _sigmoid(xp, total), xp.tanh(total[:, 2 * width : 3 * width])
        cell = gates[:, width : 2 * width] * cell + gates[:, :width] * candidate
        hidden = gates[:, 3 * width :] * xp.tanh(cell)
        hiddens.append(hidden)
        cells.append(cell)
    return xp.stack(hiddens), xp.stack(cells)


def _lstm_derivatives(
    grad: Any, out: Any, inputs: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, ...]:
    hiddens, cells, squashed = _before(hidden, out[0]), _before(cell, out[1]), out[1].tanh()
    admit, keep, candidate, emit = (inputs + (hiddens @ weight.t() + bias)).chunk(4, -1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    slopes = [
        candidate * admit * (1 - admit),
        cells * keep * (1 - keep),
        admit * (1 - candidate * candidate),
        squashed * emit * (1 - emit),
    ]
    leak = emit * (1 - squashed * squashed)
    totals, *firsts = _carried_back(LSTM_BACK, *grad, weight, cat(slopes, -1), leak, keep)
    return totals, *_of_the_affine_map(totals, hiddens), *firsts


def _lstm_back_kernel(
    xp: Any, of_hiddens: Any, of_cells: Any, weight: Any, slopes: Any, leak: Any, keep: Any
) -> Any:
    totals, hidden, cell, back = [], 0, 0, _times(weight, keep.shape[1])
    for step in reversed(range(len(slopes))):
        hidden = of_hiddens[step] + hidden
        cell = of_cells[step] + cell + hidden * leak[step]
        totals.append(slopes[step] * xp.concatenate([cell, cell, cell, hidden], 1))
        hidden, cell = back(totals[-1]), cell * keep[step]
    return xp.stack(totals[::-1]), hidden, cell


def _gru_kernel(xp: Any, inputs: Any, weight: Any, bias: Any, hidden: Any) -> Any:
    hiddens, width, across = [], hidden.shape[1], _times(weight.T, len(hidden))
    for step in inputs:
        fed_back = across(hidden) + bias
        gates = _sigmoid(xp, step[:, : 2 * width] + fed_back[:, : 2 * width])
        candidate = xp.tanh(step[:, 2 * width :] + gates[:, :width] * fed_back[:, 2 * width :])
        hidden = candidate + gates[:, width:] * (hidden - candidate)
        hiddens.append(hidden)
    return (xp.stack(hiddens),)


def _gru_derivatives(
    grad: Tensor, out: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor
) -> tuple[Tensor, ...]:
    hiddens = _before(hidden, out)
    given, fed_back = inputs.chunk(3, -1), (hiddens @ weight.t() + bias).chunk(3, -1)
    reset, keep = (given[0] + fed_back[0]).sigmoid(), (given[1] + fed_back[1]).sigmoid()
    candidate = (given[2] + reset * fed_back[2]).tanh()
    slope = (1 - keep) * (1 - candidate * candidate)
    gates = slope * fed_back[2] * reset * (1 - reset), (hiddens - candidate) * keep * (1 - keep)
    slopes = cat([*gates, slope * reset], -1)
    totals, first = _carried_back(GRU_BACK, grad, weight, slopes, keep)
    totals = cat([totals] * 3, -1)
    return totals * cat([*gates, slope], -1), *_of_the_affine_map(totals * slopes, hiddens), first


def _gru_back_kernel(xp: Any, of_hiddens: Any, weight: Any, slopes: Any, keep: Any) -> Any:
    totals, hidden, back = [], 0, _times(weight, keep.shape[1])
    for step in reversed(range(len(slopes))):
        totals.append(total := of_hiddens[step] + hidden)
        hidden = back(slopes[step] * xp.concatenate([total] * 3, 1)) + total * keep[step]
    return xp.stack(totals[::-1]), hidden


def _of_the_affine_map(grad: Tensor, hiddens: Tensor) -> tuple[Tensor, Tensor]:
    rows = grad.flatten(0, 1)
    return rows.t() @ hiddens.flatten(0, 1), rows.sum(0)


def _steps(name: str, states: str, kernel: Any, derivatives: Any) -> Primitive:
    """Its results are each part of the state, after every step."""
    schema = f"inputs, weight, bias, {states}"
    return Primitive(
        name,
        schema,
        rule=lambda inputs, weight, bias, *parts: tuple(
            [each.new((inputs.shape[0], *each.shape)) for each in parts]
        ),
        kernel=kernel,
        derivatives={schema: derivatives},
        batching="loop",
    )


STEPS = {
    "LSTM": _steps("lstm_steps", "hidden, cell", _lstm_kernel, _lstm_derivatives),
    "GRU": _steps("gru_steps", "hidden", _gru_kernel, _gru_derivatives),
}
# The gradients of each step's gates before they are squashed, and of the first state.
LSTM_BACK = Primitive(
    "lstm_back",
    "of_hiddens, of_cells, weight, slopes, leak, keep",
    rule=lambda of_hiddens, of_cells, weight, slopes, leak, keep: (
        slopes.new(),
        *[keep.new(keep.shape[1:])] * 2,
    ),
    kernel=_lstm_back_kernel,
    batching="loop",
)
# The whole gradient of each step's state, and that of the first state.
GRU_BACK = Primitive(
    "gru_back",
    "of_hiddens, weight, slopes, keep",
    rule=lambda of_hiddens, weight, slopes, keep: (keep.new(), keep.new(keep.shape[1:])),
    kernel=_gru_back_kernel,
    batching="loop",
)
