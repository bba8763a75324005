"""Builds a language model from transformers as a module with the entries `prefill` and `decode`, and tries it.

python examples/models/language_model.py "What is pumice?" --int4 -o smollm2.pmx
"""

import click
import numpy as np
import pumice as pu
import torch
import transformers
from pumice.apps import nn
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache


def in_int4(model):
    """Quantises the linear layers and the embedding alike, so that a tied weight is still stored once."""
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    config = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
    quantize_(model, config, lambda layer, _: isinstance(layer, torch.nn.Linear | torch.nn.Embedding))
    return model


def build(model, room, target, entries=("prefill", "decode")):
    """`room` is how many tokens the cache holds."""
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=room)
    cached.prefill = cached.decode = cached.forward  # The wrapper's one method serves as both.

    def call(count):
        return {"input_ids": torch.zeros(1, count, dtype=torch.long), "cache_position": torch.arange(count)}

    count = torch.export.Dim("count", max=room)
    calls = {"prefill": call(min(room // 2, 64)), "decode": call(1)}
    shapes = {"prefill": {"input_ids": {1: count}, "cache_position": {0: count}}, "decode": None}
    calls, shapes = ({name: given[name] for name in entries} for given in (calls, shapes))
    return nn.build_methods(cached, calls, dynamic_shapes=shapes, target=target, name="language_model")


def greedy_tokens(module, prompt):
    logits, position = module["prefill"](np.int64([prompt]), np.arange(len(prompt))), len(prompt)
    while True:
        token = int(logits[0, -1].argmax())
        yield token
        logits, position = module["decode"](np.int64([[token]]), np.int64([position])), position + 1


@click.command(help=__doc__)
@click.argument("question")
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--room", default=2048, show_default=True, help="How many tokens the cache holds.")
@click.option("--max-tokens", default=64, show_default=True)
@click.option("--int4", is_flag=True, help="Quantise the weights, with torchao.")
@click.option("-o", "path", help="Where to save the module.")
def main(question, name, room, max_tokens, int4, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    program = build(in_int4(model) if int4 else model, room, pu.get_device().target)
    if path:
        program.save(path)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    answer = []
    for token in greedy_tokens(pu.LoadedModule(program), prompt["input_ids"]):
        answer.append(token)
        if token == tokenizer.eos_token_id or len(answer) == max_tokens:
            break
    click.echo(tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    main()
