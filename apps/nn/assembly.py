"""From a graph to a model that can be called: translate it, report what is left on the CPU, and compile the rest."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import pumice as pu
from pumice.toolkit import without_cycle_collection
from torch.export import ExportedProgram

from .calling import Interface
from .importer.graph import Graph
from .importer.translate import Part, Translator
from .model import CompiledModel, LoadedPart


class FallbackWarning(UserWarning):
    """Some of a model's operators will run in PyTorch on the CPU."""


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    fallback: bool = True
    storage: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, "fp16"):
            raise pu.ArgumentError(f'precision is {self.precision!r}. Give "fp16", or None to keep the model\'s types.')
        if self.storage not in (None, "buffer", "texture"):
            raise pu.ArgumentError(f'storage is {self.storage!r}. Give "buffer" or "texture".')


def chosen_device(device: Any) -> pu.Device:
    return pu.get_device(device)


@without_cycle_collection()
def translated(graph: Graph, options: Options, target: pu.Target | None) -> Translator:
    translator = Translator(graph, options.precision == "fp16", target)
    left = [each for each in translator.fallbacks if each.reason]
    if left and not options.fallback:
        lines = "".join(f"  {each.operation.where}: {each.operation}: {each.reason}\n" for each in left)
        raise pu.UnsupportedError(
            f"These operations can't run on Vulkan:\n{lines}"
            "Define them with @nn.operator, or use nn.compile with fallback=True to run them on the CPU."
        )
    if left:
        reasons = {each.operation.label: f"{each.operation.where}: {each.reason}" for each in reversed(left)}
        listed = "; ".join(f"{label} ({reason})" for label, reason in sorted(reasons.items()))
        warnings.warn(f"These operators will run in PyTorch on the CPU: {listed}", FallbackWarning, stacklevel=6)
    return translator


def scheduling(pipeline: pu.Pipeline, graph: Graph, target: pu.Target, options: Options) -> dict[str, Any]:
    """Keywords for a build. Left to choose the schedule, the compiler can use what it has tuned or cached."""
    estimates = {name: size for name, size in graph.example_sizes.items() if name in pipeline.sizes}
    if options.storage != "texture":
        return {"estimates": estimates}
    return {"schedule": pu.autoschedule(pipeline, target=target, estimates=estimates, storage="texture")}


@without_cycle_collection()
def assembled(
    exported: ExportedProgram, graph: Graph, name: str, options: Options, device: pu.Device | None
) -> CompiledModel:
    """Without a device, the pipelines are interpreted."""

    def loaded(part: Part) -> LoadedPart:
        if device is None:
            return LoadedPart(part, None)
        keywords = scheduling(part.pipeline, graph, device.target, options)
        return LoadedPart(part, pu.compile(part.pipeline, device=device, **keywords))

    translator = translated(graph, options, device.target if device else None)
    steps = translator.steps(name)
    # Programs copy their own weights. These are read at every call, by when the module's may have changed.
    on_cpu = [value for step in steps if not isinstance(step, Part) for value in step.operation.inputs]
    for value in {*on_cpu, *graph.roots}:
        if value.constant is not None:
            value.constant = value.constant.clone()
    interface = Interface(exported, graph.inputs, translator.products)
    return CompiledModel(interface, graph, [loaded(step) if isinstance(step, Part) else step for step in steps], device)
