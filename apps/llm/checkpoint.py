"""A model as its files describe it, in the same terms for every kind of file. Tensors have their GGUF names."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from .formats import FLOATS, FORMATS
from .rotary import RotaryEmbedding

if TYPE_CHECKING:
    from .tokenizer import TextCodec


@dataclass(frozen=True)
class Hyperparameters:
    """What the tensors don't tell. Biases, further norms and experts are used wherever their tensors exist."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    trained_context: int
    epsilon: float
    windows: tuple[int | None, ...]  # For each layer, how many positions it sees, or None if it sees all.
    rotary: RotaryEmbedding
    window_rotary: RotaryEmbedding  # That of the layers that have a window.
    attention_scale: float
    embedding_scale: float = 1.0
    uses_gelu: bool = False  # Otherwise the gate's activation is SiLU.
    logit_cap: float | None = None
    chosen_experts: int = 0
    normalizes_experts: bool = True  # Whether the chosen experts' weights are scaled to add up to 1.

    def __post_init__(self) -> None:
        counts = self.width, self.heads, self.kv_heads, self.head_dim, self.trained_context, len(self.windows)
        if not all(isinstance(count, int) and count > 0 for count in counts) or self.heads % self.kv_heads:
            raise pu.FormatError(
                f"The model's sizes can't be right: width {self.width}, {self.heads} heads of {self.head_dim} that "
                f"share {self.kv_heads}, {len(self.windows)} layers and a context of {self.trained_context}."
            )
        if (rotated := 2 * len(self.rotary.frequencies)) != self.head_dim:
            raise pu.UnsupportedError(
                f"The model rotates {rotated} of a head's {self.head_dim} values. "
                "Pumice runs only models that rotate them all."
            )


def plausible(count: int, of: str) -> int:
    """A damaged count must be refused before a list of that length is made."""
    if not 0 < count <= 4096:
        raise ValueError(f"{count:,} {of}")
    return count


@dataclass(frozen=True)
class StoredTensor:
    type: str
    shape: tuple[int, ...]
    # Views of the mapped file. The last axis has a row's bytes, and the others count the rows, in order.
    pieces: tuple[NDArray[np.uint8], ...]

    def floats(self) -> NDArray[np.float32]:
        rows = np.concatenate([piece.reshape(-1) for piece in self.pieces])
        return rows.view(FLOATS[self.type].numpy).astype(np.float32).reshape(self.shape)

    def with_pairs_adjacent(self, head_dim: int) -> StoredTensor:
        """Reorders each head's rows, so that the rotary pairs (i, i + head_dim / 2) become (2i, 2i + 1)."""
        (data,) = self.pieces
        return replace(self, pieces=(data.reshape(self.shape[0] // head_dim, 2, head_dim // 2, -1).swapaxes(1, 2),))


def stored_tensor(
    path: Path, name: str, type_name: str, shape: tuple[int, ...], data: NDArray[Any], start: int
) -> StoredTensor:
    """The tensor at `start` in a file's bytes."""
    if type_name in FLOATS:
        block, block_bytes = 1, FLOATS[type_name].itemsize
    elif type_name in FORMATS and len(shape) > 1:
        block, block_bytes = FORMATS[type_name].block, FORMATS[type_name].nbytes
    else:
        raise pu.UnsupportedError(
            f"{path} has the tensor {name} in {type_name}, which Pumice doesn't read. Use a file whose tensors are in "
            f"{', '.join([*FLOATS, *FORMATS])}."
        )
    if not shape or 0 in shape or shape[-1] % block:
        raise pu.FormatError(f"The tensor {name} has the shape {shape}, which isn't whole rows of {type_name} blocks.")
    end = start + math.prod(shape) // block * block_bytes
    if end > len(data):
        raise pu.FormatError(
            f"{path} is cut short: it has {len(data):,} bytes, but the tensor {name} ends at {end:,}. "
            "Download it again."
        )
    return StoredTensor(type_name, shape, (data[start:end].reshape(math.prod(shape[:-1]), -1),))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    hyperparameters: Hyperparameters
    tensors: dict[str, StoredTensor]
    splits_pairs: bool  # Whether a head's rotary pairs are (i, i + head_dim / 2), and not neighbours.
    stop_tokens: frozenset[int]
    read_tokenizer: Callable[[], TextCodec]
