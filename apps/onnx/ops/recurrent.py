"""RNN, GRU and LSTM, with the cells of `nn/ops/recurrent.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.recurrent import ACTIVATIONS, Activation, CellSettings, gru_cell, lstm_cell, plain_cell, recurrence
from ...nn.tensor import Tensor
from ..builder import GraphBuilder, shape_of, type_of
from ..table import Flag, reads
from .axes import require_length, require_rank
from .elementwise import binary
from .shapes import run_of

Direction = Literal["forward", "reverse", "bidirectional"]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation takes the next alpha, and the next beta, if it has such a parameter."""
    remaining = iter(alphas), iter(betas)
    if unknown := [name for name in names if name.lower() not in ACTIVATIONS]:
        raise pu.UnsupportedError(f"there is no activation {unknown[0]}")
    return [(name.lower(), tuple(map(next, remaining, ACTIVATIONS[name.lower()][1]))) for name in names]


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
        settings = CellSettings(direction, by_direction, clip, bool(input_forget or linear_before_reset))
        lengths, gives_steps = (
            lengths and graph.shaped_as(lengths, [batch], "sequence_lens"),
            any(graph.wanted_outputs[:1]),
        )
        results = graph.apply(recurrence, cell, settings, projected, parameters, lengths, start, gives_steps)
        last = [graph.permute(each, [1, 0, 2]) if layout else each for each in results[:state_count]]
        return (graph.permute(results[-1], [2, 0, 1, 3] if layout else range(4)) if gives_steps else None), *last

    return read


_register("RNN", plain_cell, 1, ["Tanh"])
_register("GRU", gru_cell, 3, ["Sigmoid", "Tanh"])
_lstm = _register("LSTM", lstm_cell, 4, ["Sigmoid", "Tanh", "Tanh"])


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
