"""Small random models from transformers, saved as folders and as GGUF files."""

import json
from functools import cache

import gguf
import numpy as np
import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "eos_token_id": None,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Each architecture's name in GGUF, and what sets it apart.
ARCHITECTURES = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("llama", {"sliding_window": 37, "head_dim": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "num_attention_heads": 2, "num_key_value_heads": 2}),
    "qwen3": ("qwen3", {"head_dim": 48, "num_attention_heads": 6, "rope_parameters": YARN_ROPE}),
    "qwen3_moe": ("qwen3moe", {
        "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gemma3_text": ("gemma3", {
        "head_dim": 32, "query_pre_attn_scalar": 32, "num_key_value_heads": 1, "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"], "rope_parameters": GEMMA_ROPE}),
}  # fmt: skip


@cache
def tiny_model(architecture, **changes):
    """Its weights are large enough that every part of a layer shows in the logits."""
    config = transformers.AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES[architecture][1] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight += 0.3 * torch.randn_like(weight)
        else:
            weight.normal_(0, (4 if name.endswith("mlp.gate.weight") else 1) * weight.shape[-1] ** -0.5)
    return model


def reference_logits(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, SIZES["vocab_size"], count).tolist()


@cache
def tiny_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["the quick brown fox, then the other user's assistant; 12345 things that jump over lazy dogs"] * 4
    tokenizer.train_from_iterator(text, SIZES["vocab_size"], show_progress=False, special_tokens=["<s>", "<|im_end|>"])
    return tokenizer


def add_tokenizer(writer, template=TEMPLATE):
    model = json.loads(tiny_tokenizer().to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types([3, 3] + [1] * (len(model["vocab"]) - 2))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_chat_template(template)


def assert_matches(loaded, model, prompt_length=70, new_tokens=30, tolerance=2e-2):
    """Checks the logits of a prefill, each greedy token after it, and the logits of the last step."""
    prompt = random_tokens(prompt_length)
    np.testing.assert_allclose(loaded.logits(prompt), reference_logits(model, prompt), rtol=0, atol=tolerance)
    tokens = list(loaded.generate_tokens(prompt, max_tokens=new_tokens, stop_tokens=()))
    expected = reference_logits(model, prompt + tokens[:-1])[prompt_length - 1 :]
    np.testing.assert_allclose(expected[range(new_tokens), tokens], expected.max(1), rtol=0, atol=tolerance)
    np.testing.assert_allclose(loaded._entries.state["logits"].numpy(), expected[-1], rtol=0, atol=tolerance)


def write_gguf(model, path, encode=lambda name, values: (values, None), metadata=lambda writer: None):
    """Converts as llama.cpp does. `encode` gives a matrix's data and type, and `metadata` adds further keys."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type][0]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if architecture == "gemma3":
        writer.add_sliding_window_pattern(2)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if architecture == "qwen3moe":
        writer.add_expert_used_count(config.num_experts_per_tok)
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", np.float32(unscaled / model.model.rotary_emb.inv_freq.numpy()))
    metadata(writer)

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for original, values in _separate_tensors(model):
        name = names.get_name(original, try_suffixes=(".weight", ".bias"))
        if architecture == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 2, head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        data, stored = encode(name, values) if values.ndim > 1 else (values, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _separate_tensors(model):
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(weight.numpy(), 2, axis=1)):
                yield name.replace("gate_up", part) + ".weight", half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), weight.numpy()
