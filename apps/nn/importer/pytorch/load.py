"""Runs the passes that take an ExportedProgram to a pure graph, which is ready to rewrite and translate."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import pumice as pu
import torch
from torch._prims_common import is_contiguous_or_false
from torch.export import ExportedProgram, exported_program
from torch.export.graph_signature import InputKind

from ..editing import apply_rule
from ..folding import drop_unused, fold_constants, merge_duplicates
from ..graph import ForeignConstant, ModelGraph, Symbolic, describe, symbols_in, values_in
from ..symbols import at_least
from .branches import without_literals
from .device_numbers import keep_numbers_on_device
from .exact_writes import EXPANSIONS, ExactWrites, joined_windows, written_argument
from .exporting import observations
from .guards import Guards, refuse_invalid_empty_operands
from .int4_layout import unpack_int4_product
from .modes import plain_inference
from .mutation import base_of, is_write, may_hide_a_view, remove_mutation, written_possible_copies
from .old_pytorch import correcting_old_rules, refuse_misshapen_states
from .reader import read_program
from .strides import is_view, reads_memory, settle_strides
from .tensors import constant_of, inner_tensors, storage_key, view_key
from .watching import replaced_attributes

aten = torch.ops.aten


def pure_graph(
    exported: ExportedProgram, frozen: Mapping[int, torch.Tensor] | None = None, state: Collection[str] = ()
) -> ModelGraph:
    """The model's own operators, without mutation, constant subgraphs, or repeated and unused work.

    `frozen` gives inputs, by position, that become constants unless the model changes them. `state` names buffers
    that must not become constants, because another graph of the same model changes them.
    """
    with ExitStack() as undo:
        if any(map(is_write, exported.graph.nodes)):
            _merge_identical_tensors(exported, undo)
        graph = read_program(exported, {*state, *_written_buffers(exported)})
    guards, seen = Guards(), observations(exported)
    refuse_misshapen_states(graph)
    refuse_invalid_empty_operands(graph.operations)
    guards.note_export(exported, graph.inputs, seen.decisions if seen else None)
    if symbols_in(graph.inputs):
        guards.note_operations(graph.operations)
    guards.fixes_offsets = reads_memory(graph)
    depends_on_layout = guards.fixes_offsets or (seen is not None and seen.depends_on_layout)
    possible_copies = written_possible_copies(graph)
    must_retrace = _computes_with_subclass(graph) or (guards.fixes_offsets and graph.state)
    if must_retrace or not remove_mutation(graph):
        graph = read_program(_functionalized(exported), state)
        depends_on_layout |= bool(possible_copies)
        # What had to be copied in the example may be a view when an axis has one element.
        copied = [extent for each in possible_copies if not is_view(each) for extent in each.first.shape]
        guards.required += [at_least(extent.expr, 2) for extent in copied if isinstance(extent, Symbolic)]
    for position, tensor in (frozen or {}).items():
        if graph.inputs[position] not in graph.updates:
            graph.inputs[position].constant = constant_of(tensor)
            graph.borrowed.add(storage_key(tensor))
    arguments = [value for value in values_in(graph.inputs) if value.constant is None]
    # In an export that nobody watched, a `contiguous` may have been left out before any write to an argument.
    guards.fixed_layouts = {each for each in arguments if depends_on_layout or (seen is None and each in graph.updates)}
    graph.guards = guards
    _drop_guard_assertions(graph)
    settle_strides(graph)
    keep_numbers_on_device(graph)
    fold_constants(graph)
    apply_rule(graph, unpack_int4_product)
    merge_duplicates(graph)
    drop_unused(graph)
    return graph


def _written_buffers(exported: ExportedProgram) -> list[str]:
    """The buffers that an operator writes to directly, as a cache is written, and whose memory is theirs alone."""
    stored, names = exported.state_dict | exported.constants, exported.graph_signature.inputs_to_buffers
    owners = Counter(storage_key(each) for each in stored.values() if isinstance(each, torch.Tensor))
    written = [node.args[0] for node in exported.graph.nodes if is_write(node) and node.args]
    buffers = [names[node.name] for node in written if isinstance(node, torch.fx.Node) and node.name in names]
    return [name for name in buffers if owners[storage_key(stored[name])] == 1 and stored[name].is_contiguous()]


def _computes_with_subclass(graph: ModelGraph) -> bool:
    """Whether an operator takes a weight that wraps other tensors. Tracing again shows what it does with those."""
    operations = [each for each in graph.operations if not each.is_one_of("export::access_subclass_inner_tensor")]
    constants = [value.constant for operation in operations for value in operation.inputs]
    return any(isinstance(each, ForeignConstant) and inner_tensors(each.held) for each in constants)


def _drop_guard_assertions(graph: ModelGraph) -> None:
    """Assertions about the arguments' sizes are guards by now, and are tested before the graph runs."""
    if known := symbols_in(graph.inputs):
        assertions = {each for each in graph.operations if each.is_one_of("_assert_scalar")}
        guards = {each for each in assertions if isinstance(each.first, Symbolic) and symbols_in(each.first) <= known}
        graph.operations = [each for each in graph.operations if each not in guards]


def _functionalized(exported: ExportedProgram) -> ExportedProgram:
    """Has PyTorch trace the program again without in-place operators. `exported` is left as it was."""
    # An operator that is kept whole but may return a view would become a copy, and lose any write through it.
    rules = torch.export.default_decompositions()
    targets = {node.target for node in exported.graph.nodes}
    opened = {target: rules[target] for target in targets if may_hide_a_view(target) and target in rules}
    if aten.unfold_backward.default not in targets:
        opened[aten.unfold_backward.default] = joined_windows
    settings = [
        (exported, "_example_inputs", None),  # With these, PyTorch adds a test of its guards that it can't trace.
        # That pass replaces `buffer.copy_(x)` with `x`, even if the copy broadcasts or converts.
        (exported_program, "_remove_unnecessary_copy_op_pass", lambda module, signature: (module, signature)),
    ]
    with (
        ExitStack() as undo,
        plain_inference(),
        warnings.catch_warnings(),
        correcting_old_rules(),
        replaced_attributes(settings),
    ):
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of what it has deprecated.
        _make_traceable(exported, undo)
        _merge_identical_tensors(exported, undo)
        try:
            functional: ExportedProgram = exported.run_decompositions(opened)
        except pu.PumiceError:
            raise
        except Exception as problem:  # PyTorch declines with errors of many kinds.
            undo.close()  # The advice is about the graph as the user wrote it.
            advice = _advice_on_writes(exported)
            raise pu.UnsupportedError(
                f"PyTorch can't rewrite the model's in-place operators: {describe(problem).rstrip('.')}. {advice}"
            ) from problem
        return functional


def _advice_on_writes(exported: ExportedProgram) -> str:
    stored = exported.state_dict | exported.constants
    specs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs if spec.target in stored}
    for node in filter(is_write, exported.graph.nodes):
        if (spec := specs.get(base_of(node).name)) is None:
            continue
        sharing = {id(each) for each in stored.values() if storage_key(each) == storage_key(stored[str(spec.target)])}
        if spec.kind is InputKind.CONSTANT_TENSOR or len(sharing) > 1:
            name = "a tensor that is no buffer" if "lifted_tensor" in str(spec.target) else spec.target
            return f"The model changes {name}. Register it as a buffer that shares no memory."
    return "Write them without changing tensors in place."


def _make_traceable(exported: ExportedProgram, undo: ExitStack) -> None:
    # Dropout that is off returns its very input, but tracing would make that a copy and lose any write through it.
    for node in exported.graph.find_nodes(op="call_function", target=aten.dropout.default):
        if not all(node.args[1:]):
            undo.callback(setattr, node, "target", node.target)
            undo.callback(setattr, node, "args", node.args)
            node.target, node.args = aten.alias.default, node.args[:1]
    for node in filter(_needs_exact_writes, exported.graph.nodes):
        undo.callback(setattr, node, "target", node.target)
        node.target = _with_exact_writes(node.target)
    for name, branch in list(exported.graph_module.named_children()):
        undo.callback(setattr, exported.graph_module, name, branch)
        setattr(exported.graph_module, name, without_literals(branch))


def _needs_exact_writes(node: torch.fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if node.target in EXPANSIONS:
        return True
    return written_argument(node.target) is not None and not is_contiguous_or_false(node.meta["val"])


def _with_exact_writes(target: Any) -> Callable[..., Any]:
    def exact(*args: Any, **kwargs: Any) -> Any:
        with ExactWrites():  # type: ignore[no-untyped-call]
            return target(*args, **kwargs)

    return exact


def _merge_identical_tensors(exported: ExportedProgram, undo: ExitStack) -> None:
    """Sends every use of a buffer through one input of the graph, since PyTorch refuses writes to aliased inputs.

    A model may reach a buffer by a second name, or through a plain attribute, as transformers' static cache does.
    """
    stored = exported.state_dict | exported.constants
    placeholders = exported.graph.find_nodes(op="placeholder")
    inputs = [pair for pair in zip(exported.graph_signature.input_specs, placeholders) if pair[0].target in stored]
    first: dict[Any, torch.fx.Node] = {}
    for spec, node in sorted(inputs, key=lambda pair: pair[0].kind is not InputKind.BUFFER):
        tensor = stored[str(spec.target)]
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            continue
        view = view_key(tensor)
        if spec.kind is InputKind.BUFFER:
            first.setdefault(view, node)
        if first.get(view, node) is node:
            continue
        for user in list(node.users):
            undo.callback(setattr, user, "args", user.args)
            undo.callback(setattr, user, "kwargs", user.kwargs)
            user.replace_input_with(node, first[view])
        table = exported.state_dict if spec.target in exported.state_dict else exported.constants
        undo.callback(table.__setitem__, spec.target, tensor)
        undo.callback(node.meta.__setitem__, "val", node.meta["val"])
        table[spec.target] = copy.deepcopy(tensor)
        with node.meta["val"].fake_mode:
            node.meta["val"] = torch.empty_like(node.meta["val"])
