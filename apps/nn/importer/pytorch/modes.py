"""PyTorch's autocast, which is a setting of the caller's thread and no part of a graph.

The setting in force when a model is compiled becomes a region of its graph. From then on the graph says every type, so
whatever runs its operators must ignore the thread's setting.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

_DEVICE_TYPES = "cpu", "cuda", "xpu", "mps"


def current_autocast() -> dict[str, torch.dtype]:
    """The type that autocast converts to, for each kind of device where it is on."""
    return {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)}


@contextmanager
def plain_inference() -> Iterator[None]:
    """Turns off gradients and autocast."""
    with torch.no_grad(), ExitStack() as regions:
        for kind in current_autocast():
            regions.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def calls_under_autocast(module: torch.nn.Module, autocast: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Makes each call of `module` open the autocast regions itself, since export records only those that it does."""
    regions = ExitStack()

    def enter(*_: object) -> None:
        for kind, dtype in autocast.items():
            regions.enter_context(torch.autocast(kind, dtype))

    with (
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(lambda *_: regions.close(), always_call=True),
    ):
        yield
