"""Wrote the .pmx files beside it, when run with release 0.1.0. They are frozen: don't run it with a later Pumice."""

from pathlib import Path

import numpy as np
import pumice as pu
import torch
from pumice.apps import nn

HERE, random = Path(__file__).parent, np.random.default_rng(0)
i, j = pu.vars("i j")

# A hidden output that updates an input, a Param, a repacked constant and a check inside the kernels.
weights = random.integers(-3, 4, (8, 16)).astype(np.float32)
cache, token, at = pu.Input("cache", pu.f32, ("T", 16)), pu.Input("token", pu.f32, (8,)), pu.Param("at", pu.i32)
k, t = pu.RVar("k", 8), pu.RVar("t", at + 1)
row, written, total = pu.Func("row"), pu.Func("written", updates=cache), pu.Func("total", (16,))
row[j] = pu.sum(token[k] * pu.constant(weights)[k, j], k)
written[at, j] = row[j]
total[j] = pu.sum(written[t, j], t)
rows, values = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((5, 16), 8))
example = pu.aot.Example({"cache": rows, "token": values, "at": 3}, rows[:3].sum(axis=0) + values @ weights)
pu.build(pu.Pipeline("cached", [cache, token, at], total), checked=True).save(HERE / "cached.pmx", examples=[example])

# A model with a dynamic batch, whose weights are in textures.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.ReLU(), torch.nn.Linear(12, 4)).eval()
batch = torch.randn(3, 8)
program = nn.build(model, (batch,), dynamic_shapes=({0: torch.export.Dim("batch")},), storage="texture")
example = pu.aot.Example({program.inputs[0].name: batch.numpy()}, model(batch).detach().numpy())
program.save(HERE / "model.pmx", examples=[example])
