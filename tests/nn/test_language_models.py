"""transformers' Llama with a static cache, as a module with the entries `prefill` and `decode`."""

import runpy
from itertools import islice
from types import SimpleNamespace

import pumice as pu
import pytest
from nn.support import EXAMPLES, torch
from pumice.toolkit import Copy, Dispatch

transformers = pytest.importorskip("transformers")
example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "language_model.py")))
LAYERS = 2


def tiny_llama(width=64, inner=96, heads=(4, 2)):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
    }
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=LAYERS, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.15
    return model


def in_int4(model):
    pytest.importorskip("torchao.quantization")
    return example.in_int4(model)


def greedy(module, prompt, count):
    return list(islice(example.greedy_tokens(module, prompt), count))


@torch.no_grad()
def pytorchs_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.slow
@pytest.mark.parametrize("form", [in_int4, pytest.param(lambda model: model, id="f32")])
def test_greedy_tokens(device, form):
    model, prompt = form(tiny_llama()), [5, 99, 3, 3, 41, 127, 0, 64, 8]
    module = pu.LoadedModule(example.build(model, 48, device.target))
    for start in prompt, prompt[:2]:
        expected = pytorchs_greedy(model, start, 12)
        assert greedy(module, start, 12) == expected and len(set(expected)) > 4
    parameters = sum(each.numel() for each in tiny_llama().parameters())
    assert sum(each.nbytes for each in module.program.constants) < parameters * (0.65 if form is in_int4 else 4.01)


def test_what_a_decode_step_moves_and_dispatches():
    """The layers are SmolLM2's."""
    model = tiny_llama(576, 1536, (9, 3))
    small, program = (example.build(model, room, "nvidia-hopper", ["decode"])["decode"] for room in (512, 8192))

    def grids(entry):
        return [[entry.values[ref].operands for ref in each.grid] for each in entry.steps if isinstance(each, Dispatch)]

    def nbytes(kind):
        return [program.values[each.nbytes].operands[0] for each in program.buffers if each.kind == kind]

    assert not any(isinstance(step, Copy) for step in program.steps)
    assert sorted(nbytes("argument")) == [8, 8, 128 * 4], "a token, its position and the logits"
    assert sorted(nbytes("state")) == [8] * LAYERS + [3 * 8192 * 64 * 4] * 2 * LAYERS
    assert max(nbytes("temporary")) <= 9 * 32 * 64 * 4, "no more than attention's partial sums"
    assert len(grids(program)) == 7 * LAYERS + 4
    assert grids(program) == grids(small)
    assert not any(state.init.any() for state in program.states), "tracing must leave the counters at 0"


@pytest.mark.slow
def test_no_cache_is_copied_on_a_device_with_few_bindings():
    for entry in example.build(tiny_llama(), 8192, "portable").entries.values():
        copied = {entry.buffers[step.source].name for step in entry.steps if isinstance(step, Copy)}
        assert copied and not [name for name in copied if "cache_0" in name or "cache_1" in name]


@pytest.mark.slow
@pytest.mark.parametrize("is_quantised", [False, True])
def test_smollm2_from_python_and_c(is_quantised, tmp_path, device, c_program):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = in_int4(model) if is_quantised else model
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is")["input_ids"]
    example.build(model, 512, device.target).save(saved := tmp_path / "smollm2.pmx")
    assert saved.stat().st_size < (100e6 if is_quantised else 545e6)
    expected = pytorchs_greedy(model, prompt, 12)
    assert greedy(pu.load(saved), prompt, 12) == expected
    assert c_program(saved, "generate.c", 12, *prompt) == expected
