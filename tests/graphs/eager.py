"""Runs a graph's text in eager mode, and measures how much rounding can change its results.

A fixed tolerance can't suit a chain of operators, since one subtraction can magnify every earlier error. So we use
Monte Carlo arithmetic: the graph runs many times, with noise of the size of its rounding error added after each
statement that is inexact. The spread of an element over those runs is its tolerance. An element that no rounding
reaches gets none, and must be equal.
"""

import linecache
import sys
import types
from functools import lru_cache

import torch

from .program import BREAK, IMPORTS, ErrorBound, data

_GLOBALS = {"torch": torch, "F": torch.nn.functional, "data": data}
_NOISY_RUNS = 24
# In units of a type's epsilon. The math functions are within about 10 in f32. A half type is computed in f32 and
# rounded once, so two evaluations differ by one unit at most.
_ROUNDINGS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 6, torch.float64: 20}


def load(graph):
    """A Python module that defines the graph's `Model`. Dynamo needs to be able to import it and read its source."""
    module = sys.modules["random_graph"] = types.ModuleType("random_graph")
    source, path = f"{IMPORTS}\n\n\n{graph.module_source()}\n", f"graph_{graph.seed}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    module.data = data
    exec(compile(source, path, "exec"), vars(module))
    return module


@lru_cache(maxsize=256)
def _code(text, mode):
    return compile(text, "<graph>", mode)


def evaluate(text, variables=None):
    return eval(_code(text, "eval"), _GLOBALS, variables)


def execute(text, variables):
    if text != BREAK:
        exec(_code(text, "exec"), _GLOBALS, variables)


def new_module(graph):
    module = torch.nn.Module()
    for line in graph.member_lines():
        execute(line, {"self": module})
    return module


def begin_call(graph, call, module):
    """The variables that a call starts with."""
    if call.negated:
        module.get_parameter(call.negated).data.neg_()
    return dict(zip(graph.parameters, map(evaluate, call.arguments)), self=module)


def whole_storage(tensor):
    """An argument together with the gaps between its elements, which no write may touch."""
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def observed(results, arguments, buffers):
    """Copies of everything that a call gives or may change, by name."""
    tensors = {f"result {position}": result for position, result in enumerate(results)}
    tensors |= {f"the storage of x{position}": whole_storage(each) for position, each in enumerate(arguments)}
    tensors |= {f"buffer {name}": buffer for name, buffer in buffers.items()}
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def tolerances(graph, expected):
    """For each call in `expected`, how far each element of each float tensor in it may be from that value."""
    spreads = [{name: torch.zeros(each.shape, dtype=torch.float64) for name, each in call.items()} for call in expected]
    generator = torch.Generator().manual_seed(0)
    for _ in range(_NOISY_RUNS):
        module = new_module(graph)
        for call, right, spread in zip(graph.calls, expected, spreads):
            for name, noisy in _noisy_call(graph, call, module, generator).items():
                gap = (noisy.double() - right[name].double()).abs()
                is_same = (noisy == right[name]) | (noisy.isnan() & right[name].isnan())
                spread[name] = torch.maximum(spread[name], gap.nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0))
    return [{name: 2 * each for name, each in spread.items()} for spread in spreads]


def _noisy_call(graph, call, module, generator):
    with getattr(torch, graph.grad_mode)():
        variables = begin_call(graph, call, module)
        for statement in graph.statements:
            operands = [evaluate(name, variables) for name in statement.operands]
            largest_operand = max(map(largest, operands), default=0.0)
            execute(statement.text, variables)
            result = evaluate(statement.target, variables).data if statement.target else None
            if statement.error is not ErrorBound.NONE and result.is_floating_point():
                noise = 2 * torch.rand(result.shape, dtype=torch.float64, generator=generator) - 1
                result.copy_(result + noise * _error_size(result, statement.error, operands, largest_operand))
        results = [evaluate(name, variables) for name in graph.outputs]
        return observed(results, [variables[name] for name in graph.parameters], dict(module.named_buffers()))


def largest(tensor):
    """The greatest finite magnitude."""
    return float(tensor.detach().double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _error_size(result, bound, operands, largest_operand):
    limits = torch.finfo(result.dtype)
    relative = limits.eps * _ROUNDINGS[result.dtype]
    if bound is ErrorBound.POSITIONAL:
        position_type = torch.promote_types(result.dtype, torch.float32)
        relative += torch.finfo(position_type).eps * max(operands[0].shape[2:])
    if bound is ErrorBound.RELATIVE:
        scale = result.double().abs().nan_to_num(0, 0)
    else:
        scale = max(largest_operand, largest(result))
    return scale * relative + limits.tiny  # A device may flush a subnormal number to zero.
