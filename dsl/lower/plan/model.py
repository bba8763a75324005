"""The plan: for each Field, its loop nests, where they run, and where its values are kept."""

from __future__ import annotations

from dataclasses import dataclass
from dataclasses import field as default

from ...frontend.schedule import Directive
from ...frontend.sources import Source
from ...ir.node import Node
from ...ir.statements import Space
from ..analysis.fields import Algorithm, Field, FoldGroup, calls_in
from .errors import schedule_error
from .loops import Loop, Nest


@dataclass(frozen=True)
class Site:
    """The inside of a loop of a nest, or with no loop the inside of them all."""

    nest: Nest
    loop: Loop | None = None


@dataclass(eq=False)
class Placement:
    field: Field
    nests: list[Nest]
    # The last directive of each kind: "compute", "store_in", "store_at", "compute_with", "pipeline" and so on.
    said: dict[str, Directive] = default(default_factory=dict)
    inline: bool = False
    site: Site | FoldGroup | None = None  # None is the root; a fold stands for the inside of its loop
    store_site: Site | None = None
    space: Space | None = None
    order: tuple[int, ...] = ()  # dimensions from outermost to contiguous
    padding: dict[int, int] = default(default_factory=dict)
    redirects: dict[Field, Field] = default(default_factory=dict)  # staged copies that it reads in place of others
    follows: Site | None = None  # the sibling's loops that it shares
    followers: list[Placement] = default(default_factory=list)

    def __post_init__(self) -> None:
        self.order = self.order or tuple(range(len(self.field.region)))

    @property
    def blame(self) -> Directive | None:
        """The directive to name when its storage is at fault."""
        return self.said.get("store_in") or self.said.get("compute")


@dataclass
class Plan:
    algorithm: Algorithm
    fields: dict[Source, Field]  # the algorithm's, and those that the schedule derives
    placements: dict[Field, Placement]  # once complete: only those that are stored, producers first

    def __post_init__(self) -> None:
        self._names = {field.name for field in self.placements}

    def placement(self, source: Source, directive: Directive) -> Placement:
        field = self.fields.get(source)
        if field is None or field not in self.placements:
            names = [each.name for each in self.placements if each.stages][:40]
            raise schedule_error(directive, f"{source.name} ({source.where}) is not part of this pipeline", None, names)
        return self.placements[field]

    def add(self, field: Field) -> Placement:
        """Adds a Field that the schedule derives, under a name of its own."""
        wanted, suffix = field.name, 0
        while field.name in self._names:
            suffix += 1
            field.name = f"{wanted}_{suffix}"
        self._names.add(field.name)
        self.fields[field.source] = field
        self.placements[field] = Placement(field, list(map(Nest, field.stages)))
        return self.placements[field]

    def readers(self) -> dict[Field, list[Nest]]:
        found: dict[Field, list[Nest]] = {field: [] for field in self.placements}
        for placement in self.placements.values():
            for nest in placement.nests:
                for field in producers(nest):
                    found[field].append(nest)
        return found


def edge_calls(nest: Nest) -> list[Node]:
    """What a nest reads outside its reduction loops."""
    return calls_in((*(nest.initial or ()), *(nest.final or ())))


def producers(nest: Nest) -> list[Field]:
    called = dict.fromkeys(call.value[0] for call in (*nest.stage.calls, *edge_calls(nest)))
    return [field for field in called if field is not nest.stage.field]
