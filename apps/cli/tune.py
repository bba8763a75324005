"""pumice tune"""

from __future__ import annotations

from pathlib import Path

import click
import pumice as pu
from pumice.toolkit import replacing

from ._options import assignments, device_option, entry_option
from ._sources import SourceFile, chosen_entry


@click.command("tune")
@click.argument("source")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("-b", "--budget", type=click.FloatRange(0), default=20, show_default=True, help="Seconds to search for.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the schedule to a file.")
@click.option("--save/--no-save", default=True, help="Whether later compiles for this device use the result.")
@entry_option
@device_option
def command(
    source: str,
    words: tuple[str, ...],
    budget: float,
    output: Path | None,
    save: bool,
    entry: str | None,
    device: str | None,
) -> None:
    """Search for a faster schedule by measuring on a device, and print it.

    SOURCE and NAME=VALUE are as for `run`, but any size may be given, and an array without a file is random. The
    search starts from the automatic schedule, not from one in SOURCE. Interrupting it keeps what it has found.

    \b
    Example:
      pumice tune blur.pum H=1080 W=1920 gain=1 --budget 30
    """
    from pumice.tune import search

    from ._calls import sample_arguments

    found, given = SourceFile(source), assignments(words)
    options = {name: given.pop(name) for name in found.option_names if name in given}
    with pu.Device(device) as opened:
        subject, _ = found.pipeline(opened.target, options)
        pipeline: pu.Pipeline = subject if (name := chosen_entry(subject, entry)) is None else subject[name]
        arguments = sample_arguments(pu.build(pipeline, target=opened.target), given)
        outcome = search(pipeline, arguments, budget=budget, device=opened, save=save)
    if output is None:
        click.echo(outcome.schedule, nl=False)
    else:
        with replacing(output) as file:
            file.write(outcome.schedule.encode())
    times = f"{outcome.untuned_seconds * 1e3:.4g} ms untuned, {outcome.seconds * 1e3:.4g} ms tuned"
    click.echo(f"{pipeline.name}: {times}, from {outcome.candidates} candidates.", err=True)
    if outcome.wrong:
        click.echo(f"{outcome.wrong} faster candidates gave other results, and were dropped.", err=True)
    if outcome.path:
        click.echo(f"Saved in {outcome.path}", err=True)
