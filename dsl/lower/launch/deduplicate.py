"""Deduplication: if several launches differ only in names and buffers, just the first is lowered and compiled.

    Launch(layer0), Launch(layer1), Launch(layer2)    becomes    Launch(layer0), Relaunch(layer0), Relaunch(layer0)

A Relaunch runs the same kernels on its own buffers. `describe/equivalence.py` decides which kernels are the same.
"""

from __future__ import annotations

from collections.abc import Hashable

from ...ir.buffers import Buffer
from ..describe.equivalence import StructuralKey
from .program_ir import ProgramIR
from .tasks import Launch, Relaunch, map_launches


def deduplicate_kernels(program: ProgramIR) -> None:
    originals: dict[Hashable, tuple[Launch, list[Buffer]]] = {}

    def first_or_relaunch(launch: Launch) -> list[Launch | Relaunch]:
        if not launch.plans or launch.textures:
            return [launch]
        structure = StructuralKey(launch.plans)
        original, buffers = originals.setdefault(structure.key, (launch, structure.buffers))
        if original is launch:
            return [launch]
        return [Relaunch(launch.name, original, dict(zip(buffers, structure.buffers)))]

    program.tasks = map_launches(program.tasks, first_or_relaunch)
