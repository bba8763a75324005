"""Names what is in a photo, with ResNet-50 and its published weights.

python -m pumice.apps.models.classify photo.jpg
"""

from __future__ import annotations

import click
import torch

from .. import nn
from .photos import as_batch, open_photo
from .zoo import Fields, transformers


@click.command(help=__doc__)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False))
@click.option("--model", "name", default="microsoft/resnet-50", show_default=True, help="A hub name or a folder.")
def main(photo: str, name: str) -> None:
    pixels = as_batch(open_photo(photo, size=224, zoom=0.875))
    network = transformers().AutoModelForImageClassification.from_pretrained(name)
    classify = nn.compile(Fields(network, ["pixel_values"], ["logits"]), (pixels,))
    best = torch.topk(classify(pixels)[0].softmax(0), 5)
    for probability, label in zip(best.values.tolist(), best.indices.tolist()):
        click.echo(f"{probability:6.1%}  {network.config.id2label[label]}")


if __name__ == "__main__":
    main()
