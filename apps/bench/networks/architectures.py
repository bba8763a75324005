"""Draws image classifiers from timm, and gives them random weights. Nothing is downloaded."""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ...models import zoo

_PARAMETERS = range(2_000_000, 50_000_000)
_LARGEST_IMAGE = 300
_TRIES_IN_A_FAMILY = 6
_CALIBRATION_IMAGES = 4
_VARIANCE_FLOOR = 0.1


@dataclass(frozen=True)
class Architecture:
    name: str
    create: Callable[[], torch.nn.Module]  # It is pickled, and called in other processes.
    image_size: int

    def example(self, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
        """The model and a batch of images, in f16. They are the same in every process."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = self.create()
            for parameter in model.parameters():
                if not parameter.any():  # A bias or a gain that starts at zero would hide faults.
                    parameter.normal_(std=0.1)
            if norms := [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
                zoo.measure_statistics(model, _CALIBRATION_IMAGES, self.image_size)
            for norm in norms:  # A channel that hardly varied in so few images would magnify every rounding error.
                if norm.running_var is not None:
                    norm.running_var += _VARIANCE_FLOOR * norm.running_var.mean()
            return model.eval().requires_grad_(False).half(), zoo.noise_images(batch, self.image_size).half()


def draw(seed: int, count: int) -> list[Architecture]:
    """One architecture of middling size from each of `count` families. Another version of timm draws others."""
    timm, generator, drawn = importlib.import_module("timm"), random.Random(seed), list[Architecture]()
    families = sorted(timm.list_modules())
    for family in generator.sample(families, len(families)):
        # An architecture that has published weights is one that people use.
        names = sorted({name.partition(".")[0] for name in timm.list_models(module=family, pretrained=True)})
        for name in generator.sample(names, min(len(names), _TRIES_IN_A_FAMILY)):
            channels, height, width = timm.get_pretrained_cfg(name).input_size
            create = partial(timm.create_model, name)
            if channels == 3 and height == width <= _LARGEST_IMAGE and _parameters(create) in _PARAMETERS:
                drawn.append(Architecture(name, create, height))
                break
        if len(drawn) == count:
            break
    return drawn


def _parameters(create: Callable[[], torch.nn.Module]) -> int:
    """Counts them without allocating them. A model whose constructor reads its own tensors counts as having none."""
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in create().parameters())
    except (NotImplementedError, RuntimeError):
        return 0
