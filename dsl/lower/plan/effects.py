"""Effect guarding: gives each print and check the conditions of the selects and the `when` around it.

    f[x] = select(x < n, print(a[x]), 0)    becomes    f[x] = select(x < n, print(a[x], when=x < n), 0)

It follows inlining, which is when those conditions are all in one stage. Afterwards an effect may be evaluated anywhere
in its stage's region, and happens only where its value is used.
"""

from __future__ import annotations

from ...ir.effects import notices_in
from ...ir.index import TRUE
from ...ir.path_conditions import with_path_conditions
from .placements import Plan


def guard_effects(plan: Plan) -> None:
    for nest in (nest for placement in plan.placements.values() for nest in placement.nests):
        stage = nest.stage
        if notices_in(stage.expressions):
            roots = (*stage.indices, *stage.values, *(stage.reducer.terms if stage.reducer else ()))
            uses = [(stage.condition, TRUE), *[(root, stage.condition) for root in roots]]
            nest.stage = stage.mapped(with_path_conditions(uses))
            nest.destination_indices = nest.stage.indices
