"""Sequences of calls: a length that grows, and calls that are queued without waiting."""

import gc

import numpy as np
import pumice as pu
import pytest
from modules.support import GROWING, WIDTH, decoded, decoder, growing_step, i, j, random_tokens, weights
from numpy.testing import assert_allclose, assert_array_equal
from pumice.runtime.execution import growth
from pumice.runtime.vulkan.context import DeviceContext
from pumice.toolkit import Copy, Repeat

ROWS = random_tokens(600)


def attention(by_param, **layout):
    """Its scores are stored, so the length sizes a temporary, a grid and an output."""
    keys, query = pu.Input("keys", pu.f32, ("N", 32), **layout), pu.Input("query", pu.f32, (32,))
    length = pu.Param("length", pu.i32) if by_param else keys.shape[0]
    k, t = pu.RVar("k", 32), pu.RVar("t", length)
    score, out, squares = pu.Func("score"), pu.Func("out", (32,)), pu.Func("squares", (length,))
    score[i] = pu.sum(keys[i, k] * query[k], k)
    out[j] = pu.sum(score[t] * keys[t, j], t)
    squares[i] = score[i] * score[i]
    return [out, squares]


def check(results, length):
    keys = ROWS[:length, 8:40].astype(np.float64)
    score = keys @ ROWS[0, :32]
    assert_allclose(np.asarray(results[0]), score @ keys, rtol=1e-3, atol=1e-2)
    assert_allclose(np.asarray(results[1]), score**2, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("kind", ["param", "host", "view", "strided"])
def test_a_growing_length_records_nothing_anew(staged, traffic, monkeypatch, kind):
    if kind != "host":  # The keys take more than this, but they are on the device already.
        monkeypatch.setattr(growth, "_MOST_SPARE_BYTES", 72_000)
    layout = {"strides": ("pitch", 1)} if kind == "strided" else {}
    run = pu.compile(attention(kind == "param", **layout), device=staged)
    keys = staged.array(ROWS)[:, 8:40] if layout else staged.array(ROWS[:, 8:40])
    query, kept = staged.array(ROWS[0, :32]), []
    for step, length in enumerate([2, 3, *range(4, 600, 37), 600, 1, 0]):
        traffic.clear()
        if kind == "host":
            results = run(ROWS[:length, 8:40], ROWS[0, :32])
            assert traffic.copied == 4 * (33 * length + 64)
        else:
            results = run(keys, query, length) if kind == "param" else run(keys[:length], query)
            assert traffic.copied <= 4 * (length + 32)
            kept.append(results)
        assert traffic.recordings == (step < 2) or length < 2
        check(results, length)
    if kind == "param":
        with pytest.raises(pu.ArgumentError):
            run(keys, query, 601)


@pytest.mark.parametrize("kind", GROWING)
def test_a_decode_step_is_recorded_once_whatever_its_length_sets(device, traffic, kind):
    pipeline, schedule = growing_step(kind)
    step, rows = pu.compile(pipeline, schedule=schedule, device=device), np.zeros((300, 4), np.float32)
    cache = device.array(rows)
    name = kind if kind == "mask" else "cache" if kind == "copy" else "n"
    traffic.clear()
    for n in (*range(1, 36), 97, 300, 36):
        rows[n - 1] = ROWS[n, :4]
        given = {"mask": np.ones(n, np.float32), "copy": cache[:n]}.get(kind, n)
        assert_allclose(np.asarray(step(rows[n - 1], **{name: given})[0]), (rows[:n] ** 2).sum(0), rtol=1e-5)
        assert traffic.recordings == 1
    assert kind != "loop" or any(isinstance(each, Repeat) for each in step.program.steps)
    assert kind != "copy" or any(isinstance(each, Copy) for each in step.program.steps)


def test_a_length_may_outgrow_its_room_and_gets_an_exact_plan_once_it_settles(device, traffic, monkeypatch):
    monkeypatch.setattr(growth, "_MOST_SPARE_BYTES", 20_000)
    run = pu.compile(attention(False), device=device)
    for length in range(1, 600, 7):
        check(run(ROWS[:length, 8:40], ROWS[0, :32]), length)
    assert 2 < traffic.recordings < 20
    for _ in range(70):
        results = run(ROWS[:3, 8:40], ROWS[0, :32])
    check(results, 3)
    assert not run._prepare((ROWS[:3, 8:40], ROWS[0, :32]), None)[0].plan.is_elastic


@pytest.mark.parametrize("name", ["device", "staged"])
def test_queued_steps_share_a_recording_and_each_has_its_own_result(request, traffic, monkeypatch, name):
    device, tokens = request.getfixturevalue(name), random_tokens(12)
    decode, reused = pu.compile(decoder(room=10), device=device)["decode"], np.empty(WIDTH, np.float32)
    waits, wait = [], DeviceContext.wait
    monkeypatch.setattr(DeviceContext, "wait", lambda context, serial: waits.append(serial) or wait(context, serial))
    traffic.clear()
    before, pending = device._context.submitted, []
    for token in tokens:
        reused[:] = token
        pending.append(decode.submit(reused))
    assert traffic.recordings == 1 and device._context.submitted == before + 12 and max(waits, default=0) <= before
    pending[4] = None
    for step in (2, 0, 9, 1, 2):
        waits.clear()
        assert_allclose(pending[step].result(), decoded(tokens[: step + 1], weights()), rtol=1e-3, atol=1e-3)
        assert pending[step].done() and max(waits, default=0) <= before + step + 1
    for _ in range(2):
        with pytest.raises(pu.ArgumentError, match="the cache is full"):
            pending[10].result()
    while not pending[11].done():
        pass


@pytest.mark.parametrize("lengths", [[4] * 4, [3, 4, 5, 6]])
def test_each_deferred_check_raises_only_its_own_calls_error(staged, capsys, lengths):
    a, roots = pu.Input("a", pu.f32, ("N",)), pu.Func("roots", ("N",))
    roots[i] = pu.sqrt(pu.print(pu.require(a[i] >= 0, a[i], "it is negative"), when=i == 0))
    run, values = pu.compile(roots, device=staged), [4, -1, 9, 16]
    calls = [run.defer_checks(staged.array(np.full(n, value, np.float32))) for n, value in zip(lengths, values)]
    assert not capsys.readouterr().out
    for (result, check), value in 2 * list(zip(calls, values)):
        if value < 0:
            with pytest.raises(pu.CheckError, match="it is negative"):
                check()
        else:
            assert_allclose(result.checked(check).numpy(), value**0.5)
    assert capsys.readouterr().out.split() == list(map(str, values))


def test_dropped_results_and_plain_calls_do_not_disturb_queued_ones(staged):
    a, total = pu.Input("a", pu.i32, (1000,)), pu.State("total", pu.i32, (1000,))
    added, out = pu.Func("added", updates=total), pu.Func("out", (1000,))
    added[i] += a[i] * pu.Param("gain", pu.i32)
    out[i] = added[i]
    run, ramp = pu.compile(out, device=staged), np.arange(1000, dtype=np.int32)
    kept = {}
    for step in range(1, 200):
        result = (run if step % 50 == 0 else run.submit)(ramp + step, step)
        kept |= {step: result} if step % 7 == 0 else {}
    del run
    gc.collect()
    for step, result in kept.items():
        assert_array_equal(result.result(), sum((ramp + n) * n for n in range(1, step + 1)))
