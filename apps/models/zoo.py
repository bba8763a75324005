"""Published architectures at full size with seeded random weights. It needs no network.

Default initial weights would hide faults: with them MobileNetV3 gives about zero for every image, biases are zero and
attention is almost uniform. These are drawn so that every parameter matters and the outputs follow the inputs.
All but MobileNetV3 and the predictor need the package `transformers`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import pumice as pu
import torch
from torch import nn

from .mobilenet import mobilenet_v3_small
from .quantized import QuantizedPredictor

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Fields(nn.Module):
    """Gives a model from `transformers` positional arguments, and returns some fields of its result as tensors."""

    def __init__(self, model: nn.Module, arguments: Sequence[str], fields: Sequence[str], **options: Any) -> None:
        super().__init__()
        self.model, self.arguments, self.fields, self.options = model, arguments, fields, options

    def forward(self, *tensors: torch.Tensor) -> Any:
        result = self.model(**dict(zip(self.arguments, tensors)), **self.options)
        return tuple(result[field] for field in self.fields) if len(self.fields) > 1 else result[self.fields[0]]


class Predictor(nn.Module):
    """An RNN transducer's prediction network, less its recurrent layer."""

    def __init__(self, symbols: int = 128, width: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, width)
        self.relu = nn.ReLU()
        self.linear = nn.Linear(width, width)
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        time_first = self.relu(self.embedding(tokens.permute(1, 0)))
        return self.layer_norm(self.linear(time_first)).permute(1, 0, 2), lengths


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise pu.UnsupportedError("This model needs the package transformers. Run: pip install transformers") from None


def _draw_weights(model: nn.Module) -> Any:
    """Keeps the variance from layer to layer, and leaves nothing at exactly 0 or 1."""
    for layer in model.modules():
        kind = type(layer).__name__
        for name, parameter in layer.named_parameters(recurse=False):
            if "Norm" in kind and name == "weight":
                parameter.uniform_(0.8, 1.2)
            elif isinstance(layer, nn.Embedding):
                parameter.normal_(std=0.1 if layer.num_embeddings >= 10_000 else 1.0)
            elif parameter.ndim == 1:
                parameter.normal_(std=0.1)
            elif "weight" in name:
                # GPT-2's Conv1D is a linear layer whose matrix is transposed.
                inputs = len(parameter) if kind == "Conv1D" else parameter[0].numel()
                parameter.normal_(std=inputs**-0.5)
            else:
                parameter.normal_(std=0.5)
    return model


def noise_images(count: int, size: int) -> torch.Tensor:
    """Noise in blocks of several sizes. Fine noise alone would average to the same thing for every image."""
    layers = [torch.randn(count, 3, blocks, blocks) for blocks in (size, 1, 4, 16)]
    return 0.5 * torch.stack([nn.functional.interpolate(layer, size=size) for layer in layers]).sum(0)


def measure_statistics(model: nn.Module, images: int, size: int = 224) -> nn.Module:
    """Gives each batch norm the statistics that it really sees, as training does."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(noise_images(images, size))
    return model


def _mobilenet(dtype: torch.dtype) -> Example:
    model = measure_statistics(_draw_weights(mobilenet_v3_small()), images=8)
    return model.to(dtype), (noise_images(1, 224).to(dtype),)


def _predictor() -> Example:
    return _draw_weights(Predictor()), (torch.randint(128, (1, 10)), torch.randint(1, 11, (1,)))


def _quantized_predictor() -> Example:
    model, inputs = _predictor()
    return QuantizedPredictor(model), inputs


def _mask2former(third_stage_depth: int, size: int = 384, **options: int) -> Example:
    library = transformers()
    swin = library.SwinConfig(
        depths=[2, 2, third_stage_depth, 2], out_features=[f"stage{number}" for number in (1, 2, 3, 4)]
    )
    config = library.Mask2FormerConfig(backbone_config=swin, num_labels=80, num_queries=100, **options)
    architecture = library.Mask2FormerForUniversalSegmentation
    # It insists on SciPy for the sake of its training loss.
    with mock.patch(f"{architecture.__module__}.requires_backends", create=True):
        model = _draw_weights(architecture(config))
    for name, parameter in model.named_parameters():
        if name.endswith("sampling_offsets.bias"):
            parameter.normal_(std=2.0)  # so that some samples fall outside the image
        elif "transformer_module.decoder" in name and name.endswith(("out_proj.weight", "fc2.weight")):
            parameter *= 0.3  # keeps the queries distinct through the layers
        elif name.endswith("mask_projection.weight"):
            parameter -= parameter.mean(1, keepdim=True)  # so that about half of each attention mask is open
    fields = Fields(model, ["pixel_values", "pixel_mask"], ["class_queries_logits", "masks_queries_logits"])
    return fields, (noise_images(1, size), torch.ones(1, size, size))


def _resnet50() -> Example:
    library = transformers()
    model = _draw_weights(library.ResNetForImageClassification(library.ResNetConfig(num_labels=1000)))
    for name, parameter in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            parameter *= 0.2  # with full-sized residual branches, rounding errors grow from block to block
    return measure_statistics(Fields(model, ["pixel_values"], ["logits"]), images=4), (noise_images(1, 224),)


def _vit_b16() -> Example:
    library = transformers()
    model = _draw_weights(library.ViTForImageClassification(library.ViTConfig(num_labels=1000)))
    return Fields(model, ["pixel_values"], ["logits"]), (noise_images(1, 224),)


def _minilm() -> Example:
    library = transformers()
    config = library.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    model = _draw_weights(library.BertModel(config))
    model.embeddings.word_embeddings.weight.normal_(std=2.0)
    tokens, mask = torch.randint(config.vocab_size, (1, 128)), torch.ones(1, 128, dtype=torch.int64)
    mask[:, 100:] = 0
    return Fields(model, ["input_ids", "attention_mask"], ["last_hidden_state", "pooler_output"]), (tokens, mask)


def _gpt2() -> Example:
    library = transformers()
    config = library.GPT2Config()
    model = _draw_weights(library.GPT2LMHeadModel(config))
    model.transformer.wte.weight.normal_(std=0.1)
    model.transformer.wpe.weight.normal_(std=0.05)
    return Fields(model, ["input_ids"], ["logits"], use_cache=False), (torch.randint(config.vocab_size, (1, 128)),)


MODELS: dict[str, Callable[[], Example]] = {
    "mobilenet_v3_small": partial(_mobilenet, torch.float32),
    "mobilenet_v3_small_fp16": partial(_mobilenet, torch.float16),
    "rnnt_predictor": _predictor,
    "rnnt_predictor_int8": _quantized_predictor,
    "resnet50": _resnet50,
    "vit_b16": _vit_b16,
    "minilm": _minilm,
    "gpt2": _gpt2,
    "mask2former": partial(_mask2former, 18),
    "mask2former_tiny": partial(_mask2former, 6),
    "mask2former_reduced": partial(_mask2former, 2, size=128, encoder_layers=1, decoder_layers=4),
}


def build(name: str, seed: int = 0) -> Example:
    """A model in evaluation mode, and example inputs for it."""
    if name not in MODELS:
        raise pu.ArgumentError(f"There is no model '{name}'. Choose from {', '.join(MODELS)}.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model, inputs = MODELS[name]()
    return model.eval().requires_grad_(False), inputs


def other_inputs(inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The same, with a new image or new tokens."""
    first, *rest = inputs
    if first.is_floating_point():
        return noise_images(len(first), first.shape[-1]).to(first.dtype), *rest
    return torch.randint_like(first, int(first.max()) + 1), *rest


def in_type(model: nn.Module, inputs: Sequence[torch.Tensor], dtype: torch.dtype) -> Example:
    """Converts the model in place, and with it the inputs that are floats."""
    return model.to(dtype), tuple(each.to(dtype) if each.is_floating_point() else each for each in inputs)
