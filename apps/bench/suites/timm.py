"""Architectures that Pumice was not tuned on, drawn from timm by `--seed`, beside torch.compile."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec

import pumice as pu

from ..registry import Case, SweepSetting, benchmark
from ..result import Result

_ARCHITECTURES, _ARCHITECTURES_ON_CPU = 12, 1


def _register(batch: int) -> None:
    @benchmark(f"timm_batch{batch}", summary=f"{_ARCHITECTURES} architectures in f16 at batch {batch}")
    def make(target: pu.Target) -> Case:
        if not find_spec("timm"):
            raise pu.UnsupportedError("This benchmark needs the package timm. Run: pip install 'pumice[timm]'")
        from ..networks import architectures, sweep

        def results(setting: SweepSetting) -> Iterator[Result]:
            drawn = architectures.draw(setting.seed, _ARCHITECTURES_ON_CPU if target.is_cpu else _ARCHITECTURES)
            return sweep.measure(drawn, min(batch, 2) if target.is_cpu else batch, setting)

        return Case(f"f16, batch {batch}", None, sweep=results)


_register(32)
_register(1)
