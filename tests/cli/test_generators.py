from __future__ import annotations

import enum
import json
from typing import Literal

import pumice as pu
import pytest
from pumice.runtime.profiles import PROFILES, find_target, target_from_json, target_to_json


class Edge(enum.Enum):
    clamp, wrap = 1, 2


@pu.generator
def fill(
    length: int, target: pu.Target, value=1.5, dtype: pu.DType = pu.f32, mode: Literal["a", 2] = "a",
    tile: tuple[int, int] = (1, 1), taps: tuple[float, ...] = (), label: str | None = None, edge=Edge.clamp, fast=False,
):  # fmt: skip
    """Fills."""
    out, (x, xo, xi) = pu.Func("out", shape=(length,)), pu.vars("x xo xi")
    out[x] = pu.cast(dtype, value)
    schedule = pu.Schedule()
    schedule[out].gpu_tile(x, xo, xi, target.max_invocations)
    return out, schedule


def test_a_generator_is_called_like_its_function():
    pipeline, schedule = fill(2, value=3)
    assert (pipeline.name, fill.__doc__, pu.interpret(pipeline).tolist()) == ("fill", "Fills.", [3, 3])
    assert "xi, 128)" in str(schedule)
    assert fill.build(length=999, target=PROFILES["swiftshader"]).kernels[0].workgroup_size == (256, 1, 1)


def test_options_are_read_by_type():
    words = dict(
        length="3", value="2", dtype="u8", mode="2", tile="8,16", taps="(1, .5)", label="none", edge="wrap", fast="Yes"
    )
    options = dict(
        length=3, value=2.0, dtype=pu.u8, mode=2, tile=(8, 16), taps=(1, 0.5), label=None, edge=Edge.wrap, fast=True
    )
    assert fill.parse_options(words) == options
    assert fill(**options)[0].outputs[0].dtype is pu.u8


@pytest.mark.parametrize(
    ("name", "value"),
    [("length", 2.5), ("length", True), ("dtype", "float"), ("mode", "b"), ("tile", (1,)), ("fast", 2), ("size", 1)],
)
def test_wrong_options_are_refused(name, value):
    with pytest.raises(pu.ArgumentError, match=name):
        fill(**{"length": 1, name: value})
    with pytest.raises(pu.ArgumentError, match=name):
        fill.parse_options({name: str(value)})


def test_malformed_generators_are_refused():
    with pytest.raises(pu.ArgumentError, match="missing"):
        fill()
    with pytest.raises(pu.DefinitionError, match="needs a type"):
        pu.generator(lambda untyped: None)

    def misspelt(kind: "pu.Dtype"): ...  # noqa: UP037

    with pytest.raises(pu.DefinitionError, match="needs a type"):
        pu.generator(misspelt)
    with pytest.raises(pu.DefinitionError, match="must return"):
        pu.generator(lambda: None)()


@pytest.mark.parametrize("name", PROFILES)
def test_targets_survive_json(name, tmp_path):
    (tmp_path / "target.json").write_text(json.dumps(target_to_json(PROFILES[name])), "utf-16")
    assert find_target(tmp_path / "target.json") == find_target(name)


@pytest.mark.parametrize(
    "data",
    [[], {"max_invocation": 1}, {"max_invocations": 0}, {"max_invocations": True}, {"features": ["magic"]}, {"name": 3},
     {"features": ["subgroups"]}, {"max_workgroups": [1, 2]}, {"matrix_shapes": [{"rows": 8}]}],
)  # fmt: skip
def test_malformed_targets_are_refused(data):
    with pytest.raises(pu.FormatError):
        target_from_json(data)


def test_a_program_for_a_profile_runs_on_its_driver(swiftshader, tmp_path):
    fill.build(length=3, target=PROFILES["swiftshader"]).save(tmp_path / "fill.pmx")
    assert pu.load(tmp_path / "fill.pmx", device=swiftshader)().tolist() == [1.5] * 3
