"""The RNN-T predictor in int8, in the form that torchao's PT2E flow gives, built without torchao."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines the operators
from torch import nn

_operators = torch.ops.quantized_decomposed


@dataclass(frozen=True)
class QuantizationGrid:
    """Per-tensor int8: q stands for (q - zero) * scale."""

    scale: float
    zero: int

    @staticmethod
    def covering(sample: torch.Tensor) -> QuantizationGrid:
        low, high = min(float(sample.min()), 0.0), max(float(sample.max()), 0.0)
        scale = (high - low) / 255
        return QuantizationGrid(scale, round(-128 - low / scale))

    def quantize(self, x: torch.Tensor) -> Any:
        return _operators.quantize_per_tensor(x, self.scale, self.zero, -128, 127, torch.int8)

    def dequantize(self, q: torch.Tensor) -> Any:
        return _operators.dequantize_per_tensor(q, self.scale, self.zero, -128, 127, torch.int8)


class QuantizedPredictor(nn.Module):
    """A `zoo.Predictor` whose ReLU and linear layer are quantised, calibrated on every token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embedding, self.layer_norm, self.bias = model.embedding, model.layer_norm, model.linear.bias
        table, weight = model.embedding.weight.detach(), model.linear.weight.detach()
        self.grids = [
            QuantizationGrid.covering(sample) for sample in (table, table.relu(), model.linear(table.relu()).detach())
        ]
        self.weight_grid = QuantizationGrid(float(weight.abs().max()) / 127, 0)
        self.weight = nn.Buffer(self.weight_grid.quantize(weight))

    def integers(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each quantised tensor: the embeddings, their ReLU, and the linear layer's result."""
        before, between, after = self.grids
        embedded = before.quantize(self.embedding(tokens.permute(1, 0)))
        rectified = between.quantize(before.dequantize(embedded).relu())
        weight = self.weight_grid.dequantize(self.weight)
        return (
            embedded,
            rectified,
            after.quantize(nn.functional.linear(between.dequantize(rectified), weight, self.bias)),
        )

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.layer_norm(self.grids[-1].dequantize(self.integers(tokens)[-1])).permute(1, 0, 2), lengths
