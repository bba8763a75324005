"""pumice bench"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click
import pumice as pu

from ._options import device_option


@click.command("bench")
@click.argument("names", nargs=-1, metavar="[SUITE|NAME]...")
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write the results here."
)
@click.option("--auto", is_flag=True, help="Also time the automatic schedule beside each written one.")
@click.option("--peers/--no-peers", default=True, help="Time PyTorch CUDA too, where there is one. Default: yes.")
@click.option("--seed", default=0, help="Chooses the architectures of the suite timm. Default: 0.")
@click.option("--list", "list_only", is_flag=True, help="List the benchmarks and run none.")
@device_option
def command(
    names: tuple[str, ...],
    json_path: Path | None,
    auto: bool,
    peers: bool,
    seed: int,
    list_only: bool,
    device: str | None,
) -> None:
    """Check and time the benchmarks.

    With no names it runs them all; a name may hold * and ?. Sizes shrink on a CPU device. Times are medians with data
    on the device. The exit status is 1 if any benchmark failed.

    \b
    Example:
      pumice bench basics blur --json results.json
    """
    from ..bench import report
    from ..bench.registry import select
    from ..bench.runner import Runner

    benchmarks = select(names)
    if list_only:
        for benchmark in benchmarks:
            click.echo(f"{benchmark.suite:<9} {benchmark.name:<24} {benchmark.summary}")
        return
    if json_path:
        json_path.touch()  # A bad path should fail before the benchmarks run.
    with pu.Device(device) as opened:
        runner = Runner(opened, auto=auto, peers=peers, seed=seed)
        click.echo(report.heading(runner.setting()))
        results = []
        for result in runner.run(benchmarks):
            results.append(result)
            click.echo(report.row(result))
            if json_path:  # Writing after each result lets an interrupted run keep what it measured.
                json_path.write_text(json.dumps({**runner.setting(), "results": list(map(asdict, results))}, indent=2))
    if failed := [result.name for result in results if result.error]:
        raise click.ClickException(f"{len(failed)} failed: {', '.join(failed)}")
