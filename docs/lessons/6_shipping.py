"""Lesson 6: shipping. Build on a machine without a GPU, then run without the compiler, or without Python."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pumice as pu
from pumice.runtime import driver

folder = Path(tempfile.mkdtemp(prefix="pumice-lesson-"))

# Pipelines can also be text, in .pum files. `pumice build` does what follows for such a file.
pipeline, schedule = pu.parse("""
pipeline smooth(signal: f32[N], gain: f32) -> out[N] {
    edge = repeat_edge(signal)
    out[x] = gain * (edge[x - 1] + edge[x] + edge[x + 1])
}
schedule smooth {
    out.gpu_tile(x, xo, xi, 128)
}
""")

# Building needs no Vulkan. The portable target runs on every device; a device's own target can be faster.
program = pu.build(pipeline, schedule=schedule, target=pu.Target.portable())

# A .pmx file can carry an example, so that anyone can check it on their own device and driver.
signal = np.float32([0, 0, 1, 0, 0])
example = pu.aot.Example({"signal": signal, "gain": 2.0}, expected=pu.interpret(pipeline, signal, 2.0))
program.save(folder / "smooth.pmx", examples=[example])

print("From the file:", pu.load(folder / "smooth.pmx")(signal, gain=2.0))
print(pu.aot.verify(folder / "smooth.pmx"))

# For C there is smooth.h, smooth.c with the kernels in it, and the runtime's sources.
pu.aot.write_c(program, folder)
(folder / "main.c").write_text("""
#include <stdio.h>
#include "smooth.h"

int main(void) {
    float signal[] = {0, 0, 1, 0, 0}, result[5];
    const int64_t shape[] = {5};
    pumice_array in = pumice_host_array(signal, PUMICE_F32, 1, shape);
    pumice_array out = pumice_host_array(result, PUMICE_F32, 1, shape);

    smooth_handle *smooth;
    pumice_status status = smooth_create(NULL, NULL, &smooth);
    if (status == PUMICE_OK) status = smooth_run(smooth, &in, 2.0f, &out);
    smooth_destroy(smooth);
    if (status != PUMICE_OK) {
        fprintf(stderr, "%s\\n", pumice_error_message());
        return 1;
    }
    for (int i = 0; i < 5; i++) printf("%g ", result[i]);
    return 0;
}
""")

# It needs only the Vulkan headers: the system's, or those from `pumice driver install`.
compiler, headers = os.environ.get("CC", "cc"), driver.location() / "include"
subprocess.run([compiler, f"-I{headers}", *folder.glob("*.c"), "-ldl", "-o", folder / "smooth"], check=True)
printed = subprocess.check_output([folder / "smooth"], text=True)
print(f"\nFrom C: {printed}\nThe files are in {folder}")
assert printed.split() == ["0", "2", "2", "2", "0"]
