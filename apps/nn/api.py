"""Compiling a PyTorch model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import pumice as pu
from pumice.runtime.device import default_device

from .calling import Interface
from .importer.graph import Graph
from .importer.load import exported_program, pure_graph
from .importer.rewrites import rewrite
from .importer.translate import Fallback, Part, Translator
from .model import CompiledModel, LoadedPart


class FallbackWarning(UserWarning):
    """Some of a model's operators will run in PyTorch on the CPU."""


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    fallback: bool = True,
    device: pu.Device | None = None,
    storage: str | None = None,
) -> CompiledModel:
    """Compiles a PyTorch module, ExportedProgram or .pt2 file for a Vulkan device.

    `example_inputs` is a tuple of positional arguments or a dict of keywords, and `dynamic_shapes` is torch.export's.
    `precision="fp16"` lets products round their operands to f16. `storage="texture"` prefers textures to buffers.
    Operators without a definition run on the CPU, with one warning; with `fallback=False` they are an error.
    """
    _check_options(precision, storage)
    device = device if isinstance(device, pu.Device) else default_device() if device is None else pu.Device(device)
    exported = exported_program(model, example_inputs, dynamic_shapes)
    graph = _prepared(exported)
    translator = _translated(graph, precision, device.target, fallback)
    steps = load_steps(translator.steps(_name_of(model)), device, storage)
    return CompiledModel(Interface(exported, graph.inputs), graph, steps, device)


def interpret(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    fallback: bool = True,
) -> CompiledModel:
    """Like `compile`, but the result evaluates the operators' definitions with NumPy. It needs no device."""
    _check_options(precision, None)
    exported = exported_program(model, example_inputs, dynamic_shapes)
    graph = _prepared(exported)
    steps = load_steps(_translated(graph, precision, None, fallback).steps(_name_of(model)), None, None)
    return CompiledModel(Interface(exported, graph.inputs), graph, steps, None)


def pipeline(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    name: str | None = None,
) -> pu.Pipeline:
    """The model as one pipeline, to schedule, tune or explain.

    Its inputs are the model's tensor arguments, then any buffers that it changes. Its outputs are the model's, then
    the new values of what it changes, then one integer for each check on indices, which is positive if it failed.
    """
    _check_options(precision, None)
    graph = _prepared(exported_program(model, example_inputs, dynamic_shapes))
    return _translated(graph, precision, None, fallback=False).whole(name or _name_of(model)).pipeline


def build(
    model: Any,
    example_inputs: Any = None,
    *,
    target: pu.Target | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    storage: str | None = None,
    name: str | None = None,
) -> pu.Program:
    """`pipeline(model)` as a Program for `target`, by default the portable one. It needs no Vulkan."""
    _check_options(precision, storage)
    target = target or pu.Target.portable()
    whole = pipeline(model, example_inputs, dynamic_shapes=dynamic_shapes, precision=precision, name=name)
    return pu.build(whole, schedule=_schedule(whole, target, storage), target=target)


def _check_options(precision: str | None, storage: str | None) -> None:
    if precision not in (None, "fp32", "fp16"):
        raise pu.ArgumentError(f'precision is {precision!r}. Give "fp16", or None to keep the types of the model.')
    if storage not in (None, "buffer", "texture"):
        raise pu.ArgumentError(f'storage is {storage!r}. Give "buffer" or "texture".')


def _name_of(model: Any) -> str:
    name = type(model).__name__
    return name if hasattr(model, "forward") else "model"


def _prepared(exported: Any) -> Graph:
    graph = pure_graph(exported)
    rewrite(graph)
    return graph


def _translated(graph: Graph, precision: str | None, target: pu.Target | None, fallback: bool) -> Translator:
    translator = Translator(
        graph, half_operands=precision == "fp16", allow_f64=target is None or "float64" in target.features
    )
    left = [each for each in translator.fallbacks if each.reason]
    if left and not fallback:
        lines = [f"  {each.operation.where}: {each.operation}: {each.reason}" for each in left]
        raise pu.UnsupportedError(
            f"{len(left)} operation(s) can't run on Vulkan:\n" + "\n".join(lines) + "\n"
            "Define them with @nn.operator, or use nn.compile with fallback=True to run them on the CPU."
        )
    if left:
        reasons = {each.operation.kind: f"{each.operation.where}: {each.reason}" for each in reversed(left)}
        listed = "; ".join(f"{kind} ({reason})" for kind, reason in sorted(reasons.items()))
        warnings.warn(f"These operators will run in PyTorch on the CPU: {listed}", FallbackWarning, stacklevel=3)
    return translator


def _schedule(whole: pu.Pipeline, target: pu.Target, storage: str | None) -> pu.Schedule | None:
    return None


def load_steps(
    steps: Sequence[Part | Fallback], device: pu.Device | None, storage: str | None
) -> list[LoadedPart | Fallback]:
    def loaded(part: Part) -> LoadedPart:
        if device is None:
            return LoadedPart(part, None)
        schedule = _schedule(part.pipeline, device.target, storage)
        return LoadedPart(part, pu.compile(part.pipeline, schedule=schedule, device=device))

    return [loaded(step) if isinstance(step, Part) else step for step in steps]
