"""What a tile of a matrix product needs of a device: threads, shared memory and registers.

The shared memory follows lowering's layout. The registers are an estimate, since only the driver's compiler decides
them. For 128 × 128 × 8 in f32 on 256 threads, it is 64 accumulators, 8 + 8 for the rows and columns that a thread is
multiplying, and 8 for the next K-tiles with as many again for their addresses and guards. The device model adds what a
particular compiler is known to need.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Protocol

from pumice.runtime.dtypes import DType
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import MatrixShape, Target

from ..lower.describe.fragment_order import FRAGMENTS_IN_BLOCK
from ..lower.describe.tile_shapes import matrix_unit, most_sums_per_thread
from .integers import ceil_div, round_up

# Without matrix units, a rectangle of this many threads stands for each of a tile's subgroups.
THREAD_PATCH = (4, 8)
_WINDOW_PADDING = 8
PREFETCH_REGISTERS = 8  # For one vector: four for its data, and as many for its address and its guards.
RING_REGISTERS = 16  # For each column of fragments in a streamed operand, which are fetched four steps ahead.


class TileDimensions(Protocol):
    """The fields of a MatmulTile."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def depth(self) -> int: ...
    @property
    def subgroups(self) -> tuple[int, ...] | None: ...
    @property
    def buffers(self) -> int: ...


@dataclass(frozen=True)
class MatmulOperands:
    """What a tile's needs depend on, besides its shape."""

    itemsizes: tuple[int, int]
    unit: MatrixShape | None  # The matrix unit that multiplies them, if there is one.
    is_integer: bool = False
    # Whether each is contiguous along K, which decides how it is laid out in shared memory. None if it isn't known.
    is_k_major: tuple[bool, bool] | None = None
    # How many times its own size each one reads, which is more than 1 if it is computed from wider or several arrays.
    read_factors: tuple[int, int] = (1, 1)
    # Whether the right one is stored as fragments, and so goes to registers without passing through shared memory.
    is_streamed: bool = False

    @staticmethod
    def of(target: Target, a: DType, b: DType) -> MatmulOperands:
        return MatmulOperands((a.itemsize, b.itemsize), matrix_unit(a, b, target), not a.is_float)


@dataclass(frozen=True)
class MatmulProblem:
    batch: int
    rows: int
    columns: int
    depth: int
    # The extent of the innermost reduction axis. It is less than `depth` if there are several, as in a convolution.
    innermost_depth: int
    operands: MatmulOperands
    # Whether K is one axis of fixed length, along which two 16-bit arrays are read as they are.
    is_plain: bool = False

    def transposed(self) -> MatmulProblem:
        """The product of the same staged operands in the other order."""
        old = self.operands
        operands = replace(
            old, itemsizes=old.itemsizes[::-1], is_k_major=old.is_k_major and old.is_k_major[::-1],
            read_factors=old.read_factors[::-1],
        )  # fmt: skip
        return replace(self, rows=self.columns, columns=self.rows, operands=operands)


class TileResources(NamedTuple):
    threads: int
    shared_bytes: int
    # In each thread: the sums that it holds, and the registers for the operands that it holds from step to step.
    accumulators: int
    operand_registers: int
    # An estimate of all the registers that a thread needs for data, and how many the device leaves it for that.
    registers: int
    available_registers: int

    def is_legal(self, target: Target) -> bool:
        max_threads = min(target.max_invocations, target.max_workgroup_size[0])
        return self.threads <= max_threads and self.shared_bytes <= target.max_shared_bytes

    def fits(self, target: Target) -> bool:
        """Whether the tile is legal on the target, and also unlikely to spill."""
        return self.is_legal(target) and self.registers <= self.available_registers


def tile_resources(tile: TileDimensions, operands: MatmulOperands, target: Target) -> TileResources:
    """What a workgroup needs for a MatmulTile. If the operands' layouts are unknown, it is an upper bound."""
    unit, subgroups = operands.unit, tile.subgroups or _default_subgroups(tile, operands, target)
    (down, across, *along_k), threads = subgroups, prod(subgroups) * subgroup_threads(unit is not None, target)
    shared_bytes = loaded_bytes = loaded_vectors = 0
    staged_sides = (tile.rows,) if operands.is_streamed else (tile.rows, tile.columns)
    for n, (side, itemsize) in enumerate(zip(staged_sides, operands.itemsizes)):
        k_major, k_minor = staged_bytes(itemsize, side, tile.depth), staged_bytes(itemsize, tile.depth, side)
        if operands.is_k_major is None:
            shared_bytes += tile.buffers * max(k_major, k_minor)
        else:  # Matrix units load either layout. Threads need their rows or columns side by side.
            shared_bytes += tile.buffers * (k_major if unit and operands.is_k_major[n] else k_minor)
        loaded_bytes += side * tile.depth * itemsize
        loaded_vectors += _vectors_in_flight(side * tile.depth * itemsize, threads) * operands.read_factors[n]
    if unit is not None:
        shared_bytes = with_epilogue_bytes(shared_bytes, subgroups, operands, target)

    accumulators, prefetched = tile.rows * tile.columns * prod(along_k) // threads, ceil_div(loaded_bytes, 4 * threads)
    part = tile.rows // down, tile.columns // across, tile.depth // prod(along_k)
    registers = accumulators * accumulator_registers(operands, target) + loaded_vectors * PREFETCH_REGISTERS
    registers += multiplying_registers(*part, operands, target)
    available = available_registers(threads, unit is not None, target)
    return TileResources(threads, shared_bytes, accumulators, prefetched, registers, available)


def with_epilogue_bytes(staged: int, subgroups: tuple[int, ...], operands: MatmulOperands, target: Target) -> int:
    """A tile's shared memory, if its operands take so much.

    The sums leave their fragments through shared memory, at least one fragment of each subgroup at a time. Those of a
    streamed tile do so only to add up the slices of its depth, but it needs room to test the layout of its fragments.
    """
    (down, across, *along_k), unit = subgroups, operands.unit
    assert unit is not None
    area = prod(subgroups) * unit.rows * unit.columns
    padding = _WINDOW_PADDING * prod(along_k) * max(down * unit.rows, across * unit.columns)
    window, test = 4 * (area + padding), 0
    if operands.is_streamed:
        is_sliced = prod(along_k) > 1
        window, test = (4 * (FRAGMENTS_IN_BLOCK * area + padding), 2 * area) if is_sliced else (0, (2 + 4) * area)
    return test + (max(staged, window) if target.can_alias_shared else staged + window)


def _vectors_in_flight(nbytes: int, threads: int) -> int:
    """How many vectors a thread prefetches. If they don't divide evenly, they share no addresses, and count twice."""
    rounds, remainder = divmod(ceil_div(nbytes, CHUNK_BYTES), threads)
    return 2 * (rounds + 1) if rounds and remainder else max(rounds, 1)


def _default_subgroups(tile: TileDimensions, operands: MatmulOperands, target: Target) -> tuple[int, int]:
    """About what lowering picks: at least four subgroups, and enough that no thread has too many sums."""
    on_matrix_units = operands.unit is not None
    most_sums = subgroup_threads(on_matrix_units, target) * most_sums_per_thread(on_matrix_units, target)
    down = across = 2
    while tile.rows * tile.columns > most_sums * down * across:
        down, across = (2 * down, across) if tile.rows * across >= tile.columns * down else (down, 2 * across)
    return down, across


def subgroup_threads(on_matrix_units: bool, target: Target) -> int:
    return target.subgroup_size if on_matrix_units else prod(THREAD_PATCH)


def staged_bytes(itemsize: int, lines: int, length: int) -> int:
    """The shared memory for a matrix of `lines` × `length`. Each line is padded by a vector, against bank conflicts."""
    return lines * (round_up(length * itemsize, CHUNK_BYTES) + CHUNK_BYTES)


def accumulator_registers(operands: MatmulOperands, target: Target) -> int:
    """The registers that each of a thread's sums takes."""
    model, is_scalar_integer = target.model, operands.is_integer and operands.unit is None
    copies = model.integer_accumulator_copies if is_scalar_integer else model.accumulator_copies
    return copies * ceil_div(max(operands.itemsizes), 4)


def multiplying_registers(rows: int, columns: int, depth: int, operands: MatmulOperands, target: Target) -> int:
    """A thread's registers for the operands that it is multiplying, if its subgroup has this part of a tile."""
    unit, model, (a_size, b_size) = operands.unit, target.model, operands.itemsizes
    if unit is None:
        values = ceil_div(rows, THREAD_PATCH[0]) + ceil_div(columns, THREAD_PATCH[1])
        return values * ceil_div(max(a_size, b_size), 4)
    fragment_bytes = (rows * a_size + columns * b_size) * min(depth, unit.depth * model.fragment_steps_in_flight)
    return ceil_div(fragment_bytes * model.fragment_copies, 4 * target.subgroup_size)


def available_registers(threads: int, is_pinned: bool, target: Target) -> int:
    """A whole workgroup must fit on one compute unit, so a large one leaves each thread fewer registers."""
    model = target.model
    limit = min(model.registers(target.subgroup_size if is_pinned else 0), model.registers_per_unit // threads)
    return limit - model.reserved_registers + model.tolerated_spills
