"""How a tensorized tile is divided among a workgroup, and whether it is a matrix product at all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import gcd, prod

from pumice.runtime.dtypes import DType, bf16, f16, f32, i8, i32, u8
from pumice.runtime.target import MatrixShape, Target

from ...ir.node import Node, Op
from ...ir.statements import Body
from ..analysis.factors import two_factors
from ..plan.errors import schedule_error
from ..plan.loops import SEQUENTIAL_ROLES, Loop, Nest, Role
from .tile_layout import Side, TileLayout

_LARGEST_FACE = 1 << 18
_MATRIX_TYPES = {f16: f32, bf16: f32, i8: i32, u8: i32}
# Accumulators that one thread can keep in registers, with room left for operands.
_MOST_PER_THREAD = 128
_SCALAR_SIDE = 8
_PATCH = (4, 8)


@dataclass(frozen=True)
class TileShape:
    """A (rows × depth) by (depth × columns) product. Without a `unit`, each thread multiplies for itself."""

    rows: int
    columns: int
    depth: int
    layout: TileLayout
    unit: MatrixShape | None

    def each_held(self, member: Node, body: Callable[[Node, Node, Node], Body]) -> Body:
        return self.layout.each_held(member, self.rows, self.columns, body)

    def transposed(self) -> TileShape | None:
        rows, columns, unit = self.layout.rows, self.layout.columns, self.unit
        if unit is None:
            return TileShape(self.columns, self.rows, self.depth, TileLayout(columns, rows), None)
        layout = TileLayout(replace(rows, parts=columns.parts), replace(columns, parts=rows.parts), self.layout.depths)
        return TileShape(self.columns, self.rows, self.depth, layout, unit) if unit.rows == unit.columns else None


def operands(nest: Nest) -> tuple[Node, Node]:
    """The two factors of a tensorized update, before any widening to the accumulator's type."""
    assert nest.tile is not None
    stage = nest.stage
    reducer = stage.reducer
    if reducer is None or reducer.ops != (Op.ADD,) or reducer.terms[0].op is not Op.MUL or not stage.accumulates:
        problem = f"{stage.name} is not a sum of products at each point"
        raise schedule_error(nest.tile.directive, problem, nest, ["c[i, j] += cast(f32, a[i, k]) * cast(f32, b[k, j])"])
    a, b = (before_widening(factor) for factor in two_factors(stage, reducer.terms[0]))
    return a, b


def before_widening(factor: Node) -> Node:
    widened = factor.op is Op.CAST and _MATRIX_TYPES.get(factor.args[0].dtype) is factor.dtype
    return factor.args[0] if widened else factor


def matrix_unit(a: DType, b: DType, target: Target, accumulator: DType | None = None) -> MatrixShape | None:
    """The largest for these operands that sums in `accumulator`, by default their 32-bit type."""
    wanted = accumulator or _MATRIX_TYPES.get(a)
    shapes = [s for s in target.matrix_shapes if s.operand is a is b and s.accumulator is wanted]
    usable = "cooperative_matrix" in target.features and "subgroups" in target.features
    return max(shapes, key=lambda shape: (shape.rows * shape.columns, shape.depth)) if shapes and usable else None


def shape_tile(
    nest: Nest,
    extents: Mapping[Loop, Node],
    target: Target,
    threads: int | None,
    pinned: bool,
    shares_registers: bool,
    model: TileLayout | None = None,
) -> TileShape:
    """Divides the tile, and reshapes `nest` to end in four loops: all other reduction steps, row, column and depth.

    `threads` is the workgroup's size, unless this tile is to choose it. `pinned` says whether it has known subgroups.
    A tile that `shares_registers` with other stages keeps whole sums in them, laid out like the `model` if it can.
    """
    tile = nest.tile
    assert tile is not None
    a, b = operands(nest)
    for factor in (a, b) if tile.matrix_units else ():
        if factor.dtype not in _MATRIX_TYPES:
            problem = f"the operand {factor} is {factor.dtype}, and matrix units never narrow one"
            choices = ["operands of f16, bf16, i8 or u8, each cast to f32 or i32", "tensorize(..., matrix_units=False)"]
            raise schedule_error(tile.directive, problem, nest, choices)
    for loop in nest.having(Role.THREAD, Role.LANE):
        problem = f"{loop.name} is bound to threads, but a tile is shared by them all"
        raise schedule_error(
            tile.directive, problem, nest, [f"leave {loop.name} serial", f"gpu_subgroups({loop.name})"]
        )
    sides = [_side(nest, loop) for loop in (tile.row, tile.column)] + [[tile.depth]]
    for loop in nest.having(Role.SUBGROUP):
        if (loop in sides[0]) == (loop in sides[1]):
            problem = f"the subgroup loop {loop.name} must be a part of either the rows' axis or the columns'"
            raise schedule_error(tile.directive, problem, nest, [f"gpu_blocks({loop.name})"])
    for loop in (loop for side in sides for loop in side if extents[loop].op is not Op.CONST):
        problem = f"{loop.name} has the extent {extents[loop]}, which is not a constant"
        raise schedule_error(tile.directive, problem, nest, [f"split {loop.name}, and tensorize the inner part"])
    rows, columns, depth = (max(prod(extents[loop].value for loop in side), 1) for side in sides)
    if max(rows * columns, rows * depth, columns * depth) > _LARGEST_FACE:
        problem = f"the tile is {rows} × {columns} × {depth}, and two sides may multiply to at most {_LARGEST_FACE}"
        raise schedule_error(tile.directive, problem, nest, ["split its loops, and tensorize the inner parts"])
    asked = tile.subgroups
    if nest.having(Role.SUBGROUP):
        asked = (rows // max(extents[tile.row].value, 1), columns // max(extents[tile.column].value, 1))

    unit = matrix_unit(a.dtype, b.dtype, target, nest.stage.field.dtypes[0]) if tile.matrix_units and pinned else None
    limit = threads or target.max_invocations
    if unit is not None and limit >= target.subgroup_size:
        asked = (model.rows.parts, model.columns.parts) if model else asked
        asked = asked[:2] if asked and shares_registers else asked
        layout = _for_matrix_units(rows, columns, unit, asked, limit, target)
        depth = -(-depth // (unit.depth * layout.depths)) * unit.depth * layout.depths
    else:
        unit, layout = None, model or _for_threads(rows, columns, asked, limit)
    shape = TileShape(layout.rows.padded(rows), layout.columns.padded(columns), depth, layout, unit)
    _reshape(nest, sides, [shape.rows, shape.columns, depth])
    return shape


def _for_matrix_units(
    rows: int, columns: int, unit: MatrixShape, asked: tuple[int, ...] | None, limit: int, target: Target
) -> TileLayout:
    lanes = target.subgroup_size
    most = min(limit // lanes, target.max_subgroups)
    if asked is None or not 0 < prod(asked) <= most:
        asked = _grid(rows, columns, (unit.rows, unit.columns), lanes * _MOST_PER_THREAD, 4, most)
    # The likeliest layout of a fragment: NVIDIA's, or else a lane for each column. A kernel that relies on it checks.
    across, vector = (4, 2) if (lanes, unit.rows) == (32, 16) else (gcd(lanes, unit.columns), 1)
    sides = Side(asked[0], lanes // across, 1, unit.rows), Side(asked[1], across, vector, unit.columns)
    return TileLayout(*sides, prod(asked[2:]))


def _for_threads(rows: int, columns: int, asked: tuple[int, ...] | None, limit: int) -> TileLayout:
    """32 neighbouring threads make a patch, which reads fewer distinct words than a line of them would."""
    if asked and 0 < prod(asked[:2]) * prod(_PATCH) <= limit:
        grid = asked[0] * _PATCH[0], asked[1] * _PATCH[1]
    else:
        piece = (4 if rows >= 32 else 1, 4 if columns >= 32 else 1)
        grid = _grid(rows, columns, piece, _SCALAR_SIDE**2, 128, min(limit, 256))
    sides = []
    for extent, threads, patch in zip((rows, columns), grid, _PATCH):
        each, lanes = -(-extent // threads), gcd(threads, patch)
        vector = 4 if each > 2 else each
        sides.append(Side(threads // lanes, lanes, vector, lanes * vector))
    return TileLayout(sides[0], sides[1])


def _side(nest: Nest, loop: Loop) -> list[Loop]:
    return [each for each in nest.having(Role.SUBGROUP) if nest.axes_of(each) & nest.axes_of(loop)] + [loop]


def _grid(rows: int, columns: int, piece: tuple[int, ...], most_each: int, fewest: int, most: int) -> tuple[int, int]:
    """Halves the longer side until each part is small enough and there are enough parts."""
    down = across = 1
    while 2 * down * across <= most and (down * across < fewest or rows * columns > most_each * down * across):
        can_cut_rows, can_cut_columns = rows >= 2 * down * piece[0], columns >= 2 * across * piece[1]
        if can_cut_rows and (not can_cut_columns or rows * across >= columns * down):
            down *= 2
        elif can_cut_columns:
            across *= 2
        else:
            break
    return down, across


def _reshape(nest: Nest, sides: list[list[Loop]], sizes: list[int]) -> None:
    tile_loops = []
    for side, size in zip(sides, sizes):
        whole = nest.fuse(side, side[-1].name)
        # Splitting by the padded size leaves an outer loop of one step, and a guard on the padding.
        tile_loops.append(nest.split(whole, f"{whole.name}.whole", whole.name, size)[1])
        nest.roles[tile_loops[-1]] = Role.TILE
    stepping = [loop for loop in nest.having(*SEQUENTIAL_ROLES) if loop.reduction]
    inner = [nest.fuse(stepping), *tile_loops]
    nest.roles[inner[0]] = Role.SERIAL
    nest.loops = [loop for loop in nest.loops if loop not in inner] + inner
