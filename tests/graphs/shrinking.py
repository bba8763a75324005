"""Cuts a graph down for as long as it keeps going wrong in the same way."""

import re
from dataclasses import replace

from .checking import check
from .drawing import INVALID


def shrunk(graph, outcome):
    while True:
        for candidate in _smaller(graph):
            try:
                found = check(candidate)
            except (*INVALID, NameError):  # The candidate fails in eager mode.
                continue
            if _kind(found) == _kind(outcome):
                graph, outcome = candidate, found
                break
        else:
            return graph, outcome


def _kind(outcome):
    return outcome.status, re.sub(r"\d+", "", outcome.detail)[:24]


def _smaller(graph):
    calls, statements = graph.calls, graph.statements
    if graph.invalid_calls:
        yield replace(graph, invalid_calls=())
    if len(calls) > 1:
        yield replace(graph, calls=calls[:1])
    if len(graph.outputs) > 1:
        for output in graph.outputs:
            yield _pruned(replace(graph, outputs=(output,)))
    for position in reversed(range(len(statements))):
        statement, rest = statements[position], statements[:position] + statements[position + 1 :]
        if not statement.is_definition:
            yield _pruned(replace(graph, statements=rest))
        elif operands := statement.operands:
            yield _pruned(_renamed(replace(graph, statements=rest), statement.target, operands[0]))
    for position in range(1, len(calls) if len(calls) > 2 else 0):
        yield replace(graph, calls=calls[:position] + calls[position + 1 :])


def _renamed(graph, old, new):
    def rename(text):
        return text and re.sub(rf"\b{old}\b", new, text)

    statements = tuple(replace(each, text=rename(each.text), target=rename(each.target)) for each in graph.statements)
    return replace(graph, statements=statements, outputs=tuple(map(rename, graph.outputs)))


def _pruned(graph):
    """The graph without the tensors that nothing uses."""
    used, kept = set(graph.outputs), []
    for statement in reversed(graph.statements):
        if statement.target in used or not statement.is_definition:
            used.update(statement.names)
            kept.append(statement)
    used.update(f"self.{call.negated}" for call in graph.calls)
    members = tuple(member for member in graph.members if f"self.{member[0]}" in used)
    return replace(graph, statements=tuple(reversed(kept)), members=members)
