"""Language models with random weights, in tokens a second. The times include sampling, and reading each token."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pumice as pu

from ...llm import LanguageModel
from ...llm.checkpoint import Checkpoint
from ...llm.random_models import random_checkpoint
from ..registry import Case, benchmark

_RUNS = 3


def _register(size: str, mix: str, *, is_also_deep: bool = False) -> None:
    @benchmark(f"llm_{size}_{mix.lower()}", summary=f"Prefill and decode, for a Llama of {size.upper()} in {mix}.")
    def make(target: pu.Target) -> Case:
        shape = "tiny" if target.is_cpu else size

        def extras(device: pu.Device, torch: Any) -> Iterator[tuple[str, float]]:
            return figures(random_checkpoint(shape, mix), device, is_also_deep)

        return Case(f"{shape} {mix}", None, extras=extras)


def figures(checkpoint: Checkpoint, device: pu.Device, is_also_deep: bool) -> Iterator[tuple[str, float]]:
    prompt, new, depth = (16, 4, 64) if device.target.is_cpu else (512, 128, 8192)
    start = time.perf_counter()
    model = LanguageModel(checkpoint, None, (depth if is_also_deep else prompt) + 2 * new, device)
    list(model.generate_tokens([1], max_tokens=1))
    yield "first token, s", time.perf_counter() - start
    _check_decode_against_prefill(model, new)
    yield f"prefill of {prompt}", prompt / _seconds(model, prompt, 1)[0]
    yield "decode", new / _seconds(model, 1, new + 1)[1]
    yield "with top-k and top-p", new / _seconds(model, 1, new + 1, temperature=0.8, top_k=40, top_p=0.9)[1]
    yield f"decode after {prompt}", new / _seconds(model, prompt, new + 1)[1]
    if is_also_deep:
        yield f"decode after {depth}", new / _seconds(model, depth, new + 1)[1]


def _seconds(model: LanguageModel, prompt: int, new: int, **sampling: Any) -> tuple[float, float]:
    """The median times to the first token, and from there to the last."""
    tokens, runs = np.random.default_rng(0).integers(0, model.vocabulary, prompt).tolist(), []
    for _ in range(_RUNS):
        list(model.generate_tokens(tokens, max_tokens=new, **sampling))
        runs.append(model.statistics)
    return statistics.median(run.prompt_seconds for run in runs), statistics.median(run.decode_seconds for run in runs)


def _check_decode_against_prefill(model: LanguageModel, count: int) -> None:
    """Each greedy token must be among the likeliest by the prefill's kernels too, which are different ones."""
    tokens = [1, *model.generate_tokens([1], max_tokens=count)]
    logits = model.logits(tokens[:-1])
    np.testing.assert_allclose(logits[range(count), tokens[1:]], logits.max(1), rtol=0, atol=0.1 * logits.std())


_register("135m", "Q8_0")
_register("1b", "Q4_K_M")
_register("1b", "F16")
_register("8b", "Q4_0")
_register("8b", "Q4_K_M", is_also_deep=True)
