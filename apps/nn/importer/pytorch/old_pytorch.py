"""Workarounds for PyTorch 2.11, whose exports leave a hook behind, and which traces two operators with an extra axis.

One is an LSTM's final states, unless the batch is 1. The other is a norm along an axis of size 1 that is named by a
negative number.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pumice as pu
import torch
from torch._decomp import decompositions
from torch._refs import linalg

from ...sizes import axis_of
from ..graph import ModelGraph
from .watching import replaced_attributes


@contextmanager
def correcting_old_rules() -> Iterator[None]:
    rules: Any = decompositions
    one_layer = rules.one_layer_lstm

    def corrected(steps: Any, initial: Any, *args: Any, **kwargs: Any) -> Any:
        outputs, final = one_layer(steps, initial, *args, **kwargs)
        return outputs, tuple(new.squeeze(0) if new.ndim > old.ndim else new for old, new in zip(initial, final))

    check_norm = linalg._check_vector_norm_args

    def counting_from_the_front(x: Any, order: Any, dims: Any) -> None:
        check_norm(x, order, dims)
        if isinstance(dims, list):  # The rule goes on to use this very list.
            dims[:] = [axis_of(dim, x.ndim) for dim in dims]

    with replaced_attributes(
        [(rules, "one_layer_lstm", corrected), (linalg, "_check_vector_norm_args", counting_from_the_front)]
    ):
        yield


@contextmanager
def removing_leaked_hooks() -> Iterator[None]:
    """An export that raises leaves its hook on all modules, which keeps the model alive and breaks Dynamo's graphs."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    earlier = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - earlier:
            del hooks[key]


def refuse_misshapen_states(graph: ModelGraph) -> None:
    """A graph that reads such a state can't be mended, because its readers were traced for the wrong shape too."""
    for operation in graph.operations:
        if operation.is_one_of("lstm"):
            pairs = zip(operation.arguments["hx"], operation.result[1:])
            misshapen = {new for old, new in pairs if len(new.shape) != len(old.shape)}
            if misshapen and misshapen & {*graph.roots, *[value for each in graph.operations for value in each.inputs]}:
                raise pu.UnsupportedError(
                    f"The LSTM at {operation.where} was exported with a wrong shape for its final state, as PyTorch "
                    "2.11 does. Pass the module itself to nn.compile, or export it with PyTorch 2.13 or later."
                )
