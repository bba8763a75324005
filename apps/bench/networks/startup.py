"""`python -m pumice.apps.bench.networks.startup MODEL [DEVICE]` prints what a model's first result costs, as JSON."""

from __future__ import annotations

import json
import math
import re
import sys
import time
from pathlib import Path

import pumice as pu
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
    compile_model, _, opened = nn.compile, pu.compile, pu.Device(device)  # naming them imports them
    ready = time.perf_counter()
    compile_model(exported, fallback=False, device=opened)(*inputs)
    seconds = time.perf_counter() - start
    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(
        json.dumps(
            {
                "s": seconds,
                "s of that to import and open": ready - start,
                "added GB": _memory("VmHWM") - before,
                "weights GB": weights / 1e9,
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
