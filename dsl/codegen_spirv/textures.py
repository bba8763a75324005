"""Images: sampled ones that a kernel fetches from, and storage ones that it writes."""

from __future__ import annotations

from pumice.runtime.dtypes import DType, f32, i32, u32

from ..ir.buffers import Buffer
from .cells import Cell, Packed, signless
from .function import FunctionBuilder
from .module import Id
from .spirv import Decoration, Dim, ImageFormat, ImageOperands, Opcode, StorageClass

# Each type's format, and the type in which its texels are read and written.
_FORMATS: dict[str, tuple[int, DType]] = {
    "f32": (ImageFormat.Rgba32f, f32),
    "f16": (ImageFormat.Rgba16f, f32),
    "i32": (ImageFormat.Rgba32i, i32),
    "i16": (ImageFormat.Rgba16i, i32),
    "i8": (ImageFormat.Rgba8i, i32),
    "u32": (ImageFormat.Rgba32ui, u32),
    "u16": (ImageFormat.Rgba16ui, u32),
    "bf16": (ImageFormat.Rgba16ui, u32),
    "u8": (ImageFormat.Rgba8ui, u32),
    "bool": (ImageFormat.Rgba8ui, u32),
}


class ImageAccess:
    def __init__(self, code: FunctionBuilder, buffer: Buffer, binding: int, written: bool) -> None:
        self._code, module = code, code.module
        format_, dtype = _FORMATS[buffer.dtype.name]
        self._cell = Cell(signless(dtype), 4)
        self._value_type = module.vector(*self._cell)
        component = module.declared_sign(dtype)
        self._texel_type = module.declare_type(Opcode.TypeVector, component, 4)
        dimensions = Dim.Dim3D if len(buffer.texels) == 3 else Dim.Dim2D
        usage = (2, format_) if written else (1, ImageFormat.Unknown)
        # The three zeros mean that it is not a depth image, has no layers, and has one sample.
        self._type = module.declare_type(Opcode.TypeImage, component, dimensions, 0, 0, 0, *usage)
        self._variable = module.variable(StorageClass.UniformConstant, self._type, binding)
        if written:
            module.decorate(self._variable, Decoration.NonReadable)

    def fetch(self, coordinates: list[Id], condition: Id | None) -> Packed:
        code = self._code

        def read() -> list[Id]:
            level = (ImageOperands.Lod, code.module.word(0))
            texel = code.fresh(Opcode.ImageFetch, self._texel_type, *self._locate(coordinates), *level)
            return [self._retype(self._value_type, texel)]

        return Packed(self._cell, code.zero_unless(condition, self._value_type, read) if condition else read())

    def write(self, coordinates: list[Id], values: list[Id]) -> None:
        texel = self._retype(self._texel_type, self._code.pure(Opcode.CompositeConstruct, self._value_type, *values))
        self._code.effect(Opcode.ImageWrite, *self._locate(coordinates), texel)

    def _locate(self, coordinates: list[Id]) -> tuple[Id, Id]:
        code = self._code
        position = code.pure(Opcode.CompositeConstruct, code.module.vector(u32, len(coordinates)), *coordinates)
        return code.fresh(Opcode.Load, self._type, self._variable), position

    def _retype(self, type_: Id, texel: Id) -> Id:
        return texel if self._texel_type == self._value_type else self._code.pure(Opcode.Bitcast, type_, texel)
