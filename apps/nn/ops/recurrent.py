"""RNN, GRU and LSTM. The inputs of all steps are multiplied at once, and one fold then steps both directions.

The cells have ONNX's options, of which PyTorch's layers use a few.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pumice as pu

from ..promotion import compute_type, convert, to_dtype
from ..registry import operator
from ..tensor import Index, Tensor, define, require
from .control_flow import stepped
from .joining import cat, stack
from .products import linear, matrix_product
from .slicing import select, take_run
from .views import transpose

# For each activation, its function of (x, alpha, beta), and the default of each of those parameters that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., pu.Expr], tuple[float, ...]]] = {
    "relu": (lambda x: pu.maximum(x, 0), ()),
    "tanh": (pu.tanh, ()),
    "sigmoid": (pu.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: pu.select(x >= 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: pu.select(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * pu.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: pu.clamp(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: pu.select(x >= 0, x, alpha * pu.expm1(x)), (1.0,)),
    "softsign": (lambda x: x / (1 + pu.abs(x)), ()),
    "softplus": (lambda x: pu.maximum(x, 0) + pu.log1p(pu.exp(-pu.abs(x))), ()),
}
Activation = tuple[str, tuple[float, ...]]


@dataclass(frozen=True)
class CellSettings:
    direction: str
    activations: tuple[tuple[Activation, ...], ...]  # for each direction
    clip: float | None
    variant: bool  # an LSTM's input_forget, or a GRU's linear_before_reset
    gate_rows: tuple[int, ...] = (0, 1, 2, 3)  # for each gate, in ONNX's order, its place in the weights

    def activated(self, role: int, i: Index, x: pu.Expr, is_clipped: bool = True) -> pu.Expr:
        """The activation of this number, for the direction that `i` starts with."""
        x = pu.clamp(x, -self.clip, self.clip) if is_clipped and self.clip is not None else x
        first, *second = [
            ACTIVATIONS[name][0](x, *given) for name, given in dict.fromkeys(a[role] for a in self.activations)
        ]
        return pu.select(i[0] == 0, first, second[0]) if second else first


@dataclass(frozen=True)
class _Step:
    """What a cell reads. States are indexed by direction, batch and unit."""

    settings: CellSettings
    from_input: Callable[[Index, int], pu.Expr]  # the input's share of a gate, with its bias
    weights: Tensor
    bias: Tensor | None
    peepholes: Tensor | None

    def from_state(self, state: Tensor, first: int, gates: int) -> Callable[[Index, int], pu.Expr]:
        """Like `from_input`, for this many gates from the `first` on."""
        width = state.shape[2]
        sums = matrix_product(state, take_run(self.weights, 1, first * width, gates * width), transpose_b=True)

        def share(i: Index, gate: int) -> pu.Expr:
            place = self.settings.gate_rows[gate]
            total = sums[i[0], i[1], (place - first) * width + i[2]]
            return total if self.bias is None else total + self.bias[i[0], place * width + i[2]]

        return share


def plain_cell(step: _Step, h: Tensor) -> list[Tensor]:
    from_h = step.from_state(h, 0, 1)
    return [define(h.shape, lambda i: step.settings.activated(0, i, step.from_input(i, 0) + from_h(i, 0)), "h")]


def gru_cell(step: _Step, h: Tensor) -> list[Tensor]:
    resets_after = step.settings.variant
    from_h = step.from_state(h, 0, 3 if resets_after else 2)

    def gate(i: Index, number: int) -> pu.Expr:
        return step.settings.activated(0, i, step.from_input(i, number) + from_h(i, number))

    from_reset = (
        from_h if resets_after else step.from_state(define(h.shape, lambda i: gate(i, 1) * h[i], "reset"), 2, 1)
    )

    def element(i: Index) -> pu.Expr:
        recurrent = gate(i, 1) * from_h(i, 2) if resets_after else from_reset(i, 2)
        return (1 - gate(i, 0)) * step.settings.activated(1, i, step.from_input(i, 2) + recurrent) + gate(i, 0) * h[i]

    return [define(h.shape, element, "h")]


def lstm_cell(step: _Step, h: Tensor, c: Tensor) -> list[Tensor]:
    """The gates are in the order input, output, forget and cell."""
    from_h, activated = step.from_state(h, 0, 4), step.settings.activated

    def gate(i: Index, number: int, cell: Tensor) -> pu.Expr:
        total = step.from_input(i, number) + from_h(i, number)
        if step.peepholes is not None:
            total += step.peepholes[i[0], number * h.shape[2] + i[2]] * cell[i]
        return activated(0, i, total)

    def next_cell(i: Index) -> pu.Expr:
        kept = 1 - gate(i, 0, c) if step.settings.variant else gate(i, 2, c)
        return kept * c[i] + gate(i, 0, c) * activated(1, i, step.from_input(i, 3) + from_h(i, 3))

    cell = define(c.shape, next_cell, "c")
    return [define(h.shape, lambda i: gate(i, 1, cell) * activated(2, i, cell[i], is_clipped=False), "h"), cell]


def recurrence(
    cell: Callable[..., list[Tensor]],
    settings: CellSettings,
    projected: Tensor,
    parameters: Sequence[Any],
    lengths: Tensor | None,
    start: Sequence[Tensor],
    gives_steps: bool,
) -> list[Tensor]:
    """The last states, and then if it is wanted, `h` after each step.

    `projected` is the input's share of every gate, by step, batch and gate. `parameters` are the recurrent weights,
    their bias and the peepholes, each with the direction first.
    """
    steps, dtype, working = projected.shape[0], projected.dtype, compute_type(projected.dtype)
    shape, span = start[0].shape, parameters[0].shape[1]
    if lengths is not None:
        require(
            lengths.shape, lambda i: (lengths[i] >= 0) & (lengths[i] <= steps), "A sequence's length is out of range"
        )

    def length(i: Index) -> Any:
        return steps if lengths is None else pu.cast(pu.i32, lengths[i[1]])

    def time(t: Any, i: Index) -> Any:
        """The position that step `t` reads, which is also the step that gives position `t`."""
        if settings.direction == "forward":
            return t
        mirrored = length(i) - 1 - t
        return pu.clamp(
            mirrored if settings.direction == "reverse" else pu.select(i[0] == 0, t, mirrored), 0, steps - 1
        )

    def step(t: pu.Expr, *states: Tensor) -> list[Tensor]:
        def from_input(i: Index, gate: int) -> pu.Expr:
            column = i[0] * span + settings.gate_rows[gate] * shape[2] + i[2]
            return convert(projected[time(t, i), i[1], column], working)

        def within_length(new: Tensor, old: Tensor) -> Tensor:
            return new if lengths is None else define(shape, lambda i: pu.select(t < length(i), new[i], old[i]), "kept")

        new = [*map(within_length, cell(_Step(settings, from_input, *parameters), *states[: len(start)]), states)]
        if gives_steps:
            new.append(define((steps, *shape), lambda i: pu.select(i[0] == t, new[0][i[1:]], states[-1][i]), "steps"))
        return new

    zeros = [define((steps, *shape), lambda _: pu.cast(working, 0), "zeros")] if gives_steps else []
    last = stepped(steps, [*[to_dtype(each, working) for each in start], *zeros], step)

    def output(i: Index) -> pu.Expr:
        value = last[-1][(time(i[0], i[1:]), *i[1:])]
        return convert(value if lengths is None else pu.select(i[0] < length(i[1:]), value, 0), dtype)

    return [*[to_dtype(each, dtype) for each in last[: len(start)]], *[define(each.shape, output) for each in zeros]]


def _register(name: str, cell: Callable[..., list[Tensor]], activations: Sequence[str], *gate_rows: int) -> None:
    @operator(f"{name}.input")
    def layers(
        x: Tensor, hx: Tensor | Sequence[Tensor], params: Sequence[Tensor], has_biases: bool, num_layers: int,
        dropout: float, train: bool, bidirectional: bool, batch_first: bool,
    ) -> list[Tensor]:  # fmt: skip
        ways, count, states = 1 + bidirectional, 4 if has_biases else 2, [hx] if isinstance(hx, Tensor) else hx
        if len(params) != num_layers * ways * count or (dropout and train):
            raise pu.UnsupportedError("it has projections or dropout")
        chosen = (tuple((each, ()) for each in activations),) * ways
        settings = CellSettings("bidirectional" if bidirectional else "forward", chosen, None, name == "gru", gate_rows)
        x, last = transpose(x, 0, 1) if batch_first else x, []
        for first in range(0, num_layers * ways, ways):
            own = [params[n * count : (n + 1) * count] for n in range(first, first + ways)]
            projected = cat([linear(x, *each[::2]) for each in own], -1)
            weights, bias = (stack([each[n] for each in own]) if n < count else None for n in (1, 3))
            start = [take_run(each, 0, first, ways) for each in states]
            *final, steps = recurrence(cell, settings, projected, [weights, bias, None], None, start, True)
            x = cat([select(steps, 1, way) for way in range(ways)], -1)
            last.append(final)
        return [transpose(x, 0, 1) if batch_first else x, *map(cat, zip(*last))]


_register("rnn_tanh", plain_cell, ["tanh"], 0)
_register("rnn_relu", plain_cell, ["relu"], 0)
_register("gru", gru_cell, ["sigmoid", "tanh"], 1, 0, 2)
_register("lstm", lstm_cell, ["sigmoid", "tanh", "tanh"], 0, 3, 1, 2)
