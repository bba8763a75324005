"""The result of comparing a compiled model with a reference, node by node."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

_HALF_TOLERANCES: dict[object, float] = {pu.f16: 1e-2, pu.bf16: 5e-2}


@dataclass(frozen=True)
class NodeError:
    """How far one node's result is from the reference's, by relative L2 error."""

    name: str
    operator: str
    where: str
    error: float
    tolerance: float

    def __str__(self) -> str:
        return f"{self.name} ({self.operator} at {self.where}): error {self.error:.2g}, tolerance {self.tolerance:g}"


@dataclass(frozen=True)
class Comparison:
    nodes: list[NodeError]
    reference: str = "PyTorch"

    @property
    def first_divergence(self) -> NodeError | None:
        return next((node for node in self.nodes if node.error > node.tolerance), None)

    def __str__(self) -> str:
        if first := self.first_divergence:
            return f"Node {self.nodes.index(first) + 1} of {len(self.nodes)} is the first to diverge: {first}"
        worst = max(self.nodes, key=lambda node: node.error, default=None)
        return f"All {len(self.nodes)} nodes agree with {self.reference}." + (
            f" The furthest is {worst}" if worst else ""
        )


def default_tolerance(dtypes: Iterable[object], precision: str | None) -> float:
    return max([1e-2 if precision else 1e-4, *[_HALF_TOLERANCES.get(dtype, 0) for dtype in dtypes]])


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Infinite if the shapes differ, or the places of NaNs and infinities do."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = (each.astype(complex if each.dtype.kind == "c" else float).ravel() for each in (found, expected))
    with np.errstate(all="ignore"):
        alike = (found == expected) | (np.isnan(found) & np.isnan(expected))
        gap = float(np.linalg.norm(np.where(alike, 0, found - expected)))
        size = float(np.linalg.norm(np.where(np.isfinite(expected), expected, 0)))
    return math.inf if math.isnan(gap) else gap / (size or 1.0)
