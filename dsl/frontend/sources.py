"""Things that can be indexed: inputs, constant arrays, and (in `func`) Funcs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pumice.runtime.dtypes import DType, c64, f32, from_numpy, i32

from ..ir.expressions import Call
from ..ir.node import Node
from .expr import ComplexExpr, Expr, ExprLike, as_node, checked_dtype
from .location import checked_name, definition_error, here, serials
from .memory_pressure import note_allocation
from .misuse import MissingAttributeError, ValueTuple, misuse
from .variables import public_size, shape_nodes

Shape = Sequence["ExprLike | str"]
MAX_RANK = 32
T = TypeVar("T")


class Source:
    """A named grid of values."""

    # A point holds one or more real components, and `dtypes` has their types. A complex value is two f32 components,
    # and this lists the first of each such pair.
    complex_at: tuple[int, ...] = ()

    def __init__(self, name: str, dtypes: tuple[DType, ...], shape: Shape | None) -> None:
        self.name = checked_name(name, f"pu.{type(self).__name__}")
        self.set_types(dtypes)
        self.extents = None if shape is None else shape_nodes(shape, name)
        self.ndim = len(self.extents or ())
        self.where = here()
        self._check_rank_limit(self.ndim)
        self.serial = next(serials)

    def set_types(self, value_types: Sequence[DType]) -> None:
        self.dtypes: tuple[DType, ...] = ()
        complex_at = []
        for dtype in value_types:
            if dtype is c64:
                complex_at.append(len(self.dtypes))
            self.dtypes += (f32, f32) if dtype is c64 else (dtype,)
        if complex_at:
            self.complex_at = tuple(complex_at)

    def grouped(self, components: Sequence[T]) -> list[tuple[T, ...]]:
        """The components of each value: two for a complex value, and one for any other."""
        starts = [n for n in range(len(components)) if n - 1 not in self.complex_at]
        return [tuple(components[n : n + 2 if n in self.complex_at else n + 1]) for n in starts]

    @property
    def value_types(self) -> tuple[DType, ...]:
        """A type for each value of a tuple."""
        return tuple(c64 if len(parts) == 2 else parts[0] for parts in self.grouped(self.dtypes))

    @property
    def dtype(self) -> DType:
        if len(self.value_types) != 1:
            problem = "holds tuples; use .value_types" if self.dtypes else "has no type until it is defined"
            raise definition_error(f"{self.name} {problem}")
        return self.value_types[0]

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each fixed axis, and an expression for each other."""
        if self.extents is None:
            raise definition_error(f'{self.name} has no shape; declare one, as in pu.Func("{self.name}", shape=...)')
        return tuple(map(public_size, self.extents))

    def index_nodes(self, key: object) -> tuple[Node, ...]:
        indices = tuple(map(as_node, key if isinstance(key, tuple | list) else (key,)))
        self._check_rank_limit(len(indices))
        for axis, index in enumerate(indices):
            if not index.dtype.is_integer:
                raise definition_error(
                    f"index {axis} of {self.name} is {index.dtype}, not an integer; "
                    "use // to divide, or pu.cast(pu.i32, ...)"
                )
        return indices

    def _check_rank_limit(self, rank: int) -> None:
        if rank > MAX_RANK:
            raise definition_error(f"{self.name} has rank {rank}, and the limit is {MAX_RANK}; merge some of its axes")

    def check_rank(self, indices: tuple[Node, ...]) -> None:
        if len(indices) != self.ndim:
            raise definition_error(
                f"{self.name} ({self.where}) has rank {self.ndim}, but is given {len(indices)} indices; "
                "give one for each axis"
            )

    def calls(self, indices: tuple[Node, ...]) -> tuple[Call[Source], ...]:
        return tuple(Call(self, component, dtype, indices) for component, dtype in enumerate(self.dtypes))

    def __getitem__(self, key: Any) -> Any:
        """The value at a point: an Expr, or a tuple of them."""
        indices = self.index_nodes(key)
        self.check_rank(indices)
        groups = self.grouped([Expr(call) for call in self.calls(indices)])
        values = [ComplexExpr(*parts) if len(parts) == 2 else parts[0] for parts in groups]
        return values[0] if len(values) == 1 else ValueTuple(values)

    if not TYPE_CHECKING:  # A type checker should still report these mistakes.

        def __call__(self, *indices: object) -> NoReturn:
            raise misuse(
                f"{self.name} is indexed with square brackets, in NumPy's order: "
                f"write {self.name}[y, x] for Halide's {self.name}(x, y)"
            )

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or "name" not in vars(self):
                raise AttributeError(name)
            raise MissingAttributeError(
                f"{here()}: {self.name} has no attribute {name!r}. Directives belong to a schedule, "
                f"as in s = pu.Schedule(); s[{self.name}].{name}(...); pu.compile(..., schedule=s)"
            )

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self.name} is not iterable")  # or Python would index it for ever

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Input(Source):
    """An array passed with each call. In `shape`, a name is sized at the call and an int is fixed."""

    def __init__(self, name: str, dtype: DType, shape: Shape) -> None:
        super().__init__(name, (checked_dtype(dtype, may_be_complex=True),), shape)
        if self.extents is None:
            raise definition_error(f'input {name} needs a shape, such as ("H", "W")')

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise definition_error(
            f"input {self.name} can't be assigned; update it through pu.Func(name, updates={self.name})"
        )


class Constant(Source):
    def __init__(self, name: str, dtype: DType, data: NDArray[Any]) -> None:
        super().__init__(name, (dtype,), data.shape)
        self.data = data
        note_allocation(self, data.nbytes)


def constant(values: ArrayLike, dtype: DType | None = None, *, name: str = "constant", copy: bool = True) -> Constant:
    """An array built into the program. Python numbers become i32, f32 or c64; a NumPy array keeps its type.

    With `copy=False` the array is shared, and must not change until the program is loaded or saved.
    """
    try:
        data = np.asarray(values)
        if dtype is None and not isinstance(values, np.ndarray | np.generic):
            dtype = {"i": i32, "f": f32, "c": c64}.get(data.dtype.kind)
        dtype = from_numpy(data.dtype) if dtype is None else checked_dtype(dtype, may_be_complex=True)
        if dtype is None:
            raise TypeError(f"there is no element type for {data.dtype}")
        if data.dtype.kind == "c" and dtype is not c64:
            raise TypeError(f"{dtype} can't hold complex numbers")
        data = np.array(values, dtype.numpy, copy=copy or None)
    except (TypeError, ValueError, OverflowError) as problem:
        raise definition_error(
            f"pu.constant needs a rectangular array of numbers that fit its type: {problem}"
        ) from None
    return Constant(name, dtype, data)
