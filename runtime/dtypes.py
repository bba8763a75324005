"""Element types."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "int", "uint", "float", "complex"]


class DType:
    """An element type. There is one instance of each, so compare with `is`."""

    __slots__ = ("_numpy", "bits", "is_float", "is_integer", "is_signed", "itemsize", "kind", "max", "min", "name")

    def __init__(self, name: str, kind: Kind, bits: int, scalar_type: Any) -> None:
        self.name, self.kind, self.bits = name, kind, bits
        self._numpy: np.dtype[Any] | None = None if scalar_type is None else np.dtype(scalar_type)
        self.itemsize = bits // 8
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.is_signed = kind == "int"
        # The smallest and largest value of an integer or bool type.
        self.min: int = -(1 << bits - 1) if self.is_signed else 0
        self.max: int = 1 if kind == "bool" else (1 << bits - self.is_signed) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        if self._numpy is None:
            import ml_dtypes  # Only bf16 needs it, and importing it can take a second.

            self._numpy = np.dtype(ml_dtypes.bfloat16)
        return self._numpy

    @staticmethod
    def from_numpy(dtype: np.dtype[Any]) -> DType | None:
        """The element type that a NumPy dtype of either byte order stands for, or None if there is none."""
        return from_numpy(np.dtype(dtype))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


bool_ = DType("bool", "bool", 8, np.bool_)
i8 = DType("i8", "int", 8, np.int8)
i16 = DType("i16", "int", 16, np.int16)
i32 = DType("i32", "int", 32, np.int32)
i64 = DType("i64", "int", 64, np.int64)
u8 = DType("u8", "uint", 8, np.uint8)
u16 = DType("u16", "uint", 16, np.uint16)
u32 = DType("u32", "uint", 32, np.uint32)
u64 = DType("u64", "uint", 64, np.uint64)
f16 = DType("f16", "float", 16, np.float16)
bf16 = DType("bf16", "float", 16, None)
f32 = DType("f32", "float", 32, np.float32)
f64 = DType("f64", "float", 64, np.float64)
c64 = DType("c64", "complex", 64, np.complex64)

# Kernels compute in DTYPES. An argument may also be an array of c64, which kernels see as pairs of f32.
DTYPES = {dtype.name: dtype for dtype in (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)}
ARRAY_DTYPES = DTYPES | {"c64": c64}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ARRAY_DTYPES.values() if dtype is not bf16}


def _named(name: str) -> DType:
    return ARRAY_DTYPES[name]


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The element type that a NumPy dtype of either byte order stands for, if any."""
    found = _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    return found or (bf16 if dtype.name == "bfloat16" else None)


def integer_type(bits: int, signed: bool) -> DType:
    return DTYPES[f"{'i' if signed else 'u'}{bits}"]
