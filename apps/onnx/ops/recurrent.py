"""RNN, GRU and LSTM. The inputs of all steps are multiplied at once, and one fold then steps both directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.control_flow import stepped
from ...nn.ops.products import matrix_product
from ...nn.ops.slicing import take_run
from ...nn.promotion import compute_type, convert, to_dtype
from ...nn.tensor import Index, Tensor, define, require
from ..builder import GraphBuilder, shape_of, type_of
from ..table import Flag, reads
from .axes import require_length, require_rank
from .elementwise import binary
from .shapes import run_of

Direction = Literal["forward", "reverse", "bidirectional"]
# For each activation, its function of (x, alpha, beta), and the default of each of those parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., pu.Expr], tuple[float, ...]]] = {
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
class _Settings:
    direction: str
    activations: tuple[tuple[Activation, ...], ...]  # for each direction
    clip: float | None
    variant: bool  # an LSTM's input_forget, or a GRU's linear_before_reset

    def activated(self, role: int, i: Index, x: pu.Expr, is_clipped: bool = True) -> pu.Expr:
        """The activation of this number, for the direction that `i` starts with."""
        x = pu.clamp(x, -self.clip, self.clip) if is_clipped and self.clip is not None else x
        first, *second = [
            _ACTIVATIONS[name][0](x, *given) for name, given in dict.fromkeys(a[role] for a in self.activations)
        ]
        return pu.select(i[0] == 0, first, second[0]) if second else first


@dataclass(frozen=True)
class _Step:
    """What a cell reads. States are indexed by direction, batch and unit."""

    settings: _Settings
    from_input: Callable[[Index, int], pu.Expr]  # the input's share of a gate, with its bias
    weights: Tensor
    bias: Tensor | None
    peepholes: Tensor | None

    def from_state(self, state: Tensor, first: int, gates: int) -> Callable[[Index, int], pu.Expr]:
        """Like `from_input`, for this many gates from the `first` on."""
        width = state.shape[2]
        sums = matrix_product(state, take_run(self.weights, 1, first * width, gates * width), transpose_b=True)

        def share(i: Index, gate: int) -> pu.Expr:
            total = sums[i[0], i[1], (gate - first) * width + i[2]]
            return total if self.bias is None else total + self.bias[i[0], gate * width + i[2]]

        return share


def _plain_cell(step: _Step, h: Tensor) -> list[Tensor]:
    from_h = step.from_state(h, 0, 1)
    return [define(h.shape, lambda i: step.settings.activated(0, i, step.from_input(i, 0) + from_h(i, 0)), "h")]


def _gru_cell(step: _Step, h: Tensor) -> list[Tensor]:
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


def _lstm_cell(step: _Step, h: Tensor, c: Tensor) -> list[Tensor]:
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


def _recurrence(
    cell: Callable[..., list[Tensor]],
    settings: _Settings,
    projected: Tensor,
    parameters: Sequence[Any],
    lengths: Tensor | None,
    start: Sequence[Tensor],
    gives_steps: bool,
) -> list[Tensor]:
    """The last states, and then if it is wanted, `h` after each step."""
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
            return convert(projected[time(t, i), i[1], i[0] * span + gate * shape[2] + i[2]], working)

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


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation takes the next alpha, and the next beta, if it has such a parameter."""
    remaining = iter(alphas), iter(betas)
    if unknown := [name for name in names if name.lower() not in _ACTIVATIONS]:
        raise pu.UnsupportedError(f"there is no activation {unknown[0]}")
    return [(name.lower(), tuple(map(next, remaining, _ACTIVATIONS[name.lower()][1]))) for name in names]


def _register(op_type: str, cell: Callable[..., list[Tensor]], gates: int, usual: Sequence[str]) -> Callable[..., Any]:
    state_count = 2 if op_type == "LSTM" else 1

    @reads(op_type, since=7)
    def read(
        graph: GraphBuilder,
        x: TensorValue,
        weights: TensorValue,
        recurrent: TensorValue,
        *others: Any,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int = 0,
        input_forget: Flag = 0,
        layout: Flag = 0,
        linear_before_reset: Flag = 0,
    ) -> Any:
        bias, lengths, *start, peepholes = (*others, *[None] * 5)[: 3 + state_count]
        for each in filter(None, (x, recurrent, *start)):
            require_rank(each.shape, [3], "an input")
        if layout:
            x, start = graph.permute(x, [1, 0, 2]), [each and graph.permute(each, [1, 0, 2]) for each in start]
        (_, batch, depth), ways = shape_of(x), 2 if direction == "bidirectional" else 1
        width = hidden_size or graph.facts.fixed(shape_of(recurrent)[2])
        span = gates * width
        weights = graph.reshape(graph.shaped_as(weights, [ways, span, depth], "W"), [ways * span, shape_of(weights)[2]])
        bias = bias and graph.shaped_as(bias, [ways, 2 * span], "B")
        of_input = bias and graph.reshape(run_of(graph, bias, 1, 0, span), [ways * span])
        projected = graph.apply(
            "linear", graph.respelled(x, [*shape_of(x)[:2], shape_of(weights)[1]]), weights, of_input
        )
        parameters = [
            graph.shaped_as(recurrent, [ways, span, width], "R"),
            bias and run_of(graph, bias, 1, span, span),
            peepholes and graph.shaped_as(peepholes, [ways, 3 * width], "P"),
        ]
        zeros = graph.apply("full", [ways, batch, width], 0, type_of(x))
        start = [graph.shaped_as(each, shape_of(zeros), "an initial state") if each else zeros for each in start]
        # An RNN's default has two entries, however many directions there are.
        names = list(activations[:ways] if op_type == "RNN" else activations) or [*usual] * ways
        require_length(names, ways * len(usual), "activations")
        chosen = _activations(names, activation_alpha, activation_beta)
        by_direction = tuple(tuple(chosen[n * len(usual) :][: len(usual)]) for n in range(ways))
        settings = _Settings(direction, by_direction, clip, bool(input_forget or linear_before_reset))
        lengths, gives_steps = (
            lengths and graph.shaped_as(lengths, [batch], "sequence_lens"),
            any(graph.wanted_outputs[:1]),
        )
        results = graph.apply(_recurrence, cell, settings, projected, parameters, lengths, start, gives_steps)
        last = [graph.permute(each, [1, 0, 2]) if layout else each for each in results[:state_count]]
        return (graph.permute(results[-1], [2, 0, 1, 3] if layout else range(4)) if gives_steps else None), *last

    return read


_register("RNN", _plain_cell, 1, ["Tanh"])
_register("GRU", _gru_cell, 3, ["Sigmoid", "Tanh"])
_lstm = _register("LSTM", _lstm_cell, 4, ["Sigmoid", "Tanh", "Tanh"])


@reads("com.microsoft::DynamicQuantizeLSTM")
@wraps(_lstm)
def quantized_lstm(graph: GraphBuilder, x: TensorValue, *inputs: Any, **attributes: Any) -> Any:
    """An LSTM whose two weights are transposed bytes. Their scales and zero points follow the usual inputs.

    ONNX Runtime also rounds the input and the state to bytes at each step. Here they stay floats.
    """

    def real(codes: TensorValue, *parameters: TensorValue) -> TensorValue:
        require_rank(codes.shape, [3], "a weight")
        scale, zero = (
            graph.reshape(each, [*shape_of(each)[:1], 1, math.prod(shape_of(each)[1:])]) for each in parameters
        )
        centred = binary(graph, "sub.Tensor", graph.cast(codes, type_of(x)), graph.cast(zero, type_of(x)))
        return graph.permute(binary(graph, "mul.Tensor", centred, scale), [0, 2, 1])

    if len(inputs) != 11 or not all(inputs[:2] + inputs[7:]):
        raise pu.FormatError("it needs two weights, and a scale and a zero point for each")
    return _lstm(graph, x, real(inputs[0], *inputs[7:9]), real(inputs[1], *inputs[9:]), *inputs[2:7], **attributes)
