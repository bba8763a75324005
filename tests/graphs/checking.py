"""Compiles a graph, calls it, and compares everything that a caller can see with eager mode."""

import itertools
import traceback
import warnings
from dataclasses import dataclass, replace
from functools import cache

import pumice as pu
import torch
from torch._dynamo.utils import counters
from torch.autograd import profiler_legacy

from .eager import evaluate, load, observed, tolerances
from .program import open_device

# What a compiled call may do in PyTorch: make views, allocate, copy, and see whether a weight has changed.
_BOOKKEEPING = {
    "alias", "as_strided", "clone", "contiguous", "copy_", "detach", "detach_", "diagonal", "empty", "empty_like",
    "empty_strided", "equal", "expand", "item", "lift_fresh", "narrow", "permute", "reshape", "resolve_conj",
    "resolve_neg", "select", "set_", "slice", "split", "split_with_sizes", "squeeze", "t", "to", "transpose", "unbind",
    "unfold", "unsqueeze", "view", "_reshape_alias", "_unsafe_view", "_has_same_storage_numel",
    "new_zeros", "new_empty_strided", "sym_size",
}  # fmt: skip

_device = cache(open_device)


@dataclass(frozen=True)
class Verdict:
    """`status` is "passed", "refused" or "failed", or "upstream" if PyTorch's tracing goes wrong without Pumice."""

    status: str
    detail: str = ""


class Mismatch(Exception):
    pass


def check(graph):
    with warnings.catch_warnings(action="ignore"):
        module = load(graph)
        expected = _eager_calls(graph, module)
        outcome = _outcome(graph, module, expected, _with_pumice)
        if outcome.status == "failed" and graph.frontend == "torch.compile":
            control = _outcome(graph, module, expected, _with_pytorch_alone)
            if control.status == "failed" and control.detail[:40] == outcome.detail[:40]:
                return Verdict("upstream", outcome.detail)
        return outcome


def _eager_calls(graph, module):
    model = module.Model()
    return _calls(graph, model, model)


def _with_pumice(graph, module, model):
    return eval(graph.compiling_source(), vars(module) | {"model": model, "device": _device(graph.target)})


def _with_pytorch_alone(graph, module, model):
    return torch.compile(model, backend="aot_eager", dynamic=graph.dynamic)


def _outcome(graph, module, expected, compiler):
    torch.compiler.reset()
    counters.clear()
    try:
        model = module.Model()
        compiled = compiler(graph, module, model)
        found = _calls(graph, model, compiled)
    except Exception as problem:  # Any error but a refusal is a finding, and is reported in full.
        cause = getattr(problem, "inner_exception", problem)  # Dynamo wraps what a back end raises.
        if isinstance(cause, pu.UnsupportedError | pu.ArgumentError):
            return Verdict("refused", f"{type(cause).__name__}: {cause}")
        frames = "".join(traceback.format_tb(cause.__traceback__, limit=-4))
        return Verdict("failed", f"{type(cause).__name__}: {cause!s:.600}\n{frames}")
    refusals = [call for call in found if isinstance(call, str)]
    if refusals:
        # A refused call must change nothing, so the others must go as if it had never been made.
        graph = replace(graph, calls=tuple(call for call, seen in zip(graph.calls, found) if isinstance(seen, _Seen)))
        found, expected = [seen for seen in found if isinstance(seen, _Seen)], _eager_calls(graph, module)
    try:
        _compare(graph, found, expected)
        on_cpu = ", ".join(sorted(_computed_on_cpu(graph, compiled))) if compiler is _with_pumice else ""
        for call in graph.invalid_calls:
            _require_an_error(graph, call, module.Model(), compiled)
    except Mismatch as mismatch:
        return Verdict("failed", str(mismatch))
    if on_cpu:
        # Dynamo itself runs what it can't trace, and the back end never hears of that.
        if reasons := [each for each in counters["graph_break"] if "torch._dynamo.graph_break()" not in each]:
            return Verdict("upstream", f"Dynamo ran {on_cpu} on the CPU: {reasons[0].splitlines()[0]}")
        return Verdict("failed", f"The last call ran {on_cpu} on the CPU without saying so")
    return Verdict("refused", refusals[0]) if refusals else Verdict("passed")


@dataclass
class _Seen:
    """What one call did."""

    values: dict
    layouts: dict
    results: list


def _calls(graph, model, function):
    """Makes the graph's calls. For each, it gives what was seen, or the message with which the call was refused."""
    seen = []
    for number, call in enumerate(graph.calls):
        if call.negated:
            model.get_parameter(call.negated).data.neg_()
        with getattr(torch, graph.grad_mode)():
            arguments = [evaluate(text) for text in call.arguments]
            try:
                results = function(*arguments)
            except (pu.ArgumentError, pu.UnsupportedError) as refusal:
                if number == 0 or call.negated:
                    raise
                seen.append(f"{type(refusal).__name__} in call {number}: {refusal}")
                continue
            buffers = dict(model.named_buffers())
            if not isinstance(function, torch.nn.Module):
                buffers |= function.buffers
            layouts = _layouts(results, arguments, model) if graph.frontend == "torch.compile" else {}
            seen.append(_Seen(observed(results, arguments, buffers), layouts, results))
    return seen


def _require_an_error(graph, call, eager, compiled):
    def error_of(function):
        try:
            with getattr(torch, graph.grad_mode)():
                function(*map(evaluate, call.arguments))
        except Exception as problem:  # The caller judges it.
            return problem
        return None

    theirs = error_of(eager)
    if any(words in str(theirs) for words in ("Unsupported memory format", "view size is not compatible")):
        return  # The call is valid, but eager mode can't make it with these strides.
    if theirs and not (ours := error_of(compiled)):
        raise Mismatch(f"An invalid call gives a result, where eager mode says: {theirs}")
    if theirs and graph.frontend == "nn.compile" and not isinstance(ours, pu.PumiceError):
        raise Mismatch(f"An invalid call raises {ours!r}")


def _computed_on_cpu(graph, compiled):
    """Repeats the last call. The profiler breaks on fake tensors, so two calls first let any recompiling finish."""
    for is_watched in False, False, True:
        with getattr(torch, graph.grad_mode)():
            arguments = [evaluate(text) for text in graph.calls[-1].arguments]
            with profiler_legacy.profile(enabled=is_watched, record_shapes=True) as profile:
                compiled(*arguments)

    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("aten::") and is_outermost(parent))

    operators = [event for event in profile.function_events if event.name.startswith("aten::") and is_outermost(event)]
    # Dynamo turns arithmetic on Python floats into operators on tensors of rank 0, which belong on the CPU.
    return {event.name.removeprefix("aten::") for event in operators if any(event.input_shapes)} - _BOOKKEEPING


def _layouts(results, arguments, model):
    """Strides, gradient flags, and which tensors share memory at what distance. A stride over one element is moot."""
    tensors = {f"result {n}": each for n, each in enumerate(results)}
    tensors |= {f"x{n}": each for n, each in enumerate(arguments)} | model.state_dict(keep_vars=True)
    facts = {f"requires_grad of {name}": each.requires_grad for name, each in tensors.items()}
    tensors = {name: each for name, each in tensors.items() if each.numel()}
    for name, each in tensors.items():
        facts[f"the strides of {name}"] = [stride if n > 1 else None for stride, n in zip(each.stride(), each.shape)]
    for (first, a), (second, b) in itertools.combinations(tensors.items(), 2):
        are_aliases = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        facts[f"the offset of {first} from {second}"] = a.data_ptr() - b.data_ptr() if are_aliases else "no alias"
    return facts


def _compare(graph, found, expected):
    allowed = cache(lambda: tolerances(graph, [call.values for call in expected]))
    for number, (ours, theirs) in enumerate(zip(found, expected)):
        if ours.values.keys() != theirs.values.keys():
            raise Mismatch(f"Call {number} gives {list(ours.values)}, not {list(theirs.values)}")
        for name, right in theirs.values.items():
            value, subject = ours.values[name], f"Call {number}: {name}"
            if (value.dtype, value.shape) != (right.dtype, right.shape):
                raise Mismatch(f"{subject} is {value.dtype}{list(value.shape)}, not {right.dtype}{list(right.shape)}")
            wrong = ~_equal(value, right)
            if graph.target == "portable":  # That target doesn't promise to preserve NaN, as in the mean of nothing.
                wrong &= ~right.isnan()
            if wrong.any():
                tolerance = allowed()[number][name]
                wrong &= ~((value.double() - right.double()).abs() <= tolerance) & tolerance.isfinite()
            if wrong.any():
                raise Mismatch(
                    f"{subject} differs in {int(wrong.sum())} of {wrong.numel()} elements: {value[wrong][:4].tolist()},"
                    f" not {right[wrong][:4].tolist()} within {[float(f'{n:.2g}') for n in tolerance[wrong][:4]]}"
                )
        for name, right in theirs.layouts.items():
            if ours.layouts[name] != right:
                raise Mismatch(f"Call {number}: {name}: {ours.layouts[name]}, not {right}")
        for position, pair in enumerate(zip(ours.results, theirs.results)):
            now, then = (_equal(a, call.values[f"result {position}"]).all() for a, call in zip(pair, (ours, theirs)))
            if then and not now:
                raise Mismatch(f"Call {number}: result {position} was changed by a later call")


def _equal(a, b):
    return (a == b) | (a.isnan() & b.isnan())
