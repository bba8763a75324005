"""A Module as text: its states and shared constants, and then each entry with its schedule."""

from __future__ import annotations

import copy
import textwrap
from collections import Counter
from collections.abc import Mapping

from ..module import Module
from ..schedule import Schedule
from ..sources import Constant, Source, State
from .arrays import write_constant, write_state
from .vocabulary import Namer, spelling
from .write_pipeline import write_pipeline
from .write_schedule import write_schedule


def write_module(module: Module, schedules: Mapping[str, Schedule | None]) -> str:
    uses = Counter(source for entry in module.values() for source in entry.sources if isinstance(source, Constant))
    constants = dict.fromkeys(source for source, count in uses.items() if count > 1)
    shared: dict[Source, str] = {state: state.name for state in module.states}
    taken = {*shared.values()}
    for entry in module.values():
        taken.update(entry.sizes, [each.name for each in entry.inputs])
        taken.update(name for source, name in entry.names.items() if source not in constants)
    namer = Namer(taken)
    shared |= {constant: namer.fresh(constant.name) for constant in constants}
    arrays: list[State | Constant] = [*module.states, *constants]
    lines = []
    for array in sorted(arrays, key=lambda source: source.serial):
        text = write_state(array, write_constant) if isinstance(array, State) else write_constant(array)
        lines.append(f"{spelling(shared[array])} = {text}\n")
    for name, entry in module.items():
        renamed = copy.copy(entry)
        renamed.names = {source: shared.get(source, own) for source, own in entry.names.items()}
        lines.append(write_pipeline(renamed, shared=shared))
        if (schedule := schedules.get(name)) is not None:
            lines.append(write_schedule(schedule, renamed))
    return f"module {spelling(module.name)} {{\n{textwrap.indent(''.join(lines), '    ')}}}\n"
