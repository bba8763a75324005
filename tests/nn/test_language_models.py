"""transformers' Llama with a static cache, as a module with the entries `prefill` and `decode`."""

import numpy as np
import pumice as pu
import pytest
from nn.support import nn, torch
from pumice.toolkit import Copy, Dispatch

transformers = pytest.importorskip("transformers")
LAYERS = 2


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=LAYERS, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.15
    return model


def in_int4(model):
    ao = pytest.importorskip("torchao.quantization")
    is_matrix = lambda layer, _: isinstance(layer, torch.nn.Linear | torch.nn.Embedding)  # noqa: E731
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), is_matrix)
    return model


def built(model, room, target, entries=("prefill", "decode")):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(model, 1, room)
    cached.prefill = cached.decode = cached.forward
    counts, count = {"prefill": 12, "decode": 1}, torch.export.Dim("count", max=room)
    calls = {
        n: {"input_ids": torch.arange(counts[n])[None], "cache_position": torch.arange(counts[n])} for n in entries
    }
    shapes = {"prefill": {"input_ids": {1: count}, "cache_position": {0: count}}} if "prefill" in entries else None
    return nn.build_methods(cached, calls, dynamic_shapes=shapes, target=target, name="llama")


def greedy(module, prompt, count):
    tokens = [int(module["prefill"](np.int64([prompt]), np.arange(len(prompt)))[0, -1].argmax())]
    for position in range(len(prompt), len(prompt) + count - 1):
        tokens.append(int(module["decode"](np.int64([tokens[-1:]]), np.int64([position])).argmax()))
    return tokens


@torch.no_grad()
def pytorchs_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("form", [in_int4, pytest.param(lambda model: model, id="f32", marks=pytest.mark.slow)])
def test_greedy_tokens(device, form):
    model, prompt = form(tiny_llama()), [5, 99, 3, 3, 41, 127, 0, 64, 8]
    module = pu.LoadedModule(built(model, 48, device.target))
    for start in prompt, prompt[:2]:
        expected = pytorchs_greedy(model, start, 12)
        assert greedy(module, start, 12) == expected and len(set(expected)) > 4
    parameters = sum(each.numel() for each in tiny_llama().parameters())
    assert sum(each.nbytes for each in module.program.constants) < parameters * (0.65 if form is in_int4 else 4.01)


def test_what_a_decode_step_moves_and_dispatches():
    program = built(tiny_llama(), 8192, "nvidia-hopper", ["decode"])["decode"]

    def nbytes(kind):
        return [program.values[each.nbytes].operands[0] for each in program.buffers if each.kind == kind]

    assert not any(isinstance(step, Copy) for step in program.steps)
    assert sorted(nbytes("argument")) == [8, 8, 128 * 4], "a token, its position and the logits"
    assert sorted(nbytes("state")) == [8] * LAYERS + [2 * 8192 * 16 * 4] * 2 * LAYERS
    assert max(nbytes("temporary")) <= 4 * 8192 * 4
    assert sum(isinstance(step, Dispatch) for step in program.steps) == 9 * LAYERS + 4
