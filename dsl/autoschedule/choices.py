"""Tuning knobs: the decisions that the autoscheduler is unsure of, which the tuner may override.

Each such decision is made through `Choices.choose`, which is given the cost model's favourite and the alternatives:

    threads = choices.choose(kernel, Decision.WORKGROUP_THREADS, 128, (64, 256))

That returns 128 unless an override asks for 64 or 256. It also records the options, and so the autoscheduler defines
the tuner's search space merely by running.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeVar

T = TypeVar("T")
# The subject of a decision, which is a Func's name or a kernel's structure, and then the decision itself.
Key = tuple[str, str]


class Decision(StrEnum):
    """Tuning records store these values, so they must never change."""

    # About a Func.
    STORE = "stored"
    STAGE_IN_SHARED_MEMORY = "shared"
    NORMALIZE_IN_TILE = "normalized"
    CHAIN_REDUCTIONS = "chain"
    # About a pointwise kernel.
    VECTOR_WIDTH = "lanes"
    THREAD_ROWS = "rows"
    WORKGROUP_SHAPE = "workgroup"
    WORKGROUP_THREADS = "threads"
    RECTANGULAR_WORKGROUP = "rectangular"
    # About a kernel that stages stencils in shared memory. The last is followed by the producer's structure.
    STENCIL_VECTOR_WIDTH = "hosting lanes"
    STENCIL_THREAD_ROWS = "hosting rows"
    STENCIL_WORKGROUP_SHAPE = "hosting workgroup"
    PRODUCER_TILE = "tile of"
    # About a reduction or a scatter.
    THREADS_PER_ROW = "row threads"
    THREADS_PER_COLUMN = "depth"
    RESULTS_PER_THREAD = "points"
    SPLITS = "parts"
    # About the other templates.
    MATMUL_TILE = "tile"
    CONVOLUTION_TILE = "box"
    STREAM_WEIGHTS = "streamed"
    STREAMED_MATMUL_TILE = "streamed tile"
    STREAMED_CONVOLUTION_TILE = "streamed box"
    NORMALIZING_TILE = "normalizing tile"
    MATVEC_SHAPE = "matvec"
    WINDOW_BLOCK = "block"
    ATTENTION_TILE = "fold rows"
    LINES_PER_WORKGROUP = "lines"
    RUN_LENGTH = "run"


@dataclass
class Choices:
    """The decisions of one run of the autoscheduler. Kernels that have the same structure share theirs."""

    overrides: Mapping[Key, Any] = field(default_factory=dict)
    # The options that each decision had. The one that was taken comes first.
    options: dict[Key, list[Any]] = field(default_factory=dict)
    # The structure of each kernel, by the name that it has in a profile.
    subjects: dict[str, str] = field(default_factory=dict)

    def choose(self, subject: str, decision: str, best: T, others: Iterable[T]) -> T:
        """An override counts only if it is among the options, so a stale record can't make a schedule illegal."""
        key, options = (subject, str(decision)), list(dict.fromkeys((best, *others)))
        wanted = self.overrides.get(key, best)
        taken = options[options.index(wanted)] if wanted in options else best
        if len(options) > 1:
            self.options[key] = list(dict.fromkeys((taken, *options)))
        return taken

    def withdraw(self, subject: str, decisions: Iterable[str]) -> None:
        """Forgets decisions that were made for a template which the kernel doesn't use after all."""
        for decision in decisions:
            self.options.pop((subject, str(decision)), None)
