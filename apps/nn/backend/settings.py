"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pumice as pu

from ..assembly import Options, chosen_device

_OPTIONS = ("precision", "fallback", "storage", "device", "freeze", "assume_frozen")


@dataclass(frozen=True)
class BackendSettings:
    options: Options
    device: pu.Device
    freeze: bool  # whether weights become constants of the program
    assume_frozen: bool  # whether the user promises not to change them behind PyTorch's back

    @staticmethod
    def parse(options: Mapping[str, Any]) -> BackendSettings:
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise pu.ArgumentError(f"There is no option '{unknown[0]}'. The options are {', '.join(_OPTIONS)}.")
        rest = dict(options)
        device, freeze, assume_frozen = (
            rest.pop("device", None),
            rest.pop("freeze", True),
            rest.pop("assume_frozen", False),
        )
        if not isinstance(assume_frozen, bool):
            raise pu.ArgumentError(f"assume_frozen is {assume_frozen!r}. Give True or False.")
        if assume_frozen and not freeze:
            raise pu.ArgumentError("assume_frozen needs the weights to be constants. Leave out freeze=False.")
        # Where it may, the back end leaves random numbers to PyTorch, so that they are the ones that eager mode gives.
        rest["draws_seed"] = not rest.get("fallback", True)
        return BackendSettings(Options(**rest), chosen_device(device), freeze, assume_frozen)
