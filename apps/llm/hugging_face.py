"""Reads a Hugging Face folder: its config.json, and its weights in one or several safetensors files."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pumice as pu

from .checkpoint import Checkpoint, Hyperparameters, StoredTensor, plausible, stored_tensor
from .rotary import RotaryEmbedding, rotary_frequencies, unknown_scaling, yarn
from .tokenizer import TextCodec, folder_codec

_GEMMA = {
    "hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6,
    "sliding_window_pattern": 6, "tie_word_embeddings": True,
}  # fmt: skip
# The architectures, each with the defaults that transformers gives to what a config.json leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"use_sliding_window": False},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"use_sliding_window": False, "max_window_layers": 28},
    "qwen3": {"use_sliding_window": False, "max_window_layers": 28, "head_dim": 128},
    "qwen3_moe": {"use_sliding_window": False, "num_experts_per_tok": 8, "norm_topk_prob": False},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
}
_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output", "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down", "mlp.gate": "ffn_gate_inp", "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps", "mlp.experts.down_proj": "ffn_down_exps",
}  # fmt: skip
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.*?)(?:(?<=experts)\.(\d+)(\..*))?\.(\w+)")
_NOT_WEIGHTS = re.compile(r"vision_tower|multi_modal_projector|rotary_emb")


def download(name: str) -> Path:
    """The files of `owner/model`, or the one file `owner/model/file.gguf`."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    owner, model, *file = name.split("/", 2)
    try:
        if file:
            return Path(hub.hf_hub_download(f"{owner}/{model}", file[0]))
        _read_config(Path(hub.hf_hub_download(name, "config.json")))  # An unknown architecture needs no weights.
        return Path(hub.snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise pu.ArgumentError(
            f"{name} is not a file or a folder here, and Hugging Face doesn't give it: {str(error).splitlines()[0]} "
            "Check the name, and log in if the model is gated. Name a GGUF file as owner/model/file.gguf."
        ) from error


def read_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise pu.FormatError(f"{folder} has no config.json. Give a Hugging Face model's folder, or a GGUF file.")
    config = _read_config(folder / "config.json")
    try:
        sizes = _hyperparameters(config)
    except KeyError as error:
        raise pu.FormatError(f"{folder / 'config.json'} lacks {error}. Add it.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise pu.FormatError(f"{folder / 'config.json'} has a value that makes no sense ({error}).") from None
    tensors = _renamed(_read_tensors(folder), is_gemma="query_pre_attn_scalar" in config)
    if config.get("tie_word_embeddings"):
        tensors.pop("output.weight", None)
    elif "output.weight" not in tensors:
        raise pu.FormatError(
            f"{folder} lacks lm_head.weight, and doesn't tie it to the embedding. Save a causal model."
        )
    ends = [each.get("eos_token_id") for each in (config, _read_json(folder / "generation_config.json"))]
    stops = frozenset(id for each in ends if each is not None for id in (each if isinstance(each, list) else [each]))
    return Checkpoint(str(folder), sizes, tensors, True, stops, partial(_read_codec, folder))


def _read_codec(folder: Path) -> TextCodec:
    return folder_codec(folder, _read_json(folder / "tokenizer_config.json"))


def _read_json(path: Path) -> dict[str, Any]:
    """A file that doesn't exist is empty."""
    return _parse_json(path, path.read_bytes()) if path.exists() else {}


def _parse_json(path: Path, text: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise pu.FormatError(f"{path} is cut short or damaged: {error}. Download it again.") from None
    if not isinstance(parsed, dict):
        raise pu.FormatError(f"{path} should hold a JSON object. Download it again.")
    return parsed


def _read_config(path: Path) -> dict[str, Any]:
    config = _read_json(path)
    if (kind := str(config.get("model_type"))) not in _DEFAULTS:
        raise pu.UnsupportedError(f"{path} has the architecture {kind!r}. Pumice runs {', '.join(_DEFAULTS)}.")
    config = {**_DEFAULTS[kind], **config, **config.get("text_config", {})}
    for key in ("quantization_config", "attn_logit_softcapping", "use_bidirectional_attention"):
        if config.get(key):
            raise pu.UnsupportedError(f"{path} sets {key}, which Pumice doesn't follow. Use a model without it.")
    return config


def _hyperparameters(config: dict[str, Any]) -> Hyperparameters:
    width, heads, layers = (
        config["hidden_size"],
        config["num_attention_heads"],
        plausible(config["num_hidden_layers"], "layers"),
    )
    head_dim, is_gemma = config.get("head_dim") or width // heads, "query_pre_attn_scalar" in config
    activation = config.get("hidden_activation", "gelu_pytorch_tanh") if is_gemma else config.get("hidden_act", "silu")
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise pu.UnsupportedError(f"The model's activation is {activation!r}. Pumice has silu and gelu_pytorch_tanh.")

    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if kinds := config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in kinds]
    elif is_gemma:
        slides = [(layer + 1) % config["sliding_window_pattern"] != 0 for layer in range(layers)]
    else:
        first = config["max_window_layers"] if config["model_type"] in ("qwen2", "qwen3") else 0
        slides = [layer >= first for layer in range(layers)]

    # Version 5 of transformers writes rope_parameters. Earlier ones wrote rope_theta and rope_scaling.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    rotated = plausible(int(head_dim * share), "values in a head")
    context = config["max_position_embeddings"]
    scaling = {"rope_theta": config.get("rope_theta", 1e4), "original_max_position_embeddings": context}
    scaling |= rope.get("full_attention", rope)
    if _rope_type(scaling) == "yarn":  # Users add this to a config.json, and leave its context as it was.
        context = max(context, int(scaling["factor"] * scaling["original_max_position_embeddings"]))
    everywhere = _rotary(scaling, rotated)
    local = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | rope.get("sliding_attention", {})
    return Hyperparameters(
        width=width,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        trained_context=context,
        epsilon=config.get("rms_norm_eps", 1e-6),
        windows=tuple(window if each else None for each in slides),
        rotary=everywhere,
        window_rotary=_rotary(local, rotated) if is_gemma else everywhere,
        attention_scale=config.get("query_pre_attn_scalar", head_dim) ** -0.5,
        embedding_scale=width**0.5 if is_gemma else 1.0,
        uses_gelu=activation != "silu",
        logit_cap=config.get("final_logit_softcapping"),
        chosen_experts=config.get("num_experts_per_tok", 0),
        normalizes_experts=config.get("norm_topk_prob", True),
    )


def _rope_type(rope: dict[str, Any]) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def _rotary(rope: dict[str, Any], dimensions: int) -> RotaryEmbedding:
    frequencies = rotary_frequencies(rope["rope_theta"], dimensions)
    match _rope_type(rope):
        case "default":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":  # Pairs that turn seldom within the original context are slowed, and quick ones are not.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            frequencies *= np.interp(
                turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1)
            )
        case "yarn":
            if rope.get("mscale") and rope.get("mscale_all_dim"):
                raise unknown_scaling("yarn with mscale_all_dim")
            scaled = yarn(
                rope["rope_theta"], dimensions, rope["factor"], rope["original_max_position_embeddings"],
                rope.get("beta_fast"), rope.get("beta_slow"), rope.get("truncate", True),
            )  # fmt: skip
            return scaled._replace(gain=rope.get("attention_factor") or scaled.gain)
        case other:
            raise unknown_scaling(other)
    return RotaryEmbedding(frequencies)


def _read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The `safetensors` package would copy each tensor, so the files are mapped here."""
    shards = _read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    tensors = {}
    for path in [folder / name for name in sorted(set(shards)) or ["model.safetensors"]]:
        if not path.is_file() or not path.stat().st_size:
            raise pu.FormatError(f"{path} is missing or empty. Download it, or save the model as safetensors.")
        data = np.asarray(np.memmap(path, mode="r"))
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if start > len(data):
            raise pu.FormatError(f"{path} is cut short, or is not a safetensors file. Download it again.")
        for name, entry in _parse_json(path, data[8:start].tobytes()).items():
            if name != "__metadata__" and not _NOT_WEIGHTS.search(name):
                match entry:
                    case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(at), _]} if at >= 0:
                        tensors[name] = stored_tensor(path, name, kind, tuple(shape), data, start + at)
                    case _:
                        raise pu.FormatError(f"{path} is damaged: its entry for {name} is wrong. Download it again.")
    return tensors


def _renamed(tensors: dict[str, StoredTensor], is_gemma: bool) -> dict[str, StoredTensor]:
    """Gives the tensors their GGUF names, and stacks each layer's experts."""
    names, renamed = _GEMMA_NAMES if is_gemma else _NAMES, {}
    experts: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for original, tensor in tensors.items():
        layer, module, expert, part, kind = found.groups("") if (found := _NAME.fullmatch(original)) else ("",) * 5
        name = original
        if module + part in names:
            name = f"{f'blk.{layer}.' if layer else ''}{names[module + part]}.{kind}"
        if expert:
            experts[name][int(expert)] = tensor
        elif is_gemma and name.endswith("norm.weight"):  # Gemma stores how far each gain is from 1.
            renamed[name] = StoredTensor("F32", tensor.shape, ((tensor.floats() + 1).view(np.uint8).reshape(1, -1),))
        else:
            renamed[name] = tensor
    for name, each in experts.items():
        if sorted(each) != list(range(len(each))) or len({(one.type, one.shape) for one in each.values()}) > 1:
            raise pu.FormatError(f"Some experts of {name} are missing, or differ in shape. Download the model again.")
        pieces = tuple(each[number].pieces[0] for number in range(len(each)))
        renamed[name] = StoredTensor(each[0].type, (len(each), *each[0].shape), pieces)
    return renamed
