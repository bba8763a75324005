"""Times the C runtime: a trivial kernel's call and wait, and MobileNetV3-Small's load.

    python examples/c/benchmark.py [trivial] [mobilenet]

It needs a C compiler, and the Vulkan headers of `pumice driver install` or in the folder PUMICE_VULKAN_INCLUDE.
Every output must equal the Python runtime's, bit for bit. A cold load has neither Pumice's cache nor the driver's
own; a warm one has only Pumice's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pumice as pu
from numpy.typing import NDArray
from pumice.runtime import driver

REPEATS = 3
NO_DRIVER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


class Subject:
    def __init__(self, program: pu.Program, data: NDArray[np.float32], device: pu.Device, folder: Path) -> None:
        self._folder, self._shape = folder, data.shape
        program.save(folder / "subject.pmx")
        result = pu.load(folder / "subject.pmx", device=device)(data)
        self._expected = (result[0] if program.returns_tuple else result).tobytes()
        data.tofile(folder / "input.bin")
        sources = [path for path in pu.aot.write_c(program, folder, name="subject") if path.suffix == ".c"]
        include = os.environ.get("PUMICE_VULKAN_INCLUDE") or driver.location() / "include"
        main, compiler = Path(__file__).with_name("benchmark.c"), os.environ.get("CC", "cc")
        subprocess.run(
            [compiler, "-O2", f"-I{include}", f"-I{folder}", main, *sources, "-ldl", "-o", folder / "benchmark"],
            check=True,
        )

    def measure(self, mode: str, cache: str, calls: int) -> dict[str, float]:
        """Seconds, from a new process."""
        command = [str(self._folder / "benchmark"), mode, cache, str(calls), *map(str, self._shape)]
        printed = subprocess.check_output(command, cwd=self._folder, env=os.environ | NO_DRIVER_CACHE)
        if (self._folder / "output.bin").read_bytes() != self._expected:
            sys.exit("The C runtime's output differs from Python's.")
        seconds: dict[str, float] = json.loads(printed)
        return seconds


def trivial(device: pu.Device, folder: Path) -> None:
    x, xo, xi = pu.vars("x xo xi")
    source = pu.Input("source", pu.f32, (64,))
    out = pu.Func("out", shape=source.shape)
    out[x] = source[x] + 1
    schedule = pu.Schedule()
    schedule[out].gpu_tile(x, xo, xi, 64)
    program = pu.build(out, schedule=schedule, target=device.target)
    subject = Subject(program, np.arange(64, dtype=np.float32), device, folder)
    medians = [subject.measure("batched", "", 20_000)["call"] for _ in range(REPEATS)]
    print("trivial kernel, median call and wait:", ", ".join(f"{seconds * 1e6:.1f} us" for seconds in medians))


def mobilenet(device: pu.Device, folder: Path) -> None:
    from pumice.apps import nn
    from pumice.apps.models import zoo

    module, inputs = zoo.build("mobilenet_v3_small")
    program = nn.compile(module, inputs, fallback=False, device=device).program
    subject = Subject(program, inputs[0].contiguous().numpy(), device, folder)
    print(f"MobileNetV3-Small, {len(program.kernels)} kernels, medians of {REPEATS} processes in ms")
    print(f"{'':18}{'open device':>12}{'load':>12}{'first call':>12}{'later calls':>12}")
    for mode in ("batched", "one-by-one"):
        for state in ("cold", "warm"):
            runs = [subject.measure(mode, f"{mode}-{i}", 3 if device.target.is_cpu else 200) for i in range(REPEATS)]
            figures = (statistics.median(run[key] for run in runs) for key in ("open", "load", "first_call", "call"))
            print(f"{f'{mode}, {state}':18}" + "".join(f"{seconds * 1e3:12.2f}" for seconds in figures), flush=True)


def main() -> None:
    benchmarks = {"trivial": trivial, "mobilenet": mobilenet}
    if not benchmarks.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    with pu.Device() as device:
        print(device.name)
        for name in sys.argv[1:] or benchmarks:
            with tempfile.TemporaryDirectory() as folder:
                benchmarks[name](device, Path(folder))


if __name__ == "__main__":
    main()
