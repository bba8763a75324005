"""A DefinitionError gives the user's line, what is wrong there, and a fix."""

import numpy as np
import pumice as pu
import pytest

# The last line of each script is the faulty one. Then come words that the message must have.
MISTAKES = [
    ("g[x] = f[x]", "f is used before", "define it first"),
    ("f[x] = a[x, y]", "a (", "rank 1", "one for each axis"),
    ("f[x] = 0\nf[x, y] = 1", "f (", "rank 1", "one for each axis"),
    ("f[x] = a[x / 2]", "index 0 of a", "use //"),
    ("f[x] = a", "a is not an expression", "index it"),
    ("f[x] = a[x] + np.ones(3)", "array", "pu.constant"),
    ("f[x] = x, x\ng[x] = f[x] * a[x]", "tuple", "f[x][0]"),
    ("f[x] = y", "f uses the Var y", "RVar"),
    ("f[x] = a[k]", "of f uses the RVar k", "pu.sum"),
    ("f[x + 1] = 0", "of f must be over distinct Vars", "update"),
    ("f[x, x] = 0", "of f must be over distinct Vars", "update"),
    ("f[x] = pu.when(x > 0, 1)", "of f must hold everywhere", "pu.select"),
    ("f[x] = 0\nf[x] += a[x]", "update of f gives f32", "pu.cast"),
    ("f[x] = 0\nf[x] = 1, 2", "f holds 1", "give"),
    ("f[x] = 0\nf[x] = f[x - 1]", "update of f writes at x", "RVar"),
    ("f[x] = 0\nf[0] = x", "f uses the Var x", "RVar"),
    ("f[x] = 0\ng[x] = f[x]\nf[x] += 1", "f can't be updated", "user.py:2", "new Func"),
    ("f[x] = 0\nf[x] = pu.sum(f[k], k)", "f can't be updated", "new Func"),
    ("f[x] = 0\nf[x] += pu.RVar('x', 3)", "update of f has two loops", "rename"),
    ("a[x] = 1", "input a", "updates=a"),
    ("pu.Func('h', updates=f)", "h: updates=", "takes an Input"),
    ("f[x] = 0\npu.repeat_edge(f)", "f has no shape", "shape="),
    ("f[x] = 1 if x > 0 else 2", "no truth value", "pu.select"),
    ("f[x] = pu.select(x, 1, 2)", "must be a bool", "compare"),
    ("f[x] = a[x] > 0 & a[x] < 1", "`&`", "(a < b) & (c < d)"),
    ("f[x] = (x > 0) + (x > 1)", "two bools", "pu.cast"),
    ("f[x] = -(x > 0)", "bool", "`~`"),
    ("f[x] = x + pu.cast(pu.u32, x)", "i32 and u32", "pu.cast"),
    ("f[x] = pu.cast(pu.u8, x) + 256", "256 doesn't fit u8", "pu.cast"),
    ("f[x] = pu.cast(pu.f16, x) * 1e5", "doesn't fit f16", "pu.cast"),
    ("f[x] = pu.cast(np.float32, x)", "not an element type", "pu.f32"),
    ("f[x] = pu.bitcast(pu.u8, x)", "one width", "pu.cast"),
    ("f[x] = pu.sum(a[x], x)", "RVars"),
    ("pu.RVar('r', a[0])", "extent of r", "Sizes and integer Params"),
    ("pu.RVar('r', -1)", "extent of r", "between 0"),
    ("pu.Input('b', pu.f32, 'N')", "shape of b", "tuple such as"),
    ("pu.Size('N', multiple_of=0)", "size N", "positive integer"),
    ("pu.Var(3)", "its name"),
    ("pu.constant([[1], [2, 3]])", "rectangular"),
    ("pu.scan(a, 1)", "a has no axis 1", "position below 1"),
    ("pu.scan(a, 0, lambda p, q: p > q)", "scan of a must give [f32]", "pu.cast"),
    ("f[x] = x\npu.scan(f, x)", "f has no shape", "shape="),
    ("f[x] = x\npu.fold(k, f, lambda s: a[x])", "f_state has rank 1", "make them agree"),
    ("f[x] = x\npu.fold(k, (f, f), lambda s, t: s)", "2 states", "returns 1"),
    ("f[x] = x\npu.fold(x, f, lambda s: s)", "takes an RVar"),
    ("f[x] = a[x]\npu.interpret([f, f])", "distinct Funcs"),
    ("h = pu.Func('h', (3,))\nh[x] = a[x]\npu.Pipeline('p', [], h)", "use a", "add that"),
    ("h = pu.Func('h'); h[x] = x; pu.interpret(h)", "output h needs a shape", "shape="),
    ("h = pu.Func('h', (3,)); pu.interpret(h)", "h is never defined", "h[...] = ..."),
    ("f[()] = a[0] + pu.Param('a', pu.f32); pu.interpret(f)", "name a is already taken", "rename"),
    ("f[x] = 0\nf[x] = pu.when(x > 0, 1) + f[x]", "pu.when guards a whole update", "pu.select"),
    ("f[x] = a[x:]", "slice", "Var"),
]


def names():
    funcs = {"f": pu.Func("f"), "g": pu.Func("g"), "a": pu.Input("a", pu.f32, ("N",))}
    return {"pu": pu, "np": np, "x": pu.Var("x"), "y": pu.Var("y"), "k": pu.RVar("k", 4), **funcs}


@pytest.mark.parametrize("mistake", MISTAKES, ids=[mistake[0] for mistake in MISTAKES])
def test_message(mistake):
    script, *words = mistake
    with pytest.raises(pu.DefinitionError) as caught:
        exec(compile(script, "user.py", "exec"), names())
    message = str(caught.value)
    assert message.startswith(f"user.py:{len(script.splitlines())}: ")
    assert [word for word in words if word not in message] == [], message


def test_a_refused_definition_changes_nothing():
    x, f = pu.Var("x"), pu.Func("f", (3,))
    with pytest.raises(pu.DefinitionError):
        f[x] = pu.Var("y") * 0.5
    f[x] = x
    with pytest.raises(pu.DefinitionError):
        f[x] = f[x + 1]
    assert pu.interpret(f).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (pu.u8, 3, pu.u8),
        (pu.u8, 0.5, pu.f32),
        (pu.f16, 0.5, pu.f16),
        (pu.i64, pu.f16, pu.f16),
        (pu.f16, pu.bf16, pu.f32),
        (pu.u8, pu.i16, pu.i16),
        (pu.bool_, pu.u8, pu.u8),
        (pu.bool_, 1, pu.i32),
    ],
    ids=str,
)
def test_promotion(left, right, result):
    a, b = (pu.Param("p", side) if isinstance(side, pu.DType) else side for side in (left, right))
    assert (a * b).dtype is (b * a).dtype is result
