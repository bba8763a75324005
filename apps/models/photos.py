"""Photos as the networks trained on ImageNet expect them."""

from __future__ import annotations

import click
import numpy as np
import torch
from PIL import Image, ImageOps

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def open_photo(path: str, size: int, zoom: float = 1.0) -> Image.Image:
    """The central square, whose side is `zoom` times the photo's shorter one, scaled to `size` pixels."""
    try:
        with Image.open(path) as photo:
            upright = ImageOps.exif_transpose(photo).convert("RGB")
    except OSError as problem:
        raise click.ClickException(f"{path} can't be read as an image: {problem}") from None
    return ImageOps.fit(upright, (size, size), Image.Resampling.BICUBIC, bleed=(1 - zoom) / 2)


def as_batch(photo: Image.Image) -> torch.Tensor:
    pixels = torch.from_numpy(np.array(photo)) / 255
    return ((pixels - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)).permute(2, 0, 1)[None].contiguous()
