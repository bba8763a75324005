"""Ranks sentences by how close their meaning is to a query's, with MiniLM and its published weights.

python -m pumice.apps.models.embed "A dog runs" "A puppy is playing" "Taxes rose in May"
"""

from __future__ import annotations

import click
import torch

from .. import nn
from .zoo import transformers


class SentenceEncoder(torch.nn.Module):
    """The mean of the real tokens' states, scaled to length 1."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.network(input_ids=tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


@click.command(help=__doc__)
@click.argument("query")
@click.argument("sentences", nargs=-1, required=True)
@click.option(
    "--model",
    "name",
    default="sentence-transformers/all-MiniLM-L6-v2",
    show_default=True,
    help="A hub name or a folder.",
)
def main(query: str, sentences: tuple[str, ...], name: str) -> None:
    tokenizer = transformers().AutoTokenizer.from_pretrained(name)
    encoder = SentenceEncoder(transformers().AutoModel.from_pretrained(name))

    def tokenized(*texts: str) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    # One program serves any number of sentences of any length.
    axes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    encode = nn.compile(encoder, tokenized(query, *sentences), dynamic_shapes=(axes, axes))
    similarities = encode(*tokenized(*sentences)) @ encode(*tokenized(query))[0]
    for similarity, sentence in sorted(zip(similarities.tolist(), sentences), reverse=True):
        click.echo(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
