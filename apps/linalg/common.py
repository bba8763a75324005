"""What the kernels share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

VECTOR_BYTES = 16
# A size that is only known at each call is scheduled as if it were this.
ASSUMED_SIZE = 4096

# Takes the accumulated value and then the indices of its point, and gives what is stored there.
Epilogue = Callable[..., pu.Expr]


def accumulator_type(dtype: pu.DType) -> pu.DType:
    return dtype if dtype.bits >= 32 else pu.f32 if dtype.is_float else pu.i32


def widened(value: pu.Expr) -> pu.Expr:
    return pu.cast(accumulator_type(value.dtype), value)


def estimate(extent: Any) -> int:
    return extent if isinstance(extent, int) else ASSUMED_SIZE


def batch_vars(count: int) -> tuple[pu.Var, ...]:
    return tuple(pu.Var(f"batch{axis}") for axis in range(count))


def broadcast(source: pu.Source, batch: Sequence[Any], *indices: Any) -> pu.Expr:
    """Reads `source` by NumPy's rules: leading axes that it lacks, or has only one of, are repeated."""
    extents = source.shape[: source.ndim - len(indices)]
    own = batch[len(batch) - len(extents) :]
    value: pu.Expr = source[(*[0 if isinstance(n, int) and n == 1 else at for n, at in zip(extents, own)], *indices)]
    return value


def finished(total: pu.Func, indices: Sequence[pu.Var], epilogue: Epilogue | None, dtype: pu.DType) -> pu.Func:
    """`total` through its epilogue, narrowed to `dtype` if it is still a float, or an integer, like the operands."""
    value = total[tuple(indices)]
    value = epilogue(value, *indices) if epilogue else value
    out = pu.Func("out", total.shape)
    out[tuple(indices)] = pu.cast(dtype, value) if value.dtype.is_float and dtype.is_float else value
    return out


def require_rank(source: pu.Source, least: int, most: int | None = None) -> None:
    if source.ndim < least or (most is not None and source.ndim > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise pu.DefinitionError(f"{source.name} has rank {source.ndim}, but {wanted} is needed; reshape it")


def require_positive(what: str, *counts: int) -> None:
    if min(counts) < 1:
        raise pu.DefinitionError(f"{what} must be at least 1, not {min(counts)}")


def require_equal(what: str, first: Any, second: Any) -> None:
    """Extents must be the same number or the same Size, so that no call can leave part of an operand unread."""
    if str(first) != str(second):
        raise pu.DefinitionError(f"{what} are {first} and {second}; give both the same number or the same size name")


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
