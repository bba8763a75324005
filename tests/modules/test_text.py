"""Modules, states and strides in .pum text, the interpreter, generators and the command line."""

import numpy as np
import pumice as pu
import pytest
from click.testing import CliRunner
from modules.support import counter, decoded, decoder, j, random_tokens, weights, x
from numpy.testing import assert_allclose, assert_array_equal
from pumice.apps.cli import main

COUNTER = """
module counter {
    N = 4
    total = State(f32, (N,), init=7)
    gains = constant([1, 2, 3, 4], f32)
    pipeline add(a: f32[N]) -> () {
        added = Func(updates=total)
        added[x] += a[x] * gains[x]
    }
    pipeline read()
        -> doubled[N] {
        doubled[x] = 2 * total[x] + gains[x]
    }
    schedule read { doubled.gpu_tile(x, xo, xi, 2) }
}
"""
VALUES = np.arange(4, dtype=np.float32)
GAINS = VALUES + 1


@pytest.mark.parametrize("compiled", [True, False])
def test_a_module_in_text(device, compiled):
    module, schedules = pu.parse(COUNTER)
    running = pu.compile(module, schedule=schedules, device=device) if compiled else pu.interpret(module)
    other = running.instance()
    assert running["add"](VALUES) == ()
    assert_array_equal(running["read"](), 2 * (7 + VALUES * GAINS) + GAINS)
    running.state["total"] = VALUES
    assert_array_equal(running["read"](), 2 * VALUES + GAINS)
    with pytest.raises(pu.ArgumentError, match=r"\(4,\) is needed"):
        running.state["total"] = VALUES[:1]
    running.reset()
    assert_array_equal([running["read"](), other["read"](), pu.interpret(module["read"])], [14 + GAINS] * 3)


def test_the_interpreter_decodes():
    running, tokens = pu.interpret(decoder()), random_tokens(5)
    running["prefill"](tokens[:3])
    for count in (4, 5):
        assert_allclose(running["decode"](tokens[count - 1]), decoded(tokens[:count], weights()), rtol=1e-3, atol=1e-3)
    assert running.state["position"] == 5


def awkward():
    """Its names collide across entries and with the language's words, and its arguments have strides."""
    table, state = pu.constant(VALUES, name="schedule"), pu.State("module", pu.c64, (4,), init=VALUES + 1j)
    nan, twin = pu.State("x", pu.f16, (), init=np.nan), pu.constant(GAINS, name="schedule")
    first = pu.Func("first", (4,))
    first[x] = table[x] + twin[x] + state[x].real + nan[()]
    a = pu.Input("a", pu.f32, (4, "W"), strides=(pu.Size("pitch", multiple_of=4), 1), align=16)
    inner, kept = pu.Func("module"), pu.Func("kept", updates=a)
    out = pu.Func("out", a.shape, strides=("row", 2 * pu.Param("gap", pu.i32)))
    inner[x, j] = a[x, j] * table[x] + twin[x]
    out[x, j] = inner[x, j]
    kept[0, j] = 0.0
    return pu.Module("pipeline", [pu.Pipeline("first", [], first), pu.Pipeline("second", None, out, updates=[kept])])


@pytest.mark.parametrize("make", [counter, decoder, awkward])
def test_a_module_prints_as_text_that_builds_alike(make):
    module = make()
    schedules = {name: pu.autoschedule(entry) for name, entry in list(module.items())[-1:]}
    text = pu.to_text(module, schedules)
    parsed = pu.parse(text)
    assert pu.to_text(*parsed) == text
    original, again = pu.build(module, schedule=schedules), pu.build(parsed[0], schedule=parsed[1])
    assert_array_equal(original.constants, again.constants)
    assert [(s.name, s.init.tobytes()) for s in again.states] == [(s.name, s.init.tobytes()) for s in original.states]
    for name in module:
        assert [each.spirv for each in again[name].kernels] == [each.spirv for each in original[name].kernels]
        assert again[name].sizes == original[name].sizes and again[name].hidden_outputs == original[name].hidden_outputs


def test_module_is_still_a_name():
    pipeline, _ = pu.parse("pipeline module(a: f32[N]) -> module[N] { module[x] = a[x] }")
    assert pu.Schedule.from_text("module.gpu_tile(x, xo, xi, 8)", pipeline).directives


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("added[x] +=", "total[x] +=", r"8:9: total is already defined.*Func\(updates=total\)"),
        ("N = 4", "f[x] = 4", "3:5: outside its pipelines, a module only names things"),
        ("init=7", "init=(1, 2)", "4:13: state total needs init="),
        ("schedule read", "schedule reed", "there is no pipeline reed; did you mean read"),
        ("pipeline add", "pipeline read", "there is already a pipeline read"),
        ("a: f32[N]", "a: f32[N] stride(1)", "unexpected `stride`"),
        ("a: f32[N]", "a: f32[N] strides(1, 2)", "a stride for each of its axes"),
        ("doubled[x] = 2", "compute(gains); doubled[x] = 2", "takes a Func that was declared with updates="),
        ("module counter {", "module empty { }\nmodule counter {", "has no entries"),
        ("module counter {", "schedule read { }\nmodule counter {", "move it inside the module"),
    ],
)
def test_mistakes_in_text(old, new, message):
    with pytest.raises(pu.PumiceError, match=message):
        pu.parse(COUNTER.replace(old, new))


def test_a_generator_builds_a_module_for_several_targets_with_its_weights_once(device):
    seen = []

    @pu.generator
    def model(target, room: int = 8):
        seen.append(target.name)
        return decoder(room)

    program, token = model.build(target=[device.target, "portable"], room=4), random_tokens(1)
    assert seen == [variant.target.name for variant in program.variants] == [device.target.name, "portable"]
    assert program.variants[0].constants[0] is program.variants[1].constants[0]
    result = pu.LoadedModule(program, device)["decode"](token[0])
    assert_allclose(result, decoded(token, weights()), rtol=1e-3, atol=1e-3)
    with pytest.raises(pu.ArgumentError, match="differ in their states"):
        pu.aot.combine_variants([program, pu.build(counter())])


def test_commands(tmp_path, monkeypatch):
    def pumice(line, status=0):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    (tmp_path / "counter.pum").write_text(COUNTER)
    np.save("a.npy", VALUES)
    pumice("build counter.pum -t nvidia-hopper,lavapipe -t portable -e pmx,spv --entry add --example a=a.npy")
    assert len(pu.aot.read("counter.pmx").program.variants) == 3 and len(list(tmp_path.glob("*.spv"))) == 6
    pumice("verify counter.pmx")
    pumice("run counter.pum --entry add --entry add --entry read a=a.npy -o out.npy -o total=total.npy")
    assert_array_equal(np.load("total.npy"), 7 + 2 * VALUES * GAINS)
    pumice("run counter.pmx --entry read total=total.npy -o again.npy")
    assert_array_equal([np.load("out.npy"), np.load("again.npy")], [2 * np.load("total.npy") + GAINS] * 2)
    for source in ("counter.pum", "counter.pmx"):
        assert "add: 1 dispatch" in (output := pumice(f"explain {source}")) and "read: 1 dispatch" in output
    assert "add:" not in pumice("explain counter.pmx --entry read --trace trace.json -o read.html")
    assert "Choose with --entry from add, read" in pumice("run counter.pum", status=2)
    assert "There is no entry sub" in pumice("explain counter.pum --entry sub -t portable", status=2)
    assert "read has no input b" in pumice("run counter.pmx --entry read b=1", status=2)
