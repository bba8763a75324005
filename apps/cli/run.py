"""pumice run"""

from __future__ import annotations

from pathlib import Path

import click
import pumice as pu
from pumice.toolkit import Array, replacing

from ._options import assignments, device_option, typed_path
from ._sources import SourceFile


@click.command("run")
@click.argument("source")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option(
    "-o", "--output", "outputs", multiple=True, metavar="[NAME=]FILE", help="A .npy or an image; one an output."
)
@click.option("--profile", is_flag=True, help="Print each kernel's time.")
@device_option
def command(source: str, words: tuple[str, ...], outputs: tuple[str, ...], profile: bool, device: str | None) -> None:
    """Run a pipeline on arrays and images.

    SOURCE is FILE.pum, FILE.pum:NAME, FILE.pmx, FILE.py:NAME or MODEL.pt2. Give each array input a .npy file or an
    image, and each other input a number. An image is fitted to its input's type and channels; as floats it spans
    0 to 1. Outputs that have no -o are printed.

    \b
    Example:
      pumice run blur.pum img=photo.png gain=1 -o blurred.png
      pumice run stats.pmx data=data.npy -o mean=mean.npy -o spread=spread.npy
    """
    from pumice import Executable

    from ._arrays import check_format, encode_array
    from ._calls import read_arguments

    found, given = SourceFile(source), assignments(words)
    options = {name: given.pop(name) for name in found.option_names if name in given}
    with pu.Device(device) as opened:
        program = found.builds(opened.target, options, only_one=True)[0].program
        names = [output.name for output in program.outputs]
        paths = _destinations(names, outputs)
        for path in paths.values():
            check_format(path)
        inputs, sizes = program.split_arguments(read_arguments(program, given))
        executable = Executable(program, opened)
        if profile:
            click.echo(executable.profile(*inputs, **sizes))
        results = executable(*inputs, **sizes)
    # Outputs beyond those that the call returns are inputs that it updated in place.
    by_buffer = {each.buffer: value for each, value in zip(program.inputs, inputs) if isinstance(each, Array)}
    returned = list(results) if program.returns_tuple else [results]
    arrays = dict(zip(names, returned + [by_buffer[each.buffer] for each in program.outputs[len(returned) :]]))
    files = {path: encode_array(arrays[name], path) for name, path in paths.items()}
    for path, data in files.items():
        with replacing(path) as file:
            file.write(data)
    for name, array in arrays.items():
        heading = f"{name}: {array.dtype}{list(array.shape)}"
        click.echo(f"{heading} -> {paths[name]}" if name in paths else f"{heading}\n{array}")


def _destinations(names: list[str], outputs: tuple[str, ...]) -> dict[str, Path]:
    """Assigns files to outputs. Those given without NAME= go to the remaining outputs, in order."""
    is_named = {word: "=" in word and "/" not in word.partition("=")[0] for word in outputs}
    named = assignments(word for word in outputs if is_named[word])
    if unknown := [name for name in named if name not in names]:
        raise click.UsageError(f"There is no output {unknown[0]}. The outputs are {', '.join(names)}.")
    unnamed = [word for word in outputs if not is_named[word]]
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise click.UsageError(f"There are {len(outputs)} files for the outputs {', '.join(names)}. Give one each.")
    paths = {name: typed_path(file) for name, file in (named | dict(zip(free, unnamed))).items()}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise click.UsageError("Two outputs would go to one file. Give each its own.")
    return paths
