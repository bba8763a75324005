"""pumice explain"""

from __future__ import annotations

from pathlib import Path

import click
import pumice as pu

from ._options import assignments, device_option, target_option
from ._sources import SourceFile

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command("explain")
@click.argument("source")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("-o", "--html", "--output", "page", type=_OUTPUT, help="Also write the whole report as one HTML page.")
@click.option("--trace", type=_OUTPUT, help="Also write the times as Chrome trace JSON, which Perfetto opens.")
@target_option("Explains a build for it, with no device and no times.")
@device_option
def command(
    source: str, words: tuple[str, ...], page: Path | None, trace: Path | None, target: str | None, device: str | None
) -> None:
    """Show the kernels and loop nests that a pipeline becomes.

    SOURCE and NAME=VALUE are as for `run`, but any size may be given, and an array without a file is random. Once
    every size and Param is known, each kernel is timed. The page adds the stage graph, the schedule, the SPIR-V, the
    memory plan and a roofline.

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
    if opened is None:
        explanation = _untimed(found, options, target or "portable")
    else:
        with opened:
            explanation = _on_device(found, options, given, opened, wants_times)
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


def _untimed(found: SourceFile, options: dict[str, str], target_name: str) -> pu.Explanation:
    from pumice.toolkit import find_target

    target = find_target(target_name)
    if found.kind == ".pmx":
        return pu.aot.explain(found.builds(target, options)[0].program)
    pipeline, schedule = found.pipeline(target, options)
    return pu.explain(pipeline, schedule=schedule, target=target)


def _on_device(
    found: SourceFile, options: dict[str, str], given: dict[str, str], device: pu.Device, wants_times: bool
) -> pu.Explanation:

    from ._calls import sample_arguments, unknown_numbers

    if found.kind == ".pmx" and not wants_times:  # It may have been built for another device.
        return _untimed(found, options, "portable")
    if found.kind == ".pmx":
        saved = pu.Executable(found.builds(device.target, options)[0].program, device)
        inputs, sizes = saved.program.split_arguments(sample_arguments(saved.program, given))
        return pu.aot.explain(saved.program, saved.profile(*inputs, **sizes))
    pipeline, schedule = found.pipeline(device.target, options)
    compiled = pu.compile(pipeline, schedule=schedule, device=device)
    if not wants_times and (missing := unknown_numbers(compiled.program, given)):
        click.echo(f"To time it, add {' '.join(f'{name}=NUMBER' for name in missing)}", err=True)
        return compiled.explain()
    inputs, sizes = compiled.program.split_arguments(sample_arguments(compiled.program, given))
    return compiled.explain(*inputs, **sizes or {"out": None})  # Any keyword makes it time the call.
