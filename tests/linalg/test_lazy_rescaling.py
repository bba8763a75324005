"""Attention whose running maximum lags behind the true one, and the folds that must keep the true one."""

import math
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from linalg.references import attended
from pumice.apps.linalg import Attention

HOPPER = pu.Target.named("nvidia-hopper")
QUERIES, KEYS, DEPTH = 37, 90, 16


def is_lazy(out, target, monkeypatch, folder, schedule=None):
    with monkeypatch.context() as patch:
        patch.setenv("PUMICE_DUMP", str(folder))
        pu.build(out, schedule=schedule, target=target)
    (dump,) = folder.glob("*rescale_lazily*")
    return "Fma(" in dump.read_text()


@pytest.fixture
def attend(device, monkeypatch, tmp_path):
    """Runs attention over six blocks of keys, as it is lowered for NVIDIA's GPUs."""
    if not device.target.matrix_shapes:
        pytest.skip("The device has no matrix units.")
    target = replace(device.target, calibration=HOPPER.model)

    def attend(*arrays):
        inputs = [pu.Input(f"in{n}", pu.bool_ if n == 3 else pu.f16, each.shape) for n, each in enumerate(arrays)]
        attention = Attention(*inputs, block=(4 * target.matrix_shapes[0].rows, 16))
        pipeline, schedule = pu.Pipeline("test", inputs, attention.out), attention.schedule(target, subgroups=4)
        assert is_lazy(pipeline, target, monkeypatch, tmp_path, schedule)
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


def flash_attention(finish=lambda top, total, acc: acc / total, lowest=-1e38, bias=0, rescales_total=True):
    q, k, v = (pu.Input(name, pu.f16, (640, 256, 64)) for name in "qkv")
    (h, i, j, e), step, d, r = pu.vars("h i j e"), pu.RVar("step", 8), pu.RVar("d", 64), pu.RVar("r", 32)

    def define(name, value, *axes):
        func = pu.Func(name)
        func[(h, i, *axes)] = value
        return func

    def wide(value):
        return pu.cast(pu.f32, value)

    def advance(top, total, acc):
        scores = define("scores", pu.sum(wide(q[h, i, d]) * wide(k[h, 32 * step + j, d]), d), j)
        logits, new_top = define("logits", scores[h, i, j] * 0.125, j), define("new_top", top[h, i])
        new_top[h, i] = pu.maximum(new_top[h, i], logits[h, i, r])
        weights, rescale = (
            define("weights", pu.exp(logits[h, i, j] - new_top[h, i]), j),
            pu.exp(top[h, i] - new_top[h, i]),
        )
        new_total = define("new_total", total[h, i] * rescale if rescales_total else total[h, i])
        new_total[h, i] += weights[h, i, r]
        new_acc = define("new_acc", acc[h, i, e] * rescale, e)
        new_acc[h, i, e] += wide(pu.cast(pu.f16, weights[h, i, r])) * wide(v[h, 32 * step + r, e])
        return new_top, new_total, new_acc

    top, total, acc = pu.fold(
        step, (define("top", lowest), define("total", float(bias)), define("acc", 0.0, e)), advance
    )
    out = pu.Func("out", q.shape)
    out[h, i, e] = finish(top[h, i], total[h, i], acc[h, i, e])
    return out


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"finish": lambda top, total, acc: acc},
        {"finish": lambda top, total, acc: acc / (total + 1e-6)},
        {"finish": lambda top, total, acc: acc / pu.maximum(total, 2)},
        {"finish": lambda top, total, acc: acc / total + top},
        {"finish": lambda top, total, acc: acc / total / total},
        {"lowest": 0.0},
        {"bias": 1},
        {"rescales_total": False},
    ],
    ids=["plain", "undivided", "epsilon", "clamped", "maximum", "divided twice", "floor", "bias", "never rescaled"],
)
def test_only_a_result_that_cannot_show_its_maximum_is_lazy(change, monkeypatch, tmp_path):
    assert is_lazy(flash_attention(**change), HOPPER, monkeypatch, tmp_path) is not bool(change)


def test_the_branch_and_the_shuffles_leave_the_exponentials_beside_a_product(monkeypatch, tmp_path):
    assert is_lazy(flash_attention(), HOPPER, monkeypatch, tmp_path)
    (dump,) = tmp_path.glob("*overlap_products*")
    after_weights = dump.read_text().partition("for step")[2].partition("Fma(")[2]
    between, product, rest = after_weights.rpartition(" @ ")
    assert product and "shuffle" not in between and "  if " not in between and "shuffle" in rest
