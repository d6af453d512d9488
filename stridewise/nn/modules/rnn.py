"""Recurrent layers, and the cells that take one step of them."""

from __future__ import annotations

from typing import Any, ClassVar

from stridewise.eager import functions
from stridewise.eager.hints import DeviceLike, DType, Sequence, Tensor
from stridewise.eager.ops.neural.recurrences import STEPS, suits_a_kernel
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, fill_by_fan, new_parameter
from stridewise.nn.utils.rnn import PackedSequence

__all__ = ["RNNBase", "RNN", "GRU", "LSTM", "RNNCellBase", "RNNCell", "GRUCell", "LSTMCell"]

State = tuple[Tensor, ...]  # The hidden state, and for an LSTM also the cell state.
GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


def _step(mode: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The next state, from the affine maps of the input and of the hidden state."""
    if mode == "LSTM":
        admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * cell.tanh(), cell
    if mode == "GRU":
        inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
        candidate = (inputs[2] + reset * hiddens[2]).tanh()
        return (candidate + keep * (state[0] - candidate),)
    total = from_input + from_hidden
    return (total.tanh() if mode == "RNN_TANH" else total.relu(),)


def _plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


def _initial_state(hx: Any, shapes: Sequence[tuple[int, ...]], input: Tensor) -> State:
    if hx is None:
        return tuple([input.new_zeros(shape) for shape in shapes])
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    if len(state) != len(shapes):
        raise RuntimeError(f"expected {len(shapes)} hidden tensors, but got {len(state)}")
    for part, shape in zip(state, shapes):
        if part.shape != shape:
            raise RuntimeError(f"Expected hidden size {shape}, got {list(part.shape)}")
    return state


class _Recurrent(Layer):
    input_size: int
    hidden_size: int
    _shown = "{input_size}, {hidden_size}"

    def _add_weights(
        self,
        suffix: str,
        gates: int,
        widths: tuple[int, int],
        device: DeviceLike,
        dtype: DType | None,
    ) -> list[str]:
        """Register the affine maps of the input and of the hidden state, and return the names."""
        rows = gates * self.hidden_size
        shapes = [(rows, widths[0]), (rows, widths[1]), (rows,), (rows,)]
        names = [f"{kind}{suffix}" for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        for name, shape in zip(names, shapes):
            wanted = self.bias or len(shape) == 2
            self.register_parameter(name, new_parameter(shape, device, dtype, wanted))
        return names

    def reset_parameters(self) -> None:
        fill_by_fan(self.hidden_size, *self.parameters())

    def _check_input(self, input: Tensor, ranks: tuple[int, int]) -> None:
        if input.ndim not in ranks:
            raise ValueError(f"expected {ranks[0]}D or {ranks[1]}D input, got {input.ndim}D")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, "
                f"got {input.shape[-1]}"
            )


class RNNBase(_Recurrent):
    """A stack of recurrent layers. Returns the last layer's outputs and every final state."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self._stand_ins: dict[str, Tensor | None] = {}
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional, self.proj_size = float(dropout), bidirectional, proj_size
        self._check_settings()
        self._weight_names: list[list[str]] = []  # For each direction of each layer.
        directions, output_size = ["", "_reverse"][: 1 + bidirectional], proj_size or hidden_size
        for layer in range(num_layers):
            widths = output_size * len(directions) if layer else input_size, output_size
            for suffix in [f"_l{layer}{direction}" for direction in directions]:
                names = self._add_weights(suffix, GATES[mode], widths, device, dtype)
                projection = new_parameter((proj_size, hidden_size), device, dtype, proj_size > 0)
                self.register_parameter(f"weight_hr{suffix}", projection)
                self._weight_names.append([*names, f"weight_hr{suffix}"])
        self.reset_parameters()

    def _check_settings(self) -> None:
        if self.mode not in GATES:
            raise ValueError(f"mode must be one of {list(GATES)}, not {self.mode!r}")
        if min(self.input_size, self.hidden_size, self.num_layers) <= 0:
            raise ValueError("input_size, hidden_size and num_layers must be greater than zero")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, but got {self.dropout}")
        if self.proj_size and not (self.mode == "LSTM" and 0 < self.proj_size < self.hidden_size):
            raise ValueError("proj_size is for an LSTM only, and must be from 0 to hidden_size - 1")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Weight dropout and weight norm put a computed tensor in a parameter's place.
        if name.startswith(("weight_", "bias_")):
            self._stand_ins[name] = None if name in self._parameters else value

    def _weights(self, index: int) -> list[Any]:
        return [self._weight(name) for name in self._weight_names[index]]

    def _weight(self, name: str) -> Any:
        if name in self._parameters:
            return self._parameters[name]
        if name in self._modules.get("parametrizations", ()):
            return getattr(self, name)
        return self._stand_ins[name]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        cells = map(self._weights, range(len(self._weight_names)))
        return [[weight for weight in cell if weight is not None] for cell in cells]

    def flatten_parameters(self) -> None:
        """Does nothing: no kernel here needs the weights side by side."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        run = self._run_packed if isinstance(input, PackedSequence) else self._run_padded
        output, state = run(input, hx)  # type: ignore[arg-type]
        return output, state if self.mode == "LSTM" else state[0]

    def _run_padded(self, input: Tensor, hx: Any) -> tuple[Tensor, State]:
        self._check_input(input, (2, 3))
        transposes = self.batch_first and input.ndim == 3
        input = input.transpose(0, 1) if transposes else input
        length, *batch, _ = input.shape
        if not length:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        state = _initial_state(hx, self._state_shapes(*batch), input)
        if not batch:
            output, state = self._run(input, [1] * length, [part.unsqueeze(1) for part in state])
            return output, tuple([part.squeeze(1) for part in state])
        rows, state = self._run(input.flatten(0, 1), batch * length, state)
        output = rows.unflatten(0, input.shape[:2])
        return output.transpose(0, 1) if transposes else output, state

    def _run_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        self._check_input(input.data, (2, 2))
        sizes = input.batch_sizes.tolist()
        state = _initial_state(hx, self._state_shapes(sizes[0]), input.data)
        if input.sorted_indices is not None:
            state = tuple([part.index_select(1, input.sorted_indices) for part in state])
        rows, state = self._run(input.data, sizes, state)
        if input.unsorted_indices is not None:
            state = tuple([part.index_select(1, input.unsorted_indices) for part in state])
        return input._replace(data=rows), state

    def _state_shapes(self, *batch: int) -> list[tuple[int, ...]]:
        widths = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        return [(len(self._weight_names), *batch, width) for width in widths]

    def _run(self, rows: Tensor, sizes: list[int], state: Sequence[Tensor]) -> tuple[Tensor, State]:
        """Run every layer on the rows of all steps, of which step `t` has `sizes[t]`."""
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                rows = F.dropout(rows, self.dropout, self.training)
            outputs = []
            for backwards in (False, True)[: 1 + self.bidirectional]:
                initial = tuple([part[len(finals)] for part in state])
                output, final = self._scan(
                    self._weights(len(finals)), rows, sizes, initial, backwards
                )
                outputs.append(output)
                finals.append(final)
            rows = functions.cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, tuple([functions.stack(parts) for parts in zip(*finals)])

    def _scan(
        self, weights: list[Any], rows: Tensor, sizes: list[int], state: State, backwards: bool
    ) -> tuple[Tensor, State]:
        """One direction of one layer. Sequences too short for a step keep their state."""
        weight_ih, weight_hh, bias_ih, bias_hh, projection = weights
        inputs = F.linear(rows, weight_ih, bias_ih)
        has_kernel = self.mode in STEPS and projection is None
        if has_kernel and suits_a_kernel(sizes, inputs, weight_hh, bias_hh, *state):
            return self._scan_at_once(inputs, weight_hh, bias_hh, state, backwards)
        steps, outputs = inputs.split(sizes), []
        for from_input in steps[::-1] if backwards else steps:
            active, is_ragged = len(from_input), len(from_input) < sizes[0]
            old = tuple([part[:active] for part in state]) if is_ragged else state
            new = _step(self.mode, from_input, F.linear(old[0], weight_hh, bias_hh), old)
            if projection is not None:
                new = F.linear(new[0], projection), new[1]
            outputs.append(new[0])
            if is_ragged:
                new = tuple([functions.cat([now, was[active:]]) for now, was in zip(new, state)])
            state = new
        return functions.cat(outputs[::-1] if backwards else outputs), state

    def _scan_at_once(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, state: State, backwards: bool
    ) -> tuple[Tensor, State]:
        steps = inputs.unflatten(0, (-1, len(state[0])))
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        parts = STEPS[self.mode].several(
            steps.flip(0) if backwards else steps, weight, bias, *state
        )
        outputs = parts[0].flip(0) if backwards else parts[0].clone()  # The caller may write to it.
        return outputs.flatten(0, 1), tuple([part[-1] for part in parts])

    def extra_repr(self) -> str:
        return super().extra_repr() + self._show_changed(
            proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )


class RNN(RNNBase):
    """Elman's recurrence: the tanh or ReLU of an affine map."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        super().__init__(_plain_mode(nonlinearity), input_size, hidden_size, *options)
        self.nonlinearity = nonlinearity


class _Gated(RNNBase):
    _mode: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        super().__init__(self._mode, input_size, hidden_size, *options)


class GRU(_Gated):
    """Gated recurrent units."""

    _mode = "GRU"


class LSTM(_Gated):
    """Long short-term memory. Its state is a pair: the hidden state and the cell state."""

    _mode = "LSTM"


class RNNCellBase(_Recurrent):
    """One step of a recurrent layer."""

    _mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", num_chunks, (input_size, hidden_size), device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        is_lstm = self._mode == "LSTM"
        state = _initial_state(hx, [(*input.shape[:-1], self.hidden_size)] * (1 + is_lstm), input)
        from_input = F.linear(input, self.weight_ih, self.bias_ih)
        from_hidden = F.linear(state[0], self.weight_hh, self.bias_hh)
        state = _step(self._mode, from_input, from_hidden, state)
        return state if is_lstm else state[0]

    def extra_repr(self) -> str:
        return super().extra_repr() + self._show_changed(bias=True)


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity, self._mode = nonlinearity, _plain_mode(nonlinearity)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._show_changed(nonlinearity="tanh")


class _GatedCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, GATES[self._mode], device, dtype)


class GRUCell(_GatedCell):
    _mode = "GRU"


class LSTMCell(_GatedCell):
    _mode = "LSTM"
