"""Reads a schedule into a plan, one directive at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pumice.runtime.errors import ScheduleError

from ...frontend.func import Func
from ...frontend.pipeline import direct_uses
from ...frontend.schedule import Directive
from ...frontend.sources import Constant, Input, Source
from ...ir.statements import Space
from ..analysis.fields import Algorithm, Field, copy_stage
from .errors import schedule_error
from .loops import Nest
from .model import Placement, Plan
from .reshape import LOOP_DIRECTIVES, Reshaper
from .rfactor import rfactor

_COMPUTE = ("compute_inline", "compute_root", "compute_at")
_LAYOUT = ("store_in", "reorder_storage", "pad_storage")


def read_directives(algorithm: Algorithm, directives: Iterable[Directive]) -> Plan:
    placements = {field: Placement(field, list(map(Nest, field.stages))) for field in algorithm.fields.values()}
    plan = Plan(algorithm, dict(algorithm.fields), placements)
    for directive in directives:
        if directive.name == "stage":
            _stage(plan, directive, directive.subject, *directive.args)
            continue
        placement = plan.placement(directive.subject, directive)
        if not placement.nests and directive.name not in _LAYOUT:
            name = placement.field.name
            raise schedule_error(
                directive, f"{name} is given, not computed", None, [f"s.stage({name}), to schedule a copy"]
            )
        if directive.definition == 1:
            placement = _owner_of_first_update(plan, placement, directive)
        if directive.name in LOOP_DIRECTIVES:
            Reshaper(nest_of(placement, directive.definition, directive), directive).apply()
        elif directive.name == "rfactor":
            rfactor(plan, placement, nest_of(placement, directive.definition, directive), directive)
        elif directive.name == "specialize":
            nest_of(placement, directive.definition, directive)
            placement.said["specialize"] = directive  # so that no variant inlines it
        else:
            _place(placement, directive)
    for placement in list(plan.placements.values()):
        if isinstance(placement.field.source, Input) and placement.space is Space.TEXTURE:
            _stage_as_texture(plan, placement)
    return plan


def _owner_of_first_update(plan: Plan, placement: Placement, directive: Directive) -> Placement:
    """In a Func that is one expression around one inline reduction, such as an argmax, update 0 is that reduction's."""
    source = placement.field.source
    parts = [each for each in direct_uses(source) if isinstance(each, Func) and each.parent is source]
    if len(placement.nests) > 1 or len(parts) != 1:
        return placement
    placement.said.setdefault("epilogue_of", replace(directive, name="update", args=(parts[0],)))
    is_of_loops = directive.name in LOOP_DIRECTIVES or directive.name in ("rfactor", "specialize")
    return plan.placement(parts[0], directive) if is_of_loops else placement


def nest_of(placement: Placement, definition: int, directive: Directive) -> Nest:
    if definition >= len(placement.nests):
        name = placement.field.name
        choices = [f"s[{name}]", *[f"s[{name}].update({n})" for n in range(len(placement.nests) - 1)]]
        raise schedule_error(directive, f"{name} has no update {definition - 1}", None, choices)
    return placement.nests[definition]


def _place(placement: Placement, directive: Directive) -> None:
    name, field = directive.name, placement.field
    if directive.variant:
        raise schedule_error(
            directive, "a specialization may change only loops", None, [f"s[{field.name}].{name}(...)"]
        )
    placement.said["compute" if name in _COMPUTE else name] = directive
    if name == "store_in":
        placement.space = {space.value: space for space in Space}[directive.args[0]]
    elif name == "reorder_storage":
        dimensions = [_dimension(field, axis, directive) for axis in directive.args]
        if len(set(dimensions)) < len(dimensions):
            raise schedule_error(directive, "an axis is named twice", None, field.axis_names)
        replacements = iter(dimensions)
        placement.order = tuple(next(replacements) if d in dimensions else d for d in placement.order)
    elif name == "pad_storage":
        placement.padding[_dimension(field, directive.args[0], directive)] = directive.args[1]
    if name in _LAYOUT:
        _check_layout(placement, directive)


def _dimension(field: Field, name: str, directive: Directive) -> int:
    if name not in field.axis_names:
        raise schedule_error(directive, f"{field.name} has no axis {name}", None, field.axis_names)
    return field.axis_names.index(name)


def _check_layout(placement: Placement, directive: Directive) -> None:
    field, space = placement.field, placement.space
    is_callers = field.is_output or isinstance(field.source, Input) or getattr(field.source, "in_place", None)
    allowed = [Space.GLOBAL] + [Space.TEXTURE] * isinstance(field.source, Input | Constant)
    if (is_callers and directive.name != "store_in") or (
        (is_callers or not field.stages) and space not in (None, *allowed)
    ):
        raise schedule_error(
            directive,
            f"{field.name} is {'the caller’s array' if is_callers else 'a constant'}, so it can't be kept like that",
            None,
            [
                f"schedule a copy, s.stage({field.name})"
                if not field.stages
                else "schedule a Func that the output copies"
            ],
        )
    if space is Space.TEXTURE and (wide := [dtype for dtype in field.dtypes if dtype.bits == 64]):
        raise schedule_error(directive, f"no image format holds {wide[0]}", None, ['store_in("buffer")'])


def _stage(
    plan: Plan,
    directive: Directive,
    handle: Source,
    source: Source,
    consumers: tuple[Source, ...],
    names: tuple[str, ...],
) -> Placement:
    original = plan.placement(source, directive).field
    readers = [plan.placement(consumer, directive) for consumer in consumers]
    for reader in list(readers):
        readers += [each for each in plan.placements.values() if _is_part_of(each.field.source, reader.field.source)]
    copy = Field(handle, handle.name, original.dtypes, names, original.region, original.active)
    copy.stages = [copy_stage(copy, original, 0, directive.where)]
    everyone = [each for each in plan.placements.values() if each.field is not original]
    if original.fold is not None:
        # A copy of a state holds either its current value or its final one.
        inside = any(each.field.fold is original.fold for each in readers) or not original.is_state
        copy.fold = original.fold if inside else None
        readers, everyone = (
            [r for r in group if (r.field.fold is original.fold) == inside] for group in (readers, everyone)
        )
    for reader in readers if consumers else everyone:
        if reader.field is not original:
            reader.redirects.setdefault(original, copy)
    placement = plan.add(copy)
    placement.said["stage"] = directive
    return placement


def _is_part_of(source: Source, whole: Source) -> bool:
    """Whether `source` is one of the reductions written inline in `whole`."""
    while isinstance(source, Func) and source.parent is not None:
        source = source.parent
        if source is whole:
            return True
    return False


def _stage_as_texture(plan: Plan, given: Placement) -> None:
    field, directive = given.field, given.said["store_in"]
    if any(getattr(each.source, "in_place", None) is field.source for each in plan.placements):
        raise ScheduleError(f'{directive.where}: {field.name} is updated in place, so it must be store_in("buffer")')
    copy = _stage(plan, directive, Func(f"{field.name}_texture"), field.source, (), field.axis_names)
    copy.said["store_in"], copy.space, given.space = directive, Space.TEXTURE, None
