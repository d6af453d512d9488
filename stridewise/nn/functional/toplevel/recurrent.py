"""Recurrent layers and cells, on weights that the caller gives."""

from __future__ import annotations

from stridewise.eager.hints import Any, Callable, Sequence, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.module import Module
from stridewise.nn.modules.rnn import GATES, RNNBase, _initial_state, _step
from stridewise.nn.utils.rnn import PackedSequence

__all__ = [
    "gru", "gru_cell", "lstm", "lstm_cell", "rnn_relu", "rnn_relu_cell", "rnn_tanh",
    "rnn_tanh_cell",
]  # fmt: skip

Hidden = Tensor | Sequence[Tensor]


class _Given(RNNBase):
    """The layer that has the given weights, and makes none of its own."""

    def __init__(
        self,
        mode: str,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool = False,
    ) -> None:
        Module.__init__(self)
        cells, usual = num_layers * (1 + bidirectional), 4 if has_biases else 2
        projects = mode == "LSTM" and len(params) == cells * (usual + 1)
        if not cells or len(params) != cells * (usual + projects):
            raise RuntimeError(f"expected {usual} weights for each of {cells} cells: {len(params)}")
        self.mode, self.num_layers, self.dropout, self.training = mode, num_layers, dropout, train
        self.bidirectional, self.batch_first = bidirectional, batch_first
        self.input_size, self.hidden_size = params[0].size(1), len(params[0]) // GATES[mode]
        self.proj_size = len(params[usual]) if projects else 0
        self._cells = []
        for start in range(0, len(params), usual + projects):
            projection = params[start + usual] if projects else None
            self._cells.append([*params[start : start + usual], *[None] * (4 - usual), projection])
        self._weight_names = [[] for _ in self._cells]

    def _weights(self, index: int) -> list[Any]:
        return self._cells[index]


def _layers(mode: str) -> Callable[..., tuple[Tensor, ...]]:
    def layers(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The outputs and the final states. The arguments after `input` are those below.

        `hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first`. For the
        data of a packed sequence, `batch_sizes` comes first, and there is no `batch_first`.
        """
        is_packed = len(args) > 2 and isinstance(args[2], (Tensor, Sequence))
        sequence, rest = (PackedSequence(input, args[0]), args[1:]) if is_packed else (input, args)
        hx = rest[0] if rest else kwargs.pop("hx")
        output, state = _Given(mode, *rest[1:], **kwargs).forward(sequence, hx)
        return output.data if is_packed else output, *(state if mode == "LSTM" else [state])

    layers.__name__ = layers.__qualname__ = mode.lower()
    return layers


def _cell(mode: str) -> Callable[..., Any]:
    def cell(
        input: Tensor,
        hx: Hidden,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Any:
        """The state after one step."""
        is_lstm = mode == "LSTM"
        state = _initial_state(hx, [(len(input), w_hh.size(1))] * (1 + is_lstm), input)
        state = _step(mode, F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
        return state if is_lstm else state[0]

    cell.__name__ = cell.__qualname__ = f"{mode.lower()}_cell"
    return cell


gru, gru_cell = _layers("GRU"), _cell("GRU")
lstm, lstm_cell = _layers("LSTM"), _cell("LSTM")
rnn_relu, rnn_relu_cell = _layers("RNN_RELU"), _cell("RNN_RELU")
rnn_tanh, rnn_tanh_cell = _layers("RNN_TANH"), _cell("RNN_TANH")
