"""pumice doctor"""

from __future__ import annotations

import platform

import click
import pumice as pu

from ._options import device_option


@click.command("doctor")
@click.argument("names", nargs=-1, metavar="[GROUP]...")
@device_option
def command(names: tuple[str, ...], device: str | None) -> None:
    """Check that a device gives right answers, and print a report to paste into a bug.

    Short kernels that cover each feature are compared with the interpreter. Each group runs in its own process, so a
    driver's crash is reported too. A group that fails is tried again with the switches that might avoid the fault.
    The exit status is 1 if any group failed.

    \b
    Example:
      pumice doctor
      pumice doctor float16 subgroups --device 1
    """
    from ..doctor.checks import GROUPS
    from ..doctor.isolation import run_isolated, with_switch

    if unknown := [name for name in names if name not in GROUPS]:
        raise click.UsageError(f"There is no group {unknown[0]!r}. The groups are {', '.join(map(repr, GROUPS))}.")
    click.echo(f"Pumice {pu.__version__}, Python {platform.python_version()}, {platform.platform()}")
    opened = run_isolated(None, device)
    if opened.failure:
        raise click.ClickException(f"The device could not be opened: {opened.failure}")
    click.echo(f"Device:      {opened.facts['device']}")
    click.echo(f"Features:    {', '.join(opened.facts['features']) or 'none'}")
    click.echo(f"Workarounds: {', '.join(opened.facts['quirks']) or 'none'}\n")

    remedies: dict[str, str | None] = {}
    for name in names or GROUPS:
        group = GROUPS[name]
        if group.feature and group.feature not in opened.facts["features"]:
            click.echo(f"{name:<14} not offered")
        elif failure := run_isolated(name, device).failure:
            click.echo(f"{name:<14} FAILED in {failure}")
            remedy = next((each for each in group.switches if not run_isolated(name, device, each).failure), None)
            click.echo(f"{'':<14} " + (f"PUMICE_QUIRKS={remedy} avoids it." if remedy else "No switch avoids it."))
            remedies[name] = remedy
        else:
            click.echo(f"{name:<14} ok")
    if switches := list(dict.fromkeys(filter(None, remedies.values()))):
        click.echo(f"\nTo work around this, in Python and in C, set PUMICE_QUIRKS={with_switch(*switches)}")
    if remedies:
        raise click.ClickException(f"These groups failed: {', '.join(remedies)}. Please report a bug with this output.")
    click.echo("\nNo fault was found.")
