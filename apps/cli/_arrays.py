"""Arrays in files: .npy, and images. What is changed on the way in or out is said on stderr."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
import pumice as pu
from numpy.typing import NDArray

from . import _images

Array = NDArray[Any]
# A declared shape: an int for each fixed axis, and None for each other.
Pattern = tuple[int | None, ...]

_LUMA = np.array([0.299, 0.587, 0.114])
_CHANNEL_COUNTS = (1, 2, 3, 4)


def _note(path: Path, change: str) -> None:
    click.echo(f"{path}: {change}", err=True)


def read_array(path: Path, dtype: pu.DType, pattern: Pattern) -> Array:
    """Reads a file as an array of `dtype`. An image is also given the channels and axes that `pattern` declares."""
    data = path.read_bytes()
    if data.startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy":
        return _with_type(_decode_npy(data, path), dtype, path)
    if dtype is pu.c64:
        return read_array(path, pu.f32, pattern).astype(np.complex64)
    pixels = _images.decode(data, path)
    if pixels.dtype.kind == "u" and (dtype.is_float or dtype in (pu.u8, pu.u16)):
        return np.ascontiguousarray(_laid_out(_rescaled(pixels, dtype, path), pattern, path))
    return _with_type(_laid_out(pixels != 0 if dtype is pu.bool_ else pixels, pattern, path), dtype, path)


def _decode_npy(data: bytes, path: Path) -> Array:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # A damaged header can fail with any error of Python's own tokenizer.
        raise pu.FormatError(f"{path} is not a readable .npy file: {error}. Write it with numpy.save.") from None


def _with_type(array: Array, dtype: pu.DType, path: Path) -> Array:
    """Converts an array, but refuses if a value would change. Floats may round, since NumPy's default is f64."""
    if array.dtype.kind not in ("biufc" if dtype is pu.c64 else "biuf"):
        raise pu.FormatError(f"{path} holds {array.dtype}, not real numbers. Save an array of {dtype.numpy}.")
    if array.dtype.newbyteorder("=") == dtype.numpy:
        return array
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        converted = array.astype(dtype.numpy)
        if dtype is pu.c64 or (dtype.is_float and array.dtype.kind == "f"):
            kept = np.isfinite(converted) == np.isfinite(array)
        else:
            kept = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
    if not kept.all():
        raise pu.ArgumentError(
            f"{path} holds {array.dtype.name} values such as {array[~kept].flat[0]}, which {dtype} can't hold. "
            "Convert it with .astype, or declare the input with another type."
        )
    _note(path, f"converted from {array.dtype.name} to {dtype}")
    return converted


def _rescaled(pixels: Array, dtype: pu.DType, path: Path) -> Array:
    """Scales samples so that white is 1.0 in a float type, and the largest value in u8 or u16."""
    if pixels.dtype == dtype.numpy:
        return pixels
    old_white, white = np.iinfo(pixels.dtype).max, 1 if dtype.is_float else dtype.max
    if not dtype.is_float:
        _note(path, f"scaled from 0..{old_white} to {dtype} 0..{white}")
    scaled = pixels / (old_white / white)
    return np.asarray(scaled if dtype.is_float else np.rint(scaled)).astype(dtype.numpy)


def _laid_out(pixels: Array, pattern: Pattern, path: Path) -> Array:
    if len(pattern) == 4 and pattern[0] in (1, None):
        return _laid_out(pixels, pattern[1:], path)[None]
    if len(pattern) == 2:
        return _with_channels(pixels, 1, path)[..., 0]
    if len(pattern) != 3:
        raise pu.ArgumentError(f"{path} is an image, but the input has rank {len(pattern)}. Pass a .npy file.")
    if pattern[0] in _CHANNEL_COUNTS and pattern[2] not in _CHANNEL_COUNTS:
        return _with_channels(pixels, pattern[0], path).transpose(2, 0, 1)
    return _with_channels(pixels, pattern[2], path) if pattern[2] in _CHANNEL_COUNTS else pixels


def _with_channels(pixels: Array, count: int, path: Path) -> Array:
    present = pixels.shape[2]
    if present == count:
        return pixels
    _note(path, f"converted from {_images.CHANNELS[present]} to {_images.CHANNELS[count]}")
    colour, alpha = np.split(pixels, [1 if present < 3 else 3], axis=2)
    is_float = pixels.dtype.kind not in "biu"
    if count >= 3:
        colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
    elif present >= 3:
        luma = colour.astype(np.float64) @ _LUMA[:, None]
        colour = (luma if is_float else np.rint(luma)).astype(pixels.dtype)
    if present % 2:
        opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
        alpha = np.full((*colour.shape[:2], 1), opaque, pixels.dtype)
    return colour if count % 2 else np.concatenate([colour, alpha], axis=2)


def check_format(path: Path) -> None:
    """Refuses a file name that `encode_array` can't write, so that a command fails before it does any work."""
    if path.suffix.lower() != ".npy" and _images.format_of(path) is None:
        raise pu.ArgumentError(f"Can't tell the format of {path}. End its name with .npy, .png, .jpg or .tif.")


def encode_array(array: Array, path: Path) -> bytes:
    """The bytes of a file at `path`, in the format that its suffix names."""
    if pu.DType.from_numpy(array.dtype) is pu.bf16:
        _note(path, "converted from bf16 to f32")
        array = array.astype(np.float32)
    if path.suffix.lower() != ".npy":
        return _images.encode(_as_samples(_as_pixels(array, path), path), path)
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _as_pixels(array: Array, path: Path) -> Array:
    if array.dtype.kind == "c":
        raise pu.ArgumentError(f"An image can't hold complex values. Write {path.with_suffix('.npy')}.")
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS or not pixels.size:
        raise pu.ArgumentError(f"An output of shape {array.shape} is no image. Write {path.with_suffix('.npy')}.")
    return pixels


def _as_samples(pixels: Array, path: Path) -> Array:
    if pixels.dtype.kind in "bf":
        levels = pixels.astype(np.float32) * 255
        if outside := np.count_nonzero(~((levels > -0.5) & (levels < 255.5))):
            _note(path, f"{outside:,} of {pixels.size:,} values were not in 0..1 and were clipped; .npy keeps them")
        return np.asarray(np.rint(np.nan_to_num(levels).clip(0, 255)), np.uint8)
    if pixels.min() < 0 or pixels.max() > 65535:
        raise pu.ArgumentError(
            f"An image can't hold values from {pixels.min()} to {pixels.max()}. Write {path.with_suffix('.npy')}."
        )
    return pixels.astype(np.uint16 if pixels.dtype == np.uint16 or pixels.max() > 255 else np.uint8)
