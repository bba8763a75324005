"""Language models, from GGUF files or Hugging Face folders. They need the extra `llm`, and no PyTorch."""

from __future__ import annotations

import os
from importlib.util import find_spec

import pumice as pu

if _missing := [name for name in ("gguf", "tokenizers", "jinja2", "huggingface_hub") if not find_spec(name)]:
    raise pu.UnsupportedError(f"Language models need {', '.join(_missing)}. Install Pumice with its extra [llm].")

from .loading import build_module, read_checkpoint
from .model import GenerationStatistics, LanguageModel

__all__ = ["GenerationStatistics", "LanguageModel", "build", "load"]


def load(
    source: str | os.PathLike[str], *, quantize: str | None = None, context: int | None = None,
    device: pu.Device | pu.DeviceInfo | int | str | None = None, activations: str | None = None,
) -> LanguageModel:  # fmt: skip
    """Loads a GGUF file, a Hugging Face folder, or `owner/model` or `owner/model/file.gguf` from the hub.

    `quantize` is "q8_0" or "q4_0", and applies to the matrices that are stored as floats. `context` is how many tokens
    the cache holds: by default 4,096, or fewer if the model was trained for fewer. `activations` is "f16",
    which is the default on a GPU, "f32", which is on a CPU, or "int8".
    """
    return LanguageModel(read_checkpoint(source), quantize, context, pu.get_device(device), activations)._loaded()


def build(
    source: str | os.PathLike[str], *, quantize: str | None = None, context: int | None = None,
    target: pu.Target | str = "portable", activations: str | None = None, name: str = "model",
) -> pu.ModuleProgram:  # fmt: skip
    """Compiles a model with its weights, to save as a .pmx file or to write as C. It has no tokenizer."""
    chosen = pu.Target.named(target) if isinstance(target, str) else target
    return build_module(read_checkpoint(source), quantize, context, chosen, activations, name)
