"""Attention whose running maximum lags behind the true one, and the folds that must keep the true one."""

import math
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from dumps import ir_after
from linalg.references import attended
from pumice.apps.linalg import Attention
from pumice.tiling import AttentionSchedule, AttentionTile

HOPPER = pu.Target.named("nvidia-hopper")
QUERIES, KEYS, DEPTH = 37, 90, 16


def is_lazy(out, target, schedule):
    return "Fma(" in ir_after("rescale_lazily", out, schedule=schedule, target=target)


@pytest.fixture
def attend(device):
    """Runs attention over six blocks of keys, as it is lowered for NVIDIA's GPUs."""
    if not device.target.matrix_shapes:
        pytest.skip("The device has no matrix units.")
    target = replace(device.target, calibration=HOPPER.model)

    def attend(*arrays):
        inputs = [pu.Input(f"in{n}", pu.bool_ if n == 3 else pu.f16, each.shape) for n, each in enumerate(arrays)]
        attention = Attention(*inputs, block=(4 * target.matrix_shapes[0].rows, 16))
        pipeline, schedule = pu.Pipeline("test", inputs, attention.out), attention.schedule(target, subgroups=4)
        assert is_lazy(pipeline, target, schedule)
        return pu.Executable(pu.build(pipeline, schedule=schedule, target=target), device)(*arrays)

    return attend


@pytest.fixture
def operands(normal):
    return [normal(pu.f16, 1, length, DEPTH) for length in (QUERIES, KEYS, KEYS)]


@pytest.mark.parametrize("slope", [0, 0.02, 0.3, 0.36, 3, -0.3], ids=lambda slope: f"{slope} a key")
def test_logits_that_drift_by_less_or_more_than_the_headroom(attend, operands, close, slope):
    query, key, value = operands
    query[..., 0], key[..., 0] = np.linspace(0, 4, QUERIES), slope * np.arange(KEYS)
    close(attend(query, key, value), attended(query, key, value))


def test_the_largest_values_under_the_largest_weights(attend, operands, close):
    query, key, value = operands
    query[:], key[:], value[:] = 0, 0, np.finfo(np.float16).max / 2
    query[..., 0], key[:, 16:, 0] = 4, 7.9 * math.log(2)
    close(attend(query, key, value), attended(query, key, value))


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_too_large_to_round_pick_the_best_key(attend, operands, sign):
    query, key, value = operands
    query[:], key[:] = 0, 0
    query[..., 0] = sign * np.geomspace(30, 65000, QUERIES)
    key[..., 0] = np.random.default_rng(0).permutation(np.linspace(9000, 65000, KEYS))
    best = value[0, np.argmax(sign * key[0, :, 0])]
    np.testing.assert_allclose(attend(query, key, value)[0], np.tile(best, (QUERIES, 1)), rtol=1e-3)


def test_rows_that_see_no_key_or_only_late_ones(attend, operands, normal, close):
    mask = normal(pu.f32, QUERIES, KEYS) > 0
    mask[3], mask[4, :70], mask[5, 1:], mask[5, 0] = False, False, False, True
    result = attend(*operands, mask)
    close(result, attended(*operands, mask))
    assert not result[0, 3].any()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_logit_that_is_not_a_number_spoils_only_its_row(attend, operands, close, poison):
    expected, is_spoiled = attended(*operands), np.isin(np.arange(QUERIES), (5, 30))
    operands[0][0, is_spoiled, 3] = poison
    result = attend(*operands)
    assert np.isnan(result[0, is_spoiled]).all()
    close(result[:, ~is_spoiled], expected[:, ~is_spoiled])


def flash_attention(
    finish=lambda top, total, acc: acc / total, carry=lambda total, rescale: total * rescale, lowest=-1e38, bias=0.0,
    steepness=1, is_capped=False, prints=False,
):  # fmt: skip
    """The result, and a schedule like that of `Attention`."""
    q, k, v = (pu.Input(name, pu.f16, (64, 16)) for name in "qkv")
    (i, j, e), step, d, r = pu.vars("i j e"), pu.RVar("step", 4), pu.RVar("d", 16), pu.RVar("r", 16)
    f = {}

    def define(name, value, *axes):
        func = f[name] = pu.Func(name)
        func[axes] = value
        return func

    def wide(value):
        return pu.cast(pu.f32, value)

    def advance(top, total, acc):
        keys, values = define("keys", k[16 * step + j, e], j, e), define("values", v[16 * step + j, e], j, e)
        scores = define("scores", pu.sum(wide(f["queries"][i, d]) * wide(keys[j, d]), d), i, j)
        logits, new_top = define("logits", scores[i, j] * 0.3, i, j), define("new_top", top[i], i)
        new_top[i] = pu.maximum(new_top[i], logits[i, r])
        weights = define("weights", pu.exp((logits[i, j] - new_top[i]) * steepness), i, j)
        rescale = pu.exp((top[i] - new_top[i]) * steepness)
        kept = carry(total[i], rescale)
        if is_capped:
            capped = define("capped", 0.0, i)
            capped[i] += pu.select((capped[i] < 2) & (pu.RVar("repeat", 3) != 1), kept, 0)
            kept += capped[i]
        new_total = define("new_total", kept, i)
        new_total[i] += weights[i, r]
        if prints:
            rescale = pu.select(pu.print(new_top[i], when=i == 0) == top[i], 1, rescale)
        new_acc = define("new_acc", acc[i, e] * rescale, i, e)
        new_acc[i, e] += wide(pu.cast(pu.f16, weights[i, r])) * wide(values[r, e])
        return new_top, new_total, new_acc

    define("queries", q[i, e], i, e)
    initial = define("top", lowest, i), define("total", bias, i), define("acc", 0.0, i, e)
    (top, total, acc), out, s = pu.fold(step, initial, advance), pu.Func("out", q.shape), pu.Schedule()
    out[i, e] = finish(top[i], total[i], acc[i, e])

    kernel = AttentionSchedule(s, out, (i, e), (top, step), AttentionTile(4, 64))
    kernel.load_queries(f["queries"], i, e)
    for state, column in (top, None), (total, None), (acc, e):
        kernel.keep_across_steps(state).gpu_matrix(i, column)
    for name in "keys", "values":
        kernel.load_each_step(f[name], j, e, 1)
    kernel.multiply(kernel.compute_each_step(f["scores"]).update(0), (i, j, d), 16, 16, True)
    kernel.compute_each_step(f["logits"]).gpu_matrix(i, j)
    kernel.compute_each_step(f["weights"], operand_column=j).gpu_matrix(i, j)
    for name in "new_top", "new_total":
        kernel.compute_each_step(f[name]).update(0).gpu_matrix(i, r)
    kernel.multiply(kernel.compute_each_step(f["new_acc"]).update(0), (i, e, r), 16, 16, True)
    if is_capped:
        kernel.compute_each_step(f["capped"]).gpu_matrix(i).update(0).gpu_matrix(i)
    return pu.Pipeline("attention", [q, k, v], out), s


CHANGES = {
    "none": {},
    "undivided": {"finish": lambda top, total, acc: acc},
    "epsilon": {"finish": lambda top, total, acc: acc / (total + 1e-6)},
    "clamped": {"finish": lambda top, total, acc: acc / pu.maximum(total, 2)},
    "shows its maximum": {"finish": lambda top, total, acc: acc / total + top},
    "divided twice": {"finish": lambda top, total, acc: acc / total / total},
    "floor": {"lowest": 0.0},
    "bias": {"bias": 1.0},
    "never rescaled": {"carry": lambda total, rescale: total},
    "capped in later iterations": {"is_capped": True},
    "shallow": {"steepness": 1 / 256},
    "steep": {"steepness": 100},
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_a_result_that_cannot_show_its_maximum_is_lazy(change):
    pipeline, schedule = flash_attention(**CHANGES[change])
    assert is_lazy(pipeline, HOPPER, schedule) is (change == "none")


def test_a_factor_that_prints_gets_no_branch():
    pipeline, schedule = flash_attention(prints=True)
    assert not is_lazy(pipeline, HOPPER, schedule)
    text = ir_after("emit_kernels", pipeline, schedule=schedule, target=HOPPER)
    assert text.count("print(") == 1


def test_the_branch_and_the_shuffles_leave_the_exponentials_beside_a_product():
    pipeline, schedule = flash_attention()
    assert is_lazy(pipeline, HOPPER, schedule)
    text = ir_after("overlap_products", pipeline, schedule=schedule, target=HOPPER)
    after_weights = text.partition("for step")[2].partition("Fma(")[2]
    between, product, rest = after_weights.rpartition(" @ ")
    assert product and "shuffle" not in between and "  if " not in between and "shuffle" in rest
