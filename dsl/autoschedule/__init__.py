"""Chooses a Schedule from a pipeline's definitions, a Target and estimates of its sizes, without running anything.

`choose_schedule` lists the steps. `kernels` then gives each kernel a form, and each form has a module of its own.
"""

from __future__ import annotations

from collections.abc import Mapping

from pumice.runtime.errors import ArgumentError
from pumice.runtime.garbage import without_cycle_collection
from pumice.runtime.target import Target

from ..frontend.location import located
from ..frontend.pipeline import Outputs, Pipeline, as_pipeline, refusing_deep_nesting
from ..frontend.schedule import Schedule
from ..lower.analysis.fields import Algorithm
from ..lower.analysis.regions import infer_regions
from .analysis.epilogues import find_epilogues
from .analysis.graph import Graph
from .analysis.loop_nests import list_work
from .choices import Choices
from .fusion.inlining import choose_stored
from .fusion.nested_reductions import nest_reductions
from .kernels import write_schedule
from .templates.attention import claim_row_folds
from .textures import prefer_textures


def autoschedule(
    outputs: Outputs,
    *,
    target: Target | None = None,
    estimates: Mapping[str, int] | None = None,
    storage: str = "buffer",
) -> Schedule:
    """A schedule for `target`, by default any Vulkan device: the one that `pu.build` uses if nothing has been tuned.

    `estimates` gives the likely values of Sizes and integer Params by name. The schedule is right for any values.
    With `storage="texture"`, inputs, constants and intermediates are kept in textures wherever they fit.
    """
    if not isinstance(target, Target | None):
        raise ArgumentError(f"target= takes a pu.Target, such as device.target, not {target!r}")
    if storage not in ("buffer", "texture"):
        raise ArgumentError(f'storage= takes "buffer" or "texture", not {storage!r}.')
    pipeline, target = as_pipeline(outputs), target or Target.portable()
    sizes = checked_estimates(pipeline, estimates)
    with without_cycle_collection(), refusing_deep_nesting(pipeline):
        schedule = choose_schedule(infer_regions(pipeline), target, sizes)
    if storage == "texture":
        prefer_textures(pipeline, schedule, target)
    return schedule


def choose_schedule(
    algorithm: Algorithm, target: Target, estimates: Mapping[str, int] | None = None, choices: Choices | None = None
) -> Schedule:
    graph = Graph(algorithm, target, estimates or {}, choices or Choices())
    folds = claim_row_folds(graph)
    epilogues = find_epilogues(graph)
    stored = choose_stored(graph, epilogues)
    works = nest_reductions(graph, list_work(graph, stored, epilogues))
    with located("autoschedule"):
        return write_schedule(graph, works, stored, folds)


def checked_estimates(pipeline: Pipeline, estimates: object) -> dict[str, int]:
    if not isinstance(estimates, Mapping | None):
        raise ArgumentError(f'estimates= takes sizes by name, such as {{"H": 1080}}, not {estimates!r}')
    names = [*pipeline.sizes, *[each.name for each in pipeline.inputs if not hasattr(each, "shape")]]
    for name, value in (estimates or {}).items():
        if name not in names:
            raise ArgumentError(f"{pipeline.name} has no Size or Param {name!r} to estimate; it has {names or 'none'}")
        if (
            not hasattr(value, "__index__")
            or not -(1 << 31) <= value < 1 << 31
            or (name in pipeline.sizes and value < 0)
        ):
            raise ArgumentError(f"the estimate of {name} is {value!r}; give a 32-bit integer, at least 0 for a Size")
    return {name: int(value) for name, value in (estimates or {}).items()}
