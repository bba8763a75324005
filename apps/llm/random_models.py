"""Well-known models' shapes with random weights, for timing without a download."""

from __future__ import annotations

from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from .checkpoint import Checkpoint, Hyperparameters, StoredTensor
from .formats import FORMATS
from .rotary import RotaryEmbedding, rotary_frequencies
from .tokenizer import no_tokenizer

# The layers, the width, the feed-forward width, the heads, the key heads, the vocabulary, and whether the output layer
# is the embedding.
SHAPES = {
    "tiny": (2, 256, 512, 4, 2, 1024, True),
    "135m": (30, 576, 1536, 9, 3, 49152, True),  # SmolLM2
    "1b": (16, 2048, 8192, 32, 8, 128256, True),  # Llama 3.2
    "8b": (32, 4096, 14336, 32, 8, 128256, False),  # Llama 3.1
}
_DEVIATION, _POOL_BLOCKS = 0.02, 1 << 18
# Where a block keeps its scale, and the deviation of its weights for a scale of 1.
_SCALES = {"Q8_0": (0, 74), "Q5_0": (0, 9.2), "Q4_0": (0, 4.6), "Q4_K": (0, 4.6 * 63), "Q6_K": (208, 18.5 * 74)}


def random_checkpoint(size: str, mix: str, layers: int | None = None) -> Checkpoint:
    """`mix` is F16, Q8_0, Q4_0 or Q4_K_M, and gives each tensor the type that llama.cpp would."""
    usual_layers, width, inner, heads, kv_heads, vocabulary, is_tied = SHAPES[size]
    layers, head_dim, rng = layers or usual_layers, width // heads, np.random.default_rng(0)
    tensors = {}

    def add(name: str, *shape: int, precise: bool = False) -> None:
        kind = "F32" if len(shape) == 1 else "Q6_K" if precise and mix.startswith("Q4") else mix.removesuffix("_M")
        if shape[-1] % 256:
            kind = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}.get(kind, kind)
        tensors[f"{name}.weight"] = _random_tensor(kind, shape, rng)

    add("token_embd", vocabulary, width, precise=is_tied)
    add("output_norm", width)
    if not is_tied:
        add("output", vocabulary, width, precise=True)
    for layer in range(layers):
        is_favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        precise, block = is_favoured and mix == "Q4_K_M", f"blk.{layer}"
        add(f"{block}.attn_norm", width)
        add(f"{block}.attn_q", width, width)
        add(f"{block}.attn_k", kv_heads * head_dim, width)
        add(f"{block}.attn_v", kv_heads * head_dim, width, precise=precise)
        add(f"{block}.attn_output", width, width)
        add(f"{block}.ffn_norm", width)
        add(f"{block}.ffn_gate", inner, width)
        add(f"{block}.ffn_up", inner, width)
        add(f"{block}.ffn_down", width, inner, precise=precise)
    rotary, name = RotaryEmbedding(rotary_frequencies(5e5, head_dim)), f"A random {size} {mix} model"
    sizes = Hyperparameters(
        width, heads, kv_heads, head_dim, 131072, 1e-5, (None,) * layers, rotary, rotary, head_dim**-0.5
    )
    return Checkpoint(name, sizes, tensors, False, frozenset(), partial(no_tokenizer, name))


def _random_tensor(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> StoredTensor:
    if len(shape) == 1:
        return StoredTensor(kind, shape, (rng.uniform(0.9, 1.1, (1, *shape)).astype(np.float32).view(np.uint8),))
    # The rows are cut from a pool of blocks, so the host holds little. On the device each has its own memory.
    (rows, columns), pool, pieces = shape, _random_blocks(kind), []
    in_row = columns // (FORMATS[kind].block if kind in FORMATS else 32)
    step = max(_POOL_BLOCKS // 2 // in_row // 256, 1) * 256
    for start in range(0, rows, step):
        count, at = min(step, rows - start), rng.integers(_POOL_BLOCKS // 2)
        pieces.append(pool[at : at + count * in_row].reshape(count, -1))
    return StoredTensor(kind, shape, tuple(pieces))


@cache
def _random_blocks(kind: str) -> NDArray[np.uint8]:
    rng = np.random.default_rng(1)
    if kind == "F16":
        return (rng.standard_normal((_POOL_BLOCKS, 32), np.float32) * _DEVIATION).astype(np.float16).view(np.uint8)
    blocks, (at, deviation) = rng.integers(0, 256, (_POOL_BLOCKS, FORMATS[kind].nbytes), np.uint8), _SCALES[kind]
    scales = rng.uniform(0.8, 1.2, (_POOL_BLOCKS, 1)) * rng.choice((-1, 1), (_POOL_BLOCKS, 1)) * _DEVIATION / deviation
    blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "Q4_K":  # This centres the codes, which run from 0 to 15.
        blocks[:, 2:4], blocks[:, 4:16] = (7.5 * scales).astype(np.float16).view(np.uint8), 255
    return blocks
