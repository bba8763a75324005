"""A C program that replays a bundle's examples, for a device without Python."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pumice.runtime.format.examples import Example
from pumice.runtime.format.program import Array, Program

from .c_blobs import Blobs
from .c_interface import CParameter, parameters
from .c_text import MARK, array, braces, string

_NO_BLOB = "{0, 0, 0}"


def runner(program: Program, name: str, examples: Sequence[Example], data: Blobs) -> str:
    """The runner's source. The checked examples' arrays are added to `data`, which belongs in NAME.examples."""
    given = parameters(program)
    arguments = [_argument(program, parameter, example, data) for example in examples for parameter in given]
    rows = [braces([f"arguments + {i * len(given)}", each.rtol, each.atol]) for i, each in enumerate(examples)]
    return f"""{MARK}
#include "pumice_verify.h"

const pumice_tables *{name}_tables(void);

{array("pumice_example_argument", "arguments", arguments)}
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
        return braces([label, f"UINT64_C({bits % 2**64})", "{0}", _NO_BLOB, _NO_BLOB])
    arrays = value, expected
    shape = next(each.shape for each in arrays if each is not None)
    return braces([label, 0, braces(shape or [0]), *(_NO_BLOB if each is None else data.add(each) for each in arrays)])
