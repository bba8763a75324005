"""Complex values, against NumPy's complex128."""

import operator

import numpy as np
import pumice as pu
import pytest

y, x, yo, xo, yi, xi, u = pu.vars("y x yo xo yi xi u")
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.normal(size=(*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


def whole(*shape):
    """Small enough that sums and products are exact in any order."""
    return (noise(*shape) * 3).round()


def formulas(lib, select, z, w, r):
    return (
        z + w, 1 - z, z * w, r * z, z * 2j, np.float32(3) * z, r + 1j, z / w, z / r, r / z, (z * 1e25) / (w * 1e25),
        -z, z**3, z**-2, z**0, lib.conj(z), lib.exp(z), lib.abs(z), z.real, z.imag, select(r > 0, z, r),
        z == w, z != w, z == z.real + 1j * z.imag,
    )  # fmt: skip


def test_arithmetic(load):
    a, b, c = pu.Input("a", pu.c64, ("N",)), pu.Input("b", pu.c64, ("N",)), pu.Input("c", pu.f32, ("N",))
    out = pu.Func("out", ("N",))
    out[x] = formulas(pu, pu.select, a[x], b[x], c[x])
    z, w, r = noise(99), noise(99), noise(99).real
    w[:3] = z[0], z[1].real, z[2].imag * 1j
    expected = formulas(np, np.where, z.astype(complex), w.astype(complex), r.astype(float))
    for found, wanted in zip(load(out)(z, w, r), expected, strict=True):
        assert found.dtype == {"c": np.complex64, "f": np.float32, "b": bool}[wanted.dtype.kind]
        np.testing.assert_allclose(found, wanted, rtol=2e-6)


def test_sums_scans_folds_and_boundaries(load):
    a, k, table = pu.Input("a", pu.c64, ("H", "W")), pu.RVar("k", "W"), whole(70, 3).T
    product, centred, start = (
        pu.Func("product", ("H", 3)),
        pu.Func("centred", a.shape),
        pu.Func("start", ("H",), pu.c64),
    )
    product[y, x] = pu.sum(a[y, k] * pu.constant(table)[x, k], k)
    centred[y, x] = pu.constant_exterior(a, 1j)[y, x - 1] - pu.sum(a[y, k], k)
    start[y] = 0
    horner = pu.fold(k, start, lambda total: total[y] * 1j + a[y, k])
    data = whole(5, 70)
    found = load([product, centred, pu.scan(a), horner])(data)
    shifted = np.pad(data[:, :-1], [(0, 0), (1, 0)], constant_values=1j)
    expected = data @ table.T, shifted - data.sum(1, keepdims=True), data.cumsum(1), np.polyval(data.T, 1j)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_an_update_in_place_and_rank_0(load):
    a, scale = pu.Input("a", pu.c64, ("N",)), pu.Input("scale", pu.c64, ())
    updated, first = pu.Func("updated", updates=a), pu.Func("first")
    updated[x] *= pu.when(x > 0, scale[()] + a[0])
    first[()] = a[1] + pu.constant(1j)[()]
    data = np.complex64([1j, 2, 3j])
    assert load([updated, first])(data, np.complex64(1))[1] == 2 + 1j
    assert data.tolist() == [1j, 2 + 2j, -3 + 3j]


@pytest.mark.parametrize(
    "storage", ["shared", *[pytest.param(each, marks=pytest.mark.slow) for each in ("buffer", "register")]]
)
def test_each_kind_of_storage(check, storage):
    a, turned, out = pu.Input("a", pu.c64, ("H", "W")), pu.Func("turned"), pu.Func("out", ("H", "W"))
    turned[y, x] = x, pu.repeat_edge(a)[y, x] * 1j
    out[y, x] = turned[y, x + 1][1] - turned[y, x][1] * turned[y, x][0]
    s = pu.Schedule()
    s[out].vectorize(x, 2).gpu_tile((y, x), (yo, xo), (yi, xi), (4, 8))
    s[turned].compute_at(out, xi if storage == "register" else xo).store_in(storage)
    data = whole(9, 37)
    check(out, s, 1j * (np.pad(data, [(0, 0), (0, 1)], "edge")[:, 1:] - data * np.arange(37)), data)


@pytest.mark.parametrize("way", ["atomic", "rfactor"])
def test_parallel_updates(check, way):
    a, r, bins = pu.Input("a", pu.c64, ("N",)), pu.RVar("r", "N"), pu.Func("bins", (3,), pu.c64)
    bins[x] = 1
    bins[r % 3] += a[r]
    s = pu.Schedule()
    if way == "atomic":
        s[bins].update(0).atomic().gpu_tile(r, xo, xi, 32)
    else:
        s[s[bins].update(0).split(r, xo, xi, 32).rfactor(xo, u)].compute_root()
    data = whole(300)
    check(bins, s, 1 + data.reshape(-1, 3).sum(0), data)


def test_device_arrays_and_saved_programs(device, tmp_path):
    a, out = pu.Input("a", pu.c64, ("N",)), pu.Func("out", ("N",))
    out[x] = a[x] * pu.constant([1j, 2])[x % 2]
    pu.build(out).save(tmp_path / "out.pmx")
    data, loaded = whole(8), pu.load(tmp_path / "out.pmx", device=device)
    np.testing.assert_array_equal(loaded(device.array(data)[1:]).numpy(), data[1:] * np.resize([1j, 2], 7))
    with pytest.raises(pu.ArgumentError, match=r"complex128, but c64 is needed.*np\.complex64"):
        loaded(data.astype(complex))


def test_text():
    pipeline, _ = pu.parse("""pipeline p(a: c64[N]) -> out: c64[N], pair[N] {
        k = RVar(N)
        table = constant("AAAAAAAAgD8=", c64, shape=(1,))
        pair[x] = x, -conj(a[x]) * table[0] + 1
        out[x] = sum(a[k], k)
        out[x] += complex(pair[x][0], pair[x][1].imag)
    }""")
    again, _ = pu.parse(pu.to_text(pipeline))
    assert [each.spirv for each in pu.build(again).kernels] == [each.spirv for each in pu.build(pipeline).kernels]
    out, _, pair = pu.interpret(again, np.complex64([1 + 2j, 3]))
    assert (out.tolist(), pair.tolist()) == ([4 + 1j, 5 - 1j], [-1 - 1j, 1 - 3j])


def stored_in_a_texture(z):
    kept, out, s = pu.Func("kept"), pu.Func("out", (4,)), pu.Schedule()
    kept[x] = z
    out[x] = kept[x]
    s[kept].compute_root().store_in("texture")
    pu.build(out, schedule=s)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda z: z < 1, "no `<`"),
        (lambda z: pu.maximum(z, 1), "no `max`"),
        (lambda z: pu.sqrt(z), "a real value is needed"),
        (lambda z: pu.cast(pu.f32, z), r"use its \.real"),
        (lambda z: z * pu.cast(pu.f64, x), "can't hold an f64"),
        (lambda z: z**0.5, "must be a Python int"),
        (lambda z: bool(z), "no truth value"),
        (lambda z: pu.Param("p", pu.c64), "a real type is needed"),
        (lambda z: pu.constant(np.complex64([1j]), pu.f32), "can't hold complex"),
        (lambda z: operator.setitem(pu.Func("f", dtype=pu.f32), x, z), "dtype=pu.c64"),
        (stored_in_a_texture, "no image format holds c64"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(pu.PumiceError, match=message):
        mistake(pu.complex(x, 1))
