"""What tracing assumed of the inputs' sizes when it took a branch. The graph is wrong for sizes that break that."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.export import ExportedProgram

from .graph import Symbolic, Value, plain, symbols_in

_SIZE = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_ARITHMETIC = re.compile(r"(?:size\d+|min|max|[\d\s()+\-*/%<>=!,])+")


def size_guards(exported: ExportedProgram, inputs: list[Any]) -> list[Any]:
    """SymPy conditions on the symbols of `inputs`."""
    numbers = [n for entry in inputs for n in (entry.shape if isinstance(entry, Value) else (entry,))]
    shapes = next((n.example.node.shape_env for n in numbers if isinstance(n, Symbolic)), None)
    if shapes is None:
        return []
    guards = [shapes.replace(guard.expr) for guard in shapes.guards]
    # A program loaded from a file has them only as text.
    parsed = [_parsed(text, inputs) for text in getattr(exported, "_guards_code", None) or ()]
    guards += [guard.expr for guard in parsed if isinstance(guard, Symbolic)]
    symbols = symbols_in(inputs)
    return [guard for guard in dict.fromkeys(guards) if guard.free_symbols and guard.free_symbols <= symbols]


def _parsed(text: str, inputs: list[Any]) -> Any:
    """A guard such as "L['x'].size()[0] % 4 == 0", or None if it is about anything but sizes."""
    tensors = {entry.name: entry for entry in inputs if isinstance(entry, Value)}
    names: dict[str, Any] = {"__builtins__": {}, "min": torch.sym_min, "max": torch.sym_max}

    def named(match: re.Match[str]) -> str:
        path = "_".join(re.findall(r"\w+", match[1])).lower()
        tensor = tensors.get(path) or tensors.get(f"{path}_1")  # as an argument called "input" is renamed
        if tensor is None:
            return match[0]
        extent, name = tensor.shape[int(match[2])], f"size{len(names)}"
        names[name] = extent.example if isinstance(extent, Symbolic) else extent
        return name

    arithmetic = _SIZE.sub(named, text)
    return plain(eval(arithmetic, names)) if _ARITHMETIC.fullmatch(arithmetic) else None
