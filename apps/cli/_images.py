"""Image files to and from (height, width, channels) arrays. Pillow does all but 16-bit colour, which it cuts."""

from __future__ import annotations

import io
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import png  # type: ignore[import-untyped]
import pumice as pu
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

CHANNELS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
_RESIZING = ("ICO", "ICNS")  # Pillow scales an image to the sizes of icons
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, png.Error, zlib.error)


def decode(data: bytes, path: Path) -> NDArray[Any]:
    """Upright, with a palette looked up. Samples keep their type: u8, u16, i32 or f32."""
    try:
        opened = Image.open(io.BytesIO(data))
        is_plain = opened.mode in ("F", "I") or opened.mode.startswith("I;16")
        if not is_plain and _has_deep_samples(opened):
            if opened.format == "PNG":
                width, height, rows, _ = png.Reader(bytes=data).read()
                return np.array(list(rows), np.uint16).reshape(height, width, -1)
            if opened.format in ("TIFF", "PPM"):
                raise pu.FormatError(f"{path} has 16-bit colour, which is read only from PNG and .npy. Convert it.")
        image = ImageOps.exif_transpose(opened)
        if not is_plain:
            image = image.convert(
                ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
            )
        pixels = np.atleast_3d(np.asarray(image))
    except UnidentifiedImageError:
        raise pu.FormatError(f"{path} is neither a .npy file nor an image. Save it as one, such as a PNG.") from None
    except _DAMAGE as error:
        raise pu.FormatError(f"The image {path} can't be read: {error}. Save it again.") from None
    is_16_bit = image.mode == "I" and opened.format in ("PNG", "PPM")
    return pixels.astype(np.uint16 if is_16_bit else pixels.dtype.newbyteorder("="))


def _has_deep_samples(opened: Any) -> bool:
    """Only the settings of Pillow's decoder tell: a raw mode such as RGB;16B, or a PPM's largest value."""
    return any(
        ";16" in str(settings) or (codec.startswith("ppm") and settings[-1] in range(256, 65536))
        for codec, _, _, settings in opened.tile[:1]
    )


def format_of(path: Path) -> str | None:
    name = Image.registered_extensions().get(path.suffix.lower())
    return name if name in Image.SAVE and name not in _RESIZING else None


def encode(pixels: NDArray[Any], path: Path) -> bytes:
    """`pixels` are u8 or u16."""
    file, kind, (height, width, channels) = io.BytesIO(), format_of(path), pixels.shape
    try:
        if pixels.dtype == np.uint8 or (channels == 1 and kind in ("PNG", "TIFF")):
            Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(file, kind)
        elif kind == "PNG":
            writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16)
            writer.write_packed(file, [row.tobytes() for row in pixels.astype(">u2")])
        else:
            raise ValueError("it has 16 bits")
    except (OSError, ValueError, OverflowError, RuntimeError, struct.error) as error:  # each encoder has its own
        raise pu.ArgumentError(f"This image can't be written to {path}: {error}. Write a .png or a .npy.") from None
    return file.getvalue()
