"""An ONNX model as one pipeline, or as a Program to save or to write as C. Neither needs Vulkan."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pumice as pu
from pumice.toolkit import ArgumentCheck, without_cycle_collection

from ..nn.importer.graph import TensorValue
from ..nn.importer.program_values import ProgramValues
from ..nn.importer.rewrites import rewrite
from ..nn.importer.symbols import holds
from ..nn.step_limits import DEFAULT_LIMIT
from .builder import DataDependence, GraphBuilder, identifier
from .feeds import FeedChecker, InputMaker, declared_shape, required_inputs
from .files import ModelSource, load_model
from .graphs import estimates, graph_of, require_precision, translated
from .reader import GraphReader, initializers
from .sizes import SizeFacts
from .survey import require_supported
from .tensors import element_type

Shapes = Mapping[str, Sequence[int]]
# Sizes to try, in turn, for a first axis and for any other that no example gives.
_GUESSES = (1, 64), (1, 640), (640, 640)


@dataclass(frozen=True)
class _Whole:
    pipeline: pu.Pipeline
    facts: SizeFacts


def _example_feeds(graph: onnx.GraphProto, shapes: Shapes, guess: tuple[int, int]) -> dict[str, Any]:
    """Arrays without elements of their own."""
    declared = {each.name: each.type for each in required_inputs(graph)}
    if unknown := [name for name in shapes if name not in declared]:
        raise pu.ArgumentError(f"The model has no input {unknown[0]!r}. Its inputs are {list(declared)}.")
    named = {axis: n for name, shape in shapes.items() for axis, n in zip(declared_shape(declared[name]) or (), shape)}
    feeds = {}
    for name, each in declared.items():
        if not each.HasField("tensor_type"):
            raise pu.UnsupportedError(
                f"The input '{name}' is no plain tensor, so only an InferenceSession can take it."
            )
        if (axes := declared_shape(each)) is None and name not in shapes:
            raise pu.ArgumentError(f"The model doesn't say what rank '{name}' has. Give it an example shape.")
        shape = [
            axis if isinstance(axis, int) else named.setdefault(axis or f"{name} {n}", guess[min(n, 1)])
            for n, axis in enumerate(axes or ())
        ]
        if min(shape := list(shapes.get(name, shape)), default=0) < 0:
            raise pu.ArgumentError(f"The example shape of '{name}' is {shape}. Give sizes that aren't negative.")
        feeds[name] = np.broadcast_to(np.zeros((), element_type(each.tensor_type.elem_type).numpy), shape)
    return FeedChecker(graph).checked(feeds)


def _read(model: onnx.ModelProto, shapes: Shapes) -> tuple[GraphBuilder, list[TensorValue], list[Any]]:
    """The builder, the inputs and the outputs, for the first guess at the shapes that the model can take.

    A guess that fixes a size, as one that broadcasts a batch of 1 does, is kept only if there is no better one.
    """
    constants, types = initializers(model.graph), {each.name: each.type for each in model.graph.input}
    failures: dict[str, pu.ArgumentError] = {}
    readings: dict[str, tuple[GraphBuilder, list[TensorValue], list[Any]]] = {}
    for guess in _GUESSES:
        feeds, builder = _example_feeds(model.graph, shapes, guess), GraphBuilder()
        if (tried := ", ".join(f"{name} {list(given.shape)}" for name, given in feeds.items())) in (
            *failures,
            *readings,
        ):
            continue
        maker = InputMaker(builder.facts, list(feeds))
        inputs = {name: maker.value(name, types[name], given) for name, given in feeds.items()}
        try:
            reader = GraphReader(model, builder, constants | inputs)
            outputs = reader.read_outputs([each.name for each in model.graph.output])
        except DataDependence as problem:
            raise pu.UnsupportedError(
                f"{problem} So the model can't be one program; use an InferenceSession."
            ) from None
        except pu.ArgumentError as problem:
            failures[tried] = problem
            continue
        readings[tried] = builder, list(inputs.values()), outputs
        if not any(guard.rel_op == "==" and guard.lhs.is_Symbol and guard.rhs == 1 for guard in builder.facts.required):
            return readings[tried]
    if readings:
        return next(iter(readings.values()))
    tried, first = next(iter(failures.items()))
    raise pu.ArgumentError(f"{first} That is for the shapes {tried}; give example shapes that suit it.")


@without_cycle_collection()
def _whole(
    source: ModelSource,
    shapes: Shapes,
    precision: str | None,
    target: pu.Target | None,
    name: str | None,
    max_steps: int,
) -> _Whole:
    require_precision(precision)
    model = load_model(source)
    require_supported(model)
    builder, inputs, outputs = _read(model, shapes)
    if not all(isinstance(each, TensorValue) for each in outputs):
        raise pu.UnsupportedError("An output of the model is no plain tensor, so only an InferenceSession can give it.")
    graph = graph_of(builder.operations, outputs)
    graph.inputs = [*inputs, *[each for each in graph.inputs if each is builder.seed]]
    rewrite(graph, precision=precision)
    default_name = Path(source).stem if isinstance(source, str | os.PathLike) else model.graph.name or "model"
    whole = translated(graph, builder.facts, identifier(name or default_name), precision, target, max_steps).pipeline
    for func, each in zip(whole.outputs, model.graph.output):
        func.name = identifier(each.name)
    return _Whole(
        pu.Pipeline(whole.name, whole.inputs, whole.outputs if len(whole.outputs) > 1 else whole.outputs[0]),
        builder.facts,
    )


def _guards(facts: SizeFacts) -> list[Any]:
    return list(dict.fromkeys(facts.required))


def pipeline(
    model: ModelSource,
    *,
    example_shapes: Shapes | None = None,
    precision: str | None = None,
    name: str | None = None,
    max_steps: int = DEFAULT_LIMIT,
) -> pu.Pipeline:
    """The model as one pipeline, to schedule, tune or explain. Symbolic sizes stay symbolic.

    `example_shapes` has a typical shape for any of the inputs, and `max_steps` limits a Loop that states no limit.
    The inputs are the model's, and then an i64 `seed` if it draws random numbers. The outputs are the model's, and
    then one integer for each check on indices, which is positive if it failed.
    """
    whole = _whole(model, example_shapes or {}, precision, None, name, max_steps)
    # Guards that only very large or empty arrays can fail are not worth a warning.
    trials = [
        whole.facts.hints | {symbol: size}
        for symbol, hint in whole.facts.hints.items()
        for size in (hint + 1, 2 * hint)
    ]
    if doubtful := [guard for guard in _guards(whole.facts) if not all(holds(guard, sizes) for sizes in trials)]:
        assumed = " and ".join(map(_as_text, doubtful))
        warnings.warn(
            f"The pipeline matches the model only if {assumed}, and doesn't test that. build does.", stacklevel=2
        )
    return whole.pipeline


def build(
    model: ModelSource,
    *,
    target: pu.Target | str | None = None,
    example_shapes: Shapes | None = None,
    precision: str | None = None,
    name: str | None = None,
    max_steps: int = DEFAULT_LIMIT,
) -> pu.Program:
    """`pipeline(model)` as a Program for `target`, by default the portable one. It refuses sizes that it isn't for."""
    if not isinstance(target, pu.Target | str | None):
        raise pu.ArgumentError(f"target= takes a pu.Target, such as device.target, or the name of one, not {target!r}")
    target = pu.Target.named(target) if isinstance(target, str) else target or pu.Target.portable()
    whole = _whole(model, example_shapes or {}, precision, target, name, max_steps)
    program = pu.build(whole.pipeline, target=target, estimates=estimates(whole.pipeline, whole.facts))
    host, checks = ProgramValues(program, {}), []
    for guard in _guards(whole.facts):
        symbols = sorted(guard.free_symbols, key=str)
        actual = " and ".join(f"{symbol} is {{{position}}}" for position, symbol in enumerate(symbols))
        message = f"{actual}, but the model was built assuming {_as_text(guard)}; build it for these shapes"
        checks.append(ArgumentCheck(host.add(guard), message, tuple(map(host.add, symbols))))
    return replace(program, values=tuple(host.values), checks=(*checks, *program.checks))


def _as_text(guard: Any) -> str:
    return f"{guard.lhs} {guard.rel_op} {guard.rhs}"
