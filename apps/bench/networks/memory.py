"""How a program uses the device: its dispatches, and its arenas beside the least they could be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import pumice as pu
from pumice.toolkit import BarrierStep, Copy, Dispatch


def _buffers(program: pu.Program, step: object) -> list[int]:
    if isinstance(step, Dispatch):
        return [n for n, kind in zip(step.resources, program.kernels[step.kernel].bindings) if kind == "buffer"]
    return [step.source, step.destination] if isinstance(step, Copy) else []


def figures(program: pu.Program, sizes: Sequence[int] = ()) -> list[tuple[str, float]]:
    """The live peak is the most bytes that hold a value at once, if the steps run one at a time."""
    values = program.evaluate({spec.name: size for spec, size in zip(program.sizes, sizes)})
    steps = [step for step in program.steps if not isinstance(step, BarrierStep)]
    uses: dict[int, list[int]] = {}
    for position, step in enumerate(steps):
        for number in _buffers(program, step):
            uses.setdefault(number, []).append(position)
    live = Counter[int]()
    for number, positions in uses.items():
        if (buffer := program.buffers[number]).kind == "temporary":
            live.update(dict.fromkeys(range(positions[0], positions[-1] + 1), values[buffer.nbytes]))
    arenas = sum(values[size] for size in program.arenas)
    return [
        ("dispatches", sum(isinstance(step, Dispatch) for step in steps)),
        ("arenas MB", arenas / 1e6),
        ("arenas / live peak", arenas / max(live.values(), default=1)),
    ]
