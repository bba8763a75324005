"""A C program that replays a bundle's examples, for a device without Python."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pumice.runtime.format.examples import Example
from pumice.runtime.format.program import Array, Program

from .c_blobs import NO_BLOB, Blobs
from .c_interface import CParameter, parameters
from .c_text import MARK, array, braces, string

_UNUSED = braces(["NULL", 0, "{0}", NO_BLOB, NO_BLOB, "NULL"])  # C has no empty arrays.


def runner(entries: Sequence[Program], name: str, examples: Sequence[Example], data: Blobs) -> str:
    """The runner's source. The checked examples' arrays are added to `data`, which belongs in NAME.examples."""
    arguments: list[str] = []
    rows = []
    for example in examples:
        number, start = [entry.name for entry in entries].index(str(example.entry)), len(arguments)
        program = entries[number]
        arguments += [_argument(program, parameter, example, data) for parameter in parameters(program)]
        for output, expected in zip(program.outputs, example.expected):
            if (buffer := program.buffers[output.buffer]).kind == "state":
                state = string(program.states[buffer.source].name)
                arguments.append(braces([string(output.name), 0, "{0}", NO_BLOB, data.add(expected), state]))
        rows.append(braces([number, f"arguments + {start}", len(arguments) - start, example.rtol, example.atol]))
    return f"""{MARK}
#include "pumice_verify.h"

const pumice_module_tables *{name}_tables(void);

{array("pumice_example_argument", "arguments", arguments or [_UNUSED])}
{array("pumice_example", "examples", rows)}
int main(int argc, char **argv) {{
    return pumice_verify_main(argc, argv, {name}_tables(), "{name}.examples", examples, {len(rows)});
}}
"""


def _argument(program: Program, parameter: CParameter, example: Example, data: Blobs) -> str:
    expected = next(
        (each for output, each in zip(program.outputs, example.expected) if output is parameter.output), None
    )
    label = string(parameter.output.name if parameter.output and expected is not None else None)
    value = example.arguments[parameter.declared.name] if parameter.is_input else None
    if value is not None and not isinstance(parameter.declared, Array):
        bits = int.from_bytes(value.tobytes(), "little", signed=np.issubdtype(value.dtype, np.signedinteger))
        return braces([label, f"UINT64_C({bits % 2**64})", "{0}", NO_BLOB, NO_BLOB, "NULL"])
    arrays = value, expected
    shape = next(each.shape for each in arrays if each is not None)
    blobs = [NO_BLOB if each is None else data.add(each) for each in arrays]
    return braces([label, 0, braces(shape or [0]), *blobs, "NULL"])
