"""Solves a sparse system by conjugate gradients, in one call. Usage: sparse_solver.py PICTURE [SIDE]

Each row of the matrix is a ragged RVar, and the iterations are a fold that ends once the residual is small. The system
is the steady flow of heat through a plate with holes, from a hot left edge to a cold right one.
"""

import sys

import numpy as np
import pumice as pu
from PIL import Image

MOST_ITERATIONS = 1500
x = pu.Var("x")

right_side = pu.Input("right_side", pu.f32, ("N",))
offsets = pu.Input("offsets", pu.i32, (right_side.shape[0] + 1,))
columns, entries = pu.Input("columns", pu.i32, ("E",)), pu.Input("entries", pu.f32, ("E",))
tolerance = pu.Param("tolerance", pu.f32)


def vector(name, value):
    func = pu.Func(name, right_side.shape)
    func[x] = value
    return func


def number(name, value):
    func = pu.Func(name)
    func[()] = value
    return func


def dot(name, a, b):
    r = pu.RVar("r", "N")
    return number(name, pu.sum(a[r] * b[r], r))


def iterate(solution, residual, direction, error, count):
    k = pu.RVar("k", offsets[x + 1] - offsets[x], start=offsets[x], max="N")
    product = vector("product", pu.sum(entries[k] * pu.repeat_edge(direction)[columns[k]], k))
    length = error[()] / dot("curvature", direction, product)[()]
    remaining = vector("remaining", residual[x] - length * product[x])
    new_error = dot("new_error", remaining, remaining)
    turned = remaining[x] + new_error[()] / error[()] * direction[x]
    return solution[x] + length * direction[x], remaining, turned, new_error, count[()] + 1


first_error = dot("error", right_side, right_side)
start = vector("solution", 0.0), vector("residual", right_side[x]), vector("direction", right_side[x])
solution, *_, count = pu.fold(
    pu.RVar("iteration", MOST_ITERATIONS),
    (*start, first_error, number("count", 0)),
    iterate,
    until=lambda solution, residual, direction, error, count: error[()] <= tolerance**2 * first_error[()],
)


def plate(side):
    """Which cells are metal, and the system for their temperatures: a right side, and a matrix in compressed rows."""
    row, column = np.mgrid[:side, : 2 * side] / side
    holes = (0.3, 0.45, 0.2), (0.8, 0.8, 0.27), (0.2, 1.2, 0.27), (0.65, 1.6, 0.18)
    is_metal = np.all([np.hypot(row - down, column - across) > radius for down, across, radius in holes], axis=0)
    numbers = np.pad(np.where(is_metal, is_metal.cumsum().reshape(is_metal.shape) - 1, -1), 1, constant_values=-1)
    shifts = (0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)
    stencil = np.stack([np.roll(numbers, shift, (0, 1))[1:-1, 1:-1][is_metal] for shift in shifts], axis=1)
    is_hot, is_cold, is_present = column[is_metal] == 0, column[is_metal] == column.max(), stencil >= 0
    weights = np.full(stencil.shape, -1, np.float32)
    weights[:, 0] = is_present[:, 1:].sum(1) + is_hot + is_cold
    starts = np.concatenate([[0], is_present.sum(1).cumsum()])
    return is_metal, (np.float32(is_hot), np.int32(starts), np.int32(stencil[is_present]), weights[is_present])


def main(picture, side=128):
    is_metal, system = plate(int(side))
    temperatures, iterations = pu.compile([solution, count])(*system, tolerance=1e-5)
    print(f"{len(temperatures):,} unknowns converged in {iterations} iterations")

    colours = np.full((*is_metal.shape, 3), 255.0)
    bands = (np.floor(temperatures * 24)[:, None] + 0.5) / 24
    colours[is_metal] = 255 * np.clip(
        [0.15, -0.1, 0.45] + bands * [1.7, 0.45, -0.7] + bands**2 * [-0.85, 0.55, 0.6], 0, 1
    )
    Image.fromarray(np.uint8(colours)).resize((640, 320), Image.Resampling.BICUBIC).save(picture, quality=90)
    return system, temperatures, iterations


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
