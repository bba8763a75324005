"""A Program's buffers and textures: their sizes, their places, and the steps that use them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pumice.runtime.format.program import BarrierStep, Copy, Dispatch, Program, Step
from pumice.runtime.format.values import Amount, walk


@dataclass(frozen=True)
class BufferFacts:
    name: str
    kind: str
    nbytes: Amount
    waves: range  # from its first use to its last; barriers separate waves
    arena: int | None = None
    offset: Amount = 0


def allocations(program: Program, known: Sequence[Amount]) -> list[BufferFacts]:
    uses: dict[tuple[bool, int], list[int]] = {}
    wave = 0
    for step in program.steps:
        wave += isinstance(step, BarrierStep)
        for inner in walk([step]):
            for resource in _resources(program, inner):
                uses.setdefault(resource, []).append(wave)

    def waves(is_image: bool, number: int) -> range:
        used = uses.get((is_image, number))
        return range(used[0], used[-1] + 1) if used else range(0)

    outputs, found = {output.buffer for output in program.outputs}, []
    for number, buffer in enumerate(program.buffers):
        kind = buffer.kind if buffer.kind != "argument" else "output" if number in outputs else "input"
        arena = buffer.source if buffer.kind == "temporary" else None
        offset = 0 if buffer.offset is None else known[buffer.offset]
        found.append(BufferFacts(buffer.name, kind, known[buffer.nbytes], waves(False, number), arena, offset))
    for number, image in enumerate(program.images):
        nbytes: Amount = 4 * image.dtype.itemsize
        for extent in (known[ref] for ref in image.extent):
            nbytes = nbytes * extent if isinstance(nbytes, int) and isinstance(extent, int) else f"{nbytes} * {extent}"
        found.append(BufferFacts(image.name, "texture", nbytes, waves(True, number)))
    return found


def _resources(program: Program, step: Step) -> list[tuple[bool, int]]:
    """Whether each is an image, and its position."""
    if isinstance(step, Dispatch):
        return [(kind != "buffer", n) for kind, n in zip(program.kernels[step.kernel].bindings, step.resources)]
    if isinstance(step, Copy):
        return [(False, step.source), (False, step.destination)]
    return []
