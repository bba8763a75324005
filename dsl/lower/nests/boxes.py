"""Bounds inference inside a kernel: the box of a Func that one iteration of its site needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Box, Interval, upper_bound
from ...ir.node import Node, Op
from ...ir.statements import Space
from ..analysis.needs import covers, merge_boxes
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, Nest, Role, Split
from ..plan.model import Placement, edge_calls
from .instance import Instance, Level
from .teams import Team

# An extent whose bound is above this has no useful one.
_UNBOUNDED = 1 << 20
# A buffer can be sized by the call, so a larger bound, which may come from a Size's own limit, only wastes memory.
_UNBOUNDED_IN_BUFFERS = 1 << 10


@dataclass(frozen=True)
class Local:
    """Where in a kernel a Func is computed, and over what box. `stored` is the box that its storage holds."""

    path: tuple[Level, ...]
    box: Box
    stored: Box
    space: Space
    team: Team
    is_private: bool  # each thread computes its own

    def holds(self, other: Local, placement: Placement) -> bool:
        spans = zip(self.box, other.box, placement.field.region)
        return all(mine == whole or covers((mine,), (theirs,)) for mine, theirs, whole in spans)

    def covering(self, other: Local, placement: Placement) -> Local:
        """Where the two together have no constant bound, only all of the Func will do."""
        merged = map(_with_fixed_extent, merge_boxes((self.box, other.box)))
        box = tuple(s if s.extent.op is Op.CONST else whole for s, whole in zip(merged, placement.field.region))
        if self.space is not Space.GLOBAL and any(span.extent.op is not Op.CONST for span in box):
            problem = f"the steps of the fold need a part of {placement.field.name} that has no constant size"
            raise schedule_error(placement.blame, problem, None, ['store_in("buffer")', "compute_root()"])
        return replace(self, box=box, stored=box)


def required_box(
    placement: Placement,
    path: tuple[Level, ...],
    store_path: tuple[Level, ...],
    consumers: Sequence[tuple[Nest, Instance | None]],
    root_threads: Sequence[Level],
    placed: Collection[Instance],
    assume: Callable[[Node], Node],
) -> Local:
    users = _checked_users(placement, store_path if placement.field.is_state else path, consumers)
    outer_threads = [level for level in store_path if level.role in THREAD_ROLES]
    # Thread loops are not really loops: those of the nests around the site have their values already.
    hosts = [each for each in placed if each.levels[0] in path]
    inner_threads = [level for each in hosts for level in each.threads if level not in store_path]
    has_threads = any(nest.having(*THREAD_ROLES) or nest.tile or nest.matrix for nest in placement.nests)
    team = path[-1].team
    in_tile = any(level.role is Role.TILE for user in users for level in user.path[len(path) :])
    alone = not in_tile and (team.size == 1 or (outer_threads and not inner_threads))
    space = placement.space or (Space.REGISTER if alone and not has_threads else Space.SHARED)
    is_private = space is Space.REGISTER and not has_threads
    if is_private and in_tile:
        choices = ['store_in("shared")', "gpu_matrix, to spread it as the tile is"]
        raise schedule_error(placement.blame, "a tile's threads share what it reads", None, choices)

    fixed = set(path) | set(inner_threads) if is_private else set(path) - set(_team_levels(path, team, root_threads))
    if not is_private and (own := _own_team(placement, path, root_threads)):
        team = path[-1].team.part(prod(level.extent.value for level in root_threads[len(own) :]))
        fixed |= set(own)
    threads = [level for each in placed for level in each.threads]

    def boxes(space: Space) -> tuple[Box, Box]:
        box = stored = _box(placement, users, fixed, threads, space, assume)
        if store_path != path:
            stored = _box(placement, users, fixed - set(_between(store_path, path)), threads, space, assume)
        return box, stored

    box, stored = boxes(space)
    if any(span.extent.op is not Op.CONST for span in stored) and space is not Space.GLOBAL:
        if placement.space is not None or is_private:
            raise _unbounded(placement, stored, space, users[0])
        space = Space.GLOBAL
        box, stored = boxes(space)
    return Local(path, box, stored, space, team, is_private)


def _between(outer: tuple[Level, ...], inner: tuple[Level, ...]) -> list[Level]:
    return [level for level in inner[len(outer) :] if level.role not in THREAD_ROLES]


def _team_levels(path: tuple[Level, ...], team: Team, root_threads: Sequence[Level]) -> list[Level]:
    """The thread loops on `path` that tell this team's members apart."""
    shared_by_team, count = [], 1
    for level in root_threads:
        if count < team.count:
            shared_by_team.append(level)
            count *= level.extent.value
    return [level for level in path if level.role in THREAD_ROLES and level not in shared_by_team]


def _own_team(placement: Placement, path: tuple[Level, ...], root_threads: Sequence[Level]) -> list[Level]:
    """At a thread loop with others inside it, or with lanes under subgroups, each part of a workgroup has a copy."""
    if path[-1].team.count > 1:
        return []
    roles = {nest.role(loop) for nest in placement.nests for loop in nest.having(*THREAD_ROLES)}
    own = [level for level in root_threads if level in path]
    if roles == {Role.LANE} and any(level.role is Role.SUBGROUP for level in own):
        own = [level for level in own if level.role is Role.SUBGROUP]
    elif path[-1] not in own:
        return []
    return own if own == list(root_threads[: len(own)]) and len(own) < len(root_threads) else []


def _checked_users(
    placement: Placement, path: tuple[Level, ...], consumers: Sequence[tuple[Nest, Instance | None]]
) -> list[Instance]:
    field, reaches = placement.field, []
    for nest, user in consumers:
        reach = user.path if user else ()
        if user and any(call.value[0] is field for call in edge_calls(nest)):
            reach = reach[: len(user.outer) + user.first_step]
        reaches.append(reach)
    for (nest, _), reach in zip(consumers, reaches):
        if reach[: len(path)] != path:
            around = [levels[0] for levels in zip(*reaches) if len(set(levels)) == 1 and levels[0].loop.name]
            blocks = sum(level.role is Role.BLOCK for level in around)
            choices = [f"compute_at the loop {level.loop.name}" for level in around[max(blocks - 1, 0) :]]
            problem = f"{nest.stage.name} uses {field.name} outside that loop"
            raise schedule_error(
                placement.said.get("compute") or placement.blame, problem, nest, [*choices, "compute_root()"]
            )
    return [user for _, user in consumers if user is not None]


def _box(
    placement: Placement, users: Sequence[Instance], fixed: set[Level], threads: Sequence[Level], space: Space,
    assume: Callable[[Node], Node],
) -> Box:  # fmt: skip
    field = placement.field
    needed = merge_boxes(
        dict.fromkeys(box for user in users for box in _reads(placement, user, fixed, threads, assume))
    )
    box, limit = [], _UNBOUNDED_IN_BUFFERS if space is Space.GLOBAL else _UNBOUNDED
    for d, (span, region) in enumerate(zip(needed, field.region)):
        region = Interval(*map(assume, region))
        width = upper_bound(span.extent)
        # An update that scatters along an axis, or steps along it, needs all of it.
        is_pure = all(
            any(axis.var is stage.indices[d] and axis.dimension == d for axis in stage.axes) for stage in field.stages
        )
        is_smaller = region.extent.hi < width and space is not Space.REGISTER
        if not is_pure or is_smaller or width > (_UNBOUNDED if span.extent.op is Op.CONST else limit):
            whole = span if is_pure and span.extent.is_host and not is_smaller else region
            box.append(_with_fixed_extent(whole, limit))
        else:
            box.append(_aligned(placement, d, Interval.sized(span.lo, max(width, 0)), space))
    return tuple(box)


def _with_fixed_extent(span: Interval, limit: int = _UNBOUNDED) -> Interval:
    width = upper_bound(span.extent)
    return Interval.sized(span.lo, max(width, 0)) if width <= limit else span


def _reads(
    placement: Placement, user: Instance, fixed: set[Level], threads: Sequence[Level], assume: Callable[[Node], Node]
) -> Iterator[Box]:
    """A user that each thread computes for itself may vary with any of `threads`, and not only with those around it."""
    moving = {
        level.var: Interval.sized(0, level.extent)
        for level in (*user.path, *threads)
        if level not in fixed and level.var is not ix.ZERO
    }
    moving |= {axis.var: axis.span for level in user.path if (axis := level.fold_axis) and level not in fixed}
    coordinates = user.coordinates
    if user.tile or user.nest.matrix:  # their padding depends on the device, and must not widen what they read
        coordinates, stand_ins = user.without_overhang({level.var for level in fixed})
        moving |= {var: Interval.sized(0, var.hi + 1) for var in stand_ins}
    relaxed = Bounds(moving)
    calls = [call for call in (*user.nest.stage.calls, *edge_calls(user.nest)) if call.value[0] is placement.field]
    if not fixed.isdisjoint(user.level_of.values()):
        at = build.substitution(coordinates)
        return (tuple(relaxed(at(assume(index))) for index in call.args) for call in calls)
    # The consumer's own box is tighter than what its split and fused loops would give.
    over_box = Bounds({axis.var: span for axis, span in user.spans.items()})
    spans = ([over_box(assume(index)) for index in call.args] for call in calls)
    return (tuple(Interval(relaxed(span.lo).lo, relaxed(span.hi).hi) for span in box) for box in spans)


def vector_width(nest: Nest, dimension: int) -> int:
    """How many neighbours along this dimension of its target a nest computes as one vector."""
    for step in nest.steps:
        if not isinstance(step, Split) or nest.role(step.inner) is not Role.VECTORIZED:
            continue
        if {axis.var for axis in nest.axes_of(step.inner)} == {nest.target_indices[dimension]}:
            return step.factor
    return 1


def _aligned(placement: Placement, dimension: int, span: Interval, space: Space) -> Interval:
    """Starts a vectorized box on a whole vector, so that its producer's loads are aligned."""
    width = vector_width(placement.nests[0], dimension)
    base, offset = ix.split_constant(span.lo)
    if space is Space.REGISTER or ix.alignment(base) % width:
        return span
    return Interval(ix.sub(span.lo, offset % width), span.hi)


def _unbounded(placement: Placement, box: Box, space: Space, user: Instance) -> Exception:
    name = placement.field.name
    axis, span = next(pair for pair in zip(placement.field.axis_names, box) if pair[1].extent.op is not Op.CONST)
    problem = f"{space.value} storage needs a constant size, but {name} spans {span.extent} along {axis} there"
    choices = [
        "compute_at a loop inside the one over that axis",
        "a pu.Size with max=",
        'store_in("buffer")',
        "compute_root()",
    ]
    return schedule_error(placement.blame, problem, user.nest, choices)
