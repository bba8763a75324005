"""The programs that the drivers are given. Each is built for a GPU's own target, as `pu.compile` would build it."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pumice as pu
from auto.test_channels_last import group_sums
from auto.test_strided_normalizations import softmax_along_middle_axis
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices
from pumice.apps import linalg
from pumice.apps.bench import comparison, registry
from pumice.apps.imaging import APPS

# The other benchmarks repeat these pipelines, or time the compiler, or are the models.
_BENCHMARK_SUITES = ("basics", "convolutions", "dynamic", *comparison.SUITES)
_BENCHMARKED_MODELS = ("resnet50", "vit_b16", "minilm", "gpt2", "mask2former")
_BATCHED_MODELS, _BATCH = ("resnet50", "vit_b16"), 32


@dataclass(frozen=True)
class Built:
    program: pu.Program
    pipeline: pu.Pipeline
    schedule: pu.Schedule
    source: str | None = None  # A fuzzed program has a script that defines it.


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[pu.Target], Built]
    is_for_emulation: bool = False  # Emulation is slow, so those GPUs are given only a few cases unless asked.


def _built(pipeline, schedule, target):
    """Without a schedule it takes the automatic one, whatever may have been tuned on this machine."""
    schedule = pu.autoschedule(pipeline, target=target) if schedule is None else schedule
    return Built(pu.build(pipeline, schedule=schedule, target=target), pipeline, schedule)


def benchmarks():
    """Each benchmark with its written schedule, and as `auto_NAME` with the automatic one."""
    for benchmark in registry.select(_BENCHMARK_SUITES):
        if benchmark.name.startswith("build_"):
            continue
        make = functools.cache(functools.partial(_benchmark_without_data, benchmark))
        is_small = benchmark.suite == "imaging" or benchmark.name == "matmul_f32"
        yield Case(benchmark.name, lambda target, make=make: _built(*make(target), target), is_small)
        if benchmark in comparison.written():
            yield Case(
                f"auto_{benchmark.name}", lambda target, make=make: _built(make(target)[0], None, target), is_small
            )


def _benchmark_without_data(benchmark, target):
    """Drawing the operands of the large products would take far longer than compiling them."""

    def zeros(dtype, **shapes):
        inputs = [pu.Input(name, dtype, shape) for name, shape in shapes.items()]
        return inputs, [np.broadcast_to(np.zeros((), dtype.numpy), shape) for shape in shapes.values()]

    with mock.patch("pumice.apps.bench.suites.linalg._random", zeros):
        case = benchmark.make(target)
    return case.pipeline, case.schedule


def portable():
    """The image pipelines as they are shipped to any device. Each is built once."""
    for name, app in APPS.items():
        build = functools.cache(lambda app=app: _built(app.algorithm(), None, pu.Target.portable()))
        yield Case(f"portable_{name}", lambda _, build=build: build(), is_for_emulation=True)


def models():
    """The zoo, and the variants of it that are benchmarked."""
    from pumice.apps.models import zoo

    variants = {name: (name, False, 1) for name in zoo.MODELS}
    variants |= {f"{name}_f16": (name, True, 1) for name in _BENCHMARKED_MODELS}
    variants |= {f"{name}_batch{_BATCH}": (name, True, _BATCH) for name in _BATCHED_MODELS}
    for name, variant in variants.items():
        yield Case(name, functools.partial(_build_model, variant))


def _build_model(variant, target):
    """Calls `nn.build`, but so that all the targets share one export and one import, and the schedule is kept."""
    from pumice.apps.nn import api

    imported, build, results = _imported_model(*variant), pu.build, []

    def noting(pipeline, target, estimates):
        (target,) = target
        schedule = pu.autoschedule(pipeline, target=target, estimates=estimates)
        results.append(Built(build(pipeline, schedule=schedule, target=target), pipeline, schedule))
        return results[-1].program

    with mock.patch.object(api, "_imported", lambda *_: imported), mock.patch.object(pu, "build", noting):
        api.build(None, target=target, name=variant[0])
    return results.pop()


@functools.lru_cache(maxsize=1)
def _imported_model(name, is_f16, batch):
    import torch
    from pumice.apps.models import zoo
    from pumice.apps.nn.api import _imported
    from pumice.apps.nn.assembly import Options

    model, inputs = zoo.build(name)
    if batch > 1:
        inputs = (zoo.noise_images(batch, inputs[0].shape[-1]),)
    if is_f16:
        model, inputs = zoo.in_type(model, inputs, torch.float16)
    return _imported(model, inputs, None, Options())


def fuzzed(count):
    """The same number always gives the same program for a target."""
    for number in range(count):
        yield Case(f"fuzz_{number}", functools.partial(_build_fuzzed, number))


def _build_fuzzed(number, target):
    for attempt in itertools.count():  # Some schedules are drawn against the rules, or exceed the target's limits.
        choose = Choices.from_bytes(random.Random(f"{number}/{attempt}").randbytes(1024))
        source, names = PRELUDE + draw_case(choose, "float64" in target.features), {}
        try:
            exec(source, names)
            pipeline, schedule, chosen = names["pipeline"], names["s"], names["target"](SimpleNamespace(target=target))
            if schedule is None:
                schedule = pu.autoschedule(pipeline, target=chosen)
            # Half are built as users build them, and half with the checks that the fuzzer adds.
            program = pu.build(pipeline, schedule=schedule, target=chosen, checked=names["checked"] and number % 2 == 1)
        except pu.ScheduleError:
            if source.endswith("s = None"):
                raise
        else:
            return Built(program, pipeline, schedule, source)


def odd_shapes():
    """Automatic schedules of kinds that no benchmark gets."""

    def product(dtype, rows, depth, columns):
        return linalg.Matmul(pu.Input("a", dtype, (rows, depth)), pu.Input("b", dtype, (depth, columns))).out

    outputs = {
        "attention_of_257": lambda: linalg.Attention(*[pu.Input(n, pu.f16, (256, 257, 64)) for n in "qkv"]).out,
        "narrow_groups": lambda: group_sums((32, 12544, 64), 32),
        "strided_softmax": lambda: softmax_along_middle_axis((1, 150, 64)),
        "padded_product": lambda: product(pu.f16, 4096, 2001, 4099),
        "named_product": lambda: product(pu.f32, 4096, "K", 4096),
    }
    for name, make in outputs.items():
        yield Case(name, lambda target, name=name, make=make: _built(pu.Pipeline(name, None, make()), None, target))


def regressions():
    """Small programs that have crashed a driver or been refused."""

    def layer_case(name, make, for_target=None):
        def build(target):
            layer, target = make(), for_target or target
            return _built(pu.Pipeline(name, None, layer.out), layer.schedule(target), target)

        return Case(name, build)

    def convolution(dtype):
        image, weights = pu.Input("image", dtype, (1, 32, 32, 16)), pu.Input("weights", dtype, (1, 3, 3, 16))
        return linalg.Convolution(image, weights, padding=1)

    def product(dtype):
        return linalg.Matmul(pu.Input("a", dtype, (2048, "K")), pu.Input("b", dtype, ("K", 2048)))

    def attention(dtype, queries):
        key, value = (pu.Input(name, dtype, (1, 2, 128, 64)) for name in ("key", "value"))
        return linalg.Attention(pu.Input("query", dtype, (1, 2, queries, 64)), key, value)

    for dtype in (pu.f32, pu.f16):
        yield layer_case(f"one_channel_convolution_{dtype}", functools.partial(convolution, dtype))
        yield layer_case(f"one_query_attention_{dtype}", functools.partial(attention, dtype, 1))
        yield layer_case(f"product_of_any_depth_{dtype}", functools.partial(product, dtype))
        yield Case(f"one_column_tile_{dtype}", functools.partial(_one_column_tile, dtype))
    yield layer_case("portable_one_channel_convolution", functools.partial(convolution, pu.f32), pu.Target.portable())
    yield layer_case("portable_attention", functools.partial(attention, pu.f32, 128), pu.Target.portable())


def _one_column_tile(dtype, target):
    layer = linalg.Matmul(pu.Input("a", dtype, (256, 64)), pu.Input("b", dtype, (64, 1)))
    schedule = layer.schedule(target, pu.tiling.MatmulTile(32, 32, 16))
    return _built(pu.Pipeline("one_column_tile", None, layer.out), schedule, target)
