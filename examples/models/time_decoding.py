"""Times a decode step of a model with SmolLM2-135M's shape and random weights, in caches of two sizes."""

import click
import numpy as np
import pumice as pu
import transformers
from language_model import build, in_int4
from pumice.toolkit import Dispatch


@click.command(help=__doc__)
@click.option("--int4", is_flag=True, help="Quantise the weights, with torchao.")
@click.option("--layers", default=30, show_default=True)
def main(int4, layers):
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **heads, **sizes)).eval()
    model, device = in_int4(model) if int4 else model, pu.get_device()
    for room in 512, 8192:
        decode = pu.LoadedModule(build(model, room, device.target, ["decode"]))["decode"]
        dispatches = sum(isinstance(step, Dispatch) for step in decode.program.steps)
        click.echo(f"{device.name}, room for {room}: {dispatches} dispatches")
        for position in [each for each in (100, 8000) if each < room]:
            seconds = decode.time(np.int64([[5]]), np.int64([position]))
            click.echo(f"  position {position}: {seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
