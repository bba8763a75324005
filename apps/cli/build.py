"""pumice build"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import pumice as pu
from pumice.aot import Example, write_c

from ._depfile import Dependencies
from ._options import assignments, target_option, targets_named
from ._sources import SourceFile

_FORMATS = ("c", "spv", "pmx", "asm")


@click.command("build")
@click.argument("source")
@click.argument("options", nargs=-1, metavar="[OPTION=VALUE]...")
@target_option("Default: portable. With several, as in a,b,portable, loading takes the first that fits.", multiple=True)
@click.option(
    "-e",
    "--emit",
    multiple=True,
    default=["pmx"],
    show_default=True,
    metavar="FORMATS",
    help=f"Any of {','.join(_FORMATS)}.",
)
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder to write in. Default: this one.",
)
@click.option(
    "--example",
    multiple=True,
    metavar="NAME=VALUE",
    help="An input of a call to bundle with its interpreted outputs, as for `run`.",
)
@click.option("--entry", metavar="NAME", help="The entry of a module that --example calls.")
@click.option("--rtol", default=Example.rtol, show_default=True, help="The example's relative tolerance.")
@click.option("--atol", default=Example.atol, show_default=True, help="The example's absolute tolerance.")
@click.option(
    "--depfile",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a Makefile rule that lists every file the build imported or opened.",
)
@click.option(
    "--depfile-target",
    type=click.Path(path_type=Path),
    help="That rule's target. Default: the files written.",
)
def command(
    source: str,
    options: tuple[str, ...],
    target: tuple[str, ...],
    emit: tuple[str, ...],
    folder: Path,
    example: tuple[str, ...],
    entry: str | None,
    rtol: float,
    atol: float,
    depfile: Path | None,
    depfile_target: Path | None,
) -> None:
    """Compile ahead of time, with no need of Vulkan.

    SOURCE is FILE.pum, FILE.pum:NAME, FILE.py:NAME for a generator, MODEL.pt2, MODEL.onnx, MODEL.gguf, or FILE.pmx to
    convert. Options go to the generator; a .pt2 takes precision=fp16 and storage=texture, an .onnx precision=fp16 and
    its typical shapes=image:1x3x224x224,mask:1x8, and a .gguf context=N and quantize=q4_0.

    \b
    Formats:
      c    NAME.h, NAME.c and the C runtime
      spv  each kernel's SPIR-V
      pmx  NAME.pmx, for pumice.load and `pumice run`
      asm  each kernel's disassembly

    \b
    Example:
      pumice build blur.pum --emit c,spv,pmx -o out
      pumice build filters.py:box radius=3 --target lavapipe -o out
    """
    formats = [name.strip().lower() for names in emit for name in names.split(",") if name.strip()]
    if not formats or not set(formats) <= set(_FORMATS):
        raise click.UsageError(f"Can't emit {','.join(emit)!r}. Choose from {', '.join(_FORMATS)}.")
    dependencies = Dependencies() if depfile else None
    found, given = SourceFile(source), assignments(options)
    if target and found.kind == ".pmx":
        raise click.UsageError(f"{found.path} is compiled for its own target. Remove --target, or build from source.")
    chosen = targets_named(target or ["portable"])
    builds = found.builds(chosen, given, only_one=bool(example or entry))
    # Some file systems ignore case.
    [(stem, count)] = Counter(pu.aot.file_stem(each.program).lower() for each in builds).most_common(1)
    if count > 1:
        raise click.UsageError(f"{count} pipelines would be written to files named {stem}. Rename one.")
    written = []
    for program, pipeline, examples in builds:
        if example or entry:
            from ._calls import interpreted_example

            pipeline = pipeline or found.pipeline(chosen[0], given)[0]
            examples = [interpreted_example(program, pipeline, entry, assignments(example), rtol, atol)]
        lines = list(_write(program, examples, formats, folder))
        click.echo("\n".join(map(str, lines)))
        written += [line for line in lines if isinstance(line, Path)]
    if dependencies and depfile:
        dependencies.write(depfile, [depfile_target] if depfile_target else written, found.path, written)


def _write(
    program: pu.Program | pu.ModuleProgram, examples: Sequence[Example], formats: list[str], folder: Path
) -> Iterator[Path | str]:
    stem = pu.aot.file_stem(program)
    if "asm" in formats:  # This comes first, so that nothing is written if spirv-dis is missing.
        yield from pu.aot.write_kernels(program, folder, as_text=True)
    if "spv" in formats:
        yield from pu.aot.write_kernels(program, folder)
    if "c" in formats:
        paths = write_c(program, folder, examples=examples)
        own = [path for path in paths if path.stem in (stem, f"{stem}_verify")]
        yield from own
        yield f"{folder / 'pumice*'} (the C runtime, {len(paths) - len(own)} files)"
    if "pmx" in formats:
        program.save(path := folder / f"{stem}.pmx", examples=examples)
        yield path
