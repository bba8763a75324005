"""The passes that take a kernel from loop nests to what the SPIR-V writer accepts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pumice.runtime.target import Target

from ...ir import build
from ...ir import statements as st
from ...ir.node import Node, Op
from ..math import expand_math
from .fragment_lanes import check_fragment_lanes
from .interior import split_interior
from .textures import fetch_texels
from .unroll import unroll
from .vectors import merge_accesses


def optimise(kernel: st.KernelIR, target: Target, hoist_uniforms: Callable[[st.Body], st.Body]) -> st.KernelIR:
    passes: list[Callable[[st.KernelIR], st.Body]] = [
        lambda kernel: _expand_math(kernel.body),
        lambda kernel: split_interior(kernel.body),
        lambda kernel: fetch_texels(kernel.body),
        lambda kernel: hoist_uniforms(kernel.body),  # while there is only one copy of each expression
        lambda kernel: unroll(kernel, edges_too="short_loops" in target.quirks),
        lambda kernel: check_fragment_lanes(kernel, "hidden_fragments" in target.quirks),
        lambda kernel: merge_accesses(kernel.body),
    ]
    for run in passes:
        kernel = replace(kernel, body=run(kernel))
    return kernel


def _expand_math(body: st.Body) -> st.Body:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        return expand_math(node, args) if node.op is Op.MATH else None

    return st.map_expressions(body, build.Rewriter(rule))
