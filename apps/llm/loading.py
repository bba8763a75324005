"""From a model's files to a module, which is either loaded on a device or built for a target."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pumice as pu
from tqdm import tqdm

from . import sampling
from .attention import KEY_BLOCK
from .checkpoint import Checkpoint
from .gguf_files import read_gguf
from .hugging_face import download, read_folder
from .transformer import Transformer
from .weights import ModelWeights, PackedRows, plane_as_constant, plane_as_state

LOGITS_ROWS = 32
_DEFAULT_CONTEXT = 4096
_CHUNK = 512  # The most tokens in one prefill.
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_ACTIVATIONS = {"f32": pu.f32, "f16": pu.f16, "int8": pu.i8}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*((?<!\.gguf)|/.+\.gguf)")


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
            raise pu.ArgumentError(
                f"There is no file or folder {path}. Give a GGUF file, a Hugging Face folder, or a name on the hub, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        path = download(source)
    return read_folder(path) if path.is_dir() else read_gguf(path)


class ModelDefinition:
    """A checkpoint as a `pu.Module`. Making one checks the tensors, and reads no weights."""

    def __init__(
        self, checkpoint: Checkpoint, quantize: str | None, context: int | None, target: pu.Target,
        activations: str | None = None, declare: Callable[[PackedRows, str], pu.Source] = plane_as_state,
        name: str = "model",
    ) -> None:  # fmt: skip
        sizes = checkpoint.hyperparameters
        self.context = min(sizes.trained_context, _DEFAULT_CONTEXT) if context is None else context
        if not isinstance(self.context, int) or not 1 <= self.context <= sizes.trained_context:
            raise pu.ArgumentError(
                f"The context is {context!r}. Give an integer from 1 to {sizes.trained_context:,}, "
                "which is what the model was trained for."
            )
        # A CPU computes in f32 anyway, so there f16 would only lose accuracy.
        dtype = _ACTIVATIONS.get(activations or ("f32" if target.is_cpu else "f16"))
        if dtype is None:
            raise pu.ArgumentError(f"activations is {activations!r}. Give one of {', '.join(_ACTIVATIONS)}.")
        self._checkpoint, self._position_bytes = checkpoint, sizes.kv_heads * sizes.head_dim * max(dtype.itemsize, 2)
        if self.context > (most := target.max_buffer_bytes // self._position_bytes // KEY_BLOCK * KEY_BLOCK):
            raise pu.ArgumentError(f"One buffer of {target.name} holds a context of {most:,}. Give at most that.")
        self.weights = ModelWeights(checkpoint, quantize, target, pu.f16 if dtype is pu.f16 else pu.f32, declare)
        splits = _attention_splits(target, sizes.kv_heads)
        self.transformer = model = Transformer(
            sizes, self.weights, dtype, self.context, min(_CHUNK, self.context), splits
        )
        entries = [model.prefill(), model.decode(), model.all_logits(LOGITS_ROWS)]
        self.weights.require_all_used()
        if splits > 1:
            entries.append(model.decode_early())
        samplers = (
            sampling.top_k(model.logits),
            sampling.top_p(model.logits),
            sampling.top_small_k(model.logits),
            sampling.sample(model.logits, model.token),
        )
        self.module, self.estimates = pu.Module(name, [*entries, *samplers]), {"T": model.chunk}

    def load(self, device: pu.Device) -> pu.LoadedModule:
        """Compiles the module, and fills its weights."""
        running = pu.compile(self.module, device=device, estimates=self.estimates)
        compiled = cache(lambda pipeline: pu.compile(pipeline, device=device))
        total = sum(part.nbytes for part, _ in self.weights.parts)
        with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, leave=False, disable=None, delay=0.5) as bar:
            for part, planes in self.weights.parts:
                for rows in part.fill({name: running.state[plane.name] for name, plane in planes.items()}, compiled):
                    bar.update(part.nbytes * rows // len(part.rows))
        return running

    def require_room(self, device: pu.Device) -> None:
        weights = sum(part.nbytes for part, _ in self.weights.parts)
        per_token = 2 * len(self.transformer.caches) * self._position_bytes
        room = (device.memory_bytes - weights) // per_token
        if self.context <= room:
            return
        if room >= KEY_BLOCK:
            advice = f"A context of {room // KEY_BLOCK * KEY_BLOCK:,} would fit."
        else:
            count = sum(len(part.rows) * part.tensor.shape[-1] for part, _ in self.weights.parts)
            bits = math.floor(80 * device.memory_bytes / count) / 10
            advice = f"Use a smaller model, or a quantisation of under {bits} bits a weight: q8_0 takes 8.5, q4_0 4.5."
        needed, cached, has = (
            tqdm.format_sizeof(n, "B") for n in (weights, self.context * per_token, device.memory_bytes)
        )
        raise pu.DeviceError(
            f"{self._checkpoint.name} needs {needed} for its weights and {cached} for a context of {self.context:,}, "
            f"but {device.name} has {has}. {advice}"
        )


def _attention_splits(target: pu.Target, kv_heads: int) -> int:
    """Two workgroups of attention for each compute unit keep a GPU's memory busy."""
    fitting = [count for count in _SPLITS if count * kv_heads <= 2 * target.compute_units]
    return 1 if target.is_cpu else max(fitting, default=1)


def build_module(
    checkpoint: Checkpoint,
    quantize: str | None,
    context: int | None,
    target: pu.Target,
    activations: str | None,
    name: str,
) -> pu.ModuleProgram:
    """The weights are constants here, and each is packed only when it is saved or loaded."""
    definition = ModelDefinition(
        checkpoint, quantize, context, target, activations, partial(plane_as_constant, cache(_runner)), name
    )
    return pu.build(definition.module, target=target, estimates=definition.estimates)


def _runner(pipeline: pu.Pipeline) -> Callable[..., Any]:
    """Building needs no Vulkan, but repacking is much faster with it."""
    try:
        return pu.compile(pipeline)
    except pu.DeviceError:
        return partial(pu.interpret, pipeline)
