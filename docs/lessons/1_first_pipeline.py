"""Lesson 1: a first pipeline. Say what each element is, and Pumice works out the loops."""

import numpy as np
import pumice as pu

# An Input is an array that each call passes. A name in its shape is a size that each call sets; a number is fixed.
photo = pu.Input("photo", pu.u8, ("H", "W", 3))
gamma = pu.Param("gamma", pu.f32)
y, x = pu.vars("y x")

# A Func is defined for all values of its Vars. Nothing is computed yet.
luma = pu.Func("luma")
luma[y, x] = (0.299 * photo[y, x, 0] + 0.587 * photo[y, x, 1] + 0.114 * photo[y, x, 2]) / 255

# An output needs a shape. How much of `luma` it takes is inferred.
grey = pu.Func("grey", shape=photo.shape[:2])
grey[y, x] = pu.cast(pu.u8, 255 * pu.power(luma[y, x], gamma) + 0.5)

to_grey = pu.compile(grey)
pixels = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
result = to_grey(pixels, gamma=0.8)
print(f"{to_grey.device.name} gave a {result.dtype} array of shape {result.shape}")

# One program serves every size and every value of a Param.
assert to_grey(np.full((1, 2, 3), 100, np.uint8), gamma=1).tolist() == [[100, 100]]

# The interpreter evaluates the same definitions with NumPy. Floats may round another way, so allow one level.
expected = pu.interpret(grey, pixels, gamma=0.8)
assert np.abs(result.astype(int) - expected).max() <= 1

# Reading a neighbour goes past the edge of the photo. Such a call is refused, and never reads stray memory.
slope = pu.Func("slope", shape=grey.shape)
slope[y, x] = luma[y, x + 1] - luma[y, x]
try:
    pu.compile(slope)(pixels)
except pu.PumiceError as error:
    print("As expected:", error)

# A boundary says what lies outside.
extended = pu.repeat_edge(grey)
safe_slope = pu.Func("safe_slope", shape=grey.shape)
safe_slope[y, x] = pu.cast(pu.i16, extended[y, x + 1]) - extended[y, x]
assert not pu.compile(safe_slope)(pixels, gamma=1)[:, -1].any()

# NumPy arrays are copied to the device and back. Device arrays stay there, and the call doesn't wait.
resident = to_grey.device.array(pixels)
pending = to_grey(resident, gamma=0.8)
assert np.array_equal(pending.numpy(), result)
