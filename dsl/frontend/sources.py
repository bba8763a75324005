"""Things that can be indexed: inputs, states, constant arrays, and (in `func`) Funcs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pumice.runtime.dtypes import DType, c64, f32, from_numpy, i32
from pumice.runtime.errors import DefinitionError
from pumice.runtime.format.deferred import DeferredArray
from pumice.runtime.format.parts import MAX_EXTENT

from ..ir.expressions import Call
from ..ir.node import Node
from .expr import ComplexExpr, Expr, ExprLike, as_node, checked_dtype
from .location import checked_name, definition_error, here, serials
from .memory_pressure import note_allocation
from .misuse import MissingAttributeError, ValueTuple, misuse
from .variables import public_size, shape_nodes, size_node

Shape = Sequence["ExprLike | str"]
MAX_RANK = 32
T = TypeVar("T")


class Source:
    """A named grid of values."""

    # A point holds one or more real components, and `dtypes` has their types. A complex value is two f32 components,
    # and this lists the first of each such pair.
    complex_at: tuple[int, ...] = ()
    # An argument may declare strides. Then `align` is the number of bytes that its address is a multiple of, if any.
    stride_nodes: tuple[Node, ...] | None = None
    align: int | None = None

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

    def set_strides(self, strides: Shape | None, align: int | None) -> None:
        if align is not None and (strides is None or type(align) is not int or align not in (1, 2, 4, 8, 16)):
            raise definition_error(f"align= of {self.name} goes with strides=, and is 1, 2, 4, 8 or 16 bytes")
        if strides is None:
            return
        if isinstance(strides, str) or not isinstance(strides, Sequence) or len(strides) != len(self.extents or ()):
            raise definition_error(
                f'{self.name} needs a shape, and a stride for each of its axes, as in strides=("pitch", 1), '
                f"not {strides!r:.60}"
            )
        self.stride_nodes = tuple(size_node(each, f"stride {axis} of {self.name}") for axis, each in enumerate(strides))
        self.align = align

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
    """An array passed with each call. In `shape`, a name is sized at the call and an int is fixed.

    It is dense and in C order, unless `strides` gives each axis's stride in elements, as an int, a name or an
    expression. It may then start at any element, or with `align`, at any multiple of that many bytes.
    """

    def __init__(
        self, name: str, dtype: DType, shape: Shape, *, strides: Shape | None = None, align: int | None = None
    ) -> None:
        super().__init__(name, (checked_dtype(dtype, may_be_complex=True),), shape)
        if self.extents is None:
            raise definition_error(f'input {name} needs a shape, such as ("H", "W")')
        self.set_strides(strides, align)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise definition_error(
            f"input {self.name} can't be assigned; update it through pu.Func(name, updates={self.name})"
        )


class State(Input):
    """An array that stays on the device between calls. It is read like an Input, and written by `pu.Func(updates=)`.

    Its shape is fixed. `init` is a number, or an array that broadcasts to the shape.
    """

    def __init__(self, name: str, dtype: DType, shape: Sequence[int], init: ArrayLike = 0) -> None:
        super().__init__(name, dtype, shape)
        fixed = _fixed_shape(self)
        try:
            with np.errstate(invalid="raise", over="raise"):
                given = np.asarray(init)
                if given.dtype.kind in "OSU" or (given.dtype.kind == "c" and dtype is not c64):
                    raise TypeError(f"it is {init!r:.60}")
                data = given.astype(dtype.numpy)
            if dtype.kind not in ("float", "complex") and not np.array_equal(data, given):
                raise ValueError(f"{dtype} can't hold {init!r:.60}")
            self.init: NDArray[Any] = np.broadcast_to(data, fixed) if data.size != 1 else data.reshape(())
        except (TypeError, ValueError, FloatingPointError) as problem:
            raise definition_error(
                f"state {name} needs init= to be a number, or an array of shape {fixed}, that fits its type: {problem}"
            ) from None

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise definition_error(
            f"state {self.name} can't be assigned; update it through pu.Func(name, updates={self.name})"
        )


def _fixed_shape(source: Source) -> tuple[int, ...]:
    shape = source.shape
    if not all(isinstance(extent, int) for extent in shape):
        raise definition_error(f"{source.name} needs a shape of fixed integers, not {shape}; give the largest it needs")
    if (count := math.prod(max(extent, 1) for extent in shape)) > MAX_EXTENT:
        raise definition_error(f"{source.name} has {count:,} elements, and the limit is {MAX_EXTENT:,}; split it")
    return shape


class Constant(Source):
    """`is_shared` says that its array is the caller's, and may be mapped from a file."""

    def __init__(self, name: str, dtype: DType, data: NDArray[Any] | DeferredArray, is_shared: bool = False) -> None:
        super().__init__(name, (dtype,), data.shape)
        self.elements, self.is_shared = data, is_shared
        self.range_was_read = False
        if not isinstance(data, DeferredArray):
            note_allocation(self, data.nbytes)

    @property
    def data(self) -> NDArray[Any]:
        return self.elements.make() if isinstance(self.elements, DeferredArray) else self.elements

    def integer_range(self) -> tuple[int, int] | None:
        """Its least and greatest value, if they are known. This is all that a build reads of its elements."""
        if isinstance(self.elements, DeferredArray) or not self.elements.size or not self.dtype.is_integer:
            return None
        self.range_was_read = True
        return self.elements.min().item(), self.elements.max().item()


class _MadeByUser(DeferredArray):
    def __reduce__(self) -> tuple[Any, ...]:
        """A pipeline is pickled only for the workers of a build, which need just the array's type and shape."""
        return _MadeByUser, (_left_behind, self.dtype, self.shape)


def _left_behind() -> NoReturn:
    raise DefinitionError("the function of a pu.deferred_constant isn't pickled with it; pickle the built program")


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
    return Constant(name, dtype, data, is_shared=not copy)


def deferred_constant(
    make: Callable[[], ArrayLike], dtype: DType, shape: Sequence[int], *, name: str = "constant"
) -> Constant:
    """A constant that `make()` gives each time that a program is loaded or saved, and that is dropped afterwards.

    Several are made at once, on other threads. The compiler never sees the values, so clamp any used as an index.
    """
    if not callable(make):
        raise definition_error(f"pu.deferred_constant takes a function that returns the array, not {make!r:.60}")
    declared = Input(name, dtype, shape)
    fixed = _fixed_shape(declared)

    def checked() -> NDArray[Any]:
        data = np.asarray(make())
        if from_numpy(data.dtype) is not dtype or data.shape != fixed:
            raise DefinitionError(
                f"{declared.where}: {name} is declared as {dtype} of shape {fixed}, but its function gave "
                f"{data.dtype} of shape {data.shape}; make them agree"
            )
        return data.astype(dtype.numpy, copy=False)

    return Constant(name, dtype, _MadeByUser(checked, dtype.numpy, fixed), is_shared=True)
