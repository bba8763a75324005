"""Which kernel computes each stage of a plan."""

from __future__ import annotations

from ..plan.errors import schedule_error
from ..plan.loops import Nest
from ..plan.model import Placement, Plan, Site


class Kernels:
    """A plan, indexed by kernel."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.readers = plan, plan.readers()
        self.by_name = {field.name: placement for field, placement in plan.placements.items()}
        self.members: dict[Nest, list[Placement]] = {}
        owners = {nest: placement for placement in plan.placements.values() for nest in placement.nests}
        kernel_of: dict[Nest, Nest] = {}
        for placement in plan.placements.values():
            inner, nest, visited = placement, None, set()
            while (site := inner.follows or inner.site) is not None:
                nest = site.nest if isinstance(site, Site) else plan.placements[next(iter(site.following))].nests[0]
                if nest not in owners or nest in visited:
                    problem = f"{nest.stage.name} has no loops of its own around {inner.field.name}"
                    raise schedule_error(
                        inner.said.get("compute"), problem, None, ["a loop of a consumer", "compute_root()"]
                    )
                visited.add(nest)
                inner = owners[nest]
            leader = owners[placement.follows.nest] if placement.follows else placement
            if placement.follows and "compute" in placement.said and placement.site != leader.site:
                problem = f"{placement.field.name} and {leader.field.name} are computed at different places"
                raise schedule_error(placement.said["compute_with"], problem, None, ["the same compute_at for both"])
            placement.site = leader.site
            if nest is not None and placement.site is not None:
                self.members.setdefault(nest, []).append(placement)
            kernel_of |= {own: nest or own for own in placement.nests}
        for nest, members in self.members.items():
            for member in members:
                if outside := [reader for reader in self.readers[member.field] if kernel_of[reader] is not nest]:
                    name, user = member.field.name, outside[0].stage.name
                    problem = f"{name} exists only in the kernel of {nest.stage.name}, but {user} uses it too"
                    choices = [f"compute {user} inside that kernel", f"s[{name}].compute_root()"]
                    raise schedule_error(member.said.get("compute") or member.blame, problem, nest, choices)
        self.roots = {name for name, placement in self.by_name.items() if placement.site is None}

    def inside(self, root: Placement, nest: Nest) -> list[Placement]:
        """All that the kernel of one of a root's nests computes."""
        return [root, *root.followers, *self.members.get(nest, ())]
