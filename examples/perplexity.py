"""A language model's perplexity on a text, scored as llama.cpp's llama-perplexity does.

python examples/perplexity.py model.gguf text.txt --context 256 --chunks 3 --activations int8
"""

from pathlib import Path

import click
import numpy as np
from pumice.apps import llm


def perplexity(model, tokens, chunks):
    """Each chunk fills the context. Only its second half is scored, so that every token has some text before it."""
    losses, length = [], model.context
    first = model.encode("")  # A model that starts its texts with a special token gets it in every chunk.
    for start in range(0, min(chunks, len(tokens) // length) * length, length):
        chunk = first + tokens[start + len(first) : start + length]
        logits = np.float64(model.logits(chunk)[length // 2 : -1])
        losses += list(np.logaddexp.reduce(logits, axis=1) - logits[range(len(logits)), chunk[length // 2 + 1 :]])
    return np.exp(np.mean(losses))


@click.command(help=__doc__)
@click.argument("source")
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--context", default=512, type=click.IntRange(4))
@click.option("--chunks", default=10, type=click.IntRange(1))
@click.option("--activations")
def main(source, text, context, chunks, activations):
    model = llm.load(source, context=context, activations=activations)
    tokens = model.encode(text.read_text(encoding="utf-8-sig"))
    if len(tokens) < context:
        raise click.UsageError(f"{text} has {len(tokens)} tokens. Give a longer text, or a smaller --context.")
    print(f"{perplexity(model, tokens, chunks):.2f}")


if __name__ == "__main__":
    main()
