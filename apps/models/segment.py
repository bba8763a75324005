"""Draws the segments that Mask2Former finds in a photo.

python -m pumice.apps.models.segment photo.jpg -o segments.png
"""

from __future__ import annotations

from typing import Any, cast

import click
import numpy as np
import torch
from PIL import Image

from .. import nn
from . import zoo
from .photos import as_batch, open_photo

_SIZE = 384


class Segmenter(torch.nn.Module):
    """For each pixel, the query that claims it most surely; and for each query, its class."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        class_logits, mask_logits = self.network(pixels)
        confidence, classes = class_logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        masks = torch.nn.functional.interpolate(mask_logits, pixels.shape[2:], mode="bilinear")[0].sigmoid()
        return (masks * confidence[:, None, None]).argmax(0), classes


@click.command(help=__doc__)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--output", default="segments.png", show_default=True, type=click.Path(dir_okay=False))
@click.option(
    "--model",
    "name",
    default="facebook/mask2former-swin-small-coco-panoptic",
    show_default=True,
    help="A hub name, a folder, or a Mask2Former from the zoo, whose random weights draw meaningless segments.",
)
def main(photo: str, output: str, name: str) -> None:
    picture = open_photo(photo, _SIZE)
    if name.startswith("mask2former") and name in zoo.MODELS:
        network = zoo.build(name)[0].get_submodule("model")
    else:
        network = zoo.transformers().Mask2FormerForUniversalSegmentation.from_pretrained(name)
    fields = zoo.Fields(network, ["pixel_values"], ["class_queries_logits", "masks_queries_logits"])
    pixels = as_batch(picture)
    owners, classes = nn.compile(Segmenter(fields), (pixels,))(pixels)

    palette = np.random.default_rng(0).integers(0, 256, (len(classes), 3), np.uint8)
    Image.blend(picture, Image.fromarray(palette[owners.numpy()]), 0.6).save(output)
    labels = cast(Any, network).config.id2label
    areas = owners.flatten().bincount() / owners.numel()
    for query in areas.argsort(descending=True)[:10].tolist():
        if areas[query] > 0:
            click.echo(f"{areas[query]:6.1%}  {labels[int(classes[query])]}")


if __name__ == "__main__":
    main()
