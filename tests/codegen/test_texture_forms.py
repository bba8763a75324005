"""Texels written by one kernel and fetched by the next, in every format."""

import numpy as np
import pytest
from kernel_harness import buffer, lower, thread
from operands import differences, random_values
from pumice.ir import build
from pumice.ir import index as ix
from pumice.ir import statements as st
from pumice.ir.buffers import Buffer, Space, Texel
from pumice.runtime.dtypes import f16, f32, i8, i16, i32, u8, u16, u32
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format import program as pr


@pytest.mark.parametrize(
    ("dtype", "extent"),
    [(dtype, (3, 2)) for dtype in (f32, f16, i32, u8, u16)] + [(dtype, (2, 1, 3)) for dtype in (f32, i8, i16, u32)],
    ids=str,
)
def test_round_trip(machine, dtype, extent):
    device, target = machine
    t, wide = thread(8), f32 if dtype.is_float else i32 if dtype.is_signed else u32
    texture = Buffer("texture", dtype, Space.TEXTURE, ix.const(24), tuple(map(ix.const, extent)))
    source, result, inside = buffer(dtype, 32), buffer(dtype, 32), ix.less(t, 6)
    position = (ix.mod(t, extent[0]), *[ix.ZERO] * (len(extent) - 2), ix.floordiv(t, extent[0]))
    values = tuple(build.cast(wide, build.load(source, ix.add(ix.mul(t, 4), i))) for i in range(4))
    texel = Texel(texture, wide, tuple(position), inside)
    fetched = tuple(build.cast(dtype, build.lane(texel, i)) for i in range(4))
    write, _ = lower([st.StoreTexel(texture, position, values, inside)], target, 8)
    read, _ = lower([st.Store(result, ix.mul(t, 4), fetched)], target, 8)
    assert (write.bindings, read.bindings) == (("buffer", "storage_image"), ("sampled_image", "buffer"))

    numbers = tuple(pr.HostValue("const", (n,)) for n in range(129))  # so that each Ref is its own value
    given, returned = (pr.Array(name, dtype, (32,), i) for i, name in enumerate("ab"))
    buffers = tuple(pr.BufferSpec(name, "argument", 32 * dtype.itemsize) for name in "ab")
    steps = (pr.Dispatch("write", 0, (1, 1, 1), (0, 0)), pr.BarrierStep(), pr.Dispatch("read", 1, (1, 1, 1), (0, 1)))
    images = (pr.Image("texture", dtype, extent),)
    program = pr.Program(
        "test", target, (given,), (returned,), False, (), numbers, (), buffers, (), images, (), (write, read), steps
    )
    data = random_values(dtype, 32, np.random.default_rng(0))
    expected = np.concatenate([data[:24], np.zeros(8, dtype.numpy)])
    assert not differences(Executable(program, device)(data), expected).any()
