"""A module: several pipelines that share constants and state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pumice.runtime.errors import ArgumentError, DefinitionError, UnknownNameError
from pumice.runtime.format.pmx.structure import MAX_ENTRIES, MAX_STATES

from .location import checked_name, definition_error
from .pipeline import Pipeline
from .schedule import Schedule
from .sources import State


class Module(Mapping[str, Pipeline]):
    """Pipelines that are built, saved and loaded together. Each is an entry, found by its name.

    A constant that several entries use is held once, and a State that they use is one array.
    """

    def __init__(self, name: str, entries: Sequence[Pipeline]) -> None:
        self.name = checked_name(name, "pu.Module")
        if not isinstance(entries, list | tuple) or not entries or not all(isinstance(e, Pipeline) for e in entries):
            raise definition_error(
                f"a Module's entries must be a list of Pipelines, not {entries!r:.200}; "
                'make each with pu.Pipeline("name", inputs, outputs)'
            )
        self._entries: dict[str, Pipeline] = {}
        for entry in entries:
            if entry.name in self._entries:
                raise definition_error(f"{name} has two entries named {entry.name}; rename one")
            self._entries[entry.name] = entry
        self.states = tuple(sorted({each for entry in entries for each in entry.states}, key=lambda s: s.serial))
        named: dict[str, State] = {}
        for state in self.states:
            if (first := named.setdefault(state.name, state)) is not state:
                raise DefinitionError(
                    f"{state.where}: {name} has another state named {state.name} ({first.where}); "
                    "use one State in both entries to share it, or rename one"
                )
        for kind, count, limit in (("entries", len(entries), MAX_ENTRIES), ("states", len(named), MAX_STATES)):
            if count > limit:
                raise definition_error(f"{name} has {count:,} {kind}, and the limit is {limit:,}; merge some")

    def checked_schedules(self, given: object) -> dict[str, Schedule]:
        """What a `schedule=` argument gives for this module. An entry that it leaves out is scheduled automatically."""
        if given is None:
            return {}
        if not isinstance(given, Mapping) or not all(isinstance(each, Schedule | None) for each in given.values()):
            example = f'{{"{next(iter(self))}": s}}'
            raise ArgumentError(f"schedule= takes a module's schedules by entry, such as {example}, not {given!r:.60}")
        return {self[name].name: schedule for name, schedule in given.items() if schedule is not None}

    def __getitem__(self, name: str) -> Pipeline:
        if not isinstance(name, str) or name not in self._entries:
            raise UnknownNameError.among(self._entries, name, f"'{self.name}' has no entry")
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Module {self.name}({', '.join(self)})"
