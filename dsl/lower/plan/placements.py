"""The plan: for each Function, its loop nests, where they run, and where its values are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pumice.runtime.target import Target

from ...frontend.directives import Directive
from ...frontend.sources import Source
from ...ir.buffers import Space
from ..analysis.algorithm import Algorithm, FoldLoop, Function, Requirement
from .errors import schedule_error
from .loops import Loop, LoopNest


@dataclass(frozen=True, eq=False)
class NamedLoop:
    """A loop as a directive names it. Without a `definition`, it may belong to any of the Func's stages."""

    source: Source = field(compare=False)
    definition: int | None
    name: str | None = field(compare=False)  # None names the whole of a stage that has no pure loops
    directive: Directive = field(compare=False)


@dataclass(frozen=True)
class ComputeRequest:
    """What `compute_inline`, `compute_root` or `compute_at` asked for."""

    level: Literal["inline", "root"] | NamedLoop
    directive: Directive


@dataclass(frozen=True)
class EpilogueRequest:
    """What `epilogue_of` asked for. Scheduling an inline reduction implies one, which is dropped if it can't be met."""

    reduction: Source
    directive: Directive
    is_implied: bool = False


@dataclass(frozen=True)
class PrefetchRequest:
    """What `pipeline` asked for."""

    buffers: int
    directive: Directive = field(compare=False)


@dataclass(frozen=True)
class LoopLevel:
    """The inside of one loop of a nest, or with no loop the inside of them all."""

    nest: LoopNest
    loop: Loop | None = None


@dataclass(eq=False)
class Placement:
    """The schedule of one Function."""

    function: Function
    nests: list[LoopNest]

    # What the directives asked for. Where one is repeated, the last counts.
    is_placed: bool = False  # whether any directive says where it is computed or stored
    compute: ComputeRequest | None = field(default=None, compare=False)
    store_at: NamedLoop | None = None
    compute_with: NamedLoop | None = None
    epilogue_of: EpilogueRequest | None = field(default=None, compare=False)
    prefetch: PrefetchRequest | None = None
    space: Space | None = None
    store_in: Directive | None = field(default=None, compare=False)  # the one that set `space`
    order: tuple[int, ...] = ()  # dimensions from outermost to contiguous
    padding: dict[int, int] = field(default_factory=dict)
    pad_storage: Directive | None = field(default=None, compare=False)  # the last one that set `padding`
    gaps: dict[int, tuple[int, int]] = field(default_factory=dict)  # after how many elements, and how many unused
    folded: dict[int, int] = field(default_factory=dict)  # the length of each dimension that is a circular buffer
    fold_storage: Directive | None = field(default=None, compare=False)  # the last one that set `folded`
    fragment_dimensions: tuple[int, int] | None = None  # the column and the depth of `store_as_fragments`
    # The staged copies that it reads in place of other Functions.
    redirects: dict[Function, Function] = field(default_factory=dict, compare=False)

    # What the later passes made of that.
    inline: bool = False
    compute_level: LoopLevel | FoldLoop | None = None  # None is the root, and a fold stands for the inside of its loop
    store_level: LoopLevel | None = None
    fused_with: LoopLevel | None = None  # with compute_with, the innermost of the leader's loops that it shares
    siblings: list[Placement] = field(default_factory=list)  # those that share its loops

    def __post_init__(self) -> None:
        self.order = self.order or tuple(range(len(self.function.region)))

    @staticmethod
    def unscheduled(function: Function) -> Placement:
        return Placement(function, [LoopNest.of(stage) for stage in function.stages])

    @property
    def compute_at(self) -> NamedLoop | None:
        return self.compute.level if self.compute and isinstance(self.compute.level, NamedLoop) else None

    @property
    def compute_directive(self) -> Directive | None:
        """The directive to name when the place where it is computed is at fault."""
        return self.compute.directive if self.compute else None

    @property
    def storage_directive(self) -> Directive | None:
        """The directive to name when its storage is at fault."""
        return self.store_in or self.compute_directive


class Plan:
    """An algorithm under a schedule. It starts with every Function unscheduled."""

    def __init__(self, algorithm: Algorithm, directives: Sequence[Directive], target: Target) -> None:
        self.algorithm, self.directives, self.target = algorithm, directives, target
        self.functions = dict(algorithm.functions)  # it gains those that the schedule derives
        # After inlining, these are only the Functions that are stored, producers first.
        self.placements = {function: Placement.unscheduled(function) for function in self.functions.values()}
        # Once kernels are assigned, this has what is computed inside each nest at the root, producers first.
        self.members: dict[LoopNest, list[Placement]] = {}
        self.requirements: list[Requirement] = []  # what the schedule asks of each call, beyond the algorithm's own
        self._names = {function.name for function in self.placements}

    def placement(self, source: Source, directive: Directive) -> Placement:
        function = self.functions.get(source)
        if function is None or function not in self.placements:
            names = [each.name for each in self.placements if each.stages][:40]
            raise schedule_error(directive, f"{source.name} ({source.where}) is not part of this pipeline", None, names)
        return self.placements[function]

    def add(self, function: Function) -> Placement:
        """Adds a Function that the schedule derives, under a name of its own."""
        wanted, suffix = function.name, 0
        while function.name in self._names:
            suffix += 1
            function.name = f"{wanted}_{suffix}"
        self._names.add(function.name)
        self.functions[function.source] = function
        self.placements[function] = Placement.unscheduled(function)
        return self.placements[function]

    def find_readers(self) -> dict[Function, list[LoopNest]]:
        found: dict[Function, list[LoopNest]] = {function: [] for function in self.placements}
        for placement in self.placements.values():
            for nest in placement.nests:
                for function in nest.producers():
                    found[function].append(nest)
        return found

    @cached_property
    def readers(self) -> dict[Function, list[LoopNest]]:
        """The nests that read each Function, for use once the plan is complete."""
        return self.find_readers()

    def computed_by(self, root: Placement, nest: LoopNest) -> list[Placement]:
        """All that the kernel of one of a root's nests computes."""
        return [root, *root.siblings, *self.members.get(nest, ())]
