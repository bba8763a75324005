"""Has Mesa's compilers for other makers' GPUs compile Pumice's programs, and reports what went wrong."""

import contextlib
import json
import re
import sys
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import click
import pumice as pu

from . import cases
from .compilers import Compiler
from .gpus import GPUS
from .tiles import tiles_by_kernel

SLOW_SECONDS = 5
FAILURES = Path("build", "driver-failures")
SUITES = {
    "regressions": cases.regressions,
    "benchmarks": cases.benchmarks,
    "odd_shapes": cases.odd_shapes,
    "portable": cases.portable,
    "models": cases.models,
    "fuzz": cases.fuzzed,
}


@dataclass
class Tally:
    """The results for one GPU."""

    programs: int = 0
    refused: int = 0  # Pumice could not build these programs.
    compilations: list = field(default_factory=list)

    @property
    def has_failed(self):
        return self.refused or any(each.failure or each.messages for each in self.compilations)

    def columns(self):
        results = self.compilations
        return {
            "programs": self.programs,
            "refused": self.refused,
            "kernels": len(results),
            "crashes": sum(bool(each.failure) for each in results),
            "invalid": sum(bool(each.messages) for each in results),
            "spilling": sum(bool(each.spills) for each in results),
            "slowest s": f"{max((each.seconds for each in results), default=0):.1f}",
            "total s": f"{sum(each.seconds for each in results):.0f}",
        }


def findings(result, is_tuned, is_emulated):
    """Yields a line for each thing that is wrong. Nobody tuned a fuzzed schedule, so only its faults matter."""
    if result.failure:
        yield f"CRASH: {result.failure}"
    for message in result.messages:
        yield f"INVALID: {message}"
    if is_tuned and result.spills:
        yield f"{result.spills} spills"
    elif is_tuned and result.scratch_bytes:  # An array that is indexed at run time can't stay in registers.
        yield f"{result.scratch_bytes} bytes of scratch memory"
    if is_tuned and result.seconds > SLOW_SECONDS and not is_emulated:
        yield f"slow: {result.seconds:.1f} s to compile"


def figures(result):
    names = "registers", "spills", "scratch bytes", "instructions", "cycles"
    values = result.registers, result.spills, result.scratch_bytes, result.instructions, result.cycles
    reported = [f"{value:.0f} {name}" for name, value in zip(names, values) if value is not None]
    return ", ".join([*reported, f"{result.seconds:.2f} s"])


def save_failure(place, kernel, built):
    FAILURES.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"\W+", "-", place)
    (FAILURES / f"{stem}.spv").write_bytes(kernel.spirv)
    if built.source:
        (FAILURES / f"{stem}.py").write_text(built.source + "\n")


def run_case(case, compiler, tally, show=None, records=None):
    """`show` is "products" or "kernels", to print the figures of those. `records` is a file for lines of JSON."""
    tally.programs += 1
    try:
        built = case.build(compiler.target)
    except pu.PumiceError as error:
        tally.refused += 1
        click.echo(f"{compiler.name} {case.name}: REFUSED: {str(error).splitlines()[0]}")
        return
    tiles = tiles_by_kernel(built.pipeline, built.schedule)
    for kernel in built.program.kernels:
        result, place = compiler.compile(kernel), f"{compiler.name} {case.name} {kernel.name}"
        tile = tiles.get(kernel.name) or tiles.get(kernel.name.partition(".")[0])
        tally.compilations.append(result)
        for finding in findings(result, built.source is None, compiler.gpu.is_emulated):
            click.echo(f"{place}: {finding}")
        if result.failure or result.messages:
            save_failure(place, kernel, built)
        elif show == "kernels" or (show == "products" and tile):
            threads = "×".join(str(size) for size in kernel.workgroup_size if size > 1) or "1"
            shape = f"tile {tile}, {threads} threads" if tile else f"{threads} threads"
            click.echo(f"{place}: {shape}, {len(kernel.spirv) / 1024:.0f} KiB of SPIR-V, {figures(result)}")
        if records:
            names = {"gpu": compiler.name, "case": case.name, "kernel": kernel.name, "tile": tile}
            launch = {"workgroup_size": kernel.workgroup_size, "subgroup_size": kernel.subgroup_size}
            counts = {"registers": result.registers, "spills": result.spills, "spirv_bytes": len(kernel.spirv)}
            print(json.dumps(names | launch | counts | asdict(result)), file=records, flush=True)


def print_summary(tallies):
    headings = Tally().columns()
    click.echo(f"\n{'GPU':<10}" + "".join(f"{heading:>11}" for heading in headings))
    for name, tally in tallies.items():
        click.echo(f"{name:<10}" + "".join(f"{value:>11}" for value in tally.columns().values()))


def _names_from(choices):
    def parse(context, parameter, text):
        names = text.split(",") if text else list(choices)
        if unknown := [name for name in names if name not in choices]:
            raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(choices)}.")
        return list(dict.fromkeys(names))

    return parse


@click.command()
@click.argument("patterns", nargs=-1, metavar="[CASE]...")
@click.option("--gpus", callback=_names_from(GPUS), help=f"Some of {','.join(GPUS)}.")
@click.option("--suites", callback=_names_from(SUITES), help=f"Some of {','.join(SUITES)}.")
@click.option("--fuzzed", default=100, show_default=True, help="How many fuzzed programs there are.")
@click.option("--show", type=click.Choice(["products", "kernels"]), help="Print the tiles and figures of these.")
@click.option("--json", "records", type=click.File("w"), help="Write all the drivers' figures, a line for each kernel.")
def main(patterns, gpus, suites, fuzzed, show, records):
    """Compile programs with the drivers of other makers' GPUs. Nothing is executed.

    A CASE is a name or a wildcard, such as 'auto_matmul*'. The exit status is 1 if a driver crashed, the validation
    layer complained, or a program could not be built.
    """
    found = [case for suite in suites for case in (cases.fuzzed(fuzzed) if suite == "fuzz" else SUITES[suite]())]
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in found):
            raise click.UsageError(f"No case matches {pattern!r}. They are {', '.join(case.name for case in found)}.")
    chosen = [case for case in found if any(fnmatchcase(case.name, pattern) for pattern in patterns or "*")]
    tallies = {name: Tally() for name in gpus}
    with contextlib.ExitStack() as stack:
        stack.callback(print_summary, tallies)  # It is printed after Ctrl-C too.
        compilers = [stack.enter_context(Compiler(name)) for name in gpus]
        for case in chosen:
            for compiler in compilers:
                if patterns or case.is_for_emulation or not compiler.gpu.is_emulated:
                    run_case(case, compiler, tallies[compiler.name], show, records)
    if any(tally.has_failed for tally in tallies.values()):
        sys.exit(f"There were failures. Any kernels that caused them are in {FAILURES}.")


if __name__ == "__main__":
    main()
