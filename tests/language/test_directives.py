"""Each directive leaves the result alone, at sizes that no tile divides, and has its effect on the Program."""

from types import SimpleNamespace

import numpy as np
import pumice as pu
import pytest

y, x, yo, xo, yi, xi, t, u, v, ko, ki = pu.vars("y x yo xo yi xi t u v ko ki")


def tiled(stage, rows=4, columns=8, **options):
    return stage.gpu_tile((y, x), (yo, xo), (yi, xi), (rows, columns), **options)


@pytest.fixture
def blur(integers):
    img = pu.Input("img", pu.i32, ("H", "W"))
    edge, rows, out = pu.repeat_edge(img), pu.Func("rows"), pu.Func("out", img.shape)
    rows[y, x] = edge[y, x - 1] + 2 * edge[y, x + 1]
    out[y, x] = rows[y - 1, x] + 3 * rows[y + 1, x]
    data = integers(19, 37)
    padded = np.pad(data, 1, "edge")
    across = padded[:, :-2] + 2 * padded[:, 2:]
    return SimpleNamespace(img=img, rows=rows, out=out, data=data, expected=across[:-2] + 3 * across[2:])


LOOPS = {
    "none": lambda out: out,
    "gpu_tile": tiled,
    "shift": lambda out: tiled(out, tail="shift"),
    "tile": lambda out: out.tile((y, x), (yo, xo), (yi, xi), (3, 5)).gpu_blocks(yo, xo).gpu_threads(xi),
    "split twice": lambda out: out.split(x, xo, xi, 10).split(xi, u, v, 3).gpu_blocks(y, xo).gpu_threads(u),
    "fuse": lambda out: out.fuse(y, x, t).gpu_tile(t, u, v, 64),
    "reorder": lambda out: out.reorder(x, y).gpu_tile((x, y), (xo, yo), (xi, yi), (2, 16)),
    "unroll": lambda out: tiled(out.unroll(x, 3)),
    "vectorize": lambda out: tiled(out.vectorize(x, 4)),
    "odd vector": lambda out: tiled(out.vectorize(x, 7)),
    "blocks only": lambda out: out.gpu_blocks(y, x),
    "subgroups": lambda out: (
        out.tile((y, x), (yo, xo), (yi, xi), (2, 4)).gpu_blocks(yo, xo).gpu_subgroups(yi).gpu_lanes(xi)
    ),
}


@pytest.mark.parametrize("directives", LOOPS.values(), ids=LOOPS)
def test_reshaping_loops(check, blur, directives):
    s = pu.Schedule()
    directives(s[blur.out])
    assert len(check(blur.out, s, blur.expected, blur.data).kernels) == 1


def shared(rows, out):
    return rows.compute_at(out, xo).gpu_threads(y, x)


# The producer's directives, how many kernels result, and whether they use shared memory and images.
PLACES = {
    "inline": (lambda rows, out: rows.compute_inline(), 1, False, False),
    "root": (lambda rows, out: rows.compute_root(), 2, False, False),
    "root, rounded": (lambda rows, out: tiled(rows.compute_root().store_in("buffer"), tail="round"), 2, False, False),
    "root, transposed": (lambda rows, out: rows.compute_root().reorder_storage(x, y), 2, False, False),
    "texture": (lambda rows, out: rows.compute_root().store_in("texture"), 3, False, True),
    "block": (shared, 1, True, False),
    "block, padded": (lambda rows, out: shared(rows, out).store_in("shared").pad_storage(x, 1), 1, True, False),
    "block, transposed": (lambda rows, out: shared(rows, out).reorder_storage(x, y), 1, True, False),
    "block, serial": (lambda rows, out: rows.compute_at(out, xo).store_in("shared"), 1, True, False),
    "thread": (lambda rows, out: rows.compute_at(out, xi).store_in("register"), 1, False, False),
}


@pytest.mark.parametrize(("directives", "kernels", "uses_shared", "uses_images"), PLACES.values(), ids=PLACES)
def test_placing_a_producer(check, blur, directives, kernels, uses_shared, uses_images):
    s = pu.Schedule()
    tiled(s[blur.out])
    directives(s[blur.rows], blur.out)
    program = check(blur.out, s, blur.expected, blur.data)
    assert any(kernel.shared_bytes for kernel in program.kernels) == uses_shared
    assert (len(program.kernels), bool(program.images)) == (kernels, uses_images)


def test_a_sliding_window(check, blur):
    s = pu.Schedule()
    s[blur.out].tile((y, x), (yo, xo), (yi, xi), (5, 8)).reorder(xi, yi).gpu_blocks(yo, xo).gpu_threads(xi)
    s[blur.rows].store_at(blur.out, xi).compute_at(blur.out, yi)
    check(blur.out, s, blur.expected, blur.data)


def test_staging_an_input(check, blur):
    s = pu.Schedule()
    tiled(s[blur.out])
    shared(s[s.stage(blur.img, vars=(y, x))], blur.out)
    assert check(blur.out, s, blur.expected, blur.data).kernels[0].shared_bytes


@pytest.mark.parametrize("width", [36, 37])
def test_specialize(check, integers, width):
    a, out, s = pu.Input("a", pu.i32, ("H", "W")), pu.Func("out", ("H", "W")), pu.Schedule()
    out[y, x] = a[y, x] + x
    tiled(s[out].specialize(a.shape[1] % 4 == 0).vectorize(x, 4))
    tiled(s[out])
    data = integers(5, width)
    assert len(check(out, s, data + np.arange(width), data).kernels) == 2


def test_compute_with(check, integers):
    a, low, high = pu.Input("a", pu.i32, ("H", "W")), pu.Func("low", ("H", "W")), pu.Func("high", ("H", "W"))
    low[y, x], high[y, x] = a[y, x] - 1, a[y, x] + 1
    s, data = pu.Schedule(), integers(9, 11)
    tiled(s[low])
    tiled(s[high]).compute_with(low, xi)
    assert len(check([low, high], s, (data - 1, data + 1), data).kernels) == 1


@pytest.fixture
def product(integers):
    a, b, k = pu.Input("a", pu.f32, ("M", "K")), pu.Input("b", pu.f32, ("K", "N")), pu.RVar("k", "K")
    c, out = pu.Func("c"), pu.Func("out", ("M", "N"))
    c[y, x] = pu.sum(a[y, k] * b[k, x], k)
    out[y, x] = c[y, x] - 7
    data = integers(21, 29, dtype=np.float32), integers(29, 19, dtype=np.float32)
    return SimpleNamespace(a=a, b=b, k=k, c=c, out=out, data=data, expected=data[0] @ data[1] - 7)


@pytest.mark.parametrize("buffers", [0, 1, 2])
def test_cooperative_staging_around_register_tiles(check, product, buffers):
    p, s = product, pu.Schedule()
    tiled(s[p.out].tile((y, x), (y, x), (u, v), (2, 2)), 4, 4).unroll(u).unroll(v)
    s[p.c].compute_at(p.out, xi).unroll(y).unroll(x)
    s[p.c].update().split(p.k, ko, ki, 8).reorder(ko, ki, y, x).unroll(y).unroll(x)
    for operand in (p.a, p.b):
        slab = s[s.stage(operand, in_=p.c, vars=(y, x))].compute_at(p.c, ko).store_in("shared").gpu_threads(y, x)
        if buffers:
            slab.pipeline(buffers)
    for_short_and_long_sums = check(p.out, s, p.expected, *p.data).kernels
    assert [kernel.shared_bytes for kernel in for_short_and_long_sums] == [2 * 8 * 8 * 4 * max(buffers, 1)] * 2


def test_distributed_registers(check, product):
    p, s = product, pu.Schedule()
    s[p.c].compute_at(p.out, xo).store_in("register")
    s[p.out].tile((y, x), (yo, xo), (y, x), (4, 16)).gpu_blocks(yo, xo)
    for stage in (s[p.out], s[p.c], s[p.c].update()):
        stage.split(x, u, x, 8).reorder(x, u).unroll(u).gpu_threads(y, x)
    (kernel,) = check(p.out, s, p.expected, *p.data).kernels
    assert not kernel.shared_bytes


def test_epilogue_of(check, product):
    p, s = product, pu.Schedule()
    tiled(s[p.c].compute_root().update())
    s[p.out].epilogue_of(p.c)
    assert len(check(p.out, s, p.expected, *p.data).kernels) == 1


def test_tensorize(check, integers):
    a, b, k = pu.Input("a", pu.f16, (32, 48)), pu.Input("b", pu.f16, (48, 16)), pu.RVar("k", 48)
    c, s = pu.Func("c", (32, 16)), pu.Schedule()
    c[y, x] = pu.sum(pu.cast(pu.f32, a[y, k]) * pu.cast(pu.f32, b[k, x]), k)
    update = s[c].update().tile((y, x, k), (yo, xo, ko), (yi, xi, ki), (16, 16, 16))
    update.gpu_blocks(yo).gpu_subgroups(xo).tensorize(yi, xi, ki)
    left, right = integers(32, 48, dtype=np.float16), integers(48, 16, dtype=np.float16)
    check(c, s, left.astype(np.float32) @ right.astype(np.float32), left, right)


@pytest.mark.parametrize("role", ["gpu_threads", "gpu_lanes"])
@pytest.mark.parametrize(("reduce", "reference"), [(pu.sum, np.sum), (pu.max_over, np.max), (pu.argmax, np.argmax)])
def test_a_reduction_over_invocations_is_visible_to_all(check, integers, role, reduce, reference):
    a, k = pu.Input("a", pu.i32, ("H", "W")), pu.RVar("k", "W")
    row, out, s = pu.Func("row"), pu.Func("out", a.shape), pu.Schedule()
    row[y] = reduce(a[y, k], k)
    out[y, x] = a[y, x] - row[y]
    width = 4 if role == "gpu_lanes" else 24
    getattr(s[out].split(x, xo, xi, width).reorder(xi, xo).gpu_blocks(y), role)(xi)
    getattr(s[row].compute_at(out, y).update().split(k, ko, ki, width).reorder(ki, ko), role)(ki)
    data = integers(5, 77) - 20
    assert len(check(out, s, data - reference(data, 1, keepdims=True), data).kernels) == 1


def test_rfactor(check, integers):
    a, k, total, s = pu.Input("a", pu.i32, ("N",)), pu.RVar("k", "N"), pu.Func("total"), pu.Schedule()
    total[()] = 5
    total[()] += a[k]
    partial = s[total].update().split(k, ko, ki, 16).rfactor(ko, t)
    s[partial].compute_root().update().gpu_tile(t, u, v, 8)
    data = integers(1001)
    assert len(check(total, s, data.sum() + 5, data).kernels) >= 2


@pytest.mark.parametrize("dtype", [pu.i32, pu.f32], ids=str)
def test_an_atomic_histogram(check, integers, dtype):
    a, k, counts, s = pu.Input("a", pu.u8, ("N",)), pu.RVar("k", "N"), pu.Func("counts", (256,), dtype), pu.Schedule()
    counts[x] = 0
    counts[a[k]] += 1
    s[counts].update().atomic().gpu_tile(k, ko, ki, 32)
    data = integers(3001, dtype=np.uint8)
    check(counts, s, np.bincount(data, minlength=256).astype(dtype.numpy), data)


def test_atomics_in_shared_memory(check, integers):
    a, k = pu.Input("a", pu.u8, ("H", "W")), pu.RVar("k", "W")
    counts, out, s = pu.Func("counts"), pu.Func("out", ("H", 16)), pu.Schedule()
    counts[y, x] = 0
    counts[y, a[y, k] & 15] += 1
    out[y, x] = counts[y, x]
    s[out].gpu_blocks(y).gpu_threads(x)
    s[counts].compute_at(out, y).store_in("shared").gpu_threads(x)
    s[counts].update().atomic().split(k, ko, ki, 16).gpu_threads(ki)
    data = integers(3, 101, dtype=np.uint8)
    check(out, s, [np.bincount(row, minlength=16) for row in data], data)


@pytest.mark.parametrize("shape", [(13,), (5, 7), (3, 2, 6)])
@pytest.mark.parametrize("dtype", [pu.u8, pu.f16, pu.i32], ids=str)
def test_textures_for_inputs_constants_and_intermediates(check, integers, shape, dtype):
    data, index = integers(*shape, dtype=dtype.numpy), (t, y, x)[-len(shape) :]
    a, table = pu.Input("a", dtype, shape), pu.constant(data * 2)
    both, out, s = pu.Func("both"), pu.Func("out", shape), pu.Schedule()
    both[index] = a[index] + table[index]
    out[index] = both[(*index[:-1], shape[-1] - 1 - x)]
    s[both].compute_root()
    for source in (a, table, both):
        s[source].store_in("texture")
    assert len(check(out, s, data[..., ::-1] * 3, data).images) == 3


@pytest.mark.parametrize("atomic", [False, True])
def test_the_one_inline_reduction_of_an_expression_is_its_update(check, integers, atomic):
    a, k, out, s = pu.Input("a", pu.i32, ("H", "W")), pu.RVar("k", "W"), pu.Func("out", ("H",)), pu.Schedule()
    out[y] = pu.sum(a[y, k], k) // 3
    update = s[out].update(0).split(k, ko, ki, 8).reorder(ki, ko).gpu_blocks(y).gpu_threads(ki)
    if atomic:
        update.atomic()
    data = integers(5, 21)
    kernels = check(out, s, data.sum(1) // 3, data).kernels
    assert (8, 1, 1) in [kernel.workgroup_size for kernel in kernels] and len(kernels) == (3 if atomic else 1)


@pytest.mark.parametrize("value", [-1, 2**40])
def test_a_func_that_only_a_specialization_schedules(check, value):
    p, f, out, s = pu.Param("p", pu.i64), pu.Func("f"), pu.Func("out", (5,)), pu.Schedule()
    f[x] = p + x
    out[x] = f[x + 1]
    s[f].specialize(p > 0).gpu_tile(x, xo, xi, 4)
    check(out, s, np.arange(1, 6) + value, value)


def test_a_root_stage_that_this_call_does_not_need(check):
    f, out, s = pu.Func("f"), pu.Func("out", ("N",)), pu.Schedule()
    f[y] = y + 1
    out[x] = pu.select(x >= 4, f[pu.clamp(x - 2, 0, 7)], 0)
    s[f].compute_root()
    check(out, s, [0, 0, 0], N=3)


@pytest.mark.parametrize("level", [xo, xi], ids=["workgroup", "invocation"])
def test_a_fold_inside_its_consumer(check, integers, level):
    a, k, start, out = pu.Input("a", pu.i32, ("H", "W")), pu.RVar("k", "H"), pu.Func("start"), pu.Func("out", ("W",))
    start[x] = x
    state = pu.fold(k, start, lambda state: 2 * state[x] + a[k, x])
    out[x] = state[x] + 1
    s, data = pu.Schedule(), integers(5, 21)
    s[out].gpu_tile(x, xo, xi, 8)
    s[state].compute_at(out, level)
    assert len(check(out, s, 32 * np.arange(21) + [16, 8, 4, 2, 1] @ data + 1, data).kernels) == 1


def test_a_fold_inside_its_consumer_whose_steps_read_far_away(check, integers):
    a, out, s = pu.Input("a", pu.i32, ("N",)), pu.Func("out", ("N",)), pu.Schedule()
    start = pu.Func("start", a.shape)
    start[x] = a[x]
    state = pu.fold(pu.RVar("k", 2), start, lambda state: state[x] + state[0])
    out[x] = state[pu.maximum(x - 3, 0)]
    s[out].gpu_tile(x, xo, xi, 4)
    s[state].compute_at(out, xo)
    data = integers(21)
    check(out, s, np.pad(data, (3, 0), "edge")[:21] + 3 * data[0], data)


def test_an_update_that_reshapes_only_its_steps_keeps_the_tiling_before_it(check, product):
    p, s = product, pu.Schedule()
    tiled(s[p.c].compute_root(), 2, 8)
    s[p.c].update().split(p.k, ko, ki, 4).unroll(ki)
    s[s.stage(p.a)].compute_at(p.c, ko).store_in("shared")
    kernel = check(p.out, s, p.expected, *p.data).kernels[0]
    assert (kernel.workgroup_size, kernel.shared_bytes) == ((8, 2, 1), 2 * 4 * 4)


@pytest.mark.parametrize("level", [y, x], ids=str)
def test_compute_with_under_the_default_mapping(check, integers, level):
    a, low, high = pu.Input("a", pu.i32, ("H", "W")), pu.Func("low", ("H", "W")), pu.Func("high", ("H", "W"))
    low[y, x], high[y, x] = a[y, x] - 1, a[y, x] + 1
    s, data = pu.Schedule(), integers(9, 11)
    s[high].compute_with(low, level)
    assert len(check([low, high], s, (data - 1, data + 1), data).kernels) == 1


def test_other_spellings_of_associative_updates(check, integers):
    a, k, best, dot = pu.Input("a", pu.f32, ("N",)), pu.RVar("k", "N"), pu.Func("best"), pu.Func("dot")
    best[()], dot[()] = (-1.0, 0), 0.0
    best[()] = pu.when(a[k] > best[()][0], (a[k], k))
    dot[()] = pu.fma(a[k], a[k], dot[()])
    s, data = pu.Schedule(), integers(201, dtype=np.float32)
    for func in (best, dot):
        s[func].update().split(k, ko, ki, 16).gpu_threads(ki)
    check([best, dot], s, (data.max(), data.argmax(), data @ data), data)


def test_rfactor_after_a_split_of_a_var(check, product):
    p, s = product, pu.Schedule()
    tiled(s[p.c].compute_root())
    s[p.c].update().split(x, xo, xi, 3).split(p.k, ko, ki, 4).rfactor(ki, t)
    check(p.out, s, p.expected, *p.data)


def test_what_a_fold_reads_at_its_step_is_there_for_all_steps(check, integers):
    a, k, start, out = pu.Input("a", pu.i32, (6,)), pu.RVar("k", 6), pu.Func("start", (6,)), pu.Func("out", (6,))
    start[x] = x
    state = pu.fold(k, start, lambda state: state[x] + state[k] * a[k])
    out[x] = state[x]
    s, data, expected = pu.Schedule(), integers(6), np.arange(6)
    s[out].gpu_tile(x, xo, xi, 2)
    s[s.stage(a)].compute_at(out, xo)
    s[state].compute_at(out, xo)
    for step in range(6):
        expected += expected[step] * data[step]
    check(out, s, expected, data)


def test_a_root_stage_that_none_of_its_several_readers_needs(check):
    f, r, out, s = pu.Func("f"), pu.RVar("r", "N"), pu.Func("out", ("M",)), pu.Schedule()
    f[x] = x + 1
    out[x] = pu.select(x >= 3, f[x - 3], 7)
    out[0] += f[r]
    s[f].compute_root()
    check(out, s, [7, 7], M=2, N=0)


def test_a_fold_inside_its_consumer_with_a_state_that_nothing_reads(check):
    start, k, out, s = pu.Func("start"), pu.RVar("k", 3), pu.Func("out", (5,)), pu.Schedule()
    start[x] = x
    used, _ = pu.fold(k, (start, start), lambda a, b: (a[x] * 2, b[x] + a[k]))
    out[x] = used[x]
    s[out].gpu_tile(x, xo, xi, 4)
    s[used].compute_at(out, xi)
    check(out, s, np.arange(5) * 8)


@pytest.mark.parametrize("placed", [0, 1])
@pytest.mark.parametrize("level", [xo, xi], ids=["block", "thread"])
def test_a_fold_inside_its_consumer_with_a_state_that_inlining_leaves_unread(check, placed, level):
    start, gain, both, out, s = *map(pu.Func, ("start", "gain", "both")), pu.Func("out", (5,)), pu.Schedule()
    start[x], gain[x] = x, x * x
    states = pu.fold(pu.RVar("k", 3), (start, start), lambda a, b: (a[x] * 2, b[x] * gain[x] + a[x]))
    both[y, x] = pu.select(y == 0, states[0][x], states[1][x])
    out[x] = both[0, x]
    s[out].gpu_tile(x, xo, xi, 4)
    s[states[placed]].compute_at(out, level)
    s[gain].compute_at(out, xo)
    check(out, s, np.arange(5) * 8)


@pytest.mark.parametrize("site", ["inside", "block"])
def test_a_shared_stage_covers_what_each_thread_needs_for_a_stage_of_its_own(check, integers, site):
    """`own` differs with xi, although xi is no loop around it."""
    a, s = pu.Input("a", pu.i32, (40,)), pu.Schedule()
    common, own, out = pu.Func("common"), pu.Func("own"), pu.Func("out", (3, 20))
    common[x] = 2 * a[x]
    own[x] = common[x] + common[x + 2]
    out[y, x] = own[x] * own[x + 1] + y
    tiled(s[out])
    s[own].compute_at(out, yi).store_in("register")
    s[common].compute_at(*((own, x) if site == "inside" else (out, xo))).store_in("shared")
    data = integers(40)
    sums = 2 * (data[:21] + data[2:23])
    check(out, s, sums[:-1] * sums[1:] + np.arange(3)[:, None], data)


def test_a_stage_in_a_buffer_is_sized_by_the_call_and_not_by_a_sizes_limit(check, integers):
    a = pu.Input("a", pu.i32, ("N", "N"))
    coarse, out = pu.Func("coarse"), pu.Func("out", a.shape)
    coarse[y, x] = a[y, x] + 1
    out[y, x] = coarse[y // 4096, x]
    fused, block, thread = pu.vars("fused block thread")
    schedule = pu.Schedule()
    schedule[out].fuse(y, x, fused).split(fused, block, thread, 2).gpu_blocks(block).gpu_threads(thread)
    schedule[coarse].compute_at(out, block)
    data = integers(50, 50)
    check(out, schedule, np.tile(data[0] + 1, (50, 1)), data)
