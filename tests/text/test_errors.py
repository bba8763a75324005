"""Bad text gets a PumiceError that points at the fault."""

import contextlib
import re

import pumice as pu
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pumice.frontend.text import document, tokens
from pumice.frontend.text.vocabulary import OPERATORS, directives, functions
from text.samples import SAMPLES


def body(statements):
    return f"pipeline p(a: f32[N]) -> out[N] {{\n{statements}\n}}"


def scheduled(statements):
    return body("out[x] = a[x]") + f"\nschedule p {{\n{statements}\n}}"


# § marks where the caret belongs.
CASES = [
    (body("out[x] = a[x] * §gian"), pu.DefinitionError, "gian is not defined"),
    (body("rows[x] = a[x]\nout[x] = §row[x]"), pu.DefinitionError, "did you mean rows"),
    (body("out[x] = §sqr(a[x])"), pu.DefinitionError, "did you mean sqrt"),
    (body("out[x] = §max(a[x], 0)"), pu.DefinitionError, "did you mean maximum"),
    (body("out[x] = §a(x)"), pu.DefinitionError, r"a\[\.\.\.\]"),
    (body("out[x] = §clamp(a[x], 0)"), pu.DefinitionError, r"clamp\(value, lo, hi\)"),
    (body("out[x] = §a[x, x]"), pu.DefinitionError, "rank 1"),
    (body("out[x] = u8(x) §+ 300"), pu.DefinitionError, "doesn't fit u8"),
    (body("out[x] = 0 < x §< 4"), pu.DefinitionError, "don't chain"),
    (body("out[x] = (x > 0) §and (x < 4)"), pu.FormatError, "write & for"),
    (body("out[x] = (x > 0) &§& (x < 4)"), pu.FormatError, "write & for"),
    (body("out[x] = §3f"), pu.FormatError, "not a number"),
    (body("out[x] = 3 §× 4"), pu.FormatError, "unexpected character"),
    (body("out[x] = a[x] * §(2"), pu.FormatError, "not closed"),
    (body("out[x] = a[x] §2"), pu.FormatError, "operator"),
    (body("out[x] = a[x]\n§+ 1"), pu.DefinitionError, "continue the line above"),
    (body("§// note\nout[x] = 1"), pu.FormatError, "starts with #"),
    (body("t = 1\n§t = 2"), pu.DefinitionError, "already defined"),
    (body("§a[x] = 1"), pu.DefinitionError, r"Func\(updates=a\)"),
    (body("§out = 1"), pu.DefinitionError, "must be a Func"),
    (body("out[x] = a[x]\n§out.compute_root()"), pu.DefinitionError, "schedule p"),
    (body("out[x] = clamp(x, hi=1, §2)"), pu.DefinitionError, "keyword"),
    (body("out[x] = §__import__('os')"), pu.DefinitionError, "no function __import__"),
    (body("out[x] = a.§__class__"), pu.DefinitionError, r"only \.shape"),
    ("pipeline p(a: §float32[N]) -> out[N] { }", pu.DefinitionError, "did you mean f32"),
    ("pipeline p(§a) -> out[N] { }", pu.DefinitionError, "needs a type"),
    ("pipeline p(a: f32[N]) -> §out[N] { f[x] = 1 }", pu.DefinitionError, "never defined"),
    ("pipeline p(a: f32[N]) -> §out { out[x] = 1 }", pu.DefinitionError, r"out\[H, W\]"),
    ("pipeline p(a: f32[N]) §{ }", pu.FormatError, "expected `->`"),
    ("pipeline p() -> out §{ out[] = 1", pu.FormatError, "never closed"),
    ("§pipelin p() -> out { }", pu.FormatError, "a file holds"),
    (body("out[x] = 1") + "\nschedule §pp { }", pu.FormatError, "did you mean p"),
    (scheduled("out.§gpu_tiles(x, xo, xi, 8)"), pu.ScheduleError, r"did you mean gpu_tile\?"),
    (scheduled("out.§_add('x')"), pu.ScheduleError, "no directive"),
    (scheduled("§outt.compute_root()"), pu.ScheduleError, "did you mean out"),
    (scheduled("out.unroll(x)\n  .§split(x, xo, xi, 0)"), pu.ScheduleError, "from 1 to"),
    (scheduled("out.§store_in(sharred)"), pu.ScheduleError, "'shared'"),
    (scheduled("out.§compute_root"), pu.ScheduleError, "brackets"),
]


@pytest.mark.parametrize(("marked", "kind", "advice"), CASES, ids=[case[2] for case in CASES])
def test_errors_point_at_the_fault(marked, kind, advice):
    lines_before = marked.partition("§")[0].split("\n")
    line, column, text = len(lines_before), len(lines_before[-1]), marked.replace("§", "")
    with pytest.raises(kind, match=advice) as caught:
        pu.parse(text, "bad.pum")
    message, shown, caret = str(caught.value).split("\n")
    assert message.startswith(f"bad.pum:{line}:{column + 1}: ")
    assert (shown, caret) == ("    " + text.split("\n")[line - 1], "    " + " " * column + "^")


def test_the_caret_allows_for_tabs_and_wide_characters():
    with pytest.raises(pu.DefinitionError) as caught:
        pu.parse(body("\t行[x] = b"))
    assert str(caught.value).split("\n")[1:] == ["        行[x] = b", " " * 16 + "^"]


@pytest.mark.parametrize("text", ["", "# nothing", "schedule p { }", None, b"\x89PNG\r\n\x1a\n\0"])
def test_what_is_no_pipeline(text):
    with pytest.raises(pu.FormatError):
        pu.parse(text)


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        ("out[x] = " + "(" * 100_000, "limit of 64"),
        ("out[x] = " + "-" * 5000 + "x", "too deeply"),
        ("out[x] = " + "x ** " * 2000 + "x", "too deeply"),
        ("out[x] = " + "9" * 100_000, "limit of 1024"),
        ("out[x] = 99 ** 99 ** 99", "too large"),
        ("out[x] = 1 << 99999999999", "too large"),
        ("out[x] = x * 2 ** 300", "too large"),
        ("t = (1, 2)\nu = (t, t)", "no tuples"),
        (
            "k = RVar(2); t0 = x\n" + "".join(f"t{i + 1} = sum(t{i}, k)\n" for i in range(400)) + "out[x] = t400",
            "too deeply",
        ),
        ('c = constant("AAAA", u8, shape=(99999999999, 99999999999))', "don't fill"),
    ],
    ids=range(10),
)
def test_limits(statements, reason):
    with pytest.raises(pu.PumiceError, match=reason) as caught:
        pu.parse(body(statements))
    assert len(str(caught.value)) < 500


def test_size_limits(monkeypatch):
    text = body("out[x] = x" + " + x" * 3000)
    assert pu.parse(text).pipeline.name == "p"
    monkeypatch.setattr(tokens, "MAX_TOKENS", 1000)
    with pytest.raises(pu.FormatError, match="1,000 tokens"):
        pu.parse(text)
    monkeypatch.setattr(document, "MAX_CHARACTERS", 1000)
    with pytest.raises(pu.FormatError, match="1,000 characters"):
        pu.parse(text)


SOURCES = [
    re.findall(r'`[^`]*`|"[^"]*"|[\w.]*\d|\w+|->|[-+*/<>=!]=|//|\n|\S', pu.to_text(*SAMPLES[name]()))
    for name in ("blur", "matmul", "repeated_names", "updates", "online_softmax")
]
WORDS = sorted({*OPERATORS, *[word for source in SOURCES for word in source], "let", "yield", "none", "true", '""'})
LEAVES = [
    "a",
    "x",
    "k",
    "N",
    "f",
    "out",
    "0",
    "1",
    "-1",
    "2.5",
    "1e300",
    "nan",
    "true",
    "none",
    "f32",
    "u8",
    '"N"',
    "()",
]
KEYWORDS = ["", "", "", "dtype=", "shape=", "name=", "start=", "updates=", "max=", "init=", "in_=", "vars="]
CALLED = [*functions(), "Func", "RVar", "Size", "Var", "stage", "f32", *[f"out.{name}" for name in directives()]]


def compound(parts):
    arguments = st.lists(st.tuples(st.sampled_from(KEYWORDS), parts).map("".join), max_size=4).map(", ".join)
    items = st.lists(parts, max_size=3).map(", ".join)
    return st.one_of(
        st.builds("{}({})".format, st.sampled_from(CALLED), arguments),
        st.builds("({} {} {})".format, parts, st.sampled_from(list(OPERATORS)), parts),
        st.builds("{}[{}]".format, st.just("") | parts, items),
        st.builds(str.format, st.sampled_from(["-{}", "~{}", "{} .shape", "{} .dtype", "{} .extent"]), parts),
    )


@st.composite
def mutants(draw):
    words = list(draw(st.sampled_from(SOURCES)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(words)))
        words[start : start + draw(st.integers(0, 2))] = draw(st.lists(st.sampled_from(WORDS), max_size=2))
    return " ".join(words)


PRELUDE = "k = RVar(3); f[x] = x, a[x]\n"
PLACES = [
    body(PRELUDE + "t = @\nout[x] = t"), body(PRELUDE + "out = @"), body(PRELUDE + "out[x] = 0\nout[@] += @"),
    body(PRELUDE + "out = fold(k, init=f) { yield @ }"), body(PRELUDE + "out = fold(@, @) { yield out }"),
    "pipeline p(a: f32[@]) -> out[@] { out[x] = 0 }", scheduled("@"), scheduled("t = @; t.unroll(x)"),
]  # fmt: skip
nonsense = st.builds(
    lambda place, expression: place.replace("@", expression),
    st.sampled_from(PLACES),
    st.recursive(st.sampled_from(LEAVES), compound, max_leaves=6),
)


@pytest.mark.parametrize("examples", [150, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("texts", [mutants(), nonsense, st.text().map(body) | st.binary()], ids=range(3))
def test_only_pumice_errors_come_out(texts, examples):
    @settings(max_examples=examples, deadline=None, database=None, derandomize=True)
    @given(texts)
    def check(text):
        parsed = None
        with contextlib.suppress(pu.PumiceError):
            parsed = pu.parse(text)
        if parsed is None:
            return
        try:
            printed = pu.to_text(*parsed)
        except pu.ScheduleError:
            with pytest.raises(pu.ScheduleError):
                pu.build(parsed.pipeline, schedule=parsed.schedule)
        else:
            assert pu.to_text(*pu.parse(printed)) == printed

    check()


def test_a_schedule_of_an_unused_func_is_not_printed():
    parsed = pu.parse("pipeline p() -> out[3] { spare[x] = 1; out[x] = 2 } schedule p { spare.compute_root() }")
    with pytest.raises(pu.ScheduleError, match=r"spare .* no output of p uses it"):
        pu.to_text(*parsed)
