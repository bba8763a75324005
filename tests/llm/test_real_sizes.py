"""Layers of real models' sizes, with random quantised weights, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from llm.tiny_models import assert_matches, reference_logits
from pumice.apps import llm
from pumice.apps.cli import main
from pumice.apps.llm.random_models import random_checkpoint


def in_transformers(checkpoint):
    """The same model, dequantised by the gguf package."""
    sizes, tensors = checkpoint.hyperparameters, checkpoint.tensors
    config = transformers.LlamaConfig(
        vocab_size=tensors["token_embd.weight"].shape[0], hidden_size=sizes.width, num_hidden_layers=len(sizes.windows),
        intermediate_size=tensors["blk.0.ffn_up.weight"].shape[0], num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads, rms_norm_eps=sizes.epsilon, rope_parameters={"rope_theta": 5e5},
        max_position_embeddings=sizes.trained_context,
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(sizes.windows))

    def weight(name):
        tensor = tensors.get(names.get_name(name, try_suffixes=(".weight",)), tensors["token_embd.weight"])
        values = np.concatenate(
            [gguf.dequantize(piece, gguf.GGMLQuantizationType[tensor.type]) for piece in tensor.pieces]
        )
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, sizes.head_dim // 2, 2, sizes.width).swapaxes(1, 2)
        return name, torch.from_numpy(values.reshape(tensor.shape))

    with ThreadPoolExecutor(12) as threads:
        model.load_state_dict(dict(threads.map(weight, model.state_dict())), assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval().requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "mix"), [("135m", "Q8_0"), ("135m", "Q4_K_M"), ("1b", "Q4_K_M")])
def test_two_layers_give_the_logits_of_transformers(size, mix, device):
    checkpoint = random_checkpoint(size, mix, layers=2)
    model = llm.LanguageModel(checkpoint, None, 64, device, "f16")
    assert_matches(model, in_transformers(checkpoint), prompt_length=20, new_tokens=3)


@pytest.mark.slow
def test_int8_activations_cost_little_accuracy(device):
    checkpoint = random_checkpoint("tiny", "Q4_K_M")
    model, original = llm.LanguageModel(checkpoint, None, 64, device, "int8"), in_transformers(checkpoint)
    assert_matches(model, original, prompt_length=20, new_tokens=3, tolerance=0.03)
    assert abs(model.logits([1, 2]) - reference_logits(original, [1, 2])).max() > 2e-3


@pytest.mark.slow
def test_the_benchmark_checks_and_times_a_model(device):
    result = CliRunner().invoke(main, ["bench", "llm_135m_q8_0", "--no-peers"])
    assert result.exit_code == 0, result.output
    assert "; decode: " in result.output and "; prefill of " in result.output
