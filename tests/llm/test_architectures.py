"""Each architecture against transformers, with small random weights."""

import copy
import dataclasses
from pathlib import Path

import gguf
import numpy as np
import pumice as pu
import pytest
import torch
import transformers
from aot.support import cc, run, vulkan_loader
from click.testing import CliRunner
from llm.tiny_models import (
    ARCHITECTURES,
    SIZES,
    YARN_ROPE,
    assert_matches,
    random_tokens,
    reference_logits,
    tiny_model,
    write_gguf,
)
from pumice.apps import llm
from pumice.apps.cli import main
from pumice.apps.llm.loading import read_checkpoint


def test_a_prompt_of_several_chunks_gives_the_logits_of_transformers(tiny):
    assert_matches(tiny, tiny_model("llama"), prompt_length=520)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_folder_gives_the_logits_of_transformers(architecture, tmp_path, device):
    tiny_model(architecture).save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = llm.load(tmp_path, context=128, device=device, activations="f32")
    assert_matches(loaded, tiny_model(architecture), tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_gguf_file_gives_the_logits_of_transformers(architecture, tmp_path, device):
    path = write_gguf(tiny_model(architecture), tmp_path / "tiny.gguf")
    assert_matches(llm.load(path, context=128, device=device, activations="f16"), tiny_model(architecture))


@pytest.mark.parametrize(
    "options", [{}, {"beta_fast": 8, "beta_slow": 2, "truncate": False}, {"attention_factor": 1.5, "factor": 16.0}]
)
def test_yarn_has_the_rotations_of_transformers(options, tmp_path):
    rope = YARN_ROPE | options
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, rope_parameters=rope))
    model.save_pretrained(tmp_path)
    sizes, expected = read_checkpoint(tmp_path).hyperparameters, model.model.rotary_emb
    np.testing.assert_allclose(sizes.rotary.frequencies, expected.inv_freq, rtol=1e-5)
    assert sizes.rotary.gain == pytest.approx(expected.attention_scaling)
    assert sizes.trained_context == 512 * rope["factor"]


def quantized_alike(model, path, kind_of):
    """Writes a quantised file, and returns a model for transformers that has the same rounded weights."""
    rounded, kinds = copy.deepcopy(model), []
    for name, weight in rounded.named_parameters():
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            kinds.append(kind := kind_of(len(kinds)))
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    order = iter(kinds)
    if path:
        write_gguf(model, path, lambda name, values: (gguf.quantize(values, kind := next(order)), kind))
    return rounded


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["device", "swiftshader"])
def test_a_file_may_mix_formats(driver, tmp_path, request):
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "BF16", "Q5_1", "F16", "Q4_1", "Q5_0", "F32")]
    model = quantized_alike(tiny_model("qwen2"), tmp_path / "mixed.gguf", lambda number: kinds[number % len(kinds)])
    assert_matches(llm.load(tmp_path / "mixed.gguf", context=128, device=request.getfixturevalue(driver)), model)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "name"), [("qwen3_moe", "q4_0"), ("llama", "q8_0")])
def test_a_folder_is_quantized_as_it_loads(architecture, name, tmp_path, device):
    tiny_model(architecture).save_pretrained(tmp_path)
    model = quantized_alike(tiny_model(architecture), None, lambda _: gguf.GGMLQuantizationType[name.upper()])
    assert_matches(llm.load(tmp_path, quantize=name, context=128, device=device), model)


@pytest.mark.slow
def test_experts_shares_need_not_add_up_to_one_and_a_layer_may_be_dense(tmp_path, device):
    model = tiny_model("qwen3_moe", norm_topk_prob=False, decoder_sparse_step=2)
    model.save_pretrained(tmp_path)
    assert_matches(llm.load(tmp_path, context=128, device=device), model)


@pytest.mark.slow
def test_a_matrix_may_be_larger_than_a_buffer(tmp_path, device):
    model = tiny_model("qwen2", vocab_size=1000)
    checkpoint = read_checkpoint(write_gguf(model, tmp_path / "wide.gguf"))
    with pu.Device(device.info) as small:
        small.target = dataclasses.replace(small.target, max_buffer_bytes=1 << 17)
        loaded = llm.LanguageModel(checkpoint, None, 128, small)
        assert len([part for part, _ in loaded._definition.weights.parts if "token_embd" in part.name]) == 2
        assert_matches(loaded, model)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mistral", "qwen3"])
def test_attention_in_splits_and_at_early_positions(architecture, tmp_path, device, monkeypatch):
    """A GPU attends in one kernel at first, and from position 256 in splits. Here a CPU does too."""
    monkeypatch.setattr("pumice.apps.llm.loading._attention_splits", lambda *_: 4)
    loaded = llm.load(write_gguf(tiny_model(architecture), tmp_path / "tiny.gguf"), context=300, device=device)
    for prompt_length in (5, 250, 253):
        assert_matches(loaded, tiny_model(architecture), prompt_length, new_tokens=7)


@pytest.mark.slow
def test_a_built_model_runs_from_its_file_and_from_c(tmp_path, device):
    model = quantized_alike(tiny_model("qwen2"), tmp_path / "tiny.gguf", lambda _: gguf.GGMLQuantizationType.Q4_1)
    words = [
        "build",
        str(tmp_path / "tiny.gguf"),
        "context=64",
        "--target",
        "nvidia-hopper,portable",
        "-o",
        str(tmp_path),
    ]
    assert CliRunner().invoke(main, [*words, "--emit", "pmx,c"], catch_exceptions=False).exit_code == 0
    running, tokens = pu.load(tmp_path / "tiny.pmx", device=device), random_tokens(9)
    running["prefill"](np.int32(tokens), 0)
    for position in range(9, 12):
        tokens += running["sample"](0, 0, position).tolist()
        running["decode"](position)
    expected = reference_logits(model, tokens)
    assert tokens[9:] == expected[8:-1].argmax(1).tolist()
    np.testing.assert_allclose(running.state["logits"].numpy(), expected[-1], rtol=0, atol=2e-2)
    cc(
        "-I",
        tmp_path,
        Path(__file__).with_name("generate.c"),
        *tmp_path.glob("*.c"),
        "-ldl",
        "-o",
        tmp_path / "generate",
    )
    printed = run(tmp_path / "generate", *tokens[:9], cwd=tmp_path, PUMICE_VULKAN_LOADER=vulkan_loader()).stdout
    assert list(map(int, printed.split()[:3])) == tokens[9:]
