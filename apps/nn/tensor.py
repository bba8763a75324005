"""A tensor that is not computed yet: a shape, and the Func, Input or constant that gives its elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from .contents import Contents, is_uniform, without_repeats
from .scope import CheckKind, DataCheck, current_scope
from .sizes import Extent, Shape, is_fixed, product, replaced, same

Index: TypeAlias = tuple[Any, ...]
# An Expr here is a number computed from dynamic sizes.
Scalar: TypeAlias = bool | int | float | pu.Expr
_FULLEST_BUFFER = 0.9  # the rest is room for a layout's padding


class Tensor:
    """Indexing a Tensor gives an expression for that element. A Tensor never changes: operators return new ones.

    `data` holds the elements if they are known when compiling, and `splat` their one value if they are all alike.
    """

    def __init__(
        self,
        source: pu.Source,
        shape: Sequence[Extent] | None = None,
        data: NDArray[Any] | None = None,
        splat: bool | int | float | None = None,
    ) -> None:
        self.source, self.data, self.splat = source, data, splat
        self.shape: Shape = source.shape if shape is None else tuple(shape)
        self.dtype = source.dtype

    @staticmethod
    def input(name: str, dtype: pu.DType, shape: Sequence[Extent]) -> Tensor:
        return Tensor(pu.Input(name, dtype, shape))

    @staticmethod
    def constant(data: NDArray[Any], name: str = "constant") -> Tensor:
        """Shares `data`, which must not change until the program is loaded. Nothing is stored twice."""
        compact, known = without_repeats(data), current_scope().constants
        if (key := Contents(compact)) not in known:
            known[key] = _in_buffers(compact, name)
        stored = Tensor(known[key], data=compact)
        if not data.size or is_uniform(compact):
            value = compact.flat[0].item() if data.size else 0
            return Tensor(splat(data.shape, value, stored.dtype).source, data=data, splat=value)
        if compact.shape == data.shape:
            return stored
        return Tensor(define(data.shape, lambda i: stored.broadcast_at(i, data.shape)).source, data=data)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Extent:
        return product(self.shape)

    @property
    def is_empty(self) -> bool:
        return any(same(extent, 0) for extent in self.shape)

    def __getitem__(self, index: Any) -> pu.Expr:
        element: pu.Expr = self.source[index] if self.splat is None else pu.cast(self.dtype, self.splat)
        return element

    def broadcast_at(self, index: Index, shape: Sequence[Extent]) -> pu.Expr:
        """The element at `index` of this tensor stretched to `shape`."""
        skipped = len(shape) - self.ndim
        axes = zip(index[skipped:], self.shape, shape[skipped:])
        return self[tuple(0 if same(own, 1) and not same(wanted, 1) else i for i, own, wanted in axes)]

    def func(self, name: str | None = None) -> pu.Func:
        """A Func of this tensor's own, to use as a pipeline's output."""
        copy = pu.Func(name or self.source.name, shape=self.shape)
        index = index_vars(self.ndim)
        copy[index] = self[index]
        return copy

    def __iter__(self) -> NoReturn:
        raise TypeError("A Tensor is not iterable")

    def __bool__(self) -> NoReturn:
        raise TypeError("A Tensor has no truth value; compare it with `is None`")

    def __repr__(self) -> str:
        return f"Tensor({self.source.name}: {self.dtype}{list(self.shape)})"


def _in_buffers(data: NDArray[Any], name: str) -> pu.Source:
    """An array too large for one of the device's buffers is cut in two, as often as it takes."""
    if data.nbytes <= _FULLEST_BUFFER * current_scope().target.max_buffer_bytes:
        return pu.constant(data, name=name, copy=False)
    axis = int(np.argmax(data.shape))
    cut = 1 << (data.shape[axis] - 1).bit_length() - 1  # a power of two, so that no tile straddles it
    first, second = (_in_buffers(part, name) for part in np.split(data, [cut], axis))
    joined, index = pu.Func(name, data.shape), index_vars(data.ndim)
    joined[index] = pu.select(index[axis] < cut, first[index], second[replaced(index, axis, index[axis] - cut)])
    return joined


def index_vars(rank: int) -> tuple[pu.Var, ...]:
    return tuple(pu.Var(f"i{axis}") for axis in range(rank))


def reduction_vars(extents: Sequence[Extent], prefix: str = "r") -> tuple[pu.RVar, ...]:
    return tuple(pu.RVar(f"{prefix}{axis}", extent) for axis, extent in enumerate(extents))


def new_func(shape: Sequence[Extent], role: str = "", dtype: pu.DType | None = None) -> pu.Func:
    """A Func named after the operator being defined, for definitions that need updates."""
    name = current_scope().name
    return pu.Func(f"{name}_{role}" if role else name, shape=tuple(shape), dtype=dtype)


def define(shape: Sequence[Extent], element: Callable[[Index], Any], role: str = "") -> Tensor:
    """The tensor whose element at each index is `element(index)`. `role` tells an operator's Funcs apart."""
    func, index = new_func(shape, role), index_vars(len(shape))
    func[index] = element(index)
    return Tensor(func)


def splat(shape: Sequence[Extent], value: bool | int | float, dtype: pu.DType) -> Tensor:
    """A tensor of one value, which is already one of `dtype`'s."""
    return Tensor(define(shape, lambda _: pu.cast(dtype, value)).source, splat=value)


def require(
    shape: Sequence[Extent],
    holds: Callable[[Index], pu.Expr],
    message: str,
    subject: object = None,
    kind: CheckKind = "index",
) -> None:
    """Makes a compiled model raise `message` unless `holds` is true at every index of `shape`."""
    index = tuple(0 if same(extent, 1) else each for extent, each in zip(shape, reduction_vars(shape)))
    over, failure = tuple(each for each in index if isinstance(each, pu.RVar)), pu.cast(pu.i32, ~holds(index))
    failed = new_func((), "failed")
    # An empty maximum is the lowest integer, so the caller tests for a positive value.
    failed[()] = pu.max_over(failure, over) if over else failure
    current_scope().checks.append(DataCheck(failed, message, subject=subject, kind=kind))


def index_test(indices: Tensor, extent: Extent, wrap: bool = False) -> Callable[[pu.Expr], pu.Expr]:
    """Requires `indices` to lie below `extent`, and returns a function that tells whether one of them does.

    With `wrap`, negative ones count from the end. If the scope has checks in kernels, that function is the check.
    """
    if not indices.dtype.is_integer:
        raise pu.UnsupportedError(f"indices must be integers, not {indices.dtype}")
    if same(extent, 0) and not indices.is_empty:
        raise pu.UnsupportedError("an empty axis can't be indexed")
    lowest, scope = -extent if wrap else 0, current_scope()

    def is_inside(value: pu.Expr) -> pu.Expr:
        if value.dtype is not pu.i64:
            value = pu.cast(pu.i32 if value.dtype.max <= pu.i32.max else pu.i64, value)
        holds: pu.Expr = (value >= lowest) & (value < extent)
        return holds

    if _are_known_inside(indices, extent, wrap):
        return is_inside
    subject, checks = (indices.source, str(lowest), str(extent)) if scope.merges_checks else None, scope.checks
    position = next((n for n, check in enumerate(checks) if subject and check.subject == subject), len(checks))
    if position == len(checks):
        message = f"An index is out of range for an axis of size {extent}"
        require(indices.shape, lambda index: is_inside(indices[index]), message, subject)
    if not scope.checks_in_kernels:
        return is_inside
    check = checks[position] = replace(checks[position], rides=True)
    return lambda value: pu.require(is_inside(value), is_inside(value), check.text)


def _are_known_inside(indices: Tensor, extent: Extent, wrap: bool) -> bool:
    known = indices.data
    if known is None or not is_fixed(extent):
        return False
    return bool(np.all((known >= np.int64(-extent if wrap else 0)) & (known < np.int64(extent))))


def checked_indices(indices: Tensor, extent: Extent, wrap: bool = False) -> Callable[[pu.Expr], pu.Expr]:
    """Like `index_test`, but its function turns an index into an i32 that is safe to use."""
    test = index_test(indices, extent, wrap)
    is_checked_here = current_scope().checks_in_kernels and not _are_known_inside(indices, extent, wrap)

    def safe(value: pu.Expr) -> pu.Expr:
        position = pu.cast(pu.i32, value)
        position = pu.select(position < 0, position + extent, position) if wrap else position
        return pu.clamp(pu.select(test(value), position, 0) if is_checked_here else position, 0, extent - 1)

    return safe
