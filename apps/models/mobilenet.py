"""MobileNetV3-Small, from table 2 of "Searching for MobileNetV3" (Howard et al., 2019)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn


class _BlockConfig(NamedTuple):
    kernel: int
    expanded: int
    channels: int
    squeezed: int  # 0 for no squeeze-and-excite
    activation: type[nn.ReLU | nn.Hardswish]
    stride: int


_STAGES = (
    _BlockConfig(3, 16, 16, 8, nn.ReLU, 2),
    _BlockConfig(3, 72, 24, 0, nn.ReLU, 2),
    _BlockConfig(3, 88, 24, 0, nn.ReLU, 1),
    _BlockConfig(5, 96, 40, 24, nn.Hardswish, 2),
    _BlockConfig(5, 240, 40, 64, nn.Hardswish, 1),
    _BlockConfig(5, 240, 40, 64, nn.Hardswish, 1),
    _BlockConfig(5, 120, 48, 32, nn.Hardswish, 1),
    _BlockConfig(5, 144, 48, 40, nn.Hardswish, 1),
    _BlockConfig(5, 288, 96, 72, nn.Hardswish, 2),
    _BlockConfig(5, 576, 96, 144, nn.Hardswish, 1),
    _BlockConfig(5, 576, 96, 144, nn.Hardswish, 1),
)


def _normalized_conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs, eps=1e-3)]


class _Gate(nn.Module):
    """Squeeze-and-excite: scales each channel by a function of all the channels' means."""

    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.gains = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gains: torch.Tensor = self.gains(x)
        return gains * x


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, stage: _BlockConfig) -> None:
        super().__init__()
        wide, layers = stage.expanded, []
        if wide != inputs:
            layers += [*_normalized_conv(inputs, wide), stage.activation(inplace=True)]
        layers += [*_normalized_conv(wide, wide, stage.kernel, stage.stride, wide), stage.activation(inplace=True)]
        if stage.squeezed:
            layers.append(_Gate(wide, stage.squeezed))
        self.layers = nn.Sequential(*layers, *_normalized_conv(wide, stage.channels))
        self.has_shortcut = stage.stride == 1 and inputs == stage.channels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.layers(x)
        return result.add_(x) if self.has_shortcut else result


def mobilenet_v3_small(classes: int = 1000) -> nn.Sequential:
    widths = [16, *[stage.channels for stage in _STAGES]]
    return nn.Sequential(
        *_normalized_conv(3, widths[0], kernel=3, stride=2),
        nn.Hardswish(inplace=True),
        *map(_Bottleneck, widths, _STAGES),
        *_normalized_conv(widths[-1], 576),
        nn.Hardswish(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(576, 1024),
        nn.Hardswish(inplace=True),
        nn.Dropout(0.2, inplace=True),
        nn.Linear(1024, classes),
    )
