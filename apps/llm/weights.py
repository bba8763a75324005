"""A checkpoint's tensors as things to index in a definition, and their way from the file to the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray
from pumice.toolkit import MAX_EXTENT

from .checkpoint import Checkpoint, StoredTensor
from .formats import FLOATS, FORMATS, QUANTIZERS, dequantized, repacking

_CHUNK_BYTES = 32 << 20
Runner = Callable[[pu.Pipeline], Callable[..., Any]]  # Makes a pipeline ready to call.


@cache
def _repacking(stored: str, packed: str) -> tuple[pu.Pipeline, dict[str, pu.Func]]:
    blocks, planes = repacking(stored, packed)
    return pu.Pipeline(f"repack_{packed}", [blocks], list(planes.values())), planes


@dataclass(frozen=True)
class PackedRows:
    """Some rows of a tensor, in the format `type`. A matrix has several such parts if one buffer can't hold a plane."""

    name: str
    tensor: StoredTensor
    type: str
    rows: range

    @property
    def planes(self) -> dict[str, tuple[pu.DType, tuple[int, int]]]:
        """The type and shape of each plane."""
        rows, columns = len(self.rows), self.tensor.shape[-1]
        if self.type in FLOATS:
            return {"values": (FLOATS[self.type], (rows, columns))}
        blocks, planes = columns // FORMATS[self.type].block, _repacking(self.tensor.type, self.type)[1]
        return {name: (plane.dtype, (rows, blocks * plane.shape[1])) for name, plane in planes.items()}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in self.planes.values())

    def chunks(self) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Some rows at a time, so that the host never copies much: their place, and their stored blocks or floats."""
        stored, start = FLOATS.get(self.tensor.type, pu.u8), 0
        columns = self.tensor.shape[-1]
        if self.type in FORMATS:
            columns = FORMATS[self.type].nbytes if stored is pu.u8 else FORMATS[self.type].block
        for piece in self.tensor.pieces:
            # Only a view whose rows were reordered is copied here.
            rows = piece.reshape(-1, piece.shape[-1])
            first, last = max(self.rows.start, start), min(self.rows.stop, start + len(rows))
            step = max(_CHUNK_BYTES // rows.shape[1] // 256, 1) * 256
            for at in range(first, last, step):
                end = min(at + step, last)
                data = rows[at - start : end - start].view(stored.numpy).reshape(-1, columns)
                yield slice(at - self.rows.start, end - self.rows.start), data
            start += len(rows)

    def fill(self, planes: Mapping[str, pu.DeviceArray], runner: Runner) -> Iterator[int]:
        """Packs the rows into an array for each plane, and yields how many each step did."""
        for place, data in self.chunks():
            if self.type in FLOATS:
                planes["values"][place].copy_from(data)
            else:
                pipeline, funcs = _repacking(self.tensor.type, self.type)
                runner(pipeline)(data, out=tuple(planes[name][place].reshape(len(data), -1) for name in funcs))
            yield place.stop - place.start

    def on_host(self, plane: str, runner: Runner) -> NDArray[Any]:
        dtype, shape = self.planes[plane]
        packed = np.empty(shape, dtype.numpy)
        for place, data in self.chunks():
            if self.type not in FLOATS:
                pipeline, funcs = _repacking(self.tensor.type, self.type)
                data = dict(zip(funcs, runner(pipeline)(data)))[plane]
            packed[place] = data.reshape(-1, shape[1])
        return packed


def plane_as_constant(runner: Runner, part: PackedRows, plane: str) -> pu.Source:
    return pu.deferred_constant(lambda: part.on_host(plane, runner), *part.planes[plane], name=f"{part.name}_{plane}")


def plane_as_state(part: PackedRows, plane: str) -> pu.Source:
    """The device fills a State itself, so that packed weights never pass through the host."""
    return pu.State(f"{part.name}_{plane}", *part.planes[plane])


class ModelWeights:
    """Declares each tensor when it is first asked for, and checks its shape. Weights are dequantised to `dtype`."""

    def __init__(
        self, checkpoint: Checkpoint, quantize: str | None, target: pu.Target, dtype: pu.DType,
        declare: Callable[[PackedRows, str], pu.Source] = plane_as_state,
    ) -> None:  # fmt: skip
        self._quantize = quantize.upper() if isinstance(quantize, str) else quantize
        if quantize is not None and self._quantize not in QUANTIZERS:
            raise pu.ArgumentError(
                f"quantize is {quantize!r}. Give {' or '.join(QUANTIZERS).lower()}, or leave it out."
            )
        self._checkpoint, self._target, self._dtype, self._declare = checkpoint, target, dtype, declare
        self._declared: dict[str, pu.Source] = {}
        self.parts: list[tuple[PackedRows, dict[str, pu.Source]]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if name not in self:
            raise pu.FormatError(f"{self._checkpoint.name} lacks the tensor {name}. Convert or download it again.")
        shape = self._checkpoint.tensors[name].shape
        if len(shape) != rank:
            raise pu.FormatError(f"The tensor {name} has the shape {shape}, but should have {rank} axes.")
        return shape

    def is_quantized(self, name: str) -> bool:
        return self._packed_type(name) in FORMATS

    def require_all_used(self) -> None:
        if unused := sorted(self._checkpoint.tensors.keys() - self._declared.keys()):
            raise pu.UnsupportedError(
                f"{self._checkpoint.name} has tensors that its architecture doesn't use in Pumice, so its results "
                f"would be wrong: {', '.join(unused[:4])}. Use a plain model of that architecture."
            )

    def vector(self, name: str, length: int) -> pu.Source:
        if name not in self._declared:
            self._declared[name] = pu.constant(self._tensor(name, (length,)).floats(), name=_identifier(name))
        return self._declared[name]

    def matrix(self, name: str, *shape: int) -> pu.Source:
        """A Func of a row and a column, which dequantises where it is read. Leading axes count as rows."""
        if name in self._declared:
            return self._declared[name]
        tensor, (row, k) = self._tensor(name, shape), pu.vars("row k")
        value = None
        for part in self._split(name, tensor):
            planes = {plane: self._declare(part, plane) for plane in part.planes}
            self.parts.append((part, planes))
            at = row - part.rows.start
            if part.type in FLOATS:
                own = planes["values"][at, k]
            else:
                own = dequantized(FORMATS[part.type], planes, at, k, self._dtype)
            value = own if value is None else pu.select(row < part.rows.start, value, own)
        matrix = self._declared[name] = pu.Func(_identifier(name), (math.prod(shape[:-1]), shape[-1]))
        matrix[row, k] = value
        return matrix

    def _tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (found := self.shape(name, len(shape))) != shape:
            raise pu.FormatError(f"The tensor {name} has the shape {found}, but the model's sizes call for {shape}.")
        tensor = self._checkpoint.tensors[name]
        # Queries and keys are only ever multiplied with each other, so both may be reordered alike.
        is_rotated = name.split(".")[-2] in ("attn_q", "attn_k", "attn_q_norm", "attn_k_norm")
        if is_rotated and self._checkpoint.splits_pairs:
            return tensor.with_pairs_adjacent(self._checkpoint.hyperparameters.head_dim)
        return tensor

    def _packed_type(self, name: str) -> str:
        tensor = self._checkpoint.tensors[name]
        # A small error in a router changes which experts run, so routers stay as they are.
        may_quantize = tensor.type in FLOATS and "ffn_gate_inp" not in name
        if self._quantize and may_quantize and tensor.shape[-1] % FORMATS[self._quantize].block == 0:
            return self._quantize
        return tensor.type

    def _split(self, name: str, tensor: StoredTensor) -> list[PackedRows]:
        packed, rows = self._packed_type(name), math.prod(tensor.shape[:-1])
        one_row = PackedRows(name, tensor, packed, range(1)).planes.values()
        row_bytes = max(dtype.itemsize * shape[1] for dtype, shape in one_row)
        most = max(min(self._target.max_buffer_bytes // row_bytes, MAX_EXTENT // tensor.shape[-1]) // 256, 1) * 256
        return [
            PackedRows(f"{_identifier(name)}_{number}", tensor, packed, range(start, min(start + most, rows)))
            for number, start in enumerate(range(0, rows, most))
        ]


def _identifier(name: str) -> str:
    return name.replace(".", "_")
