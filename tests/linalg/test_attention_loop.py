"""What lowering does to attention's loop over keys: it keeps fragments whole, and drops a needless test for NaN."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from dumps import ir_after
from linalg.references import attended
from pumice.apps.linalg import Attention
from pumice.runtime.execution.executable import Executable

HOPPER = pu.Target.named("nvidia-hopper")


def like_nvidia(device, quirks=()):
    if not device.target.matrix_shapes:
        pytest.skip("The device has no matrix units.")
    return replace(device.target, calibration=HOPPER.model, quirks=device.target.quirks | frozenset(quirks))


@pytest.mark.parametrize(
    ("causal", "quirks"), [(False, ()), (True, ()), pytest.param(True, ["hidden_fragments"], marks=pytest.mark.slow)]
)
def test_any_number_of_steps_with_nan_in_some_rows(device, normal, close, causal, quirks):
    target, side = like_nvidia(device, quirks), device.target.matrix_shapes[0].rows
    inputs = [pu.Input(name, pu.f16, (2, length, 16)) for name, length in zip("qkv", "QKK")]
    attention = Attention(*inputs, causal=causal, block=(4 * side, 16))
    program = pu.build(attention.out, schedule=attention.schedule(target, subgroups=2), target=target)
    assert "cooperative_matrix" in program.kernels[0].features
    compiled = Executable(program, device)
    for keys in 0, 1, 16, 250:
        query, key, value = (normal(pu.f16, 2, n, 16) for n in (70, keys, keys))
        close(compiled(query, key, value), attended(query, key, value, causal=causal))

    expected, is_spoiled = attended(query, key, value, causal=causal), np.zeros((2, 70, 16), bool)
    query[0, 5, 3] = key[1, 40, 0] = np.nan
    is_spoiled[0, 5] = is_spoiled[1, 40 if causal else 0 :] = True
    result = compiled(query, key, value)
    np.testing.assert_array_equal(np.isnan(result), is_spoiled)
    close(result[~is_spoiled], expected[~is_spoiled])


@pytest.mark.parametrize(("keys", "is_resident"), [(2048, True), (197, False)])
def test_a_long_loop_assembles_only_its_probabilities_and_sums(keys, is_resident):
    inputs = [pu.Input(name, pu.f16, (640, keys, 64)) for name in "qkv"]
    text = ir_after("keep_fragments_resident", Attention(*inputs).out, target=HOPPER)
    loop = text.partition("for step")[2]
    assert loop and "IsNan" not in loop
    assert ("<- scores.operand" not in loop) is is_resident


def online_softmax(scores, finish, summed, floor=None):
    """Walks over each row in blocks of 32, with a running maximum and a sum. `finish` makes the result of both."""
    i, j, step, r, s = *pu.vars("i j"), pu.RVar("step", 2), pu.RVar("r", 32), pu.RVar("s", summed)
    mixing, k = pu.constant(np.eye(32, dtype=np.float32)), pu.RVar("k", 8)
    top, total = pu.Func("top"), pu.Func("total")
    top[i], total[i] = -1e30, 0.0
    block, new_top, raised, new_total = map(pu.Func, ("block", "new_top", "raised", "new_total"))

    def advance(top, total):
        block[i, j] = scores[i, 32 * step + j]
        block[i, j] += mixing[i, k] * mixing[k, j]
        new_top[i] = top[i] if floor is None else pu.maximum(top[i], floor[i])
        new_top[i] = pu.maximum(new_top[i], block[i, r])
        raised[i, j] = pu.exp(block[i, j] - new_top[i])
        new_total[i] = total[i] * pu.exp(top[i] - new_top[i])
        new_total[i] += raised[i, s]
        return new_top, new_total

    states, out, row_block = pu.fold(step, (top, total), advance), pu.Func("out", (8,)), pu.Var("row_block")
    out[i] = finish(*[state[i] for state in states])
    schedule = pu.Schedule()
    schedule[out].split(i, row_block, i, 8).gpu_blocks(row_block).gpu_matrix(i)
    for state in states:
        schedule[state].compute_at(out, row_block).store_in("register").gpu_matrix(i)
    schedule[block].compute_at(states[0], step).store_in("register").update(0).tensorize(i, j, k, False, (1, 1))
    for func, axis in (new_top, r), (new_total, s):
        schedule[func].compute_at(states[0], step).store_in("register").update(0).gpu_matrix(i, axis)
    return out, schedule


@pytest.mark.parametrize(
    ("finish", "summed", "tests_for_nan"),
    [(lambda top, total: total, 32, False), (lambda top, total: top, 32, True), (lambda top, total: total, 16, True)],
    ids=["the sum", "the maximum itself", "a sum of fewer columns"],
)
def test_a_nan_test_stays_wherever_it_could_matter(device, normal, finish, summed, tests_for_nan):
    scores = normal(pu.f32, 8, 64)
    scores[1, 0] = scores[2, 63] = scores[3, 28] = np.nan
    out, schedule = online_softmax(pu.Input("scores", pu.f32, scores.shape), finish, summed)
    result = pu.compile(out, schedule=schedule, device=device)(scores)
    assert np.isnan(result).tolist() == [row in (1, 2, 3) for row in range(8)]
    np.testing.assert_allclose(result, pu.interpret(out, scores), rtol=1e-5)
    assert ("IsNan" in ir_after("emit_kernels", out, schedule=schedule, target=device.target)) is tests_for_nan


def test_a_maximum_that_starts_from_nan_spoils_its_row(device, normal):
    scores, floor = normal(pu.f32, 8, 64), normal(pu.f32, 8)
    floor[3] = np.nan
    out, schedule = online_softmax(pu.Input("scores", pu.f32, scores.shape), lambda _, x: x, 32, pu.constant(floor))
    assert np.isnan(pu.compile(out, schedule=schedule, device=device)(scores)).tolist() == [n == 3 for n in range(8)]
