"""Tests the layout of a device's fragments once, so that its kernels needn't each test it as they run.

`lower/kernel/fragment_layout.py` gives a kernel a test of the layout, and a second version in case that fails. Both lie
behind a specialization constant. If this probe passes, the runtime sets the constant, and the driver drops them. Where
the compiler isn't loaded, as in a C program, kernels keep them, and take a few percent longer.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.dtypes import u32
from pumice.runtime.execution.device import Device
from pumice.runtime.execution.executable import Executable

from .codegen_spirv import emit_kernel
from .frontend.expr import cast
from .frontend.func import Func
from .frontend.pipeline import Pipeline
from .frontend.variables import Var
from .lower.analysis.bounds_inference import infer_bounds
from .lower.describe.fragment_order import knows_fragment_layout
from .lower.driver import lower
from .lower.kernel.fragment_layout import layout_probe


def confirms_fragment_layout(device: Device) -> bool:
    target = device.target
    if not knows_fragment_layout(target) or (probe := layout_probe(target)) is None:
        return False
    # An ordinary pipeline supplies the rest of the program: one workgroup, with a word of output for each lane.
    failures = Func("failures", (probe.subgroup_size,))
    failures[Var("lane")] = cast(u32, 1)  # This never runs, since the probe replaces its kernel.
    program = lower(infer_bounds(Pipeline("layout_probe", [], failures)), [], target, emit_kernel, False).program
    kernel, _ = emit_kernel(probe, target)
    return not Executable(replace(program, kernels=(kernel,)), device)().any()
