"""Compiled pipelines and models give the same bits from C, from a .pmx file, and from Python."""

import re

import numpy as np
import pumice as pu
import pytest
from aot.support import HERE, CError, assert_same_bits, cc, run
from pumice.apps.imaging import APPS
from pumice.runtime.dtypes import DTYPES
from pumice.runtime.execution.executable import Executable

y, x, yo, xo, yi, xi = pu.vars("y x yo xo yi xi")
QUICK = "blur", "local_laplacian"


@pytest.fixture
def compare(c_device, device, tmp_path):
    def check(program, *calls):
        program.save(tmp_path / "saved.pmx")
        in_python = Executable(program, device)
        in_c = c_device.load(pu.aot.read(tmp_path / "saved.pmx").program)
        for arguments in calls:
            theirs, ours = ([each.copy() if isinstance(each, np.ndarray) else each for each in arguments] for _ in "ab")
            results = in_c(*ours)
            assert_same_bits(results, in_python(*theirs))
            assert_same_bits(*(tuple(a for a in side if isinstance(a, np.ndarray)) for side in (ours, theirs)))
        return results

    return check


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(0).random(shape) * 100).astype(dtype)


def test_the_examples_blur(compare, device):
    parsed = pu.parse(HERE.parents[1] / "examples" / "c" / "blur.pum")
    program = pu.build(parsed.pipeline, schedule=parsed.schedule, target=device.target)
    result = compare(program, (noise(0, 0), 1.0), (noise(1, 1), -3.0), (noise(67, 131), 0.5))
    np.testing.assert_allclose(result, pu.interpret(parsed.pipeline, img=noise(67, 131), gain=0.5), rtol=1e-6)


@pytest.mark.parametrize("portable", [False, True])
def test_arrays_and_params_of_every_type(compare, device, portable):
    inputs, outputs, arguments = [], [], []
    for dtype in DTYPES.values():
        if dtype is not pu.f64 or not portable:
            a, p = pu.Input(f"a_{dtype}", dtype, (5,)), pu.Param(f"p_{dtype}", dtype)
            outputs.append(pu.Func(f"f_{dtype}", shape=a.shape))
            outputs[-1][x] = pu.select(x < 3, a[x], p)
            inputs += [a, p]
            arguments += [noise(5, dtype=dtype.numpy), -0.1 if dtype.is_float else dtype.min + 1 or dtype.max]
    program = pu.build(pu.Pipeline("types", inputs, outputs), target=None if portable else device.target)
    for result, number in zip(compare(program, arguments), arguments[1::2]):
        assert result[4] == np.array(number, result.dtype)


def test_complex_arrays_and_constants(compare, device):
    a, out, factors = pu.Input("a", pu.c64, ("H", 2)), pu.Func("out", ("H", 2)), np.complex64([1j, 2 - 1j])
    out[y, x] = a[y, x] * pu.constant(factors)[x]
    data = noise(5, 4).round().view(np.complex64)
    np.testing.assert_array_equal(compare(pu.build(out, target=device.target), (data,)), data * factors)


def test_textures_and_a_checked_build(compare, device):
    a, table = pu.Input("a", pu.f32, ("H", 8)), pu.constant(noise(4, 8))
    doubled, out = pu.Func("doubled"), pu.Func("out", shape=a.shape)
    doubled[y, x] = a[y, x] * 2
    out[y, x] = doubled[a.shape[0] - 1 - y, x] + table[y % 4, x] + a[y, 7 - x]
    schedule = pu.Schedule()
    schedule[doubled].compute_root().store_in("texture")
    schedule[table].store_in("texture")
    program = pu.build(out, schedule=schedule, target=device.target, checked=True)
    assert {image.constant is None for image in program.images} == {True, False}
    result = compare(program, [noise(3, 8)], [noise(50, 8)])
    np.testing.assert_allclose(result, pu.interpret(out, a=noise(50, 8)), rtol=1e-6)


def test_an_update_that_is_not_returned(compare, toolchain, device, tmp_path):
    state = pu.Input("state", pu.i32, ("N",))
    bumped, out = pu.Func("bumped", updates=state), pu.Func("out", shape=state.shape)
    bumped[x] += 1
    out[x] = bumped[x] * 2
    program, data = pu.build(out, target=device.target), noise(9, dtype=np.int32)
    assert program.hidden_outputs == 1
    assert_same_bits(compare(program, [data]), (data + 1) * 2)
    examples = [pu.aot.Example({"state": data}, (data + 1) * 2)]
    program.save(tmp_path / "bundle.pmx", examples=examples)
    (comparison,) = pu.aot.verify(tmp_path / "bundle.pmx", device=device).comparisons
    pu.aot.write_c(program, tmp_path, examples=examples)
    cc("out.c", "verify/out_verify.c", *toolchain.objects, "-ldl", cwd=tmp_path)
    assert run(tmp_path / "a.out", tmp_path).stdout.startswith(f"{comparison}\n\n") and not comparison.wrong


def test_names_with_braces_print_as_they_are(c_device, device):
    name = "{0}a{{b}}}"
    a, out = pu.Input(name, pu.f32, ("N",)), pu.Func("out", shape=(4,))
    out[x] = a[x]
    program = pu.build(out, target=device.target)
    for run_it, error in ((Executable(program, device), pu.ArgumentError), (c_device.load(program), CError)):
        with pytest.raises(error, match=re.escape(f"needs {name} from 0 to 3 on axis 0, but {name} is too small")):
            run_it(noise(2))


def test_matrix_units(compare, device):
    a, b, k = pu.Input("a", pu.f16, (32, 32)), pu.Input("b", pu.f16, (32, 32)), pu.RVar("k", 32)
    product = pu.Func("product", shape=(32, 32))
    product[y, x] = pu.sum(pu.cast(pu.f32, a[y, k]) * pu.cast(pu.f32, b[k, x]), k)
    ko, ki = pu.vars("ko ki")
    schedule = pu.Schedule()
    update = schedule[product].update(0).tile((y, x), (yo, xo), (yi, xi), (32, 32)).split(k, ko, ki, 16)
    update.reorder(yo, xo, ko, yi, xi, ki).gpu_blocks(yo, xo).tensorize(yi, xi, ki)
    program, data = pu.build(product, schedule=schedule, target=device.target), noise(32, 32, dtype=np.float16)
    assert "cooperative_matrix" in program.kernels[0].features or not device.target.matrix_shapes
    np.testing.assert_allclose(compare(program, [data, data]), data.astype(float) @ data.astype(float), rtol=1e-5)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in APPS])
def test_image_pipelines(compare, device, name):
    pipeline, schedule = APPS[name].build(device.target)
    given = APPS[name].arguments(noise(70, 93, 3, dtype=np.uint8))
    compare(pu.build(pipeline, schedule=schedule, target=device.target), [given[each.name] for each in pipeline.inputs])


@pytest.mark.parametrize("name", ["rnnt_predictor_int8", pytest.param("mobilenet_v3_small", marks=pytest.mark.slow)])
def test_models(compare, device, name):
    import torch
    from pumice.apps import nn
    from pumice.apps.models import zoo

    module, inputs = zoo.build(name)
    model = nn.compile(module, inputs, fallback=False, device=device)
    used = len(model.program.inputs)  # the predictor only hands its last input back
    calls = [[tensor.contiguous().numpy() for tensor in each[:used]] for each in (zoo.other_inputs(inputs), inputs)]
    results, expected = compare(model.program, *calls), torch.utils._pytree.tree_leaves(model(*inputs))
    assert results[0].tobytes() == expected[0].numpy().tobytes()


def test_prints_and_checks(c_device, device, capfd):
    a, out = pu.Input("a", pu.f32, ("N",)), pu.Func("out", ("N",))
    wide = [pu.cast(dtype, -a[x] * 2**33) for dtype in (pu.i64, pu.f64)] + [pu.cast(pu.u64, x) - 9]
    shown = pu.print(a[x], "{i32} %s é", x, pu.cast(pu.u32, -x), x > 1, *wide)
    out[x] = pu.require(a[x] != 0, shown, "a is zero")
    program, values = pu.build(out, target=device.target), np.float32([0.1, 1e20, -100, np.nan, -np.inf])
    printed = []
    for call in (Executable(program, device), c_device.load(program)):
        call(values)
        printed.append(sorted(capfd.readouterr().out.splitlines()))
    assert printed[0] == printed[1] and len(printed[0]) == 5
    with pytest.raises(CError, match="a is zero"):
        call(np.zeros(5000, np.float32))
    assert capfd.readouterr().out.splitlines()[4096].startswith("... and 904 more lines")


def test_shapes_from_float_arithmetic(compare, device):
    a, scale = pu.Input("a", pu.f32, ("N",)), pu.Param("scale", pu.f32)
    size = (a.shape[0] - 1) * pu.clamp(abs(scale), 0.25, 4.0)
    outputs = [pu.Func(f.__name__, (pu.cast(pu.i32, f(size / 2 - 0.5)),)) for f in (pu.floor, pu.ceil, pu.rint)]
    for out in outputs:
        out[x] = x
    program = pu.build(pu.Pipeline("scaled", [a, scale], outputs), target=device.target)
    results = compare(program, *[(noise(8), each) for each in (0.0, np.nan, -np.inf, 1.3, -2.0)])
    assert [len(each) for each in results] == [6, 7, 6]
