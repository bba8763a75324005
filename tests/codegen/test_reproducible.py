"""The same program gives the same bytes, whatever the process and whatever things are called."""

import os
import subprocess
import sys

BUILD = """
import hashlib, sys
import pumice as pu

tag = sys.argv[1]
y, x, yo, xo, yi, xi = pu.vars(" ".join(tag + name for name in "y x yo xo yi xi".split()))
image = pu.Input(tag + "image", pu.u8, ("H", "W"))
weights = pu.Input(tag + "weights", pu.bf16, (5,))
step = pu.Param("step", pu.i64)
edge, k = pu.repeat_edge(image), pu.RVar(tag + "k", 5)
rows, out = pu.Func(tag + "rows"), pu.Func(tag + "out", shape=image.shape)
rows[y, x] = pu.cast(pu.f16, pu.sum(edge[y, x + k - 2] * weights[k], k))
out[y, x] = pu.cast(pu.i64, pu.tanh(rows[y - 1, x]) * rows[y + 1, x]) // step > 3
schedule = pu.Schedule()
schedule[out].gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
schedule[rows].compute_at(out, xo).gpu_threads(y, x)
features = frozenset({"int8", "int16", "int64", "float16", "round_even16", "preserve_nan16", "preserve_nan32"})
for target in (pu.Target.portable(), pu.Target(vulkan_version=(1, 3), features=features)):
    for kernel in pu.build(out, schedule=schedule, target=target).kernels:
        print(hashlib.sha256(kernel.spirv).hexdigest())
"""


def digests(seed, tag):
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    return subprocess.check_output([sys.executable, "-c", BUILD, tag], env=environment, text=True).split()


def test_bytes_depend_on_neither_hash_seed_nor_names():
    first = digests(1, "a")
    assert len(set(first)) == 2
    assert digests(2, "other_") == first
