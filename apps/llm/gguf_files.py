"""Reads GGUF files.

The `gguf` package's own reader makes NumPy arrays for every string, which takes many seconds for a real vocabulary. So
the header is parsed here, and that package supplies only the names of the types.
"""

from __future__ import annotations

import re
import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pumice as pu
from gguf import GGMLQuantizationType

from .checkpoint import Checkpoint, Hyperparameters, StoredTensor, plausible, stored_tensor
from .rotary import RotaryEmbedding, rotary_frequencies, unknown_scaling, yarn
from .tokenizer import gguf_codec

_ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "gemma3")  # Mistral's files say "llama".
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))  # The struct code of each type of value.
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {each.value: each.name for each in GGMLQuantizationType}
# Converters often record only one of the tokens with which a chat model ends its turn.
_ENDS_OF_TURNS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>")


class _Header:
    """A cursor over the start of a file."""

    def __init__(self, path: Path, data: np.ndarray) -> None:
        self._path, self._data, self.at = path, data.data, 0

    def take(self, count: int) -> memoryview:
        start, self.at = self.at, self.at + count
        if self.at > len(self._data):
            raise pu.FormatError(f"{self._path} is cut short or damaged: it ends inside its header. Download it again.")
        return self._data[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def string(self) -> str:
        return str(self.take(int.from_bytes(self.take(8), "little")), "utf-8", "replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            if kind == _STRING:
                return [self.string() for _ in range(count)]
            if kind in _NUMBERS:
                dtype = np.dtype("<" + _NUMBERS[kind])
                return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        raise pu.FormatError(f"{self._path} is damaged: its header has a value of type {kind}. Download it again.")


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, partial[StoredTensor]]]:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise pu.FormatError(f"{path} is not a GGUF file. Give one, or a Hugging Face folder or name.")
    data = np.asarray(np.memmap(path, mode="r"))
    header = _Header(path, data)
    header.take(4)
    if (version := header.number("I")) not in (2, 3):
        found = "big-endian" if version % 65536 == 0 else f"of version {version}"
        raise pu.UnsupportedError(f"{path} is {found}. Pumice reads little-endian GGUF files of versions 2 and 3.")
    tensor_count, key_count = header.number("Q"), header.number("Q")
    metadata = {header.string(): header.value() for _ in range(key_count)}
    entries = []
    for _ in range(tensor_count):
        name, rank = header.string(), header.number("I")
        shape = tuple(np.frombuffer(header.take(8 * rank), "<u8")[::-1].tolist())
        kind = header.number("I")
        entries.append((name, _TENSOR_TYPES.get(kind, f"number {kind}"), shape, header.number("Q")))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise pu.FormatError(f"{path} is damaged: its alignment is {alignment!r}. Download it again.")
    start = header.at + -header.at % alignment
    return metadata, {
        name: partial(stored_tensor, path, name, kind, shape, data, start + at) for name, kind, shape, at in entries
    }


def read_gguf(path: Path) -> Checkpoint:
    """A model that is split into several files is read from any one of them."""
    paths = [path]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        paths = [path.with_name(f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf") for n in range(int(split[2]))] or paths
    files = [_read_file(each) for each in paths]
    metadata = files[0][0]
    if (architecture := metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise pu.UnsupportedError(
            f"{path} has the architecture {architecture!r}. Pumice runs {', '.join(_ARCHITECTURES)}."
        )
    tensors = {name: read() for _, readers in files for name, read in readers.items()}
    try:
        sizes = _hyperparameters(architecture, metadata, tensors.pop("rope_freqs.weight", None))
    except KeyError as error:
        raise pu.FormatError(f"{path} lacks the key {architecture}.{error.args[0]}. Convert it again.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise pu.FormatError(f"{path} has a size that makes no sense ({error}). Convert it again.") from None
    stops = {id for key, id in metadata.items() if re.fullmatch(r"tokenizer\.ggml\.eo[stm]_token_id", key)}
    stops |= {id for id, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _ENDS_OF_TURNS}
    codec = partial(gguf_codec, str(path), metadata)
    return Checkpoint(str(path), sizes, tensors, architecture != "llama", frozenset(stops), codec)


def _hyperparameters(architecture: str, metadata: dict[str, Any], slowdowns: StoredTensor | None) -> Hyperparameters:
    keys = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    width, heads, layers = (
        keys["embedding_length"],
        keys["attention.head_count"],
        plausible(keys["block_count"], "layers"),
    )
    head_dim, is_gemma = keys.get("attention.key_length", width // heads), architecture == "gemma3"

    rotated = plausible(keys.get("rope.dimension_count", head_dim), "values in a head")
    everywhere = _rotary(keys, rotated)
    if slowdowns is not None:  # Llama 3's scaling is stored as a tensor.
        everywhere = everywhere._replace(frequencies=everywhere.frequencies / slowdowns.floats())
    local = RotaryEmbedding(rotary_frequencies(keys.get("rope.freq_base_swa", 1e4), rotated))

    window = keys.get("attention.sliding_window") or None
    pattern = keys.get("attention.sliding_window_pattern", 6 if is_gemma else layers + 1)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern != 0 for layer in range(layers)]
    # Gemma 3 27B, which has 62 layers, alone scales by another size than its heads'. The file doesn't say so.
    scaled_by = width // heads if is_gemma and layers == 62 else head_dim
    return Hyperparameters(
        width=width,
        heads=heads,
        kv_heads=keys.get("attention.head_count_kv", heads),
        head_dim=head_dim,
        trained_context=keys["context_length"],
        epsilon=keys["attention.layer_norm_rms_epsilon"],
        windows=tuple(window if each else None for each in slides),
        rotary=everywhere,
        window_rotary=local if is_gemma else everywhere,
        attention_scale=scaled_by**-0.5,
        embedding_scale=width**0.5 if is_gemma else 1.0,
        uses_gelu=is_gemma,
        logit_cap=keys.get("final_logit_softcapping"),
        chosen_experts=keys.get("expert_used_count", 0),
    )


def _rotary(keys: dict[str, Any], dimensions: int) -> RotaryEmbedding:
    scaling = {key.removeprefix("rope.scaling."): value for key, value in keys.items() if key.startswith("rope.scal")}
    base, factor = keys.get("rope.freq_base", 1e4), scaling.get("factor") or keys.get("rope.scale_linear") or 1
    match scaling.get("type", "linear"):
        case "none":
            return RotaryEmbedding(rotary_frequencies(base, dimensions))
        case "linear":
            return RotaryEmbedding(rotary_frequencies(base, dimensions) / factor)
        case "yarn":
            if others := sorted(scaling.keys() & {"yarn_log_multiplier", "yarn_ext_factor", "yarn_attn_factor"}):
                raise unknown_scaling(f"yarn with {others[0]}")
            original = scaling.get("original_context_length", keys["context_length"])
            scaled = yarn(
                base, dimensions, factor, original, scaling.get("yarn_beta_fast"), scaling.get("yarn_beta_slow")
            )
            return scaled._replace(gain=scaled.gain * scaling.get("attn_factor", 1))
        case other:
            raise unknown_scaling(other)
