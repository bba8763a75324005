"""Makes a graph callable: translates it, reports what is left on the CPU, and compiles the rest."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import pumice as pu
import torch
from pumice.toolkit import without_cycle_collection
from torch.export import ExportedProgram

from .calling import Interface
from .importer.checks import CheckingTranslator
from .importer.graph import ModelGraph
from .importer.masks import split_at_count
from .importer.pytorch.control_flow import may_loop
from .importer.pytorch.device_numbers import keep_numbers_on_device
from .importer.pytorch.exporting import argument_names
from .importer.pytorch.guards import Guards, SizeNames
from .importer.pytorch.reader import GENERATED_FILE
from .importer.pytorch.spelling import TracedDecompositions
from .importer.stateful import InPlaceTranslator
from .importer.translate import Fallback, GraphTranslator, Part
from .long_loops import GraphRunner, LongLoops
from .model import CompiledModel, LoadedGraph
from .step_limits import HIGHEST_LIMIT
from .steps import LoadedPart, run_graph
from .weights import WeightCopies

Translator = TypeVar("Translator", bound=GraphTranslator)
_MOST_BYTES_PER_ELEMENT = 32  # Bluestein's FFT pads an axis of complex numbers to at most four times its length.


class FallbackWarning(UserWarning):
    """Some of a model's operators will run in PyTorch on the CPU."""


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    fallback: bool = True
    storage: str | None = None
    draws_seed: bool = False  # whether random operators run on the device, from a seed that each call draws
    max_steps: int | None = None  # of a loop that states no limit; with None, the host finds one for each call

    def __post_init__(self) -> None:
        if self.precision not in (None, "fp16"):
            raise pu.ArgumentError(f'precision is {self.precision!r}. Give "fp16", or None to keep the model\'s types.')
        if self.storage not in (None, "buffer", "texture"):
            raise pu.ArgumentError(f'storage is {self.storage!r}. Give "buffer" or "texture".')
        if self.max_steps is not None and not (type(self.max_steps) is int and 0 < self.max_steps <= HIGHEST_LIMIT):
            raise pu.ArgumentError(f"max_steps is {self.max_steps!r}. Give an int from 1 to {HIGHEST_LIMIT:,}.")


def chosen_device(device: Any) -> pu.Device:
    return pu.get_device(device)


def least_of(targets: Sequence[pu.Target]) -> pu.Target:
    """All variants are built from one set of definitions, which must keep to the limits of every target."""
    return replace(
        targets[-1],
        features=frozenset.intersection(*[each.features for each in targets]),
        max_buffer_bytes=min(each.max_buffer_bytes for each in targets),
        max_shared_bytes=min(each.max_shared_bytes for each in targets),
    )


def model_name(model: Any) -> str:
    return type(model).__name__ if hasattr(model, "forward") else "model"


@without_cycle_collection()
def translated(
    exported: ExportedProgram, graph: ModelGraph, options: Options, target: pu.Target | None, weights: WeightCopies,
    translating: Callable[..., Translator],
) -> Translator:  # fmt: skip
    keep_numbers_on_device(graph)  # Once more, since the rewrites may have taken some out of the shapes.
    weights.detach(graph)
    decompositions = TracedDecompositions(graph.guards)
    translator = translating(
        graph, options.precision == "fp16", target, options.draws_seed, decompositions, options.max_steps
    )
    graph.guards.finish(graph.inputs)
    spell = SizeNames(argument_names(exported), graph.inputs).spell
    left = [each for each in translator.fallbacks if each.reason]
    if left and not options.fallback:
        lines = "".join(f"  {each.operation.where}: {each.operation}: {each.reason}\n" for each in left)
        raise pu.UnsupportedError(
            f"These operations can't run on Vulkan:\n{spell(lines)}"
            "Define them with @nn.operator, or use nn.compile with fallback=True to run them on the CPU."
        )
    if left:
        reasons = {each.operation.label: f"{each.operation.where}: {each.reason}" for each in reversed(left)}
        listed = "; ".join(f"{label} ({reason})" for label, reason in sorted(reasons.items()))
        message = f"These operators will run in PyTorch on the CPU: {spell(listed)}"
        warnings.warn(message, FallbackWarning, stacklevel=_users_stack_level())
    return translator


def _users_stack_level() -> int:
    """How far the first caller outside this package and PyTorch is from the function that asks."""
    inner = os.path.dirname(__file__), os.path.dirname(torch.__file__) + os.sep, contextlib.__file__, GENERATED_FILE
    frames = traceback.walk_stack(inspect.currentframe())
    return next((level for level, (frame, _) in enumerate(frames) if not frame.f_code.co_filename.startswith(inner)), 1)


def scheduling(pipeline: pu.Pipeline, examples: dict[str, int], target: pu.Target, options: Options) -> dict[str, Any]:
    """The keywords for a build. They give a schedule only if they must, so that tuned and cached results are used."""
    estimates = {name: size for name, size in examples.items() if name in pipeline.sizes}
    if options.storage != "texture":
        return {"estimates": estimates}
    return {"schedule": pu.autoschedule(pipeline, target=target, estimates=estimates, storage="texture")}


@without_cycle_collection()
def loaded_graph(
    exported: ExportedProgram,
    graph: ModelGraph,
    name: str,
    options: Options,
    device: pu.Device | None,
    weights: WeightCopies,
) -> LoadedGraph:
    """Translates the graph and compiles its pipelines. Without a device, they are interpreted instead."""

    example_sizes = graph.example_sizes

    def loaded(step: Part | Fallback) -> LoadedPart | Fallback:
        if isinstance(step, Fallback):
            return step
        long_loops = LongLoops(step.looping, load_piece) if step.looping else None
        if device is None:
            return LoadedPart(step, None, long_loops)
        keywords = scheduling(step.pipeline, example_sizes, device.target, options)
        return LoadedPart(step, pu.compile(step.pipeline, device=device, **keywords), long_loops)

    def load_piece(piece: ModelGraph, is_bounded: bool) -> GraphRunner:
        """The whole graph's guards already have all that translating a piece of it could add."""
        max_steps = HIGHEST_LIMIT if is_bounded else None
        translator = CheckingTranslator(
            replace(piece, guards=Guards()), options.precision == "fp16", target, options.draws_seed, None, max_steps
        )
        return partial(run_graph, piece, [*map(loaded, translator.steps(name))])

    # A pipeline with a loop may be run again with a higher limit, so it must leave its inputs as they were.
    may_repeat, target = any(map(may_loop, graph.operations)), device.target if device else None
    translating = CheckingTranslator if may_repeat or not graph.updates else InPlaceTranslator
    steps = [*map(loaded, translated(exported, graph, options, target, weights, translating).steps(name))]
    if target and options.fallback and _overflows_a_buffer(steps, target) and _refuse_expanding(graph, target):
        steps = [*map(loaded, translated(exported, graph, options, target, weights, translating).steps(name))]
    return LoadedGraph(Interface(exported, graph), graph, steps)


def _overflows_a_buffer(steps: Sequence[LoadedPart | Fallback], target: pu.Target) -> bool:
    programs = [step.compiled.program for step in steps if isinstance(step, LoadedPart) and step.compiled]
    sizes = [program.values[buffer.nbytes] for program in programs for buffer in program.buffers]
    return any(size.op == "const" and size.operands[0] > target.max_buffer_bytes for size in sizes)


def _refuse_expanding(graph: ModelGraph, target: pu.Target) -> bool:
    """Transforms and masks need buffers that are several times their operands. Sends the large ones to the CPU."""
    for operation in graph.operations:
        tensors = [each for each in (*operation.inputs, *operation.outputs) if each.is_fixed]
        is_large = any(_MOST_BYTES_PER_ELEMENT * math.prod(each.shape) > target.max_buffer_bytes for each in tensors)
        if is_large and (operation.is_complex or split_at_count(operation)):
            graph.refused[operation] = f"it may need a buffer of over {target.max_buffer_bytes:,} bytes"
    return bool(graph.refused)


def assembled(
    exported: ExportedProgram, graph: ModelGraph, name: str, options: Options, device: pu.Device | None
) -> CompiledModel:
    """A model of just this graph, which refuses any call that fails the graph's guards."""
    return CompiledModel(loaded_graph(exported, graph, name, options, device, WeightCopies(is_pooled=True)), device)
