"""ONNX models on the command line."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
import pumice as pu

from .. import onnx
from ._options import typed_path


def build_options(options: Mapping[str, str]) -> dict[str, Any]:
    """The keywords of `onnx.build`. `shapes=x:1x3x64x64,state:2x1` gives its example shapes."""
    shapes = {}
    for word in filter(None, options.get("shapes", "").split(",")):
        name, _, sizes = word.rpartition(":")
        if not name or not re.fullmatch(r"\d+(x\d+)*", sizes):
            raise click.UsageError(f"Can't read the shape {word!r}. Write it as in shapes=image:1x3x224x224,mask:1x8.")
        shapes[name] = [int(size) for size in sizes.split("x")]
    return {"precision": options.get("precision"), "example_shapes": shapes}


def opened_session(path: Path, options: Mapping[str, str], device: pu.Device) -> onnx.InferenceSession:
    if "shapes" in options:
        raise click.UsageError("A run takes its shapes from its inputs. Remove shapes=.")
    return onnx.InferenceSession(path, device=device, precision=options.get("precision"))


def read_feeds(session: onnx.InferenceSession, words: Mapping[str, str]) -> dict[str, Any]:
    """An input is a file, or if it has one element, it may be a number."""
    declared = {each.name: each for each in session.get_inputs()}
    if words.keys() != declared.keys():
        usage = " ".join(f"{name}=FILE" for name in declared) or "no inputs"
        raise click.UsageError(f"The inputs given aren't the model's. Give it: {usage}")
    return {name: _feed(declared[name], text) for name, text in words.items()}


def _feed(declared: onnx.NodeArg, text: str) -> Any:
    from ..onnx.tensors import ELEMENT_TYPES, type_label
    from ._arrays import read_array

    dtype = next((each for code, each in ELEMENT_TYPES.items() if declared.type == f"tensor({type_label(code)})"), None)
    if dtype is None:
        raise click.UsageError(f"{declared.name} is a {declared.type}, which no file can give. Run it from Python.")
    shape, path = tuple(size if isinstance(size, int) else None for size in declared.shape), typed_path(text)
    if path.is_file():
        return read_array(path, dtype, shape)
    try:
        number = {"true": 1, "false": 0}.get(text.lower(), text)
        return np.full([size or 1 for size in shape], float(number) if dtype.is_float else int(number), dtype.numpy)
    except (ValueError, OverflowError):
        raise click.UsageError(f"There is no file {text!r} for {declared.name}. Give a .npy or an image.") from None
