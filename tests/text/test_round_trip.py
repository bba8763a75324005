"""Printing and parsing gives back the same pipeline, schedule and SPIR-V."""

import contextlib
import inspect
import random

import numpy as np
import pumice as pu
import pytest
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices
from pumice.apps.imaging import APPS
from pumice.frontend.pipeline import as_pipeline
from pumice.frontend.text.vocabulary import directives, functions
from pumice.ir.node import Node, Op, walk
from pumice.runtime.profiles import PROFILES
from text.samples import SAMPLES, blur

TARGET = PROFILES["lavapipe"]


def structure(outputs, schedule):
    """All that the compiler is given, as plain data that owes nothing to the printer."""
    pipeline = as_pipeline(outputs)
    numbers, axes, derived = {}, {}, {}

    def plain(value):
        if isinstance(value, pu.Source):
            return pipeline.names.get(value) or derived.setdefault(value, len(derived))
        if isinstance(value, Node):
            for node in walk([value], lambda node: node not in numbers):
                numbers[node] = hash((node.op, node.dtype.name, *[numbers[arg] for arg in node.args], payload(node)))
            return numbers[value]
        return tuple(map(plain, value)) if isinstance(value, tuple | list) else repr(value)

    def payload(node):
        if node.op is Op.RVAR:
            return node.name, axes.setdefault(node, len(axes)), plain((node.start, node.extent))
        if node.op is Op.CARRIED:  # Its name means nothing.
            return axes.setdefault(node, len(axes))
        return node.name if node.op in (Op.SIZE, Op.PARAM) else plain(node.payload)

    def described(source):
        definitions = [(each.expressions, each.rvars) for each in getattr(source, "definitions", ())]
        fold = getattr(source, "fold", None)
        data = source.data.tobytes() if hasattr(source, "data") else None
        links = [getattr(source, "in_place", None), fold and (fold.axis, fold.states, fold.next_values)]
        return plain([source, source.dtypes, source.extents, definitions, links, data])

    made = sorted((each for each in pipeline.sources if not isinstance(each, pu.Input)), key=lambda each: each.serial)
    inputs = [described(each) if isinstance(each, pu.Input) else (each.name, each.dtype) for each in pipeline.inputs]
    steps = schedule and [plain((d.subject, d.definition, d.variant, d.name, d.args)) for d in schedule.directives]
    signature = pipeline.name, inputs, plain(pipeline.outputs), pipeline.returns_tuple, pipeline.sizes
    return signature, list(map(described, made)), steps


def spirv(outputs, schedule):
    return [kernel.spirv for kernel in pu.build(outputs, schedule=schedule, target=TARGET).kernels]


def assert_round_trips(outputs, schedule):
    text = pu.to_text(outputs, schedule)
    parsed = pu.parse(text)
    assert structure(*parsed) == structure(outputs, schedule)
    assert pu.to_text(*parsed) == text
    if schedule is not None:
        reread = pu.Schedule.from_text(schedule.to_text(outputs), outputs)
        assert structure(outputs, reread) == structure(outputs, schedule)
    return parsed


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_keep_their_structure(name):
    assert_round_trips(*SAMPLES[name]())


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_keep_their_spirv(name):
    outputs, schedule = SAMPLES[name]()
    assert spirv(*pu.parse(pu.to_text(outputs, schedule))) == spirv(outputs, schedule)


@pytest.mark.parametrize("name", APPS)
def test_image_pipelines(name):
    assert_round_trips(*APPS[name].build(TARGET))


def random_case(seed):
    namespace = {}
    exec(PRELUDE + draw_case(Choices(random.Random(seed).randrange), True), namespace)
    return namespace["pipeline"], namespace["s"]


@pytest.mark.parametrize("is_also_summed", [False, True])
def test_a_ragged_start_is_added_once_where_a_gradient_reads_the_reduction(is_also_summed):
    values, starts, row = pu.Input("values", pu.f32, (12,)), pu.Input("starts", pu.i32, (2,)), pu.Var("row")
    k, rows = pu.RVar("k", 3 + row, start=pu.clamp(starts[row], 0, 8), max=4), pu.RVar("rows", 2)
    squashed, sums, loss = pu.Func("squashed"), pu.Func("sums", (2,)), pu.Func("loss")
    squashed[row] = pu.tanh(pu.sum(values[k], k))
    sums[row] = pu.sum(values[k], k)
    loss[()] = pu.sum(squashed[rows], rows)
    pipeline = pu.Pipeline("slopes", [values, starts], [pu.grad(loss, values), *([sums] if is_also_summed else [])])
    data, expected = np.linspace(-0.5, 0.6, 12, dtype=np.float32), np.zeros(12)
    for run in slice(1, 4), slice(6, 10):
        expected[run] = 1 - np.tanh(data[run].sum()) ** 2
    found = pu.interpret(pu.parse(pu.to_text(pipeline))[0], data, np.array([1, 6], np.int32))
    np.testing.assert_allclose(found[0], expected, rtol=1e-5)
    if is_also_summed:
        np.testing.assert_allclose(found[1], [data[1:4].sum(), data[6:10].sum()], rtol=1e-5)


def test_a_ragged_start_that_nothing_uses():
    counts, starts, y = pu.Input("counts", pu.i32, (4,)), pu.constant(np.arange(4, dtype=np.int32)), pu.Var("y")
    out = pu.Func("out", (4,))
    out[y] = pu.sum(y + 1, pu.RVar("k", counts[y], start=starts[y] + pu.Param("shift", pu.i32), max=9))
    parsed, _ = assert_round_trips(pu.Pipeline("p", [counts], out), None)
    assert pu.interpret(parsed, np.int32([3, 0, 2, 20])).tolist() == [3, 0, 6, 36]


def test_a_fold_of_one_step_keeps_its_condition():
    a, y = pu.Input("a", pu.i32, (4,)), pu.Var("y")
    assert_round_trips(pu.fold(pu.RVar("once", 1), a, lambda state: state[y] + 1, until=lambda _: a[0] > 2), None)


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 2000), marks=pytest.mark.slow)])
def test_random_pipelines_keep_their_structure(seeds):
    for seed in seeds:
        assert_round_trips(*random_case(seed))


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.slow)])
def test_random_pipelines_keep_their_spirv(seeds):
    built = 0
    for seed in seeds:
        original, expected = random_case(seed), None
        with contextlib.suppress(pu.ScheduleError, pu.UnsupportedError):  # some random schedules are illegal
            expected = spirv(*original)
        if expected is not None:
            assert spirv(*pu.parse(pu.to_text(*original))) == expected, seed
            built += 1
    assert built >= len(seeds) // 4


def test_every_math_function():
    a, x = pu.Input("a", pu.f32, ("N",)), pu.Var("x")
    math = [function for function in functions().values() if function.__module__.endswith(".math")]
    assert pu.erf in math
    outputs = [pu.Func(function.__name__, shape=("N",)) for function in math]
    for func, function in zip(outputs, math):
        func[x] = function(*(a[x], 0.3, a[0])[: len(inspect.signature(function).parameters)])
    assert_round_trips(outputs, None)


def test_every_directive():
    pipeline, _ = blur()
    out, rows = pipeline.outputs[0], pipeline.sources[-2]
    a, b, c = pu.vars("a b c")
    s = pu.Schedule()
    s[out].split(a, b, c, 4, "round").tile((a,), (b,), (c,), (2,)).fuse(a, b, c).reorder(a, b).reorder().unroll(a)
    s[out].vectorize(a, 4).gpu_blocks(a).gpu_threads(b, c).gpu_tile(a, b, c, 3, tail="shift").gpu_subgroups(a)
    s[out].update(2).gpu_lanes(a).tensorize(a, b, c).atomic().rfactor(a, b, name="rows")
    s[out].update(2).gpu_matrix(a).gpu_matrix(a, b).deterministic().unique_indices().balance(a, 4)
    s[rows].compute_inline().compute_root().compute_at(out, a).compute_with(s[out].update(1), b).epilogue_of(out)
    s[rows].pipeline().pipeline(2).store_in("texture").store_at(out, c).reorder_storage(b, a).pad_storage(a, 0)
    s[rows].fold_storage(b, 3).pad_storage(a, 4, every=32).hoist_factors(a).load_early().store_as_fragments(a, b)
    s[s.clone(rows, out)].compute_root()
    s[s.stage(rows)].specialize((pu.Size("H") % 4 == 0) & ~(pu.Size("W") < 3)).unroll(a, 2)
    s.stage(s.stage(pipeline.inputs[0], in_=[rows, out]), vars=(a, b))
    assert {directive.name for directive in s.directives} == {*directives(), "stage", "clone"} - {"update"}
    assert_round_trips(pipeline, s)


def test_a_definitions_own_level_is_kept():
    pipeline, _ = blur()
    out, rows, s = pipeline.outputs[0], pipeline.sources[-2], pu.Schedule()
    s[rows].compute_at(s[out], pu.Var("x"))
    assert_round_trips(pipeline, s)


def test_float_literals_keep_their_bits():
    bits = np.random.default_rng(0).integers(0, 2**63, 150)
    x = pu.Var("x")
    for dtype in (pu.f16, pu.bf16, pu.f32, pu.f64):
        out = pu.Func("out", shape=(1,))
        values = bits.astype(f"u{dtype.itemsize}").view(dtype.numpy)
        out[x] = tuple(pu.cast(dtype, float(value)) for value in values)
        assert_round_trips(out, None)


def test_a_schedule_prints_without_its_pipeline():
    pipeline, schedule = blur()
    assert structure(pipeline, pu.Schedule.from_text(str(schedule), pipeline)) == structure(pipeline, schedule)


def test_thousands_of_stages():
    x, xo, xi = pu.vars("x xo xi")
    last, schedule = pu.Input("a", pu.f32, ("N",)), pu.Schedule()
    for _ in range(1200):
        last, previous = pu.Func("f", shape=("N",)), last
        last[x] = previous[x] + 1
        schedule[last].gpu_tile(x, xo, xi, 64)
    pipeline = pu.Pipeline("chain", None, last)
    assert structure(*pu.parse(pu.to_text(pipeline, schedule))) == structure(pipeline, schedule)
