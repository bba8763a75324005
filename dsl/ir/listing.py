"""Kernels and statements as text, for people."""

from __future__ import annotations

from collections.abc import Iterator

from . import statements as st
from .buffers import format_access, format_guard


def format_kernel(kernel: st.KernelIR) -> str:
    grid, threads = (", ".join(map(str, each)) for each in (kernel.grid, kernel.workgroup_size))
    subgroups = f", subgroups of {kernel.subgroup_size}" if kernel.subgroup_size else ""
    lines = [f"kernel {kernel.name}: grid ({grid}), workgroup ({threads}){subgroups}"]
    lines += [f"  uniform[{position}] = {source.node}" for position, source in enumerate(kernel.uniforms)]
    lines += [f"  {each.space.value} {each}: {each.dtype}[{each.size}]" for each in st.buffers_used(kernel.body)]
    return "\n".join([*lines, *_lines(kernel.body, "  ")])


def format_body(body: st.Body) -> str:
    return "\n".join(_lines(body, ""))


def _lines(body: st.Body, indent: str) -> Iterator[str]:
    for statement in body:
        yield indent + _heading(statement)
        if isinstance(statement, st.For | st.If):
            yield from _lines(statement.body, indent + "  ")
        if isinstance(statement, st.If) and statement.otherwise:
            yield indent + "else:"
            yield from _lines(statement.otherwise, indent + "  ")


def _heading(s: st.Statement) -> str:
    match s:
        case st.For():
            return f"{s.kind.value} {s.var} in {s.extent}:"
        case st.If():
            return f"if {s.condition}:"
        case st.Break():
            return f"break if {s.condition}"
        case st.Let():
            return f"let {s.var} = {s.value}"
        case st.Store():
            target = format_access(s.buffer, s.index, len(s.values))
            return f"{target} = {', '.join(map(str, s.values))}{format_guard(s.guard)}"
        case st.Atomic():
            value = s.value if s.high is None else f"{s.value}, high={s.high}"
            return f"atomic {s.op.name.lower()}({format_access(s.buffer, s.index)}, {value}){format_guard(s.guard)}"
        case st.StoreTexel():
            return f"{format_access(s.buffer, s.coordinates)} = {s.values}{format_guard(s.guard)}"
        case st.Barrier():
            return "barrier"
        case st.FragmentFill():
            return f"{format_access(s.fragments, s.slot)} = {s.value}"
        case st.FragmentMove():
            memory = f"{format_access(s.buffer, s.index)} by {'columns' if s.column_major else 'rows'} of {s.stride}"
            return f"{format_access(s.fragments, s.slot)} {'->' if s.store else '<-'} {memory}"
        case st.FragmentMultiply():
            c, a, b = (format_access(buffer, slot) for buffer, slot in zip((s.accumulator, s.a, s.b), s.slots))
            return f"{c} += {a} @ {b}"
        case st.FragmentAdd():
            return f"{format_access(s.accumulator, s.slot)} += {s.addend}[0]"
