"""Text as people write it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from scipy import ndimage, special

BLUR = """\
pipeline blur(img: f32[H, W], gain: f32) -> out[H, W] {
    edge = repeat_edge(img)
    rows[y, x] = (edge[y, x - 1] + edge[y, x] + edge[y, x + 1]) / 3   # a comment
    out[y, x] = gain * (rows[y - 1, x] + rows[y, x] + rows[y + 1, x]) / 3
}
schedule blur {
    out.gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
    rows.compute_at(out, xo).gpu_threads(y, x)
}
"""
DATA = np.random.default_rng(0).standard_normal((5, 8), np.float32)


def evaluated(text, *arguments, **keywords):
    return pu.interpret(pu.parse(text).pipeline, *arguments, **keywords)


def test_blur_runs_on_the_device(device):
    pipeline, schedule = pu.parse(BLUR)
    result = pu.compile(pipeline, schedule=schedule, device=device)(img=DATA, gain=2)
    np.testing.assert_allclose(result, 2 * ndimage.uniform_filter(DATA, 3, mode="nearest"), atol=1e-6)


@pytest.mark.parametrize(
    "variant",
    [
        BLUR.replace("\n", "\r\n"),
        BLUR.replace("\n", "\r"),
        "\ufeff" + BLUR,
        BLUR.encode("utf-8-sig"),
        BLUR.replace("\n", "\r\n").encode("utf-16"),
        BLUR.replace("a comment", "größe: 3×3 {[(").encode("cp1252"),
        BLUR.replace("a comment", '平均 🙂 \u2028 \x85 "'),
        BLUR.replace("    ", "\t").replace(" = ", "\u00a0=\t"),
        BLUR.replace("f32)", "f32,)")
        .replace("W]", "W,]")
        .replace("x]", "x,]")
        .replace("x)", "x,)")
        .replace(" {", ", {", 1),
        BLUR.replace(" {\n", "\n{\n").replace(" ->", "\n  ->").replace(").gpu", ")\n  # why\n  .gpu"),
        BLUR.replace("gain * ", "gain *\n").replace(" / 3\n", " \\\n / 3\n").replace(", ", ",\n"),
        BLUR.replace("(img)\n", "(img); ").replace("\n}", ";\n\n}").rstrip(),
        "# above\n\n" + BLUR.replace("schedule blur", "schedule") + "# below",
        BLUR[BLUR.index("schedule") :] + BLUR[: BLUR.index("schedule")],
        BLUR.replace("(y, x), (yo", "[y, x], outers=(yo").replace(
            "(yi, xi), (8", "inners=(yi, xi), tail=guard, factors=(2*4"
        ),
    ],
    ids=range(15),
)
def test_spellings_read_the_same(variant):
    assert pu.to_text(*pu.parse(variant)) == pu.to_text(*pu.parse(BLUR))


@pytest.mark.parametrize(
    "expression",
    [
        "x - 1 - 2 * x // 3 % 5", "-x ** 2", "2 ** x ** 1", "1 + x << 2 >> 1", "x | 6 ^ 3 & x + 1", "~x + -(-3)",
        "x & 1 == 1", "7 // 2 * x + 0x10 + 0b11 + 1_000", "x / 4 + 2 ** -1 + .5 + 1e1 + 1 / 3", "(x > 2) | (1 >= x)",
    ],
)  # fmt: skip
def test_operators_mean_what_they_do_in_python(expression):
    result = evaluated(f"pipeline p() -> out[6] {{ out[x] = {expression} }}")
    np.testing.assert_allclose(result, [eval(expression, {"x": x}) for x in range(6)], rtol=1e-6)


def test_literals_that_python_would_refuse_have_the_languages_values():
    text = "pipeline p() -> out[1] { out[x] = 1 // 0, 1.0 / 0, 1 << -1, (-8.0) ** 0.5, ~true }"
    np.testing.assert_array_equal(np.ravel(evaluated(text)), [0, np.inf, 0, np.nan, 0])


def test_high_powers_of_literals_keep_pythons_precision():
    text = "pipeline p() -> out[1] { out[x] = f64(2.0 ** 300), f64(0.999 ** 300), f64((-1) ** 301) }"
    np.testing.assert_array_equal(np.ravel(evaluated(text)), [2.0**300, 0.999**300, -1])


def test_declarations_updates_and_several_outputs():
    text = """
    pipeline p(a: f32[H, W], scale: i32) -> positives: i16[H], where, running, table[Count] {
        W = Size(multiple_of=4)
        r, c = RVar(a.shape[0]), RVar(W - 1, start=1)
        lut = constant([10, 20, 30], u8)
        positives[y] = 0
        positives[y] += when(a[y, c] > 0, 1)
        row, column = argmax(a[r, c], r, c)
        where[] = row * W + column
        running = scan(a, 1, maximum)
        let position = i % 3
        table[i] = cast(i32, lut[position]) * scale
    }"""
    positives, where, running, table = evaluated(text, DATA, 2, Count=4)
    np.testing.assert_array_equal(positives, (DATA[:, 1:] > 0).sum(1, np.int16), strict=True)
    assert DATA.flat[where] == DATA[:, 1:].max()
    np.testing.assert_array_equal(running, np.maximum.accumulate(DATA, 1))
    assert table.tolist() == [20, 40, 60, 20]
    assert pu.parse(text).pipeline.sizes["W"].multiple_of == 4


def test_a_fold():
    text = """
    pipeline softmax(a: f32[N, T]) -> out[N, T] {
        t = RVar(T)
        lowest[i] = -inf
        zero[i] = 0.0
        top, total = fold(t, init=(lowest, zero)) {
            higher[i] = maximum(top[i], a[i, t])
            yield higher, total[i] * exp(top[i] - higher[i]) + exp(a[i, t] - higher[i])
        }
        out[i, j] = exp(a[i, j] - top[i]) / total[i]
    }"""
    np.testing.assert_allclose(evaluated(text, DATA), special.softmax(DATA, 1), rtol=1e-5)


def test_several_pipelines_are_found_by_name():
    parsed = pu.parse(BLUR + "pipeline one() -> out { out[] = 1 }")
    assert list(parsed.pipelines) == ["blur", "one"] and list(parsed.schedules) == ["blur"] and "one" in parsed
    pipeline, schedule = parsed["one"]
    assert (pipeline.name, schedule) == ("one", None)
    assert parsed["blur"].schedule is parsed.schedules["blur"]
    with pytest.raises(pu.FormatError, match="blur, one"):
        pipeline, schedule = parsed
    with pytest.raises(pu.FormatError, match="blur, one"):
        parsed["two"]


def test_a_file_gives_its_name_to_later_errors(tmp_path):
    (path := tmp_path / "blur.pum").write_text(BLUR)
    pipeline, schedule = pu.parse(path)
    assert pipeline.outputs[0].definitions[0].where == "blur.pum:4"
    assert [directive.where for directive in schedule.directives] == ["blur.pum:7", "blur.pum:8", "blur.pum:8"]
    with pytest.raises(pu.FormatError, match=r"pathlib\.Path"):
        pu.parse(str(path))


def test_a_schedule_alone_may_be_bare_directives():
    pipeline, _ = pu.parse(BLUR)
    schedule = pu.Schedule.from_text("edge.compute_root()\nstage(img, in_=edge).store_in(shared)", pipeline)
    assert [directive.name for directive in schedule.directives] == ["compute_root", "stage", "store_in"]


def test_printing_imports_no_parser():
    code = (
        "import sys, pumice as pu; f = pu.Func(); f[()] = 1; pu.to_text(f, pu.Schedule()); exit('lark' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "text",
    re.findall(r"```pum\n(.*?)```", (Path(__file__).parents[2] / "docs/pum.md").read_text(), re.S),
    ids=lambda text: text[9:13],
)
def test_the_manuals_examples_run(text, device):
    pipeline, schedule = pu.parse(text)
    noise = np.random.default_rng(1).standard_normal
    if isinstance(pipeline, pu.Module):
        for running in (pu.compile(pipeline, schedule=schedule, device=device), pu.interpret(pipeline)):
            running["add"](np.ones(4, np.float32))
            assert running["read"]().tolist() == [16] * 4
        return
    arguments = [noise([21] * each.ndim, np.float32) if isinstance(each, pu.Input) else 0.5 for each in pipeline.inputs]
    found = pu.compile(pipeline, schedule=schedule, device=device)(*arguments)
    expected = pu.interpret(pipeline, *arguments)
    for ours, right in zip(found, expected, strict=True) if len(pipeline.outputs) > 1 else [(found, expected)]:
        np.testing.assert_allclose(ours, right, atol=1e-5)
