"""Runs one hand-built kernel, to reach forms of the IR that schedules rarely produce."""

import numpy as np
from pumice.codegen_spirv import emit_kernel
from pumice.ir import index as ix
from pumice.ir import statements as st
from pumice.ir.buffers import Buffer, Space
from pumice.ir.expressions import Builtin, HardwareId
from pumice.ir.verify import verify
from pumice.lower.emulate import emulate_types
from pumice.lower.kernel.context import KernelContext
from pumice.runtime.dtypes import from_numpy
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format import program as pr
from pumice.runtime.spirv_tools import validate


def hardware(kind, count, axis=0):
    return HardwareId(kind, axis, count - 1)


def thread(count):
    return hardware(Builtin.INVOCATION, count)


def buffer(dtype, size, space=Space.GLOBAL, **options):
    return Buffer("memory", dtype, space, ix.const(size), **options)


def lower(body, target, threads, **options):
    """The compiled kernel, and the original buffers in binding order."""
    kernel = st.KernelIR("test", (threads, 1, 1), tuple(body), **options)
    verify(kernel)
    kernel = emulate_types(kernel, KernelContext(target))
    verify(kernel)
    compiled, bound = emit_kernel(kernel, target)
    validate(compiled.spirv, target.vulkan_version)
    return compiled, list(bound)


def run(device, target, body, arrays, threads, groups=1, **options):
    """`arrays` maps each GLOBAL buffer to its contents before the run; the result maps it to those after."""
    compiled, bound = lower(body, target, threads, **options)
    values = []

    def ref(number):
        values.append(pr.HostValue("const", (number,)))
        return len(values) - 1

    specs = tuple(pr.Array(f"a{i}", from_numpy(a.dtype), (ref(a.size),), i) for i, a in enumerate(arrays.values()))
    buffers = tuple(pr.BufferSpec(spec.name, "argument", ref(a.nbytes)) for spec, a in zip(specs, arrays.values()))
    step = pr.Dispatch("test", 0, (ref(groups), ref(1), ref(1)), tuple(map(list(arrays).index, bound)))
    program = pr.Program(
        "test", target, specs, specs, True, (), tuple(values), (), buffers, (), (), (), (compiled,), (step,)
    )
    return dict(zip(arrays, Executable(program, device)(*map(np.copy, arrays.values()))))
