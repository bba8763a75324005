"""Modules from C: entries, state, instances, variants, and where their weights come from."""

import ctypes as c
import dataclasses
import functools
import os

import numpy as np
import pumice as pu
import pytest
from aot import everything
from aot.support import (
    ARGUMENT,
    FORMAT,
    UNSUPPORTED,
    CError,
    CreateOptions,
    LoadOptions,
    assert_same_bits,
    described,
    frozen,
    run,
    spied,
)
from aot.test_bundles import comparisons, runner
from modules.support import GROWING, WIDTH, counter, decoded, decoder, growing_step, i, j, random_tokens, weights
from numpy.testing import assert_allclose, assert_array_equal
from pumice.runtime.dtypes import ARRAY_DTYPES, from_numpy

TOKENS = random_tokens(600)


@functools.cache
def built(make, **options):
    return pu.build(make(**options))


def with_options(**options):
    return CreateOptions(c.sizeof(CreateOptions), **options)


def assert_decodes(module, tokens):
    assert_allclose(module["decode"](tokens[-1]), decoded(tokens, weights()), rtol=1e-3, atol=1e-3)


def test_instances_share_weights_and_keep_their_own_state(each_c_device):
    first = each_c_device.load(built(decoder, room=8))
    second = first.instance()
    first["prefill"](TOKENS[:3])
    second["prefill"](TOKENS[10:15])
    for step in range(1, 4):
        assert_decodes(first, TOKENS[: 3 + step])
        assert_decodes(second, TOKENS[10 : 15 + step])
    first.destroy()
    with pytest.raises(CError, match="the cache is full") as caught:
        second["decode"](TOKENS[0])
    assert caught.value.status == ARGUMENT
    second.call("reset", None)
    assert_decodes(second, TOKENS[:1])
    assert_decodes(second.instance(), TOKENS[5:6])


def test_weights_are_stored_and_uploaded_once_and_a_step_moves_only_its_token(open_c, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_QUIRKS", "staged_transfers")
    pu.build(decoder(), target=["nvidia-hopper", "portable"]).save(tmp_path / "decoder.pmx")
    spy, device = spied(open_c)
    module = device.load(pu.aot.read(tmp_path / "decoder.pmx").program, embed_weights=False)
    assert module.header.with_suffix(".weights").stat().st_size == sum(spy.copied) == weights().nbytes
    spy.allocated.clear()
    module.instance()
    assert 4 * 32 * WIDTH < sum(spy.allocated) <= 4 * 32 * WIDTH + 4096
    spy.copied.clear()
    for step in range(1, 20):
        assert_decodes(module, TOKENS[:step])
    assert len(spy.recorded) == 1 and sorted(spy.copied) == [4, 4 * WIDTH, 4 * WIDTH]  # the last two are the token's


def test_entries_share_a_constant_texture_and_outlive_each_others_growth(open_c):
    spy, device = spied(open_c)
    device.load(frozen())
    alone = len(spy.allocated)
    module = device.load(pu.ModuleProgram("pair", {name: dataclasses.replace(frozen(), name=name) for name in "ab"}))
    assert len(spy.allocated) == 2 * alone
    for entry, m in [("a", 10), ("b", 600_000), ("a", 10)]:  # The second replaces the memory that the first used.
        assert_same_bits(module[entry](*everything.arguments(m=m)), everything.expected(*everything.arguments(m=m)))


def test_a_pipeline_with_state_of_every_type_is_reset_read_and_written(each_c_device):
    initial = {f"filled {dtype}": np.full(37, 3, dtype.numpy) for dtype in ARRAY_DTYPES.values()}
    initial |= {"ramp": np.arange(15, dtype=np.int16).reshape(3, 5), "one": np.array(-0.0, np.float32)}
    program = stateful(tuple((name, array.dtype, array.shape, array.tobytes()) for name, array in initial.items()))
    handle = each_c_device.load(program).owner
    for name, array in initial.items():
        assert_same_bits(handle.read(name), array)
        handle.write(name, np.zeros_like(array))
    handle.call("reset", b"ramp")
    assert_same_bits(handle.read("ramp"), initial["ramp"])
    assert not handle.read("filled f64").any()

    ramp, buffer = initial["ramp"], each_c_device.buffer(np.arange(100, 132, dtype=np.int16))
    handle.write("ramp", described(ramp, buffer, 2))
    handle.call("run")
    handle.call("state_read", b"ramp", c.byref(described(ramp, buffer, 32)))
    assert_array_equal(each_c_device.read(buffer, np.empty(32, np.int16)), [*range(100, 116), *range(102, 117), 131])
    handle.call("reset", None)
    assert_same_bits(tuple(map(handle.read, initial)), tuple(initial.values()))


@functools.cache
def stateful(states):
    """Adds 1 to `ramp`. The other states are added to the program afterwards, since no kernel has to use them."""
    specs = {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in states}
    stepped = pu.Func("stepped", updates=pu.State("ramp", pu.i16, (3, 5), init=specs.pop("ramp")))
    stepped[i, j] += 1
    program = pu.build(stepped)
    others = [
        dataclasses.replace(program.states[0], name=name, dtype=from_numpy(a.dtype), shape=a.shape, init=a.flat[0][...])
        for name, a in specs.items()
    ]
    return dataclasses.replace(program, states=(*program.states, *others))


def test_wrong_states_are_refused_and_change_nothing(c_device, open_c):
    module, good = c_device.load(built(counter)), np.ones(4, np.float32)
    for name, array, message in [
        ("totl", good, r"'counter' has no state 'totl'\. Choose from: 'total'\."),
        ("total", good[:3], r"dtype f32 and shape \(3,\), but f32 and \(4,\) are needed"),
        ("total", good.reshape(4, 1), r"shape \(4, 1\), but"),
        ("total", good.view(np.int32), "dtype i32"),
        ("total", None, "is NULL"),
        ("total", described(good, c_device.buffer(good), 4), "needs 16 bytes at offset 4"),
        ("total", described(good, open_c().buffer(good)), "another device"),
    ]:
        with pytest.raises(CError, match=message) as caught:
            module.write(name, array)
        assert c_device.errors.pop() == (ARGUMENT, str(caught.value)) and not c_device.errors
    for mistake in (lambda: module.call("reset", b"totl"), lambda: module["add"](good[:3])):
        with pytest.raises(CError):
            mistake()
    assert_array_equal(module["read"](), [14] * 4)


def test_the_first_variant_that_fits_is_loaded(open_c):
    def needing(feature, name):
        kernels = [dataclasses.replace(kernel, features=frozenset({feature})) for kernel in frozen().kernels]
        return dataclasses.replace(frozen(), kernels=tuple(kernels), target=pu.Target(name=name))

    program = dataclasses.replace(needing("time_travel", "future"), fallbacks=(needing("int64", "wide"), frozen()))
    for name, options, target in [
        (b"lavapipe", None, "wide"),
        (b"SwiftShader", None, frozen().target.name),
        (b"lavapipe", with_options(target=frozen().target.name.encode()), frozen().target.name),
    ]:
        loaded = open_c(name=name).load(program, options)
        assert loaded.owner.target == target
        assert_same_bits(loaded(*everything.arguments()), everything.expected(*everything.arguments()))
    with pytest.raises(CError, match=r"wasn't built for the target 'past'.*future, wide"):
        open_c().load(program, with_options(target=b"past"))
    with pytest.raises(CError, match=r"(?s)'future', it needs.*time_travel.*'wide', it needs.*int64") as caught:
        open_c(name=b"SwiftShader").load(dataclasses.replace(program, fallbacks=program.fallbacks[:1]))
    assert caught.value.status == UNSUPPORTED


def test_weights_come_from_a_descriptor_and_an_offset_past_4_gib(c_device, tmp_path):
    def load(**options):
        return c_device.load(built(decoder, room=8), with_options(**options), embed_weights=False)

    stored = c_device.load(built(decoder, room=8), embed_weights=False).header.with_suffix(".weights").read_bytes()
    offset, path = (5 << 30) + 3, tmp_path / "größe.apk"
    with path.open("w+b") as file:
        os.pwrite(file.fileno(), stored + b"the next asset", offset)  # The file is sparse.
        given = {"has_weights_descriptor": True, "weights_descriptor": file.fileno()}
        assert_decodes(load(**given, weights_offset=offset), TOKENS[:1])
        assert_decodes(load(load=LoadOptions(os.fsencode(path)), weights_offset=offset), TOKENS[:1])
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 0
        for options, status, message in [
            ({"weights_offset": offset - 1}, FORMAT, f"at offset {offset - 1} are damaged"),
            ({"weights_offset": offset + 100}, FORMAT, "are damaged"),
            ({"weights_offset": 2**64 - 1}, FORMAT, "are damaged"),
            ({"weights_descriptor": -1}, FORMAT, "can't be read from descriptor -1"),
            ({"load": LoadOptions(b"other")}, ARGUMENT, "Set only one"),
        ]:
            with pytest.raises(CError, match=message) as caught:
                load(**given | options)
            assert caught.value.status == status
    with pytest.raises(CError, match=r"Set it to sizeof\(pumice_create_options\)"):
        c_device.load(built(decoder, room=8), CreateOptions(), embed_weights=False)


def attention(by_param):
    """Its scores are stored, so the length sizes a temporary, a grid and an output."""
    keys, query = pu.Input("keys", pu.f32, ("N", WIDTH)), pu.Input("query", pu.f32, (WIDTH,))
    length = pu.Param("length", pu.i32) if by_param else keys.shape[0]
    k, t = pu.RVar("k", WIDTH), pu.RVar("t", length)
    score, out, squares = pu.Func("score"), pu.Func("out", (WIDTH,)), pu.Func("squares", (length,))
    score[i] = pu.sum(keys[i, k] * query[k], k)
    out[j] = pu.sum(score[t] * keys[t, j], t)
    squares[i] = score[i] * score[i]
    return pu.Pipeline("attention", [keys, query, *([length] if by_param else [])], [out, squares])


@pytest.mark.parametrize(("kind", "quirks"), [("param", ""), ("host", "staged_transfers"), ("buffer", "")])
def test_a_growing_length_records_nothing_anew(open_c, monkeypatch, kind, quirks):
    monkeypatch.setenv("PUMICE_QUIRKS", quirks)
    spy, device = spied(open_c)
    loaded, cache = device.load(built(attention, by_param=kind == "param")), device.buffer(TOKENS)

    def check(length):
        keys = described(TOKENS if kind == "param" else TOKENS[:length], None if kind == "host" else cache)
        out, squares = loaded(keys, TOKENS[0], *([length] if kind == "param" else []))
        score = TOKENS[:length].astype(np.float64) @ TOKENS[0]
        assert_allclose(out, score @ TOKENS[:length], rtol=1e-3, atol=1e-2)
        assert_allclose(squares, score**2, rtol=1e-3, atol=1e-2)

    for length in [2, 3, *range(4, 500, 37), 1, 0, 500]:
        check(length)
    assert len(spy.recorded) == 2
    for _ in range(70):  # A length that stays gets an exact recording, and the other is kept.
        check(77)
    check(78)
    assert len(spy.recorded) == 3


@pytest.mark.parametrize("kind", GROWING)
def test_a_decode_step_is_recorded_once_whatever_its_length_sets(open_c, kind):
    (spy, device), (pipeline, schedule) = spied(open_c), growing_step(kind)
    step, rows = device.load(pu.build(pipeline, schedule=schedule)), np.zeros((300, 4), np.float32)
    cache = device.buffer(rows)
    for n in (*range(1, 36), 97, 300, 36):
        rows[n - 1] = TOKENS[n, :4]
        given = {"mask": np.ones(n, np.float32), "copy": described(rows[:n], cache)}.get(kind, n)
        assert_allclose(step(rows[n - 1], given)[0], (rows[:n] ** 2).sum(0), rtol=1e-5)
        assert len(spy.recorded) == 1


def test_a_bundle_of_a_module_replays_its_entries_in_order(toolchain, c_environment, device, tmp_path):
    a = np.float32([1, 2, 3, 4])
    calls = [("add", {"a": a}, 7 + a), ("read", {}, 14 + 2 * a), ("add", {"a": a}, 7 + a)]
    examples = [pu.aot.Example(arguments, expected, entry=entry) for entry, arguments, expected in calls]
    built(counter).save(tmp_path / "counter.pmx", examples=examples)
    report = pu.aot.verify(tmp_path / "counter.pmx", device=device)
    done = run(runner(toolchain, *pu.aot.read(tmp_path / "counter.pmx"), tmp_path), tmp_path, check=False)
    assert [each.wrong for each in report.comparisons] == [0, 0, 4]
    assert done.returncode == 1 and comparisons(done.stdout) == comparisons(report)


@pytest.mark.slow
def test_a_model_of_over_4_gib(c_device):
    count, pieces = 30 << 20, 36  # Each piece fits the smallest binding that a device may have.
    tables = [
        pu.deferred_constant(functools.partial(np.full, count, n, np.int32), pu.i32, (count,)) for n in range(pieces)
    ]
    at, entries = pu.Param("at", pu.i32), []
    for number, table in enumerate(tables):
        out = pu.Func("out", (1,))
        out[i] = table[pu.clamp(at, 0, count - 1)]
        entries.append(pu.Pipeline(f"piece{number}", [at], out))
    module = c_device.load(pu.build(pu.Module("large", entries)))
    stored = module.header.with_suffix(".weights")
    size = stored.stat().st_size
    stored.unlink()
    assert size > 1 << 32 and [module[f"piece{n}"](count - 1)[0] for n in range(pieces)] == list(range(pieces))
