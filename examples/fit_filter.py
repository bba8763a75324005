"""Fits a filter to a photo by gradient descent, so that it undoes a blur. Usage: fit_filter.py PICTURE [STEPS]

The photo is scikit-image's astronaut. The picture shows it blurred, the filter that was found, and the filter's result.
"""

import sys

import numpy as np
import pumice as pu
from PIL import Image, ImageFilter
from skimage.data import astronaut

SIDE, MOMENTUM = 7, 0.93
c, y, x = pu.vars("c y x")

blurred, sharp = pu.Input("blurred", pu.f32, (3, "H", "W")), pu.Input("sharp", pu.f32, (3, "H", "W"))
taps, velocity = pu.Input("taps", pu.f32, (SIDE, SIDE)), pu.Input("velocity", pu.f32, (SIDE, SIDE))
rate = pu.Param("rate", pu.f32)

# The taps weigh differences from the centre, so any filter keeps the brightness, and taps of zero change nothing.
i, j, edge = pu.RVar("i", SIDE), pu.RVar("j", SIDE), pu.repeat_edge(blurred)
restored = pu.Func("restored", blurred.shape)
difference = edge[c, y + i - SIDE // 2, x + j - SIDE // 2] - blurred[c, y, x]
restored[c, y, x] = blurred[c, y, x] + pu.sum(taps[i, j] * difference, i, j)

pixel = pu.RVar("rc", 3), pu.RVar("ry", "H"), pu.RVar("rx", "W")
loss = pu.Func("loss")
loss[()] = pu.sum((restored[pixel] - sharp[pixel]) ** 2, pixel) / (3.0 * blurred.shape[1] * blurred.shape[2])

# One step of descent with momentum. Nothing here says how to differentiate the filter, or how to schedule it.
next_velocity, next_taps = pu.Func("next_velocity", taps.shape), pu.Func("next_taps", taps.shape)
next_velocity[y, x] = MOMENTUM * velocity[y, x] - rate * pu.grad(loss, taps)[y, x]
next_taps[y, x] = taps[y, x] + next_velocity[y, x]


def main(picture, steps=120):
    photo = Image.fromarray(astronaut()).crop((100, 0, 356, 256))
    images = [
        np.float32(each).transpose(2, 0, 1) / 255 for each in (photo.filter(ImageFilter.GaussianBlur(1.2)), photo)
    ]
    descend = pu.compile([loss, next_taps, next_velocity, restored])
    on_device = [descend.device.array(each) for each in images]
    state, losses = [np.zeros((SIDE, SIDE), np.float32)] * 2, []
    for _ in range(int(steps)):
        error, *state, result = descend(*on_device, *state, rate=4)
        losses.append(float(np.asarray(error)))
    print(f"The signal-to-noise ratio rose from {-10 * np.log10(losses[0]):.1f} to {-10 * np.log10(losses[-1]):.1f} dB")

    weights = np.array(state[0])
    weights[SIDE // 2, SIDE // 2] += 1 - weights.sum()
    warmth = np.kron(weights / np.abs(weights).max(), np.ones((37, 37)))[1:257, 1:257]
    shown = 1 - np.sqrt([np.maximum(-warmth, 0), np.abs(warmth), np.maximum(warmth, 0)])
    panels = np.concatenate([images[0], shown, np.asarray(result)], axis=2).transpose(1, 2, 0)
    Image.fromarray(np.uint8(panels.clip(0, 1) * 255 + 0.5)).save(picture, quality=90)
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
