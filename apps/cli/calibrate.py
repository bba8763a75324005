"""pumice calibrate"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click
import pumice as pu
from pumice.toolkit import replacing, target_to_json

from ._options import device_option

_NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command("calibrate")
@click.option("-o", "--output", type=_NEW_FILE, help="Write the device's target and model here, for --target.")
@click.option("-b", "--budget", type=click.FloatRange(0), default=60, show_default=True, help="Seconds to measure for.")
@click.option("--neutral", is_flag=True, help="Assume nothing from the device's family, and measure its limits too.")
@click.option("--measurements", type=_NEW_FILE, help="Write every time that was measured here, as JSON.")
@click.option("--save/--no-save", default=True, help="Whether later compiles for this device use the result.")
@device_option
def command(
    output: Path | None, budget: float, neutral: bool, measurements: Path | None, save: bool, device: str | None
) -> None:
    """Measure a device, and fit the model by which schedules are chosen for it.

    Keep the device free of other work meanwhile. The model changes only the speed of programs, and how their floats
    are rounded.

    \b
    Example:
      pumice calibrate -o gpu.json
      pumice build blur.pum --target gpu.json
    """
    from pumice.tune import calibrate

    for path in (output, measurements):
        if path is not None and not path.parent.is_dir():
            raise click.UsageError(f"There is no folder {path.parent} to write {path.name} in. Create it first.")
    with pu.Device(device) as opened:
        result = calibrate(opened, budget=budget, neutral=neutral, save=save)
    for path, content in ((output, target_to_json(result.target)), (measurements, asdict(result.measurements))):
        if path is not None:
            with replacing(path) as file:
                file.write(json.dumps(content, indent=2).encode() + b"\n")

    target, peaks, products = result.target, result.measurements.peaks, result.measurements.products
    click.echo(f"Device:     {target.name}, with {target.compute_units} compute units")
    click.echo(f"Arithmetic: {2 * peaks.operations_per_second / 1e9:,.0f} GFLOP/s in f32")
    click.echo(f"Memory:     {peaks.bytes_per_second / 1e9:,.1f} GB/s")
    click.echo(f"Dispatch:   {peaks.dispatch_seconds * 1e6:,.1f} us")
    origin = "as measured" if result.measurements.limits else f"as in the family {target.model.family}"
    click.echo(f"Registers:  {target.model.registers_per_thread} for each thread, {origin}")
    if result.error is not None:
        click.echo(f"Products:   {len(products)} timed, which the model predicts to within {result.error:.0%} (median)")
    if result.path:
        click.echo(f"Saved in {result.path}")
