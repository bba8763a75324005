"""Built programs, kept on disk so that a later process needn't compile them again.

An entry is a .pmx manifest and the kernels. It holds no constants, only how to pack the pipeline's own.
"""

from __future__ import annotations

import base64
import json
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pumice.runtime
from numpy.typing import NDArray
from pumice.runtime import cache
from pumice.runtime.format.pmx import manifest
from pumice.runtime.format.pmx.fields import JsonField
from pumice.runtime.format.program import Program

from . import __version__
from .digest import Digest, UnknownObjectError
from .frontend.sources import Constant
from .lower.launch.prepack import Prepacked, prepacked

_KIND = "programs"


def _compiler_key() -> str:
    """It covers the source, since a checkout changes without a new version."""
    folders = Path(__file__).parent, Path(pumice.runtime.__file__).parent
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")) if path.is_file())
    return cache.key(__version__, sys.version, np.__version__, *sources)


_COMPILER_KEY = _compiler_key()  # on import, so that it describes the code that is running


def cached_program(build: Callable[[], Program], *inputs: object) -> Program:
    """What `build` returns, which must depend on nothing but `inputs`."""
    try:
        digest = Digest(*inputs)
    except UnknownObjectError:
        return build()
    key = cache.key(_COMPILER_KEY, digest.text)
    if entry := cache.read(_KIND, key):
        return decode_program(entry, digest.constants)
    program = build()
    if entry := encode_program(program, digest.constants):
        cache.write(_KIND, key, entry)
    return program


def encode_program(program: Program, sources: Sequence[Constant]) -> bytes | None:
    positions, recipes = {source.serial: i for i, source in enumerate(sources)}, []
    for constant in program.constants:
        if not isinstance(constant, Prepacked) or constant.source_serial not in positions:
            return None
        recipes.append([positions[constant.source_serial], constant.source_strides, constant.size])
    kernels = [base64.b64encode(kernel.spirv).decode() for kernel in program.kernels]
    return zlib.compress(json.dumps(manifest.encode(program, kernels, recipes)).encode(), 1)


def decode_program(entry: bytes, sources: Sequence[Constant]) -> Program:
    def constant(recipe: JsonField) -> NDArray[Any]:
        position, strides, size = recipe.value
        return prepacked(sources[position], strides, size)

    root = JsonField(json.loads(zlib.decompress(entry)), "entry")
    return Program(**vars(manifest.decode(root, base64.b64decode, constant)))
