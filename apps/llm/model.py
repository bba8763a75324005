"""A language model on a device, and the loops that generate with it."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from .attention import EARLY_POSITIONS
from .checkpoint import Checkpoint
from .loading import LOGITS_ROWS, ModelDefinition
from .sampling import SMALL_K
from .tokenizer import Messages, TextCodec

# On a GPU, this many tokens are queued ahead of the one that is being read, so that it never waits for Python.
_TOKENS_AHEAD = 2


@dataclass
class GenerationStatistics:
    """How a generation went. It is kept up to date while the generation runs."""

    prompt_tokens: int = 0  # Those that were computed, and not found in the cache.
    prompt_seconds: float = 0  # The time until the first new token.
    new_tokens: int = 0
    decode_seconds: float = 0  # The time from the first new token to the latest.
    ended_by: Literal["stop", "max_tokens", "context"] | None = None


class LanguageModel:
    """A model on a device, with one cache. `load` makes one.

    `context` is how many tokens the cache holds, and `statistics` describes the latest generation.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: str | None,
        context: int | None,
        device: pu.Device,
        activations: str | None = None,
    ) -> None:
        self._definition = definition = ModelDefinition(checkpoint, quantize, context, device.target, activations)
        definition.require_room(device)
        self._checkpoint, self._chunk = checkpoint, definition.transformer.chunk
        self.device, self.context, self.vocabulary = device, definition.context, definition.transformer.vocabulary
        self.stop_tokens, self.statistics = checkpoint.stop_tokens, GenerationStatistics()
        self._cached: list[int] = []  # The tokens whose keys and values are known to be in the cache.

    @cached_property
    def _entries(self) -> pu.LoadedModule:
        return self._definition.load(self.device)

    def _loaded(self) -> Self:
        """Loading waits until it is needed, so that a command can refuse a bad prompt first."""
        _ = self._entries
        return self

    @cached_property
    def _codec(self) -> TextCodec:
        return self._checkpoint.read_tokenizer()

    @property
    def has_chat_template(self) -> bool:
        """Whether `generate` takes conversations."""
        return bool(self._codec.chat_template)

    def encode(self, prompt: str | Messages) -> list[int]:
        """The tokens that `generate` would make of a prompt."""
        return self._codec.encode(prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, without the special ones."""
        return str(self._codec.tokenizer.decode(list(tokens)))

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits that follow each token, from an empty cache, as `[len(tokens), vocabulary]`."""
        ids = self._checked(tokens, room=0)
        logits, self._cached = np.empty((len(ids), self.vocabulary), np.float32), []
        for start in range(0, len(ids), self._chunk):
            chunk = logits[start : start + self._chunk]
            self._entries["prefill"](ids[start : start + self._chunk], start)
            for first in range(0, len(chunk), LOGITS_ROWS):
                chunk[first : first + LOGITS_ROWS] = self._entries["all_logits"](first)[: len(chunk) - first]
        return logits

    def generate(
        self, prompt: str | Messages, *, max_tokens: int | None = None, temperature: float = 0, top_k: int = 0,
        top_p: float = 1, seed: int = 0, stop_tokens: Collection[int] | None = None,
    ) -> Iterator[str]:  # fmt: skip
        """Continues a string, or replies to a list of `{"role", "content"}`, and yields the text as it comes.

        A conversation keeps the cache for as far as it repeats the last one. The options are as for `generate_tokens`.
        """
        return self._codec.stream(self.generate_tokens(
            self.encode(prompt), max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed,
            stop_tokens=stop_tokens, keep_cache=not isinstance(prompt, str),
        ))  # fmt: skip

    def generate_tokens(
        self, tokens: Sequence[int], *, max_tokens: int | None = None, temperature: float = 0, top_k: int = 0,
        top_p: float = 1, seed: int = 0, stop_tokens: Collection[int] | None = None, keep_cache: bool = False,
    ) -> Iterator[int]:  # fmt: skip
        """Yields the tokens that follow, until `max_tokens`, a stop token, or the end of the context.

        A temperature of 0 takes the likeliest token. Any other draws from the `top_k` likeliest, if that isn't 0, and
        among those from the fewest whose probabilities add up to `top_p`. The stop tokens are by default the model's
        own, and are not yielded. With `keep_cache`, a start that the last generation shares isn't recomputed.
        """
        ids = self._checked(tokens, room=1)
        _require("max_tokens", 0 if max_tokens is None else max_tokens, int, 0, math.inf)
        _require("temperature", temperature, float, 0, 1e6)
        _require("top_k", top_k, int, 0, math.inf)
        _require("top_p", top_p, float, 0, 1)
        _require("seed", seed, int, 0, 2**64 - 1)

        def sample(position: int) -> Any:
            if temperature:
                self._truncate(top_k, top_p, temperature)
            return self._entries["sample"].submit(temperature, seed, position)

        stops = frozenset(self.stop_tokens if stop_tokens is None else stop_tokens)
        return self._generate(ids, math.inf if max_tokens is None else max_tokens, sample, stops, keep_cache)

    def _generate(
        self, ids: NDArray[np.int32], max_tokens: float, sample: Any, stops: frozenset[int], keep_cache: bool
    ) -> Iterator[int]:
        self._loaded()
        started, cached = time.perf_counter(), []
        if keep_cache:  # The last token always runs, for its logits.
            shared = min(len(self._cached), len(ids) - 1)
            is_equal = np.append(ids[:shared] == self._cached[:shared], False)
            cached = self._cached[: is_equal.argmin()]
        self._cached = cached
        self.statistics = statistics = GenerationStatistics(len(ids) - len(cached))
        end = int(min(len(ids) + max_tokens, self.context))
        while len(cached) < len(ids) < end:
            chunk = ids[len(cached) : len(cached) + self._chunk]
            self._entries["prefill"].submit(chunk, len(cached))
            cached += chunk.tolist()

        queued: deque[Any] = deque()
        latest: list[int] = []
        ahead = 0 if self.device.target.is_cpu else _TOKENS_AHEAD
        for position in range(len(ids), end):
            while (next_position := position + len(queued)) < min(position + ahead + 1, end):
                if next_position > len(ids):
                    self._decode(next_position - 1)
                queued.append(sample(next_position))
            token = int(queued.popleft().result()[0])
            if token < 0:
                raise pu.FormatError(f"{self._checkpoint.name} gives logits that are NaN. Its weights may be damaged.")
            if position == len(ids):
                statistics.prompt_seconds = time.perf_counter() - started
            cached += latest  # It was decoded to get this token.
            latest = [token]
            if token in stops:
                statistics.ended_by = "stop"
                return
            statistics.new_tokens += 1
            statistics.decode_seconds = time.perf_counter() - started - statistics.prompt_seconds
            yield token
            if self._cached is not cached:
                raise pu.ArgumentError(
                    "The model was used again while this generation was paused, and it has only one cache. "
                    "Finish one generation before the next, or load the model twice."
                )
        statistics.ended_by = "max_tokens" if statistics.new_tokens == max_tokens else "context"

    def _truncate(self, top_k: int, top_p: float, temperature: float) -> None:
        if 0 < top_k <= SMALL_K:
            self._entries["top_small_k"].submit(top_k, top_p, temperature)
            return
        if 0 < top_k < self.vocabulary:
            self._entries["top_k"].submit(top_k)
        if top_p < 1:
            self._entries["top_p"].submit(top_p, temperature)

    def _decode(self, position: int) -> None:
        is_early = position < EARLY_POSITIONS and "decode_early" in self._entries
        self._entries["decode_early" if is_early else "decode"].submit(position=position)

    def _checked(self, tokens: Sequence[int], room: int) -> NDArray[np.int32]:
        ids = np.asarray(tokens)
        if ids.size == 0:
            raise pu.ArgumentError("The prompt has no tokens. Give at least one.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise pu.ArgumentError(f"The tokens are {tokens!r:.60}. Give a flat list of integers, as `encode` makes.")
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise pu.ArgumentError(f"There is no token {outside[0]}. The model's are 0 to {self.vocabulary - 1}.")
        if len(ids) + room > self.context:
            raise pu.ArgumentError(
                f"The prompt has {len(ids):,} tokens, but a context of {self.context:,} has room for "
                f"{self.context - room:,}. Shorten it, or load the model with a longer context; it was trained for "
                f"{self._checkpoint.hyperparameters.trained_context:,}."
            )
        return ids.astype(np.int32)


def _require(name: str, value: Any, kind: type, low: float, high: float) -> None:
    kinds = (int, np.integer) if kind is int else (int, float, np.integer, np.floating)
    if not isinstance(value, kinds) or not low <= value <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,.0f}"
        raise pu.ArgumentError(f"{name} is {value!r}. Give {'an integer' if kind is int else 'a number'} {limits}.")
