"""pumice explain"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, TypeAlias, cast

import click
import pumice as pu

from ._options import assignments, device_option, entry_option, target_option
from ._sources import SourceFile, chosen_entry

_Report: TypeAlias = "pu.Explanation | dict[str, pu.Explanation]"  # A module has one for each entry.
_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command("explain")
@click.argument("source")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("-o", "--html", "--output", "page", type=_OUTPUT, help="Also write the whole report as one HTML page.")
@click.option("--trace", type=_OUTPUT, help="Also write the times as Chrome trace JSON, which Perfetto opens.")
@target_option("Explains a build for it, with no device and no times.")
@entry_option
@device_option
def command(
    source: str,
    words: tuple[str, ...],
    page: Path | None,
    trace: Path | None,
    target: str | None,
    entry: str | None,
    device: str | None,
) -> None:
    """Show the kernels and loop nests that a pipeline becomes.

    SOURCE and NAME=VALUE are as for `run`, but any size may be given, and an array without a file is random. Once
    every size and Param is known, each kernel is timed. The page adds the stage graph, the schedule, the SPIR-V, the
    memory plan and a roofline. For a module, --entry chooses one entry; without it, all are shown untimed.

    \b
    Example:
      pumice explain blur.pum
      pumice explain blur.pum H=1024 W=2048 gain=1 -o blur.html --trace blur.json
    """
    found, given = SourceFile(source), assignments(words)
    options = {name: given.pop(name) for name in found.option_names if name in given}
    wants_times = bool(given or trace)
    if target and (wants_times or device or found.kind == ".pmx"):
        raise click.UsageError("--target goes with no inputs, --trace, --device or .pmx file. Remove one or the other.")
    opened = None if target else _open(device, is_needed=wants_times or bool(device))
    with opened or contextlib.nullcontext():
        # A .pmx file may have been built for another device.
        if opened is None or (found.kind == ".pmx" and not wants_times):
            report = _untimed(found, options, target or "portable")
        else:
            report = _on_device(found, options, given, opened, entry, wants_times)
        if isinstance(report, dict) and not (entry or page):
            click.echo("\n\n".join(map(str, report.values())))
            return
    explanation = report[str(chosen_entry(report, entry))] if isinstance(report, dict) else report
    click.echo(explanation)
    if page:
        explanation.save(page)
        click.echo(f"Wrote {page}", err=True)
    if trace and explanation.profile:
        explanation.profile.to_chrome_trace(trace)
        click.echo(f"Wrote {trace}", err=True)


def _open(device: str | None, is_needed: bool) -> pu.Device | None:
    try:
        return pu.Device(device)
    except pu.DeviceError as error:
        if is_needed:
            raise
        click.echo(f"Explaining without a device. {error}", err=True)
        return None


def _untimed(found: SourceFile, options: dict[str, str], target_name: str) -> _Report:
    from pumice.toolkit import find_target

    target = find_target(target_name)
    if found.kind != ".pmx":
        subject, schedule = found.pipeline(target, options)
        report: _Report = pu.explain(subject, schedule=schedule, target=target)
        return report
    program = found.builds(target, options)[0].program
    if isinstance(program, pu.ModuleProgram):
        return {name: pu.aot.explain(each) for name, each in program.entries.items()}
    return pu.aot.explain(program)


def _on_device(
    found: SourceFile, options: dict[str, str], given: dict[str, str], device: pu.Device, entry: str | None, timed: bool
) -> _Report:
    from ._calls import sample_arguments, unknown_numbers

    loaded: Any
    if found.kind == ".pmx":
        loaded = pu.load(found.path, device=device)
    else:
        subject, schedule = found.pipeline(device.target, options)
        loaded = pu.compile(subject, schedule=schedule, device=device)
    if isinstance(loaded, pu.CompiledModule) and not (entry or timed):
        return {name: loaded[name].explain() for name in loaded}
    chosen = loaded if (name := chosen_entry(loaded, entry)) is None else loaded[name]
    if not timed and (missing := unknown_numbers(chosen.program, given)):
        click.echo(f"To time it, add {' '.join(f'{name}=NUMBER' for name in missing)}", err=True)
        return cast("pu.Compiled", chosen).explain()
    inputs, sizes = chosen.program.split_arguments(sample_arguments(chosen.program, given))
    if isinstance(chosen, pu.Compiled):
        return chosen.explain(*inputs, **sizes or {"out": None})  # Any keyword makes it time the call.
    return pu.aot.explain(chosen.program, chosen.profile(*inputs, **sizes))
