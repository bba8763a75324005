"""The functions that compile a PyTorch model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import pumice as pu
from pumice.toolkit import as_targets, without_cycle_collection
from torch.export import ExportedProgram

from .assembly import Options, chosen_device, least_of, loaded_graph, model_name, scheduling, translated
from .importer.graph import ModelGraph
from .importer.pytorch.exporting import exported_program
from .importer.pytorch.load import pure_graph
from .importer.rewrites import rewrite
from .importer.translate import GraphTranslator
from .model import CompiledModel
from .program_guards import warn_of_unchecked_guards, with_guards
from .step_limits import DEFAULT_LIMIT
from .variants import VariantCompiler
from .weights import WeightCopies


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    fallback: bool = True,
    device: pu.Device | int | str | None = None,
    storage: str | None = None,
) -> CompiledModel:
    """Compiles a PyTorch module, ExportedProgram or .pt2 file for a Vulkan device.

    `example_inputs` is a tuple of positional arguments or a dict of keywords, and `dynamic_shapes` is torch.export's.
    `precision="fp16"` lets products round their operands to f16. `storage="texture"` prefers textures to buffers.
    Operators without a definition run on the CPU, with one warning; with `fallback=False` they are an error.
    """
    options, opened = Options(precision, fallback, storage, draws_seed=True), chosen_device(device)
    return _compiled(model, example_inputs, dynamic_shapes, options, opened)


def interpret(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    fallback: bool = True,
) -> CompiledModel:
    """Like `compile`, but the result evaluates the operators' definitions with NumPy. It needs no device."""
    options = Options(precision, fallback, draws_seed=True)
    return _compiled(model, example_inputs, dynamic_shapes, options, None)


def pipeline(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    name: str | None = None,
    max_steps: int = DEFAULT_LIMIT,
) -> pu.Pipeline:
    """The model as one pipeline, to schedule, tune or explain.

    Its inputs are the model's tensor arguments, then any buffers that it changes. Its outputs are the model's, then
    the new values of what it changes, then one integer for each check on indices, which is positive if it failed.
    A call fails if a `torch.while_loop` that states no limit hasn't ended after `max_steps` steps.
    """
    options = Options(precision, fallback=False, max_steps=max_steps)
    exported, graph = _imported(model, example_inputs, dynamic_shapes, options)
    whole = (
        translated(exported, graph, options, None, WeightCopies(), GraphTranslator)
        .whole(name or model_name(model))
        .pipeline
    )
    warn_of_unchecked_guards(exported, graph)
    return whole


def build(
    model: Any,
    example_inputs: Any = None,
    *,
    target: pu.Target | str | Sequence[pu.Target | str] | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    storage: str | None = None,
    name: str | None = None,
    max_steps: int = DEFAULT_LIMIT,
) -> pu.Program:
    """`pipeline(model)` as a Program for `target` or a list of them, by default portable. It needs no Vulkan."""
    if not isinstance(target, pu.Target | str | list | tuple | None):
        raise pu.ArgumentError(f"target= takes a pu.Target, such as device.target, or the name of one, not {target!r}")
    options, targets = Options(precision, False, storage, max_steps=max_steps), as_targets(target)
    (exported, graph), limits = _imported(model, example_inputs, dynamic_shapes, options), least_of(targets)
    translator = translated(exported, graph, options, limits, WeightCopies(), GraphTranslator)
    whole = translator.whole(name or model_name(model)).pipeline
    built: pu.Program = pu.build(whole, target=list(targets), **scheduling(whole, graph.example_sizes, limits, options))
    return with_guards(built, exported, graph)


def _compiled(
    model: Any, example_inputs: Any, dynamic_shapes: Any, options: Options, device: pu.Device | None
) -> CompiledModel:
    exported, graph = _imported(model, example_inputs, dynamic_shapes, options)
    weights = WeightCopies()
    load = partial(loaded_graph, name=model_name(model), options=options, device=device, weights=weights)
    is_traced_here = not isinstance(model, ExportedProgram | str | os.PathLike)
    can_fail_guards = dynamic_shapes is not None or graph.guards.fixed_layouts
    variants = (
        VariantCompiler(model, exported, graph, weights, load, options.precision)
        if is_traced_here and can_fail_guards
        else None
    )
    return CompiledModel(load(exported, graph), device, variants)


def _imported(
    model: Any, example_inputs: Any, dynamic_shapes: Any, options: Options
) -> tuple[ExportedProgram, ModelGraph]:
    exported = exported_program(model, example_inputs, dynamic_shapes)
    with without_cycle_collection():
        graph = pure_graph(exported)
        rewrite(graph, precision=options.precision)
    if isinstance(model, str | os.PathLike):  # No one else has the weights that were read from a file.
        graph.borrowed.clear()
    return exported, graph
