"""What the autoscheduler makes of typical pipelines for a large GPU, judged by the kernels that result."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pumice as pu
import pytest
from auto import catalogue
from auto.catalogue import func, i, j, x, y
from pumice.apps.imaging import APPS
from pumice.runtime.format.program import Dispatch
from pumice.runtime.profiles import PROFILES

GPU, PROCESSOR = PROFILES["nvidia-hopper"], PROFILES["lavapipe"]


def dispatches(outputs, target=GPU):
    return sum(isinstance(step, Dispatch) for step in pu.build(outputs, target=target).steps)


def text(outputs, target=GPU, **estimates):
    return pu.autoschedule(outputs, target=target, estimates=estimates).to_text(outputs)


@pytest.mark.parametrize(
    ("outputs", "count"),
    [
        (lambda: catalogue.dense_layer(128, 768, 768), 1),
        (lambda: catalogue.convolutions(56, 64), 3),
        (lambda: catalogue.softmax((12, 197), 197), 1),
        (lambda: catalogue.softmax((12, 4096), 9), 1),
        (lambda: catalogue.channel_softmax((32, 21, 4096)), 1),
        (lambda: catalogue.variance(4096, 1024), 1),
        (lambda: catalogue.whole_sum((4096, 4096)), 2),
        (lambda: catalogue.whole_sum((20, 100)), 1),
        (lambda: catalogue.separable((2048, 2048)), 1),
        (lambda: catalogue.stencils((2048, 2048), count=2, reach=1), 1),
        (lambda: catalogue.running_sum((1 << 24,)), 6),
        (lambda: catalogue.escape_time((512, 512)), 1),
        (lambda: catalogue.recurrent_layer(16, 100, 256), 1),
        (lambda: catalogue.chain(50), 10),
        (lambda: catalogue.chain(50, 512), 10),
        (lambda: catalogue.chain(50, 1024), 20),
        (lambda: catalogue.window_average((3, 1024, 1024)), 1),
    ],
)
def test_dispatch_counts(outputs, count):
    assert dispatches(outputs()) == count


def test_a_fold_of_large_products_keeps_its_tiles():
    assert "tensorize" in text(catalogue.recurrent_layer(512, 5, 1024))


def test_views_and_elementwise_chains_cost_no_kernel():
    source = pu.Input("source", pu.f32, (512, 512))
    latest = source
    for n in range(200):
        value = latest[x, y] if n % 3 == 0 else pu.tanh(latest[y, x]) if n % 20 == 1 else latest[y, x] * 2 + 1
        latest = func("link", (y, x), value, source.shape)
    assert dispatches(latest) == 1


def test_a_costly_func_that_is_read_many_times_is_stored():
    source, k = pu.Input("source", pu.f32, (4096,)), pu.RVar("k", 4096)
    costly = func("costly", i, pu.erf(pu.sin(source[i])))
    assert "costly.compute_root()" in text(func("out", i, pu.max_over(costly[k] - source[i] * k, k), (4096,)))


def test_matrix_units_take_only_the_types_that_they_have():
    assert re.search(r"tensorize\(row, column, step, subgroups", text(catalogue.matmul(1024, 1024, 1024)))
    assert "matrix_units=false" in text(catalogue.matmul(1024, 1024, 1024, pu.f32))
    assert "tensorize" in text(catalogue.grouped_convolution(28, 128))
    assert "tensorize" in text(catalogue.weighted_product(512, 512, 512))
    assert "tensorize" not in text(catalogue.matmul(4096, 1, 4096))


def test_products_are_cut_to_fill_the_device():
    def workgroups(outputs):
        program = pu.build(outputs, target=GPU)
        first = next(step for step in program.steps if isinstance(step, Dispatch))
        return np.prod([program.values[ref].operands[0] for ref in first.grid])

    assert workgroups(catalogue.matmul(128, 768, 768)) >= GPU.compute_units // 2
    assert workgroups(catalogue.matmul(64, 64, 1 << 16)) >= GPU.compute_units // 2
    assert "rfactor" not in text(catalogue.matmul(4096, 4096, 4096))


def test_convolutions_go_channels_last():
    schedule = text(catalogue.convolutions(56, 64))
    assert "depthwise.reorder_storage(b, y, x, c)" in schedule
    assert "first.reorder_storage(b, y, x, c)" in schedule


def test_only_integers_are_added_atomically():
    assert "atomic()" in text(catalogue.histogram((1, 1024, 1024)))
    floats = text(catalogue.histogram((1, 1024, 1024), pu.f32))
    assert "rfactor" in floats
    assert "atomic()" not in floats


@pytest.mark.parametrize("name", ["matmul", "softmax", "stencils", "convolutions", "running_sum", "histogram"])
def test_a_processor_gets_no_shared_memory_or_fragments(name):
    assert not re.search('tensorize|"shared"', text(catalogue.SMALL[name][0](), PROCESSOR))


def test_names_play_no_part():
    pipeline = APPS["harris"].algorithm()
    renamed = pu.parse(re.sub(r"\b(gray|slope_x|response)\b", r"\1_matmul", pu.to_text(pipeline))).pipeline
    assert text(renamed).replace("_matmul", "") == text(pipeline)


def test_estimates_guide_the_schedule_but_do_not_limit_it(device):
    total, target = catalogue.whole_sum(("H", "W")), replace(device.target, is_cpu=False, family="nvidia")
    assert "rfactor" in text(total)
    assert "rfactor" not in text(total, H=4, W=64)
    compiled = pu.compile(total, schedule=pu.autoschedule(total, target=target, estimates={"H": 4, "W": 64}))
    data = np.random.default_rng(0).integers(-9, 9, (37, 301), np.int32)
    assert compiled(data) == data.sum()


def test_a_build_takes_estimates_in_place_of_a_schedule(device):
    total, small = catalogue.whole_sum(("H", "W")), {"H": 4, "W": 64}
    for estimates, kernels in (None, 2), (small, 1):  # the second must not come from the first's place in the cache
        assert len(pu.build(total, target=GPU, estimates=estimates).kernels) == kernels
        assert len(pu.compile(total, device=device, estimates=estimates).program.kernels) == kernels
        assert ("rfactor" in pu.explain(total, target=GPU, estimates=estimates).html()) == (kernels == 2)
    with pytest.raises(pu.ArgumentError, match="remove either"):
        pu.build(total, schedule=pu.Schedule(), estimates=small)
    with pytest.raises(pu.ArgumentError, match="no Size or Param 'Z'"):
        pu.compile(total, device=device, estimates={"Z": 3})


def test_a_schedule_can_be_edited_and_passed_back(device):
    source = pu.Input("source", pu.i32, (40, 50))
    doubled = func("doubled", (i, j), source[i, j] * 2)
    out = func("out", (i, j), doubled[i, j] + 1, source.shape)
    schedule = pu.autoschedule(out, target=device.target)
    schedule[doubled].compute_root()
    compiled, data = pu.compile(out, schedule=schedule, device=device), np.arange(2000, dtype=np.int32).reshape(40, 50)
    assert len(compiled.program.kernels) == 2
    np.testing.assert_array_equal(compiled(data), data * 2 + 1)


def test_textures_hold_all_but_the_outputs_when_asked_for():
    outputs = catalogue.convolutions(14, 16)
    lines = pu.autoschedule(outputs, target=GPU, storage="texture").to_text(outputs).splitlines()
    in_textures = {line.split(".")[0].strip() for line in lines if '"texture"' in line}
    assert in_textures == {"image", "w1", "w22", "w333", "first", "depthwise"}
    assert "texture" not in text(outputs)


def test_a_long_pipeline_needs_no_recursion():
    lines = text(catalogue.chain(1500, 512)).splitlines()
    assert sum("tensorize" in line for line in lines) == 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimates": {"Z": 3}}, "no Size or Param 'Z'"),
        ({"estimates": {"H": -1}}, "estimate of H"),
        ({"estimates": {"H": 2.5}}, "estimate of H"),
        ({"estimates": [3]}, "sizes by name"),
        ({"storage": "image"}, "texture"),
        ({"target": "nvidia"}, "names are portable, nvidia-hopper"),
        ({"target": 3}, "pu.Target"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(pu.ArgumentError, match=message):
        pu.autoschedule(catalogue.stencils(), **options)


@pytest.mark.parametrize("shape", [(2048, 2048), pytest.param(("H", "W"), marks=pytest.mark.slow)])
def test_a_pyramid_is_not_inlined_into_one_huge_kernel(shape):
    def down(f):
        across = func("across", (y, x), sum(w * f[y, 2 * x + d - 2] for d, w in enumerate((1, 4, 6, 4, 1))))
        return func("down", (y, x), sum(w / 256 * across[2 * y + d - 2, x] for d, w in enumerate((1, 4, 6, 4, 1))))

    def up(f):
        across = func("across", (y, x), 0.25 * f[y, x // 2 - 1 + 2 * (x % 2)] + 0.75 * f[y, x // 2])
        return func("up", (y, x), 0.25 * across[y // 2 - 1 + 2 * (y % 2), x] + 0.75 * across[y // 2, x])

    image = pu.Input("image", pu.f32, shape)
    levels = [func("light", (y, x), pu.log(1 + pu.repeat_edge(image)[y, x]))]
    for _ in range(6):
        levels.append(down(levels[-1]))
    result = levels[-1]
    for level, coarser in reversed(list(pairwise(levels))):
        result = func("collapsed", (y, x), up(result)[y, x] + pu.tanh(level[y, x] - up(coarser)[y, x]))
    program = pu.build(func("out", (y, x), result[y, x], image.shape), target=GPU)
    assert max(len(kernel.spirv) for kernel in program.kernels) < 80 << 10


def test_a_row_of_unknown_length_is_not_left_to_one_thread():
    assert pu.build(catalogue.scaled_by_short_sums(), target=GPU, estimates={"N": 8}).kernels
