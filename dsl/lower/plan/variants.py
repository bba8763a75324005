"""Specialization: the alternative schedules of a kernel, each with the host condition that selects it.

    s[f].specialize(W % 4 == 0).vectorize(x, 4)

gives `f` two kernels. Both are in the program, and at each call one of them has an empty grid.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod

from ...frontend.directives import Directive
from ...frontend.sources import Source
from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.prover import facts_of
from .errors import schedule_error
from .loop_directives import LOOP_DIRECTIVES

Branch = tuple[Node, ...]  # the conditions of nested calls of `specialize`, outermost first
StageKey = tuple[Source, int]
MOST_VARIANTS = 64


def variants(
    directives: Sequence[Directive], sources: Iterable[Source], host_index: Callable[[Node], Node]
) -> Iterator[tuple[Node, dict[StageKey, Branch]]]:
    """Every combination of the specializations of these Funcs. Exactly one condition holds at each call."""
    wanted = set(sources)
    by_stage: dict[StageKey, list[Directive]] = {}
    for directive in directives:
        if directive.name == "specialize" and directive.subject in wanted:
            by_stage.setdefault((directive.subject, directive.definition), []).append(directive)

    def leaves(group: list[Directive], path: Branch, reached: Node) -> Iterator[tuple[Node, Branch]]:
        for condition in dict.fromkeys(each.args[0] for each in group if each.variant == path):
            yield from leaves(group, (*path, condition), build.all_of((reached, host_index(condition))))
            reached = build.all_of((reached, build.invert(host_index(condition))))
        yield reached, path

    options = [list(islice(leaves(group, (), ix.TRUE), MOST_VARIANTS + 1)) for group in by_stage.values()]
    if prod(map(len, options)) > MOST_VARIANTS:
        problem = f"one kernel would have over {MOST_VARIANTS} variants"
        raise schedule_error(next(iter(by_stage.values()))[0], problem, None, ["specialize fewer of its stages"])
    for choice in product(*options):
        condition = build.all_of(reached for reached, _ in choice)
        if condition is not ix.FALSE:
            yield condition, {key: path for key, (_, path) in zip(by_stage, choice) if path}


def select_directives(directives: Iterable[Directive], chosen: Mapping[StageKey, Branch]) -> list[Directive]:
    """The schedule of one variant. A specialization copies only the loop directives made before it."""
    kept = []
    left: set[tuple[StageKey, Branch]] = set()
    for directive in directives:
        key, variant = (directive.subject, directive.definition), directive.variant
        path = chosen.get(key, ())
        if directive.name == "specialize" and path[: len(variant) + 1] == (*variant, directive.args[0]):
            left.add((key, variant))
        if directive.name not in LOOP_DIRECTIVES or (path[: len(variant)] == variant and (key, variant) not in left):
            kept.append(directive)
    return kept


def assumptions(condition: Node) -> dict[Node, Node]:
    """Replacements that are right wherever the host condition holds: of its parts, and of sizes that it pins down."""
    known = dict.fromkeys(build.conjuncts(condition), ix.TRUE)
    known |= {build.invert(part): ix.FALSE for part in known}
    facts = facts_of(condition)
    for fact in facts:
        terms, constant = ix.split_terms(fact)
        ((atom, weight), *others) = terms.items()
        if others or weight != -1:
            continue
        if (
            atom.op is Op.MOD
            and constant == 0
            and atom.args[0].op in (Op.SIZE, Op.PARAM)
            and atom.args[1].op is Op.CONST
        ):
            known[atom.args[0]] = ix.mul(ix.floordiv(*atom.args), atom.args[1])
        elif atom.lo == constant or ix.sub(atom, constant) in facts:
            known[atom] = ix.const(constant)
    return known
