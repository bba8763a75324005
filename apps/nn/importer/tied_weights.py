"""Keeps a tied weight in one type when products round their operands to f16: its lookups read the f16 copy too.

    embedding(W, tokens), linear(x, W)    becomes    to(embedding(half(W), tokens), float32), linear(x, W)

The product rounds W by itself, and equal constants are stored once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pumice as pu

from ..contents import Contents
from ..ops.products import fits_half
from .editing import Editor, apply_rule, derived
from .graph import ModelGraph, Operation, TensorValue


def round_tied_tables(graphs: Sequence[ModelGraph]) -> None:
    layers = [each for graph in graphs for each in graph.operations if each.is_one_of("linear")]
    multiplied = {Contents(array) for each in layers if (array := each.arguments["weight"].array) is not None}

    def reading_halves(operation: Operation, editor: Editor) -> list[Operation] | None:
        if not operation.is_one_of("embedding", "index_select", "index"):
            return None
        (parameter, table), result = next(iter(operation.arguments.items())), operation.result
        if table.dtype is not pu.f32 or table.array is None or Contents(table.array) not in multiplied:
            return None
        if not fits_half(table.array):
            return None
        rows = TensorValue(f"{result.name}_half", pu.f16, result.shape)
        halved = TensorValue.known(table.name, table.array.astype(np.float16))
        lookup = replace(operation, arguments=operation.arguments | {parameter: halved}, result=rows)
        return [lookup, derived(operation, "aten::to.dtype", {"self": rows, "dtype": pu.f32}, result)]

    for graph in graphs:
        apply_rule(graph, reading_halves)
