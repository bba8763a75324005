"""The functions that compile several methods of a PyTorch model into one module, with shared weights and state."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import pumice as pu
import torch
from pumice.toolkit import UnknownNameError, as_targets, without_cycle_collection
from torch.export import ExportedProgram

from .assembly import Options, chosen_device, least_of, model_name, translated
from .calling import Interface
from .importer.graph import ModelGraph, language_type
from .importer.pytorch.exporting import argument_names, output_names
from .importer.pytorch.methods import exported_methods, method_graphs
from .importer.pytorch.tensors import to_torch
from .importer.rewrites import rewrite
from .importer.stateful import MethodTranslator, ModuleSources
from .importer.translate import Fallback, Part, identifier
from .model import CompiledModel, LoadedGraph
from .program_guards import with_guards
from .step_limits import DEFAULT_LIMIT
from .steps import LoadedPart
from .tensor import Tensor
from .weights import WeightCopies


@dataclass
class _TranslatedMethod:
    interface: Interface
    graph: ModelGraph
    steps: Sequence[Part | Fallback]


class _CompiledMethod(CompiledModel):
    _defers_checks = False

    def __init__(self, method: _TranslatedMethod, module: pu.CompiledModule) -> None:
        steps = [
            LoadedPart(each, module[each.pipeline.name]) if isinstance(each, Part) else each for each in method.steps
        ]
        self._module = module
        super().__init__(LoadedGraph(method.interface, method.graph, steps), module.device)

    def reset(self) -> None:
        self._module.reset()
        self._buffers = self._module.state  # type: ignore[assignment]


class CompiledMethods(Mapping[str, CompiledModel]):
    """A model's methods on a device. Index it by name for one, and call that as you would the method."""

    def __init__(self, methods: Mapping[str, _TranslatedMethod], module: pu.CompiledModule) -> None:
        self.device, self.state = module.device, module.state
        self._translated, self._module = methods, module
        self._methods = {name: _CompiledMethod(method, module) for name, method in methods.items()}

    @property
    def program(self) -> pu.ModuleProgram:
        """The kernels and weights, to inspect. For a module to ship, use `nn.build_methods`."""
        return self._module.program

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Copies of the buffers that calls change. `state` has the arrays themselves, which can be assigned too."""
        return {name: to_torch(array.numpy()) for name, array in self.state.items()}

    def reset(self, *names: str) -> None:
        """Gives the buffers of these names, or else all, the values that they had when the model was compiled."""
        self._module.reset(*names)

    def instance(self) -> CompiledMethods:
        """The same kernels and weights, with a state of their own that starts from the beginning."""
        return CompiledMethods(self._translated, self._module.instance())

    def __getitem__(self, name: str) -> CompiledModel:
        if not isinstance(name, str) or name not in self._methods:
            raise UnknownNameError.among(self._methods, name, f"'{self.program.name}' has no compiled method")
        return self._methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._methods)

    def __len__(self) -> int:
        return len(self._methods)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise pu.ArgumentError(f'This has several methods. Call one by name, as in methods["{next(iter(self))}"](...).')


def compile_methods(
    model: Any,
    example_inputs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    fallback: bool = True,
    device: pu.Device | int | str | None = None,
    max_steps: int = DEFAULT_LIMIT,
) -> CompiledMethods:
    """Compiles methods of a module, or the programs in a .pt2 file or a dict, so that they share weights and buffers.

    `example_inputs` and `dynamic_shapes` have what `nn.compile` takes, for each method by name.
    """
    options, opened = Options(precision, fallback, draws_seed=True, max_steps=max_steps), chosen_device(device)
    shared, weights, methods = ModuleSources(), WeightCopies(), {}
    for name, (exported, graph) in _imported(model, example_inputs, dynamic_shapes, options).items():
        translator = translated(exported, graph, options, opened.target, weights, MethodTranslator.sharing(shared))
        methods[name] = _TranslatedMethod(Interface(exported, graph), graph, translator.steps(name))
    graphs = [each.graph for each in methods.values()]
    pipelines = [step.pipeline for each in methods.values() for step in each.steps if isinstance(step, Part)]
    pipelines += _holders_of_other_state(pipelines, graphs, shared)
    if not pipelines:
        raise pu.UnsupportedError("None of these methods has anything to run on Vulkan. Call them in PyTorch.")
    estimates = _estimates([graph.example_sizes for graph in graphs], pipelines)
    return CompiledMethods(
        methods, pu.compile(pu.Module(model_name(model), pipelines), device=opened, estimates=estimates)
    )


def build_methods(
    model: Any,
    example_inputs: Mapping[str, Any] | None = None,
    *,
    target: pu.Target | str | Sequence[pu.Target | str] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    name: str | None = None,
    max_steps: int = DEFAULT_LIMIT,
) -> pu.ModuleProgram:
    """The methods as a module for `target`, or for each of a list, to save or to write as C. It needs no Vulkan.

    An entry takes its method's tensors and integers, flattened, and returns its tensors. Buffers become its state.
    """
    options, targets = Options(precision, fallback=False, max_steps=max_steps), as_targets(target)
    imported, shared, weights = (
        _imported(model, example_inputs, dynamic_shapes, options),
        ModuleSources(),
        WeightCopies(),
    )
    limits, entries, examples, params = least_of(targets), {}, [], {}
    for method, (exported, graph) in imported.items():
        translating = MethodTranslator.sharing(shared, argument_names(exported))
        translator = translated(exported, graph, options, limits, weights, translating)
        entries[method] = translator.entry(method, _output_names(exported))
        params[method] = {symbol: param.name for symbol, param in translator.params.items()}
        examples.append({params[method].get(symbol, symbol): size for symbol, size in graph.example_sizes.items()})
    module = pu.Module(name or model_name(model), list(entries.values()))
    built = pu.build(module, target=list(targets), estimates=_estimates(examples, list(entries.values())))

    def guarded(variant: pu.ModuleProgram) -> pu.ModuleProgram:
        programs = {
            each.name: with_guards(variant[each.name], *imported[own], params[own]) for own, each in entries.items()
        }
        return replace(variant, entries=programs, fallbacks=tuple(map(guarded, variant.fallbacks)))

    return guarded(built)


def _imported(
    model: Any, example_inputs: Any, dynamic_shapes: Any, options: Options
) -> dict[str, tuple[ExportedProgram, ModelGraph]]:
    programs = exported_methods(model, example_inputs, dynamic_shapes)
    with without_cycle_collection():
        graphs = method_graphs(programs)
        rewrite(*graphs.values(), precision=options.precision)
    if isinstance(model, str | os.PathLike):  # No one else has the weights that were read from a file.
        for graph in graphs.values():
            graph.borrowed.clear()
    return {name: (programs[name], graphs[name]) for name in programs}


def _holders_of_other_state(
    pipelines: list[pu.Pipeline], graphs: list[ModelGraph], shared: ModuleSources
) -> list[pu.Pipeline]:
    """A module holds only the States that an entry uses, so one is added for those that only CPU operators do."""
    starts = {name: (value, start) for graph in graphs for value, (name, start) in graph.state.items()}
    others = starts.keys() - {state.name for pipeline in pipelines for state in pipeline.states}
    states = [shared.state(name, language_type(starts[name][0].dtype), starts[name][1]) for name in sorted(others)]
    return (
        [pu.Pipeline("_state", [], [Tensor(each).func(f"copy_{n}") for n, each in enumerate(states)])] if states else []
    )


def _estimates(examples: list[dict[str, int]], pipelines: list[pu.Pipeline]) -> dict[str, int]:
    """If several methods have a size of one name, the largest example counts."""
    names = {name for each in pipelines for name in (*each.sizes, *[given.name for given in each.inputs])}
    pairs = sorted((pair for sizes in examples for pair in sizes.items()), key=lambda pair: pair[1])
    return {name: size for name, size in pairs if name in names}


def _output_names(exported: ExportedProgram) -> list[str]:
    names: list[str] = []
    for position, name in enumerate(map(identifier, output_names(exported))):
        is_usable = name[:1].isalpha() and name not in (*names, *argument_names(exported))
        names.append(name if is_usable else f"output_{position}")
    return names
