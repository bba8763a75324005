"""Image files, to and from arrays of shape (height, width, channels)."""

from __future__ import annotations

import contextlib
import io
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import OpenImageIO as oiio
import png  # type: ignore[import-untyped]
import pumice as pu
from numpy.typing import NDArray
from PIL import Image, ImageOps

CHANNELS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
_RESIZING = ("ICO", "ICNS")  # Pillow scales an image to the sizes of icons.
# OpenImageIO's wheels have no reader for these 8-bit formats, except that for GIF, which always adds an alpha channel.
_PILLOW_SUFFIXES = (".avif", ".blp", ".cur", ".dcx", ".gif", ".icns", ".msp", ".pcx", ".qoi", ".ras", ".xbm", ".xpm")
_MAX_MEBIBYTES = 2048
_WHITE_IS_ZERO = 0  # This is a value of TIFF's PhotometricInterpretation.


def decode(data: bytes, path: Path) -> NDArray[Any]:
    """Returns a file's first image, upright and in grey or RGB. Samples keep their type, and have 8 bits or more."""
    if path.suffix.lower() in _PILLOW_SUFFIXES:
        return _decode_with_pillow(data, path)
    with tempfile.TemporaryDirectory() as folder:  # OpenImageIO reads only files, and `path` may be a pipe.
        copy = Path(folder, "image" + path.suffix)
        copy.write_bytes(data)
        try:
            spec, pixels = _read(copy)
        except OSError as error:
            raise _unreadable(path, str(error).replace(str(copy), str(path))) from None
    if pixels.ndim != 3 or spec.nchannels not in CHANNELS:
        raise pu.FormatError(f"{path} holds samples of shape {pixels.shape}, which is no image. Save a .npy file.")
    if spec.getattribute("tiff:PhotometricInterpretation") == _WHITE_IS_ZERO and pixels.dtype.kind == "u":
        # OpenImageIO inverts only 8-bit samples, and then it inverts their alpha too.
        wrong = pixels[..., 1:] if pixels.dtype == np.uint8 else pixels[..., :1]
        np.invert(wrong, out=wrong)
    image = oiio.ImageBuf(pixels)
    image.orientation = spec.get_int_attribute("Orientation", 1)
    return np.asarray(oiio.ImageBufAlgo.reorient(image).get_pixels(spec.format))


def _read(path: Path) -> tuple[oiio.ImageSpec, NDArray[Any]]:
    options = oiio.ImageSpec()
    options.attribute("oiio:UnassociatedAlpha", 1)
    oiio.attribute("limits:imagesize_MB", _MAX_MEBIBYTES)
    file = oiio.ImageInput.open(str(path), options)
    if not file:
        raise OSError(oiio.geterror())
    with contextlib.closing(file):
        pixels = file.read_image(oiio.UNKNOWN)
        if pixels is None or file.has_error:
            raise OSError(file.geterror())
        return file.spec().copy(), pixels


def _decode_with_pillow(data: bytes, path: Path) -> NDArray[Any]:
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        return np.atleast_3d(np.asarray(image.convert(mode + "A" if image.has_transparency_data else mode)))
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, Image.DecompressionBombError) as error:
        raise _unreadable(path, str(error)) from None


def _unreadable(path: Path, cause: str) -> pu.FormatError:
    reason = cause.strip().partition("\n")[0].rstrip(".?")
    return pu.FormatError(f"{path} is neither a .npy file nor an image that can be read: {reason}. Save a PNG.")


def format_of(path: Path) -> str | None:
    name = Image.registered_extensions().get(path.suffix.lower())
    return name if name in Image.SAVE and name not in _RESIZING else None


def encode(pixels: NDArray[Any], path: Path) -> bytes:
    """Returns the bytes of an image file with these u8 or u16 pixels, in the format that the suffix names."""
    file, kind, (height, width, channels) = io.BytesIO(), format_of(path), pixels.shape
    try:
        if pixels.dtype == np.uint8 or (channels == 1 and kind in ("PNG", "TIFF")):
            Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(file, kind)
        elif kind == "PNG":
            writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16)
            writer.write_packed(file, [row.tobytes() for row in pixels.astype(">u2")])
        else:
            raise ValueError("it has 16 bits")
    except (OSError, ValueError, OverflowError, RuntimeError, struct.error) as error:  # Encoders' errors differ.
        raise pu.ArgumentError(f"This image can't be written to {path}: {error}. Write a .png or a .npy.") from None
    return file.getvalue()
