"""Whole networks, checked against PyTorch in f32 on the CPU, and timed beside PyTorch eager and torch.compile."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pumice as pu
import torch
from torch.utils._pytree import tree_leaves

from ... import nn
from ...models import zoo
from .. import timers
from ..registry import Case
from . import memory

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2}
_TUNING_SECONDS = 20
_CHECKED_IMAGES = 2  # of a batch; the reference is slow


def _example(target: pu.Target, name: str, kind: str, batch: int) -> tuple[Any, Any, Callable[[Any], None]]:
    """The model, its inputs, and a check of its outputs."""
    dtype = torch.float16 if kind == "f16" else torch.float32
    model, inputs = zoo.build("mask2former_reduced" if target.is_cpu and name == "mask2former" else name)
    if batch > 1:
        inputs = (zoo.noise_images(_CHECKED_IMAGES if target.is_cpu else batch, inputs[0].shape[-1]),)
    expected = tree_leaves(model(*[each[:_CHECKED_IMAGES] for each in inputs]))

    def check(outputs: Any) -> None:
        for found, wanted in zip(tree_leaves(outputs), expected):
            error = np.linalg.norm(found.numpy()[:_CHECKED_IMAGES] - wanted.numpy()) / np.linalg.norm(wanted.numpy())
            if not error <= _TOLERANCES[dtype]:
                raise AssertionError(f"the relative error is {error:.2g}")

    return *zoo.in_type(model, inputs, dtype), check


def inference(target: pu.Target, name: str, kind: str, batch: int) -> Case:
    model, inputs, check = _example(target, name, kind, batch)

    def measure(device: pu.Device, cuda: Any) -> Iterator[tuple[str, float]]:
        compiled = nn.compile(model, inputs, fallback=False, device=device)
        resident = [device.array(each.numpy()) for each in inputs]
        check(compiled(*resident))
        yield "kernels", len(compiled.program.kernels)
        yield "call_seconds", timers.settled(lambda: compiled(*resident), device.wait)
        yield "device_seconds", compiled.parts[0].time(*resident[: len(compiled.program.inputs)])
        yield "host to host ms", 1e3 * timers.call_and_wait(lambda: compiled(*inputs), device.wait)
        yield from memory.figures(compiled.program)
        if cuda:
            yield from _peers(model.cuda(), [each.cuda() for each in inputs], with_inductor=name != "mask2former")

    return Case(f"{kind}, batch {len(inputs[0])}", None, extras=measure)


def tuned(target: pu.Target, name: str) -> Case:
    model, inputs, check = _example(target, name, "f16", 1)

    def measure(device: pu.Device, cuda: Any) -> Iterator[tuple[str, float]]:
        pipeline, arrays = nn.pipeline(model, inputs), [each.numpy() for each in inputs]
        schedule = pu.tune(pipeline, arrays, budget=_TUNING_SECONDS, device=device, save=False)
        compiled = pu.compile(pipeline, schedule=schedule, device=device)
        resident = list(map(device.array, arrays))
        check(compiled(*resident))
        yield "call_seconds", timers.settled(lambda: compiled(*resident), device.wait)
        yield "device_seconds", compiled.time(*resident)

    return Case("f16, batch 1", None, extras=measure)


def _peers(model: torch.nn.Module, inputs: list[torch.Tensor], with_inductor: bool) -> Iterator[tuple[str, float]]:
    """Inductor takes minutes over Mask2Former."""
    yield "peer_call_seconds", timers.settled(lambda: model(*inputs), torch.cuda.synchronize)
    if with_inductor:
        torch.compiler.reset()
        compiled = torch.no_grad()(torch.compile(model, mode="reduce-overhead"))
        for _ in range(3):  # it compiles, then records its CUDA graph
            compiled(*inputs)
        yield "torch.compile ms", 1e3 * timers.settled(lambda: compiled(*inputs), torch.cuda.synchronize)


def startup(target: pu.Target, model_name: str) -> Case:
    chosen = "mask2former_reduced" if target.is_cpu and model_name == "mask2former" else model_name

    def extras(device: pu.Device, cuda: Any) -> Iterator[tuple[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("PUMICE_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"), folder)
            command = [sys.executable, "-m", "pumice.apps.bench.networks.startup", chosen, device.name]
            for state in ("cold", "warm"):
                printed = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True).stdout
                yield from [(f"{state} {name}", value) for name, value in json.loads(printed).items()]

    return Case("f16, batch 1", None, extras=extras)


def deep_build(target: pu.Target, depth: int) -> Case:
    layers = [torch.nn.TransformerEncoderLayer(64, 2, 64 + 16 * n, batch_first=True) for n in range(depth)]
    return Case(f"{depth} layers", nn.pipeline(torch.nn.Sequential(*layers).eval(), (torch.randn(1, 64, 64),)))
