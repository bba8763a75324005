"""`python -m pumice.apps.bench.networks.startup MODEL [DEVICE]` prints what a model's first result costs, as JSON."""

from __future__ import annotations

import json
import resource
import sys
import time
from pathlib import Path

import torch

from ... import nn
from ...models import zoo


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _resident_bytes() -> int:
    """Where the system doesn't say, the whole process is counted as the compiler's."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * resource.getpagesize() if status.exists() else 0


def main(name: str, device: str | None = None) -> None:
    model, inputs = zoo.in_type(*zoo.build(name), torch.float16)
    exported = torch.export.export(model, inputs, strict=False)
    before = _resident_bytes()
    start = time.perf_counter()
    nn.compile(exported, fallback=False, device=device)(*inputs)
    seconds = time.perf_counter() - start
    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(json.dumps({"s": seconds, "added GB": (_peak_bytes() - before) / 1e9, "weights GB": weights / 1e9}))


if __name__ == "__main__":
    main(*sys.argv[1:])
