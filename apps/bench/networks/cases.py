"""Whole networks, checked against PyTorch in f32 on the CPU, and timed beside PyTorch eager and torch.compile."""

from __future__ import annotations

import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pumice as pu
import torch
from numpy.typing import NDArray

from ... import nn
from ...models import zoo
from .. import timers
from ..registry import Case
from . import memory

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2}
_CHECKED_IMAGES = 2  # of a batch; the reference is slow


def inference(target: pu.Target, model_name: str, kind: str, batch: int) -> Case:
    dtype = torch.float16 if kind == "f16" else torch.float32
    small = "mask2former_reduced" if model_name == "mask2former" else model_name
    model, inputs = zoo.build(small if target.is_cpu else model_name)
    count = min(batch, _CHECKED_IMAGES) if target.is_cpu else batch
    if count > 1:
        inputs = (zoo.noise_images(count, inputs[0].shape[-1]),)
    expected = model(*[each[:_CHECKED_IMAGES] for each in inputs])
    model, inputs = zoo.in_type(model, inputs, dtype)
    exported = torch.export.export(model, inputs, strict=False)
    on_cuda = cache(lambda: copy.deepcopy(model).cuda())

    def check(*outputs: NDArray[Any]) -> None:
        for found, wanted in zip(outputs, expected if isinstance(expected, tuple) else (expected,)):
            error = np.linalg.norm(found[:_CHECKED_IMAGES] - wanted.numpy()) / np.linalg.norm(wanted.numpy())
            if not error <= _TOLERANCES[dtype]:
                raise AssertionError(f"the relative error is {error:.2g}")

    def extras(device: pu.Device, cuda: Any) -> Iterator[tuple[str, float]]:
        compiled = nn.compile(exported, fallback=False, device=device)
        resident = [device.array(each.numpy()) for each in inputs]
        yield "module call ms", 1e3 * timers.call_and_wait(lambda: compiled(*resident), device.wait)
        yield "host to host ms", 1e3 * timers.call_and_wait(lambda: compiled(*inputs), device.wait)
        yield from memory.figures(compiled.program)
        if cuda and model_name != "mask2former":  # which takes torch.compile minutes
            yield "torch.compile ms", 1e3 * _time_inductor(on_cuda(), [each.cuda() for each in inputs])

    arguments = [each.numpy() for each in inputs]
    return Case(
        f"{kind}, batch {count}", nn.pipeline(exported), None, arguments, check,
        peer=lambda _, *tensors: on_cuda()(*tensors), extras=extras,
    )  # fmt: skip


def _time_inductor(model: torch.nn.Module, inputs: list[torch.Tensor]) -> float:
    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):  # it compiles, then records its CUDA graph
            compiled(*inputs)
        return timers.call_and_wait(lambda: compiled(*inputs), torch.cuda.synchronize)


def startup(target: pu.Target, model_name: str) -> Case:
    chosen = "mask2former_reduced" if target.is_cpu and model_name == "mask2former" else model_name

    def extras(device: pu.Device, cuda: Any) -> Iterator[tuple[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("PUMICE_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"), folder)
            command = [sys.executable, "-m", "pumice.apps.bench.networks.startup", chosen, device.name]
            for state in ("cold", "warm"):
                printed = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True).stdout
                yield from [(f"{state} {name}", value) for name, value in json.loads(printed).items()]

    return Case("f16, batch 1", nn.pipeline(*zoo.in_type(*zoo.build(chosen), torch.float16)), extras=extras)


def deep_build(target: pu.Target, depth: int) -> Case:
    layers = [torch.nn.TransformerEncoderLayer(64, 2, 64 + 16 * n, batch_first=True) for n in range(depth)]
    return Case(f"{depth} layers", nn.pipeline(torch.nn.Sequential(*layers).eval(), (torch.randn(1, 64, 64),)))
