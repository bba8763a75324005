"""Renders a scene by sphere tracing, with a pu.while_loop for each ray. Usage: ray_marcher.py PICTURE [HEIGHT]

A ray steps forward by its distance to the nearest surface, until that is tiny. Most rays arrive in a few steps, and
those that graze a surface take hundreds. A second ray from each hit looks for the sun.
"""

import sys

import numpy as np
import pumice as pu
from PIL import Image

EYE, SUN, FAR = (0.0, 1.4, -4.5), (-0.6, 0.64, -0.48), 40.0
c, y, x = pu.vars("c y x")
height, width = pu.Size("height"), pu.Size("width")


def length(*parts):
    return pu.sqrt(sum(part * part for part in parts))


def along(start, direction, distance):
    return [a + b * distance for a, b in zip(start, direction)]


def clearance(px, py, pz):
    """The distance to the nearest surface: a floor, and a ball that melts into a ring."""
    ball = length(px - 0.7, py - 1.1, pz) - 0.9
    ring = length(length(px + 0.9, py - 1.0) - 0.75, pz + 0.2) - 0.25
    overlap = pu.maximum(0.5 - abs(ball - ring), 0)
    return pu.minimum(py, pu.minimum(ball, ring) - overlap * overlap / 2)


def direction():
    across, up = (x - width / 2) / height, (height / 2 - y) / height - 0.1
    return [part / length(across, up, 1.3) for part in (across, up, 1.3)]


def march(distance, gap):
    gap = clearance(*along(EYE, direction(), distance))
    return distance + gap, gap


depth = pu.Func("depth")
depth[y, x] = pu.while_loop(lambda distance, gap: (gap > 1e-4 * distance) & (distance < FAR), march, (0.0, 1.0), 500)[0]
hit = along(EYE, direction(), depth[y, x])


def towards_the_sun(distance, light):
    """A ray that passes close to a surface is in its penumbra."""
    gap = clearance(*along(hit, SUN, distance))
    return distance + gap, pu.minimum(light, 12 * gap / distance)


_, light = pu.while_loop(lambda distance, light: (light > 0.01) & (distance < 8), towards_the_sun, (0.03, 1.0), 100)
facing = (clearance(*along(hit, SUN, 0.01)) - clearance(*along(hit, SUN, -0.01))) / 0.02
sunlight = pu.Func("sunlight")
sunlight[y, x] = pu.maximum(facing, 0) * pu.maximum(light, 0)

sky, clay = pu.constant([0.55, 0.7, 0.95], name="sky"), pu.constant([0.85, 0.25, 0.1], name="clay")
tile = 0.35 + 0.25 * ((pu.floor(hit[0]) + pu.floor(hit[2])) % 2)
lit = pu.select(hit[1] < 0.005, tile, clay[c]) * (sunlight[y, x] + 0.3 * sky[c])
haze = pu.minimum(depth[y, x] / FAR, 1) ** 2
frame = pu.Func("frame", (height, width, 3))
frame[y, x, c] = pu.cast(pu.u8, 255 * pu.lerp(lit, sky[c], haze) ** (1 / 2.2))


def main(picture, rows=360):
    pixels = pu.compile(frame)(height=int(rows), width=int(rows) * 16 // 9)
    Image.fromarray(np.asarray(pixels)).save(picture, quality=90)
    return pixels


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
