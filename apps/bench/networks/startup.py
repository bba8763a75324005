"""`python -m pumice.apps.bench.networks.startup MODEL [DEVICE]` prints what a model's first result costs, as JSON."""

from __future__ import annotations

import json
import math
import re
import sys
import time
from pathlib import Path

import torch

from ... import nn
from ...models import zoo


def _memory(kind: str) -> float:
    """Gigabytes by Linux's count, or NaN elsewhere."""
    status = Path("/proc/self/status")
    found = re.search(rf"{kind}:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e9 if found else math.nan


def main(name: str, device: str | None = None) -> None:
    model, inputs = zoo.in_type(*zoo.build(name), torch.float16)
    exported = torch.export.export(model, inputs, strict=False)
    before = _memory("VmRSS")
    start = time.perf_counter()
    nn.compile(exported, fallback=False, device=device)(*inputs)
    seconds = time.perf_counter() - start
    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(json.dumps({"s": seconds, "added GB": _memory("VmHWM") - before, "weights GB": weights / 1e9}))


if __name__ == "__main__":
    main(*sys.argv[1:])
