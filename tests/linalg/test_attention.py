from dataclasses import replace
from functools import partial

import numpy as np
import pumice as pu
import pytest
from dumps import ir_after
from linalg.references import attended
from pumice.apps.linalg import Attention
from pumice.runtime.execution.executable import Executable
from pumice.runtime.profiles import PROFILES


def test_grouped_heads_and_a_mask_that_hides_a_whole_row(run, normal, close):
    arrays = normal(pu.f32, 2, 4, 21, 20), normal(pu.f32, 2, 2, 37, 20), normal(pu.f32, 2, 2, 37, 12)
    mask = normal(pu.f32, 2, 1, 21, 37) > 0
    mask[0, 0, 3], mask[1, 0, 5, :32] = False, False
    result = run(partial(Attention, block=(16, 16)), *arrays, mask, subgroups=2, kernels=1)
    close(result, attended(*arrays, mask))
    assert not result[0, :, 3].any()


def test_an_added_mask_and_large_scores_on_swiftshader(run, normal, close, swiftshader):
    arrays = [normal(pu.f16, 2, n, 16) * np.float16(scale) for n, scale in ((9, 8), (19, 8), (19, 1))]
    mask = normal(pu.f32, 1, 19)
    close(run(partial(Attention, block=(16, 16)), *arrays, mask, on=swiftshader), attended(*arrays, mask))


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (5, 33), (33, 5), (4, 0)])
def test_causal_with_lengths_given_at_the_call(run, normal, close, queries, keys):
    arrays = [normal(pu.f32, 1, n, 8) for n in (queries, keys, keys)]
    shapes = [(1, length, 8) for length in "QKK"]
    result = run(partial(Attention, causal=True, block=(16, 8)), *arrays, shapes=shapes, subgroups=2, kernels=1)
    close(result, attended(*arrays, causal=True))


def test_causal_attention_that_needs_only_its_first_block(run, normal, close):
    arrays = [normal(pu.f32, 1, n, 8) for n in (2, 40, 40)]
    close(run(partial(Attention, causal=True, block=(8, 8)), *arrays), attended(*arrays, causal=True))


def test_causal_attention_never_reads_later_blocks(run, normal, close):
    query, key, value = (normal(pu.f32, 1, 32, 8) for _ in range(3))
    expected = attended(query, key, value, causal=True)
    value[:, 16:] = np.nan
    close(run(partial(Attention, causal=True, block=(16, 8)), query, key, value)[:, :16], expected[:, :16])


@pytest.mark.parametrize("quirks", [frozenset(), frozenset({"hidden_fragments"})], ids=["direct", "through shared"])
def test_on_matrix_units_whatever_their_layout(device, normal, close, quirks):
    arrays = [normal(pu.f16, 2, n, 16) for n in (19, 35, 35)]
    inputs = [pu.Input(name, pu.f16, array.shape) for name, array in zip("qkv", arrays)]
    attention, target = (
        Attention(*inputs, block=(2 * device.target.matrix_shapes[0].rows, 16)),
        replace(device.target, quirks=device.target.quirks | quirks),
    )
    program = pu.build(attention.out, schedule=attention.schedule(target, subgroups=2), target=target)
    assert "cooperative_matrix" in program.kernels[0].features
    close(Executable(program, device)(*arrays), attended(*arrays))


def test_the_maximum_of_a_tiles_row_keeps_a_nan(device, normal):
    values = normal(pu.f32, 8, 32)
    values[1, 0], values[2, 31], values[3], values[4, 7] = np.nan, np.nan, -np.inf, np.inf
    source, (i, j, block), r = pu.Input("source", pu.f32, values.shape), pu.vars("i j block"), pu.RVar("r", 32)
    blank, k = pu.Input("blank", pu.f32, (32, 32)), pu.RVar("k", 32)
    zeros, top, out = pu.Func("zeros"), pu.Func("top"), pu.Func("out", (8, 32))
    zeros[i, j] = pu.sum(blank[i, k] * blank[k, j], k)
    top[i] = pu.max_over(source[i, r] + zeros[i, r], r)
    out[i, j] = top[i]
    s = pu.Schedule()
    s[out].split(i, block, i, 8).gpu_blocks(block).gpu_matrix(i, j)
    s[zeros].compute_at(out, block).store_in("register").update(0).tensorize(i, j, k, False, (1, 1))
    s[top].compute_at(out, block).store_in("register").update(0).gpu_matrix(i, r)
    compiled = pu.compile(pu.Pipeline("tops", [source, blank], out), schedule=s, device=device)
    np.testing.assert_array_equal(compiled(values, np.zeros((32, 32), np.float32))[:, 0], values.max(axis=1))


@pytest.mark.parametrize("is_written", [True, False], ids=["written", "automatic"])
@pytest.mark.parametrize(
    ("dtype", "head", "causal"),
    [(pu.f32, 64, True), (pu.f32, 24, False), pytest.param(pu.f16, 64, False, marks=pytest.mark.slow)],
)
def test_within_the_portable_targets_16_kib(device, normal, close, dtype, head, causal, is_written):
    arrays = [normal(dtype, 2, n, head) for n in (37, 70, 70)]
    inputs = [pu.Input(name, dtype, array.shape) for name, array in zip("qkv", arrays)]
    attention = Attention(*inputs, causal=causal)
    schedule = attention.schedule(pu.Target.portable()) if is_written else None
    program = pu.build(pu.Pipeline("attention", inputs, attention.out), schedule=schedule, checked=True)
    assert len(program.kernels) == 1
    close(Executable(program, device)(*arrays), attended(*arrays, causal=causal))


def test_heads_that_cant_be_shared_are_refused():
    query, key = pu.Input("q", pu.f16, (3, 8, 16)), pu.Input("k", pu.f16, (2, 8, 16))
    with pytest.raises(pu.DefinitionError, match="3 heads can't share the 2 of k"):
        Attention(query, key, key)


@pytest.mark.parametrize(
    ("target", "dtype", "depth"),
    [("nvidia-hopper", dtype, depth) for dtype in (pu.f16, pu.bf16, pu.f32) for depth in (40, 128)]
    + [("portable", pu.f16, 64), ("portable", pu.f32, 32), ("portable", pu.f32, 64), ("portable", pu.f32, 128)],
    ids=str,
)
def test_the_schedule_fits_the_target(target, dtype, depth):
    operand, target = pu.Input("x", dtype, (2, 300, depth)), PROFILES[target]
    attention = Attention(operand, operand, operand, causal=True)
    (kernel,) = pu.build(attention.out, schedule=attention.schedule(target), target=target).kernels
    assert kernel.shared_bytes <= target.max_shared_bytes


@pytest.mark.parametrize("causal", [False, True])
def test_a_length_from_memory_hides_the_other_keys(device, normal, close, causal):
    arrays = [normal(pu.f32, 1, n, 8) for n in (20, 70, 70)]
    inputs, length = [pu.Input(name, pu.f32, x.shape) for name, x in zip("qkv", arrays)], pu.Input("n", pu.i32, ())
    attention = Attention(*inputs, causal=causal, block=(16, 8), length=length[()])
    compiled = pu.compile(
        pu.Pipeline("attend", [*inputs, length], attention.out), schedule=attention.schedule(device.target, 2)
    )
    for used in 70, 17, 1:
        for array in arrays[1:]:
            array[:, used:] = np.nan
        close(
            compiled(*arrays, np.array(used, np.int32)),
            attended(arrays[0], *[x[:, :used] for x in arrays[1:]], causal=causal),
        )


def test_the_loop_over_keys_ends_at_a_length_from_memory():
    inputs = [pu.Input(name, pu.f32, (length, 16)) for name, length in zip("qkv", (32, 8192, 8192))]
    text = ir_after(
        "emit_kernels", Attention(*inputs, length=pu.Input("used", pu.i32, ())[()]).out, target="nvidia-hopper"
    )
    assert any("for step" in line and "used[0]" in line for line in text.split("\n"))


def test_the_gradient_for_the_queries_needs_no_schedule(device, normal):
    arrays = [normal(pu.f16, 2, length, 16) for length in (20, 70, 70)]
    inputs = [pu.Input(name, pu.f16, array.shape) for name, array in zip("qkv", arrays)]
    out, loss = Attention(*inputs).out, pu.Func("loss", ())
    everywhere = [pu.RVar(f"r{axis}", extent) for axis, extent in enumerate(out.shape)]
    loss[()] = pu.sum(pu.cast(pu.f32, out[tuple(everywhere)]), *everywhere)
    gradient = pu.Pipeline("gradient", inputs, pu.grad(loss, inputs[0]))

    query, key, value = (array.astype(np.float64) for array in arrays)
    weights = np.exp(query @ key.mT / 4)
    weights /= weights.sum(-1, keepdims=True)
    gains = value.sum(-1)[:, None]
    expected = weights * (gains - (weights * gains).sum(-1, keepdims=True)) @ key / 4
    np.testing.assert_allclose(pu.compile(gradient, device=device)(*arrays), expected, rtol=0, atol=0.01)
    assert pu.build(gradient, target="nvidia-hopper").kernels


@pytest.mark.parametrize(
    ("batch", "queries", "causal", "rows"),
    [(256, 257, False, 48), (256, 257, True, 64), (256, 197, False, 64), (2048, 30, False, 32), (12, 257, False, 32)],
)
def test_the_automatic_tile_has_48_rows_only_where_that_saves_padding(batch, queries, causal, rows):
    out = Attention(*[pu.Input(name, pu.f16, (batch, queries, 64)) for name in "qkv"], causal=causal).out
    assert f"({rows}, 32, 64)" in pu.autoschedule(out, target="nvidia-hopper").to_text(out)
