"""Autotuning: finds a faster schedule than the autoscheduler's by measuring its neighbours on a device.

    schedule = pu.tune(out, {"image": photo}, budget=20)

The search space is the autoscheduler's own decisions (`autoschedule.choices`), so every candidate is a legal schedule.
`local_search` proposes other options, `candidates` builds them, `measurement` times and checks them, and `session` runs
that loop and saves each winner.

`calibrate` measures the device itself instead, which improves the first choice for every pipeline.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from pumice.runtime.errors import ArgumentError
from pumice.runtime.execution.device import DeviceLike, get_device
from tqdm import tqdm

from ..frontend.pipeline import Outputs, as_pipeline
from ..frontend.schedule import Schedule
from .arguments import named_arguments, sizes_of
from .calibration import Calibration, calibrate
from .candidates import executor_or_default
from .measurement import Measurer, OutputCheck
from .session import TuningOutcome, TuningSession

__all__ = ["Calibration", "calibrate", "search", "tune"]


def tune(
    outputs: Outputs,
    arguments: Mapping[str, Any] | Sequence[Any] = (),
    *,
    budget: float = 20,
    device: DeviceLike = None,
    executor: Executor | None = None,
    check: OutputCheck | None = None,
    progress: bool | None = None,
    save: bool = True,
) -> Schedule:
    """The fastest schedule found in about `budget` seconds, for a call with these arguments, by name or in order.

    Later compiles for this device use it, unless `save` is off. Each improvement is saved as it is found. Candidates
    are built through `executor` if there is one. A winner's outputs must be close to the untuned schedule's, or else
    satisfy `check(*outputs)`. By default there is a progress bar only on a terminal.
    """
    outcome = search(
        outputs, arguments, budget=budget, device=device, executor=executor, check=check, progress=progress, save=save
    )
    return Schedule.from_text(outcome.schedule, outputs)


def search(
    outputs: Outputs,
    arguments: Mapping[str, Any] | Sequence[Any],
    *,
    budget: float,
    device: DeviceLike = None,
    executor: Executor | None = None,
    check: OutputCheck | None = None,
    progress: bool | None = None,
    save: bool = True,
) -> TuningOutcome:
    """Does what `tune` does, and returns the times that it measured together with the schedule."""
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 <= budget < float("inf"):
        raise ArgumentError(f"budget= takes a number of seconds, not {budget!r}.")
    if not isinstance(executor, Executor | None):
        raise ArgumentError(
            f"executor= takes a concurrent.futures.Executor, not {executor!r:.60}; for Dask, pass client.get_executor()"
        )
    if check is not None and not callable(check):
        raise ArgumentError(f"check= takes a function of the outputs, not {check!r:.60}.")
    pipeline, device, start = as_pipeline(outputs), get_device(device), time.monotonic()
    named = named_arguments(pipeline, arguments)
    sizes, measurer = sizes_of(pipeline, named), Measurer(pipeline, named, device, check)
    layout = "{desc}: {bar} {n:.0f}/{total:.0f} s{postfix}"
    is_hidden = None if progress is None else not progress  # None lets tqdm test for a terminal.
    with (
        executor_or_default(executor) as builders,
        tqdm(total=max(budget, 1), desc=f"Tuning {pipeline.name}", bar_format=layout, disable=is_hidden) as bar,
    ):
        session = TuningSession(pipeline, sizes, measurer, device, builders, save)

        def report(outcome: TuningOutcome) -> None:
            bar.n = min(time.monotonic() - start, max(budget, 1))
            times = f"{outcome.untuned_seconds * 1e3:.3g} -> {outcome.seconds * 1e3:.3g} ms"
            bar.set_postfix_str(f"{outcome.candidates} candidates, {times}")

        session.run(budget - (time.monotonic() - start), report)
        report(session.outcome)
    return session.outcome
