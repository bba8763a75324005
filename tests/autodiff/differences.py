"""Checks gradients against finite differences, which the interpreter evaluates in f64."""

import numpy as np
import pumice as pu


def evaluate(outputs, inputs, arguments, run=pu.interpret):
    """`arguments` may have sizes that the pipeline doesn't use, or can work out for itself."""
    pipeline = pu.Pipeline("evaluated", inputs, outputs)
    shown = {str(size) for each in inputs if isinstance(each, pu.Input) for size in each.shape}
    names = {each.name for each in inputs} | (set(pipeline.sizes) - shown)
    return run(pipeline, **{name: value for name, value in arguments.items() if name in names})


def compiled(pipeline, **arguments):
    return pu.compile(pipeline)(**arguments)


def through_text(pipeline, **arguments):
    return pu.interpret(pu.parse(pu.to_text(pipeline))[0], **arguments)


def assert_matches_differences(loss, wrt, gradients, inputs, arguments):
    """Along a random direction in each argument. A step that crosses a kink is tried again, shorter."""
    rng = np.random.default_rng(0)
    for target, gradient in zip(wrt, gradients, strict=True):
        start = np.asarray(arguments[target.name], np.float64)
        assert gradient.shape == start.shape
        direction = rng.standard_normal(start.shape)
        predicted, estimates = np.sum(gradient * direction), []
        for step in (1e-5, 1e-6, 1e-7):
            ends = [
                evaluate(loss, inputs, arguments | {target.name: (start + by * direction)[()]}) for by in (step, -step)
            ]
            estimates.append((ends[0] - ends[1]) / (2 * step))
            noise = 1e-14 * (1 + abs(ends[0])) / step
            if abs(estimates[-1] - predicted) <= 1e-6 * (np.abs(gradient * direction).sum() + 1e-2) + noise:
                break
        else:
            raise AssertionError(f"by {target.name}: pu.grad gives {predicted}, and differences give {estimates}")


def weighed(funcs):
    """A number that depends on every value of these Funcs, to differentiate again."""
    total, terms = pu.Func("weighed"), []
    for func in funcs:
        point = [pu.RVar(f"w{axis}", extent) for axis, extent in enumerate(func.shape)]
        phase = pu.cast(pu.f64, sum((axis + 1) * each for axis, each in enumerate(point)) + len(terms))
        term = pu.cos(phase) * func[tuple(point)]
        terms.append(pu.sum(term, point) if point else term)
    total[()] = sum(terms[1:], terms[0])
    return total


def check_gradients(loss, wrt, inputs, arguments, runs=(), order=1):
    """Checks derivatives up to this `order`, and that each of the other `runs` gives the first ones too."""
    funcs = pu.grad(loss, wrt)
    gradients = evaluate(funcs, inputs, arguments)
    assert_matches_differences(loss, wrt, gradients, inputs, arguments)
    for run in runs:
        for actual, expected in zip(evaluate(funcs, inputs, arguments, run), gradients, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9 * (1 + np.abs(expected).max(initial=0)))
    if order > 1:
        check_gradients(weighed(funcs), wrt, inputs, arguments, order=order - 1)
    return funcs
