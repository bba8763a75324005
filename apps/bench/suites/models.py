"""Whole networks: their latency, their start from cold and warm caches, and how build time grows with depth."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import pumice as pu

from ..registry import Case, benchmark


def _register(name: str, summary: str, kind: str, *options: Any) -> None:
    def make(target: pu.Target) -> Case:
        from ..networks import cases

        case: Case = getattr(cases, kind)(target, *options)
        return case

    if find_spec("torch"):
        benchmark(name, summary=summary)(make)


for _model in ("mobilenet_v3_small", "resnet50", "vit_b16", "minilm", "gpt2", "mask2former"):
    _register(_model, "In f16 at batch 1", "inference", _model, "f16", 1)
_register("mask2former_f32", "In f32 at batch 1", "inference", "mask2former", "f32", 1)
for _model in ("mobilenet_v3_small", "resnet50", "vit_b16", "minilm", "gpt2", "mask2former"):
    _register(f"{_model}_tuned", "In f16 at batch 1, after 20 seconds of tuning", "tuned", _model)
for _model in ("resnet50", "vit_b16"):
    _register(f"{_model}_batch32", "In f16 at batch 32", "inference", _model, "f16", 32)
for _model in ("mobilenet_v3_small", "mask2former"):
    _register(f"startup_{_model}", "From an exported program to the first result, in a new process", "startup", _model)
for _depth in (12, 120):
    _register(f"build_depth_{_depth}", "Builds a transformer whose layers all differ", "deep_build", _depth)
