"""pumice demo"""

from __future__ import annotations

import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ._options import FILE, device_option

_MAX_CORNERS, _MARK_RADIUS = 300, 4


@click.command("demo")
@click.argument("photo", type=FILE, required=False)
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="out",
    show_default=True,
    help="The folder for the PNGs.",
)
@device_option
def command(photo: Path | None, folder: Path, device: str | None) -> None:
    """Sharpen a photo and find its corners.

    Both run on Vulkan and are checked against the interpreter. The default photo is scikit-image's astronaut, or
    without that package a drawing.

    \b
    Example:
      pumice demo holiday.jpg -o out
    """
    from ._arrays import encode_array, read_array

    source = photo or _sample()
    image, stem = (read_array(source, pu.f32, (3, None, None)), source.stem) if source else (_shapes(), "shapes")
    folder.mkdir(parents=True, exist_ok=True)
    with pu.Device(device) as opened:
        click.echo(f"Device: {opened.name}\nPhoto:  {photo or stem}, {image.shape[2]}x{image.shape[1]}")
        sharpened, response = (_run(name, image, opened) for name in ("unsharp", "harris"))
    corners = _peaks(response)
    click.echo(f"Marked the {len(corners)} strongest corners")
    for name, picture in {"sharpened": sharpened.clip(0, 1), "corners": _marked(image, corners)}.items():
        path = folder / f"{stem}_{name}.png"
        path.write_bytes(encode_array(np.ascontiguousarray(picture.transpose(1, 2, 0)), path))
        click.echo(f"Wrote {path}")


def _sample() -> Path | None:
    package = find_spec("skimage")
    return Path(package.origin).parent / "data" / "astronaut.png" if package and package.origin else None


def _shapes() -> NDArray[np.float32]:
    """Soft-edged polygons, which have corners to find."""
    from PIL import Image, ImageDraw, ImageFilter

    picture, colours = Image.new("RGB", (512, 512), "lightgrey"), ("crimson", "navy", "darkgreen", "chocolate")
    for number in range(16):
        circle = 64 + 128 * (number % 4), 64 + 128 * (number // 4), 52
        ImageDraw.Draw(picture).regular_polygon(circle, 3 + number % 3, 11 * number, colours[number % 4])
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(1)), np.float32).transpose(2, 0, 1) / np.float32(255)


def _run(name: str, image: NDArray[Any], device: pu.Device) -> NDArray[Any]:
    from ..imaging import APPS

    pipeline, schedule = APPS[name].build(device.target)
    start = time.perf_counter()
    compiled = pu.compile(pipeline, schedule=schedule, device=device)
    compile_seconds = time.perf_counter() - start
    result: NDArray[Any] = compiled(image)
    run_seconds = compiled.time(image)
    start = time.perf_counter()
    expected = pu.interpret(pipeline, image)
    interpret_seconds = time.perf_counter() - start
    # Beside a bright pixel, a nearly black one is scaled far past 1, and its rounding error with it.
    error = float(np.max(np.abs(result - expected) / np.maximum(np.abs(expected), 1)))
    if not error <= APPS[name].tolerance:
        raise click.ClickException(f"{name} differs from the interpreter by {error:.2g} on {device.name}.")
    click.echo(
        f"{name + ':':<8} compiled in {compile_seconds:.2f} s, runs in {run_seconds * 1e3:.3f} ms; "
        f"matches the interpreter ({interpret_seconds * 1e3:.0f} ms), largest error {error:.1g}"
    )
    return result


def _peaks(response: NDArray[Any]) -> NDArray[np.intp]:
    """Returns the row and column of each of the strongest local maxima."""
    largest = response
    for axis in (0, 1):
        padded = np.pad(largest, [(_MARK_RADIUS, _MARK_RADIUS) if i == axis else (0, 0) for i in (0, 1)], mode="edge")
        largest = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MARK_RADIUS + 1, axis).max(axis=-1)
    is_peak = (response == largest) & (response > max(0.01 * response.max(), 1e-9))
    return np.argwhere(is_peak)[np.argsort(-response[is_peak], kind="stable")[:_MAX_CORNERS]]


def _marked(image: NDArray[Any], corners: NDArray[np.intp]) -> NDArray[Any]:
    marked, green = image.copy(), np.array([[0], [1], [0]])
    radius = max(_MARK_RADIUS, max(image.shape) // 200)
    for row, column in corners:
        marked[:, row, max(column - radius, 0) : column + radius + 1] = green
        marked[:, max(row - radius, 0) : row + radius + 1, column] = green
    return marked
