"""A loop reaches WorkgroupId or LocalInvocationId by its role, whatever its name or history."""

import re

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.format.program import Dispatch
from pumice.runtime.spirv_tools import disassemble

y, x, a, b, c, d, e = pu.vars("y x a b c d e")
thread_x, block_x, builtin = pu.Var("gpu_thread_x"), pu.Var("__block_id_x"), pu.Var("out.x.WorkgroupId")

# Directives for a 6 x 35 output, and the grid and workgroup that must result, x first.
CASES = {
    "plain": (lambda s: s.gpu_blocks(y).gpu_threads(x), (6, 1, 1), (35, 1, 1)),
    "reordered": (lambda s: s.reorder(x, y).gpu_blocks(x).gpu_threads(y), (35, 1, 1), (6, 1, 1)),
    "split": (lambda s: s.split(x, a, b, 5).gpu_blocks(y, a).gpu_threads(b), (7, 6, 1), (5, 1, 1)),
    "inner part in blocks": (
        lambda s: s.split(x, a, b, 5).reorder(b, y, a).gpu_blocks(b).gpu_threads(y, a), (5, 1, 1), (7, 6, 1)),
    "fused": (lambda s: s.fuse(y, x, a).split(a, b, c, 10).gpu_blocks(b).gpu_threads(c), (21, 1, 1), (10, 1, 1)),
    "names reused": (lambda s: s.split(x, x, a, 5).fuse(y, x, y).split(y, x, y, 3).gpu_blocks(x).gpu_threads(y, a),
                     (14, 1, 1), (5, 3, 1)),
    "misleading names": (
        lambda s: s.split(x, thread_x, builtin, 7).split(y, a, block_x, 2).reorder(a, thread_x, block_x, builtin)
        .gpu_blocks(a, thread_x).gpu_threads(block_x, builtin), (5, 3, 1), (7, 2, 1)),
    "serial under a GPU name": (lambda s: s.split(x, a, thread_x, 5).gpu_blocks(y, a), (7, 6, 1), (1, 1, 1)),
    "no blocks to speak of": (
        lambda s: s.split(y, block_x, a, 6).gpu_blocks(block_x).gpu_threads(a), (1, 1, 1), (6, 1, 1)),
}  # fmt: skip


def axes_read(kernel, name):
    """The components of a built-in vector that the module uses."""
    text = disassemble(kernel.spirv)
    variables = re.findall(rf"OpDecorate (%\S+) BuiltIn {name}\n", text)
    vectors = [found for each in variables for found in re.findall(rf"(%\S+) = OpLoad \S+ {each}\n", text)]
    parts = [found for each in vectors for found in re.findall(rf"(%\S+) = OpCompositeExtract \S+ {each} (\d)", text)]
    return {int(axis) for part, axis in parts if len(re.findall(rf"{part}\s", text)) > 1}


def launches(program):
    steps = [step for step in program.steps if isinstance(step, Dispatch)]
    return [(tuple(program.values[ref].operands[0] for ref in s.grid), program.kernels[s.kernel]) for s in steps]


def assert_launch(launch, grid, workgroup):
    assert (launch[0], launch[1].workgroup_size) == (grid, workgroup)
    for name, extents in (("WorkgroupId", grid), ("LocalInvocationId", workgroup)):
        assert axes_read(launch[1], name) == {axis for axis, extent in enumerate(extents) if extent > 1}


@pytest.mark.parametrize(("directives", "grid", "workgroup"), CASES.values(), ids=CASES)
def test_roles(check, directives, grid, workgroup):
    out, s = pu.Func("out", (6, 35)), pu.Schedule()
    out[y, x] = y * 35 + x
    directives(s[out])
    (launch,) = launches(check(out, s, np.arange(210).reshape(6, 35)))
    assert_launch(launch, grid, workgroup)


def test_one_name_has_a_role_in_each_stage(check):
    first, second, s = pu.Func("first"), pu.Func("second", (6, 35)), pu.Schedule()
    first[y, x] = y * 35 + x
    second[y, x] = first[5 - y, 34 - x]
    s[first].compute_root().reorder(x, y).gpu_blocks(x).gpu_threads(y)
    s[second].gpu_blocks(y).gpu_threads(x)
    producer, consumer = launches(check(second, s, np.arange(210)[::-1].reshape(6, 35)))
    assert_launch(producer, (35, 1, 1), (6, 1, 1))
    assert_launch(consumer, (6, 1, 1), (35, 1, 1))


def test_more_than_three_loops_of_a_role_are_linearised(check):
    index, shape = pu.vars("a b c d e f g h"), (2, 3, 2, 5, 2, 3, 2, 3)
    out, s = pu.Func("out", shape), pu.Schedule()
    out[index] = sum(var * 10**place for place, var in enumerate(index))
    s[out].gpu_blocks(*index[:4]).gpu_threads(*index[4:])
    ((grid, kernel),) = launches(check(out, s, np.tensordot(10 ** np.arange(8), np.indices(shape), 1)))
    assert (np.prod(grid), np.prod(kernel.workgroup_size)) == (60, 36)
