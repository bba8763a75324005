"""Entries and their state: what calls see, and what is refused."""

import numpy as np
import pumice as pu
import pytest
from modules.support import WIDTH, counter, decoded, decoder, i, j, random_tokens, weights, x
from numpy.testing import assert_allclose, assert_array_equal

VALUES = np.arange(4, dtype=np.float32)


@pytest.fixture(params=["compiled", "cached", "saved"])
def running(request, device, tmp_path):
    if request.param == "saved":
        pu.build(counter()).save(tmp_path / "counter.pmx")
        return pu.load(tmp_path / "counter.pmx", device=device)
    if request.param == "cached":
        pu.compile(counter(), device=device)
    return pu.compile(counter(), device=device)


def test_entries_share_state_that_can_be_read_written_and_reset(running, device):
    assert list(running) == ["add", "read"] and list(running.state) == ["total"]
    assert running["read"]().tolist() == [14] * 4
    assert running["add"](VALUES) is running.state["total"]
    running["add"](a=device.array(VALUES))
    assert_array_equal(running["read"](), 2 * (7 + 2 * VALUES))
    assert_array_equal(running.state["total"], 7 + 2 * VALUES)
    for value in (-VALUES, device.array(VALUES), running.state["total"]):
        running.state["total"] = value
        assert_array_equal(running["read"](), 2 * np.asarray(value))
    running.reset()
    assert running["read"]().tolist() == [14] * 4


def test_instances_have_their_own_state(running):
    running["add"](VALUES)
    other = running.instance()
    other["add"](10 * VALUES)
    assert_array_equal(running["read"](), 2 * (7 + VALUES))
    assert_array_equal(other["read"](), 2 * (7 + 10 * VALUES))


def test_mistakes_are_named_and_change_nothing(running):
    total = running.state["total"]
    for mistake, message in [
        (lambda: running["sub"], "'counter' has no entry 'sub'. It has add, read."),
        (lambda: running(VALUES), r'as in module\["add"\]'),
        (lambda: running.state["sum"], "has no state 'sum'. It has total."),
        (lambda: running.reset("total", "sum"), "has no state 'sum'"),
        (lambda: running.state.__setitem__("total", VALUES[:3]), r"has shape \(3,\), but \(4,\) is needed"),
        (lambda: running.state.__setitem__("total", np.zeros(4)), "has dtype float64"),
        (lambda: running["add"](VALUES[:3]), r"\(4,\) is needed"),
        (lambda: running["add"](VALUES, out=VALUES.copy()), "updates the state 'total' in place"),
    ]:
        total.copy_from(VALUES)
        with pytest.raises(pu.ArgumentError, match=message):
            mistake()
        assert_array_equal(total, VALUES)
    assert "sub" not in running and running.state.get("sum") is None


def test_measuring_and_inspecting_leave_the_state_alone(device):
    running = pu.compile(counter(), device=device)
    running["add"](VALUES)
    assert running["add"].time(VALUES) > 0 and "1 dispatch" in str(running["add"].explain(VALUES))
    assert_array_equal(running["add"].inspect("added", VALUES), 7 + 2 * VALUES)
    assert_array_equal(running.state["total"], 7 + VALUES)


def test_a_state_may_be_passed_as_an_argument(device):
    a, total = pu.Input("a", pu.f32, (1000,)), pu.State("total", pu.f32, (1000,), init=np.arange(1000))
    added, flipped = pu.Func("added", updates=total), pu.Func("flipped", (1000,))
    added[x] += a[999 - x]
    flipped[x] = total[999 - x]
    both = pu.Pipeline("both", [a], flipped, updates=[added])
    entries = [pu.Pipeline("add", [a], added), pu.Pipeline("flip", [], flipped), both]
    running = pu.compile(pu.Module("m", entries), device=device)
    state = running.state["total"]
    running["flip"](out=state)
    assert_array_equal(state, np.arange(1000)[::-1])
    assert_array_equal(running["add"](state), np.full(1000, 999))
    with pytest.raises(pu.ArgumentError, match="'flipped' and 'total' overlap"):
        running["both"](state, out=state)


@pytest.mark.parametrize("name", ["device", "staged", "swiftshader"])
def test_initial_values_of_every_kind(request, name):
    inits = {pu.u8: 200, pu.i16: -3, pu.f16: 0.5, pu.bf16: -2, pu.i64: -(2**40), pu.c64: 1 + 2j, pu.bool_: True}
    inits |= {pu.f32: [1, 2, 3], pu.i32: np.arange(15).reshape(5, 3), pu.u64: 0}
    states = [pu.State(f"s_{dtype}", dtype, (5, 3), init) for dtype, init in inits.items()]
    copies = [pu.Func("copy", (5, 3)) for _ in states]
    for copy, state in zip(copies, states):
        copy[i, j] = state[i, j]
    running = pu.compile(copies, device=request.getfixturevalue(name))
    for state in states:
        running.state[state.name] = np.ones((5, 3), state.dtype.numpy)
    running.reset()
    for got, (dtype, init) in zip(running(), inits.items()):
        assert_array_equal(got, np.broadcast_to(np.array(init).astype(dtype.numpy), (5, 3)), strict=True)


def test_prefill_then_decode(device):
    running, tokens = pu.compile(decoder(room=8), device=device, estimates={"T": 5}), random_tokens(9)
    assert running["prefill"](tokens[:5]) == ()
    for count in (6, 7, 8):
        assert_allclose(running["decode"](tokens[count - 1]), decoded(tokens[:count], weights()), rtol=1e-3, atol=1e-3)
    with pytest.raises(pu.ArgumentError, match="the cache is full"):
        running["decode"](tokens[8])
    running.state["position"] = np.int32(7)
    assert running["decode"].time(tokens[8]) > 0
    running.reset("position")
    assert_allclose(running["decode"](tokens[0]), decoded(tokens[:1], weights()), rtol=1e-3, atol=1e-3)


def test_a_decode_step_moves_only_its_token_and_result_and_is_recorded_once(staged, traffic):
    running = pu.compile(decoder(room=512), device=staged)
    traffic.clear()
    for token in random_tokens(20):
        running["decode"](token)
    assert (traffic.recordings, traffic.copied) == (1, 2 * 4 * WIDTH + 4)
    assert traffic.dispatches <= 5


def test_a_row_of_a_device_array_is_written_in_place(staged, traffic):
    cache, row, at = pu.Input("cache", pu.f16, ("N", 7)), pu.Input("row", pu.f16, (7,)), pu.Param("at", pu.i32)
    written = pu.Func("written", updates=cache)
    written[at, j] = row[j]
    write, rows = pu.compile(written, device=staged), np.arange(70, dtype=np.float16).reshape(10, 7)
    array, on_device = staged.array(np.zeros((1001, 7), np.float16)), staged.empty(7, pu.f16)
    for position, values in enumerate(rows):
        on_device.copy_from(values)
        traffic.clear()
        write(array, on_device, position)
        assert (traffic.copied, traffic.recordings) == (0, position == 0)
    assert [step.grid for step in write.profile(array, on_device, 0).steps] == [(1, 1, 1)]
    assert_array_equal(array.numpy(), np.pad(rows, ((0, 991), (0, 0))))


def attention_in_three_passes(room, window):
    """The scores and the weights are Funcs of their own. The length is a State that the step advances."""
    (h, t, e), d = pu.vars("h t e"), pu.RVar("d", 16)
    query, keys = pu.Input("query", pu.f32, (3, 16)), pu.Input("keys", pu.f32, (3, room, 16))
    longer = pu.Func("longer", updates=pu.State("length", pu.i32, ()))
    longer[()] += 1
    start = pu.maximum(longer[()] - window, 0) if window else 0
    used = pu.RVar("used", longer[()] - start, start=start, max=window or room)
    score, weight = (pu.Func(name, (3, room)) for name in ("score", "weight"))
    top, out = pu.Func("top"), pu.Func("out", (3, 16))
    score[h, t] = pu.sum(query[h, d] * keys[h, t, d], d)
    top[h] = pu.max_over(score[h, used], used)
    weight[h, t] = pu.exp(score[h, t] - top[h])
    out[h, e] = pu.sum(weight[h, used] * keys[h, used, e], used) / pu.sum(weight[h, used], used)
    return pu.Pipeline("step", [query, keys], out)


@pytest.mark.parametrize(("room", "window"), [(1000, 0), pytest.param(512, 20, marks=pytest.mark.slow)])
def test_scores_are_computed_only_for_the_rows_in_use(device, room, window):
    step = pu.compile(attention_in_three_passes(room, window), device=device)
    kernels = {each.name: each for each in step._built().descriptions()}
    assert kernels["score"].used_rows and ("weight" not in kernels or kernels["weight"].used_rows)
    for seed, length in enumerate([1, 2, 31, 32, 33, 64, 65, 257, room - 1, room]):
        query, keys = (np.random.default_rng(seed).random(shape, np.float32) for shape in [(3, 16), (3, room, 16)])
        step.state["length"] = np.array(length - 1, np.int32)
        rows = keys[:, max(length - window, 0) if window else 0 : length].astype(np.float64)
        weights = np.exp(np.einsum("hd,htd->ht", query, rows))
        expected = np.einsum("ht,hte->he", weights / weights.sum(1, keepdims=True), rows)
        assert_allclose(step(query, keys), expected, rtol=1e-4)


def test_bad_definitions_are_refused():
    module, twin = counter(), pu.Func("twin", (4,))
    twin[x] = pu.State("total", pu.f32, (4,))[x]
    (total,), read = module.states, module["read"].outputs[0]
    for mistake, message in [
        (lambda: pu.State("s", pu.f32, ("N",)), "shape of fixed integers"),
        (lambda: pu.State("s", pu.f32, (1 << 16, 1 << 16)), "the limit is"),
        (lambda: pu.State("s", pu.f32, (4,), init=[1, 2]), r"an array of shape \(4,\)"),
        (lambda: pu.State("s", pu.u8, (4,), init=300), "u8 can't hold 300"),
        (lambda: pu.State("s", pu.i32, (4,), init=0.5), "i32 can't hold 0.5"),
        (lambda: pu.State("s", pu.f16, (4,), init=1e9), "fits its type"),
        (lambda: pu.State("s", pu.f32, (4,), init="zero"), "to be a number"),
        (lambda: total.__setitem__(x, 0), "updates=total"),
        (lambda: pu.Pipeline("p", [total], read), "total is a State, which no call passes"),
        (lambda: pu.Pipeline("p", [], read, updates=[twin]), "updates= takes a list of Funcs made with"),
        (lambda: pu.Pipeline("p", [], [read, twin]), "total is already taken"),
        (lambda: pu.Module("m", [read]), "a list of Pipelines"),
        (lambda: pu.Module("m", []), "a list of Pipelines"),
        (lambda: pu.Module("m", [module["add"], module["add"]]), "two entries named add"),
        (lambda: pu.Module("m", [module["add"], pu.Pipeline("p", [], twin)]), "another state named total"),
        (lambda: pu.tune(module, []), "pass an entry"),
    ]:
        with pytest.raises(pu.DefinitionError, match=message):
            mistake()
    for options, message in [
        ({"schedule": {"sub": pu.Schedule()}}, "no entry 'sub'"),
        ({"schedule": pu.Schedule()}, "schedules by entry"),
        ({"estimates": {"T": 1}}, "No entry of counter"),
        ({"target": []}, "at least one target"),
    ]:
        with pytest.raises(pu.ArgumentError, match=message):
            pu.build(module, **options)


def test_old_values_are_read_before_the_update_unless_that_is_impossible(staged, traffic):
    cache, position = pu.State("cache", pu.i32, (100, 8), init=3), pu.State("position", pu.i32, ())
    stepped, written = pu.Func("stepped", updates=position), pu.Func("written", updates=cache)
    at, before, both = pu.clamp(position[()], 0, 99), pu.Func("before", (8,)), pu.Func("both", (8,))
    stepped[()] = position[()] + 1
    written[at, j] = cache[at, j] + j
    before[j] = cache[at, 7 - j]
    both[j] = written[at, j] * cache[at, j]
    ahead = pu.Func("ahead", (8,))
    ahead[j] = cache[pu.clamp(stepped[()], 0, 99), j]
    for last, copied, wanted in [(before, 0, [3] * 8), (ahead, 4, [3] * 8), (both, 3200, 3 * (3 + np.arange(8)))]:
        run, out = pu.compile([stepped, written, last], device=staged), staged.empty(8, pu.i32)
        traffic.clear()
        for _ in range(2):
            run(out=(None, None, out))
        assert traffic.copied == copied
        assert_array_equal(out, wanted)
        assert_array_equal(run.state["cache"][:3], [3 + np.arange(8), 3 + np.arange(8), [3] * 8])
