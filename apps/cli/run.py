"""pumice run"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
import pumice as pu
from pumice.toolkit import Array, replacing

from ._onnx import opened_session, read_feeds
from ._options import assignments, device_option, typed_path
from ._sources import SourceFile, chosen_entry


@click.command("run")
@click.argument("source")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option(
    "-o", "--output", "outputs", multiple=True, metavar="[NAME=]FILE", help="A .npy or an image; one an output."
)
@click.option(
    "--entry", "entries", multiple=True, metavar="NAME", help="An entry of a module. Several are called in order."
)
@click.option("--profile", is_flag=True, help="Print each kernel's time.")
@device_option
def command(
    source: str,
    words: tuple[str, ...],
    outputs: tuple[str, ...],
    entries: tuple[str, ...],
    profile: bool,
    device: str | None,
) -> None:
    """Run a pipeline or a module on arrays and images.

    SOURCE is FILE.pum, FILE.pum:NAME, FILE.pmx, FILE.py:NAME, MODEL.pt2 or MODEL.onnx. Give each array input a .npy
    file or an image, and each other input a number. An image is fitted to its input's type and channels; as floats it
    spans 0 to 1. Outputs that have no -o are printed. A state is read from STATE=FILE, and saved by -o STATE=FILE.

    \b
    Example:
      pumice run blur.pum img=photo.png gain=1 -o blurred.png
      pumice run stats.pmx data=data.npy -o mean=mean.npy -o spread=spread.npy
      pumice run counter.pum --entry add --entry read a=values.npy
    """
    from ._arrays import check_format, read_array
    from ._calls import argument_names, read_arguments

    found, given = SourceFile(source), assignments(words)
    options = {name: given.pop(name) for name in found.option_names if name in given}
    with pu.Device(device) as opened:
        if found.kind == ".onnx" and not profile and not entries:  # A session also runs sizes that depend on data.
            session = opened_session(found.path, options, opened)
            results = [each.name for each in session.get_outputs()]
            paths = _destinations(results, [], outputs)
            for path in paths.values():
                check_format(path)
            return _report(dict(zip(results, map(np.asarray, session.run(None, read_feeds(session, given))))), paths)
        built = found.builds(opened.target, options, only_one=True)[0].program
        names = [chosen_entry(built, entry) for entry in entries] or [chosen_entry(built, None)]
        programs = [built[str(name)] if isinstance(built, pu.ModuleProgram) else built for name in names]
        last, states = programs[-1], {each.name: each for each in built.states}
        results = [each.name for each in last.outputs[: len(last.outputs) - last.hidden_outputs]]
        results += [each.name for each in last.outputs[len(results) :] if last.buffers[each.buffer].kind != "state"]
        paths = _destinations(results, [name for name in states if name not in results], outputs)
        for path in paths.values():
            check_format(path)
        initial = {
            name: read_array(typed_path(given.pop(name)), state.dtype, state.shape)
            for name, state in states.items()
            if name in given and not any(name in argument_names(each) for each in programs)
        }
        # A word goes to each entry that takes it. Each entry is left to refuse a word that none takes.
        taken = {name for each in programs for name in argument_names(each)}
        calls = [
            read_arguments(each, {n: text for n, text in given.items() if n in argument_names(each) or n not in taken})
            for each in programs
        ]
        loaded = pu.LoadedModule(built, opened) if isinstance(built, pu.ModuleProgram) else pu.Executable(built, opened)
        for name, array in initial.items():
            loaded.state[name] = array
        for program, arguments in zip(programs, calls):
            executable = loaded[program.name] if isinstance(loaded, pu.LoadedModule) else loaded
            arrays = _call(executable, arguments, profile)
        arrays = {name: arrays[name] for name in results} | {
            n: loaded.state[n].numpy() for n in paths if n not in results
        }
    _report(arrays, paths)


def _report(arrays: Mapping[str, Any], paths: Mapping[str, Path]) -> None:
    """Writes the outputs that have a file, and prints the others."""
    from ._arrays import encode_array

    files = {path: encode_array(arrays[name], path) for name, path in paths.items()}
    for path, data in files.items():
        with replacing(path) as file:
            file.write(data)
    for name, array in arrays.items():
        heading = f"{name}: {array.dtype}{list(array.shape)}"
        click.echo(f"{heading} -> {paths[name]}" if name in paths else f"{heading}\n{array}")


def _call(executable: pu.Executable, arguments: Mapping[str, Any], profile: bool) -> dict[str, Any]:
    """Returns the outputs by name, with those that update an input and that the call doesn't return."""
    program = executable.program
    inputs, sizes = program.split_arguments(arguments)
    if profile:
        click.echo(executable.profile(*inputs, **sizes))
    results = executable(*inputs, **sizes)
    by_buffer = {each.buffer: value for each, value in zip(program.inputs, inputs) if isinstance(each, Array)}
    arrays = {each.name: by_buffer[each.buffer] for each in program.outputs if each.buffer in by_buffer}
    returned = results if program.returns_tuple else [results]
    return arrays | {each.name: np.asarray(array) for each, array in zip(program.outputs, returned)}


def _destinations(names: list[str], states: list[str], outputs: tuple[str, ...]) -> dict[str, Path]:
    """Assigns files to outputs. Those given without NAME= go to the remaining outputs, in order."""
    is_named = {word: "=" in word and "/" not in word.partition("=")[0] for word in outputs}
    named = assignments(word for word in outputs if is_named[word])
    if unknown := [name for name in named if name not in names + states]:
        raise click.UsageError(f"There is no output {unknown[0]}. The outputs are {', '.join(names + states)}.")
    unnamed = [word for word in outputs if not is_named[word]]
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise click.UsageError(f"There are {len(outputs)} files for the outputs {', '.join(names)}. Give one each.")
    paths = {name: typed_path(file) for name, file in (named | dict(zip(free, unnamed))).items()}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise click.UsageError("Two outputs would go to one file. Give each its own.")
    return paths
