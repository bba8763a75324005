"""Gets an ExportedProgram, by tracing a module or a function, or by opening a .pt2 file."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import re
import zipfile
from collections import UserDict
from collections.abc import Mapping
from functools import partial, update_wrapper
from typing import Any

import pumice as pu
import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from ..graph import describe
from .assigned_buffers import unshared_buffers, writing_back
from .modes import calls_under_autocast, current_autocast, plain_inference
from .number_operands import dropping_number_operands
from .old_pytorch import correcting_old_rules, removing_leaked_hooks
from .python_state import PythonStateError, keeping_buffer_values, noting_changed_attributes, refuse_python_state
from .tensors import storage_key
from .watching import Observations, replaced_attributes, watching

_OBSERVATIONS, _ARGUMENT_NAMES = "pumice_observations", "pumice_argument_names"
OWNER = "self"  # The name under which a MethodModule holds the model.


def exported_program(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> ExportedProgram:
    if isinstance(model, ExportedProgram | str | os.PathLike):
        if dynamic_shapes is not None:
            raise pu.ArgumentError("The model is exported already, so pass dynamic_shapes to torch.export.export.")
        return model if isinstance(model, ExportedProgram) else _open(os.fspath(model))
    if not callable(model):
        raise pu.ArgumentError(f"{model!r:.60} is no model. Pass a torch.nn.Module, an ExportedProgram or a .pt2 path.")
    if example_inputs is None:
        raise pu.ArgumentError("A module needs example_inputs to be exported, as in nn.compile(model, (x,)).")
    if isinstance(model, torch.jit.ScriptModule):
        raise pu.UnsupportedError("torch.export can't trace TorchScript. Pass the module that it was made from.")
    return trace(model, *split_inputs(example_inputs), dynamic_shapes, current_autocast())


def trace(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, autocast: dict[str, torch.dtype]
) -> ExportedProgram:
    """Exports a module or a function, and notes what `observations` returns."""
    args, kwargs = _unshared((args, kwargs))
    module = model if isinstance(model, torch.nn.Module) else _FunctionModule(model, len(args), list(kwargs))
    if isinstance(module, _FunctionModule):
        dynamic_shapes = module.shapes_by_position(dynamic_shapes)
    with plain_inference(), calls_under_autocast(module, autocast), correcting_old_rules():
        exported, seen = _export_with_state(module, args, kwargs, dynamic_shapes)
    seen.dynamic_axes = _dynamic_axes(module, args, kwargs, dynamic_shapes)
    exported.graph_module.meta[_OBSERVATIONS] = seen
    if isinstance(module, _FunctionModule):
        exported.graph_module.meta[_ARGUMENT_NAMES] = module.names
        _credit_to(module.function, exported)
    return exported


def _export_with_state(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> tuple[ExportedProgram, Observations]:
    """Exports a module to a graph that keeps all of its state, or refuses it."""
    # What a submodule assigns is usually a table that it computes on first use, and is better left a constant.
    # So its buffers become state only if the next call turns out to depend on them. Another method may
    # depend on any of them.
    possible_state = unshared_buffers(module)
    state = {name for name in possible_state if "." not in name or isinstance(module, MethodModule)}
    while True:
        with watching() as seen, noting_changed_attributes(module) as changed, writing_back(module, state) as kept:
            exported = _export(module, args, kwargs, dynamic_shapes)
        try:
            with watching():
                refuse_python_state(module, changed, kept, lambda: fresh_inputs((args, kwargs)))
            seen.assigned_buffers, seen.dropped_changes = kept, [name for name in changed if name not in kept]
            return exported, seen
        except PythonStateError:
            if not (more := possible_state.intersection(changed) - state):
                raise
            state |= more


def _export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    try:
        with removing_leaked_hooks(), keeping_buffer_values(module), dropping_number_operands():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except pu.PumiceError:
        raise
    except Exception as problem:  # The model's own code ran, and may have raised anything.
        raise pu.UnsupportedError(f"torch.export can't trace the model: {describe(problem, whole=True)}") from problem


def _dynamic_axes(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> dict[int, dict[int, Any]]:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)  # type: ignore[no-untyped-call]
    if not dynamic_shapes:
        return {}
    positions = {id(leaf): position for position, leaf in enumerate(pytree.tree_leaves((args, kwargs)))}
    found = {}

    def note(path: Any, leaf: Any, shape: Any) -> None:
        if isinstance(leaf, torch.Tensor) and shape:
            dims = shape.items() if isinstance(shape, dict) else enumerate(shape)
            fixed = None, Dim.STATIC
            found[positions[id(leaf)]] = {
                axis % leaf.ndim: dim for axis, dim in dims if not isinstance(dim, int) and dim not in fixed
            }

    arguments: Any = _combine_args(module, args, kwargs)
    if not isinstance(dynamic_shapes, dict):
        arguments = type(dynamic_shapes)(arguments.values())
    _tree_map_with_path(note, arguments, dynamic_shapes, tree_name="inputs")
    return found


def observations(exported: ExportedProgram) -> Observations | None:
    """What was noted while the program was traced, or None if someone else exported it."""
    seen: Observations | None = exported.graph_module.meta.get(_OBSERVATIONS)
    return seen


def argument_names(exported: ExportedProgram) -> list[str]:
    """The user's own name for each flattened argument, for messages."""
    own = exported.graph_module.meta.get(_ARGUMENT_NAMES, {})
    specs = [spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    return [re.sub(r"^args_\d+", lambda found: own.get(found[0], found[0]), spec.arg.name) for spec in specs]


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or a list holds positional arguments, a mapping holds keywords, and anything else is the argument."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same shape and layout, in memory of its own. Tracing reads no elements."""
    if tensor.layout is not torch.strided or type(tensor) is not torch.Tensor:
        return tensor.clone()
    storage = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size()).untyped_storage()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def fresh_inputs(inputs: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, stand_in, inputs)


def _unshared(inputs: Any) -> Any:
    """Export would assume that two arguments which share their memory do so in every call."""
    seen: set[int] = set()

    def alone(tensor: torch.Tensor) -> torch.Tensor:
        memory = storage_key(tensor)
        is_repeated = memory in seen
        seen.add(memory)
        return stand_in(tensor) if is_repeated else tensor

    return pytree.tree_map_only(torch.Tensor, alone, inputs)


class _FunctionModule(torch.nn.Module):
    """Export takes only modules. This one's parameters are args_0, args_1 and so on, and then the call's keywords."""

    def __init__(self, function: Any, positional_count: int, keywords: list[str]) -> None:
        super().__init__()
        self.function = function
        self._positional = [f"args_{position}" for position in range(positional_count)]
        self.names = dict(zip(self._positional, _positional_names(function)))

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in (*self._positional, *keywords)]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward

    def shapes_by_position(self, dynamic_shapes: Any) -> Any:
        """Translates `dynamic_shapes` that is keyed by the function's own parameters."""
        if isinstance(dynamic_shapes, tuple | list):
            return tuple(dynamic_shapes) or None
        if not isinstance(dynamic_shapes, dict):
            return dynamic_shapes
        ours = {name: position for position, name in self.names.items()}
        known = list(inspect.signature(self.forward).parameters)
        translated: dict[str, Any] = dict.fromkeys(known)
        for name, shapes in dynamic_shapes.items():
            if name in ours or name in known:
                translated[ours.get(name) or name] = shapes
            elif name == "kwargs" and isinstance(shapes, dict):
                translated |= shapes
            elif isinstance(shapes, tuple | list) and (name == "args" or name == _variadic_name(self.function)):
                translated |= zip(self._positional[len(self._positional) - len(shapes) :], shapes)
            else:
                names = ", ".join(self.names.get(each, each) for each in known)
                raise pu.ArgumentError(f"dynamic_shapes names {name!r}, but the example's arguments are {names}.")
        return translated


class MethodModule(_FunctionModule):
    """A module whose `forward` is one method of another, which it holds so that export finds that one's buffers."""

    def __init__(self, owner: torch.nn.Module, method: Any, positional_count: int, keywords: list[str]) -> None:
        # If a module were the function, its weights would be found twice.
        if isinstance(method, torch.nn.Module):
            method = update_wrapper(partial(method.__call__), method.forward, updated=())
        super().__init__(method, positional_count, keywords)
        self.add_module(OWNER, owner)


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Built-in functions such as torch.relu have no signature.
        return []


def _positional_names(function: Any) -> list[str]:
    return [each.name for each in _parameters(function) if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _variadic_name(function: Any) -> str | None:
    return next((each.name for each in _parameters(function) if each.kind is each.VAR_POSITIONAL), None)


def _credit_to(function: Any, exported: ExportedProgram) -> None:
    """Export notes only lines of `forward` methods, so for a function it names the line of our wrapper."""
    code = getattr(function, "__code__", None)
    frame = f'File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
    for node in exported.graph.nodes:
        if stack := node.meta.get("stack_trace"):
            node.meta["stack_trace"] = re.sub(rf'File "{re.escape(__file__)}", line \d+', lambda _: frame, stack)


def output_names(exported: ExportedProgram) -> list[str]:
    """For each flattened result, the keys and fields that lead to it, joined by underscores. A tuple gives numbers."""

    def paths(spec: pytree.TreeSpec) -> list[list[str]]:
        if spec.is_leaf():
            return [[]]
        keys = getattr(spec.context, "_fields", None) or _field_names(spec.context) or range(spec.num_children)
        return [[str(key), *path] for n, key in enumerate(keys) for path in paths(spec.child(n))]

    return ["_".join(path) for path in paths(exported.call_spec.out_spec)]


class SavedFields(dict[Any, Any]):
    """Stands for a saved model's result whose class isn't imported. Its fields are both keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _field_names(context: Any) -> list[str] | None:
    """A mapping saves the list of its keys, and a dataclass saves that and a list of its fields that are None."""
    names = json.loads(context) if isinstance(context, str) and context.startswith("[") else context
    names = names[0] if isinstance(names, list) and names and isinstance(names[0], list) else names
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


pytree.register_pytree_node(
    SavedFields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda values, names: SavedFields(zip(names, values) if names else enumerate(values)),
    serialized_type_name="pumice.SavedFields",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_field_names,
)


class _AnySavedClass(UserDict[str, type]):
    """PyTorch's table of the classes that a file may name, with SavedFields for those that it lacks."""

    def __init__(self, registered: dict[str, type]) -> None:
        self.data = registered  # It is shared, since loading may import a module that registers more.

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> type:
        return SavedFields


def _open(path: str) -> ExportedProgram:
    programs = saved_programs(path)
    if "model" not in programs and len(programs) != 1:
        raise pu.ArgumentError(f"{path} has the methods {list(programs)}. Use nn.compile_methods or nn.build_methods.")
    return programs.get("model") or next(iter(programs.values()))


def saved_programs(path: str) -> dict[str, ExportedProgram]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise pu.FormatError(f"{path} can't be read. Check the path.")
    if not zipfile.is_zipfile(path):
        raise pu.FormatError(f"{path} is not a .pt2 archive. Save the model with torch.export.save.")
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # It defines the operators of quantised graphs.
    classes = pytree, "SERIALIZED_TYPE_TO_PYTHON_TYPE", _AnySavedClass(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE)
    try:
        with zipfile.ZipFile(path) as archive:
            is_current = any(name.endswith("archive_format") for name in archive.namelist())
        with open(path, "rb") as file, replaced_attributes([classes]):
            # torch.export.load also reads older files, but it only logs why it couldn't read a current one.
            return load_pt2(file).exported_programs if is_current else {"model": torch.export.load(file)}
    except Exception as problem:  # Damage shows up as errors of many kinds.
        raise pu.FormatError(
            f"{path} can't be loaded by PyTorch {torch.__version__}: {describe(problem)} If the model uses another "
            "package's operators, import that package first. Otherwise save it again with torch.export.save."
        ) from problem
