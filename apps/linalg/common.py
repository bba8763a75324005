"""What the kernels share: accumulator types, broadcasting, epilogues and checks of shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

VECTOR_BYTES = 16
# A size that is only known at each call is scheduled as if it were this.
ASSUMED_SIZE = 4096

# An epilogue takes the accumulated value and then the indices of its point, and returns what is stored there.
EpilogueFunction = Callable[..., pu.Expr]

# The names that some Funcs have in a pipeline's text and its schedules. Tuning records are found by that text, and hold
# schedules that use these names, so they must stay as release 0.1.0 had them.
_RECORDED_NAMES = {
    "row_max": "top",
    "row_sum": "mass",
    "acc": "mixed",
    "probabilities": "weights",
    "new_max": "higher",
    "new_sum": "heavier",
    "new_acc": "remixed",
    "next_max": "next_top",
    "next_sum": "next_mass",
    "next_acc": "next_mixed",
}


def recorded_name(name: str) -> str:
    return _RECORDED_NAMES.get(name, name)


def accumulator_type(dtype: pu.DType) -> pu.DType:
    return dtype if dtype.bits >= 32 else pu.f32 if dtype.is_float else pu.i32


def widened(value: pu.Expr) -> pu.Expr:
    return pu.cast(accumulator_type(value.dtype), value)


def likely_extent(extent: Any) -> int:
    return extent if isinstance(extent, int) else ASSUMED_SIZE


def batch_vars(count: int) -> tuple[pu.Var, ...]:
    return tuple(pu.Var(f"batch{axis}") for axis in range(count))


def broadcast(source: pu.Source, batch: Sequence[Any], *indices: Any) -> pu.Expr:
    """Reads `source` by NumPy's rules: leading axes that it lacks, or has only one of, are repeated."""
    extents = source.shape[: source.ndim - len(indices)]
    own = batch[len(batch) - len(extents) :]
    value: pu.Expr = source[(*[0 if isinstance(n, int) and n == 1 else at for n, at in zip(extents, own)], *indices)]
    return value


def apply_epilogue(
    total: pu.Func, indices: Sequence[pu.Var], epilogue: EpilogueFunction | None, dtype: pu.DType
) -> pu.Func:
    """The output Func. A float result is cast to `dtype` if that is a float type too, and any other keeps its type."""
    value = total[tuple(indices)]
    value = epilogue(value, *indices) if epilogue else value
    out = pu.Func("out", total.shape)
    out[tuple(indices)] = pu.cast(dtype, value) if value.dtype.is_float and dtype.is_float else value
    return out


def require_rank(source: pu.Source, least: int, most: int | None = None) -> None:
    if source.ndim < least or (most is not None and source.ndim > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise pu.DefinitionError(f"{source.name} has rank {source.ndim}, but {wanted} is needed. Reshape it.")


def require_positive(what: str, *counts: int) -> None:
    if min(counts) < 1:
        raise pu.DefinitionError(f"{what} must be at least 1, not {min(counts)}.")


def require_equal(what: str, first: Any, second: Any) -> None:
    """Extents must be the same number or the same Size, so that no call can leave part of an operand unread."""
    if str(first) != str(second):
        raise pu.DefinitionError(f"{what} are {first} and {second}. Give both the same number or the same size name.")
