"""A value is emitted once, but never used after what it read has changed, or outside the block that made it."""

import numpy as np
import pytest
from kernel_harness import buffer, lower, run, thread
from pumice.ir import build
from pumice.ir import index as ix
from pumice.ir import statements as st
from pumice.ir.buffers import Space
from pumice.ir.node import Op, make
from pumice.ir.verify import MalformedKernel, verify
from pumice.runtime.dtypes import f32, i32
from pumice.runtime.spirv_tools import disassemble
from pumice.runtime.target import Target

T = thread(4)
DATA, RESULT = buffer(i32, 4), buffer(i32, 4)
MINE = build.load(DATA, T)
DOUBLED = build.binary(Op.MUL, MINE, build.const(i32, 2))
DOUBLE = st.Store(DATA, T, (DOUBLED,))
REPORT = st.Store(RESULT, T, (DOUBLED,))
KEPT = build.local("kept", i32)
IS_SMALL = build.binary(Op.LT, MINE, build.const(i32, 3))
SHARED = buffer(i32, 4, Space.SHARED)
OTHERS = st.Store(DATA, T, (build.load(SHARED, ix.sub(3, T)),))
EXCHANGE = (st.Store(SHARED, T, (DOUBLED,)), st.Barrier(), OTHERS, st.Barrier())


def loop(count, *body):
    return st.For(ix.variable("i", count, 2), ix.const(count), body)


CASES = {
    "store": ([REPORT, DOUBLE, REPORT], [4, 8, 12, 16]),
    "loop": ([REPORT, loop(3, DOUBLE), REPORT], [16, 32, 48, 64]),
    "empty loop": ([loop(-2, DOUBLE), REPORT], [2, 4, 6, 8]),
    "branch": ([REPORT, st.If(ix.less(T, 2), (DOUBLE,)), REPORT], [4, 8, 6, 8]),
    "other arm": ([st.If(ix.less(T, 2), (REPORT,), (DOUBLE, REPORT))], [2, 4, 12, 16]),
    "guard": ([st.Store(DATA, T, (DOUBLED,), IS_SMALL)] * 2 + [REPORT], [8, 8, 6, 8]),
    "let": ([st.Let(KEPT, MINE), DOUBLE, st.Store(RESULT, T, (KEPT,))], [1, 2, 3, 4]),
    "unrolled let": ([st.Let(KEPT, MINE), st.Store(DATA, T, (build.negate(KEPT),))] * 2 + [REPORT], [2, 4, 6, 8]),
    "barrier": ([*EXCHANGE, loop(2, *EXCHANGE), REPORT], [64, 48, 32, 16]),
    "atomic": ([REPORT, st.Atomic(DATA, T, Op.ADD, MINE), REPORT], [4, 8, 12, 16]),
}


@pytest.mark.parametrize("case", CASES)
def test_values_are_fresh(device, case):
    body, expected = CASES[case]
    arrays = {DATA: np.arange(1, 5, dtype=np.int32), RESULT: np.zeros(4, np.int32)}
    assert run(device, device.target, body, arrays, 4)[RESULT].tolist() == expected


def test_unrolled_copies_share_their_base_and_their_guard():
    result, base = buffer(i32, 4096), ix.mul(T, 1000)
    body = [st.Store(result, ix.add(base, i), (DOUBLED,), ix.less(T, 3)) for i in range(20)]
    text = disassemble(lower(body, Target.portable(), 4)[0].spirv)
    assert text.count("OpBranchConditional") == 1
    assert text.count("OpIMul") == 2


def test_deep_expressions_need_no_recursion():
    value = T
    for _ in range(1500):
        value = ix.mod(build.cast(T.dtype, build.load(DATA, ix.add(ix.mod(value, 2), 1))), 4)
    kernel, _ = lower([st.Store(RESULT, T, (build.cast(i32, value),))], Target.portable(), 4)
    assert disassemble(kernel.spirv).count("OpLoad %uint") == 1500


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([st.Store(RESULT, T, (KEPT,))], "kept is not bound"),
        ([loop(2, st.Let(KEPT, MINE)), st.Store(RESULT, T, (KEPT,))], "kept is not bound"),
        ([st.Store(RESULT, T, (build.const(f32, 1),))], "the buffer holds i32"),
        ([st.Store(RESULT, MINE, (MINE,))], "no index"),
        ([st.Store(RESULT, T, (make(Op.ADD, i32, (MINE, T)),))], "the types differ"),
        ([st.Store(RESULT, T, (build.load(DATA, T, lanes=2),))], "several lanes"),
        ([st.Store(RESULT, T, (MINE,) * 3)], "3 lanes"),
        ([st.If(MINE, ())], "no bool"),
    ],
)
def test_the_verifier_rejects(body, message):
    with pytest.raises(MalformedKernel, match=message):
        verify(st.KernelIR("bad", (4, 1, 1), tuple(body)))
