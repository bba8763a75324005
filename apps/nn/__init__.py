"""Neural networks: an operator library in the language, and the import of PyTorch models.

The public names are listed in `__init__.pyi`. Only those that take a model need PyTorch.
"""

from importlib.util import find_spec
from typing import Any

import lazy_loader
from pumice import UnsupportedError
from pumice.toolkit import without_cycle_collection

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class MissingTorchError(UnsupportedError, ModuleNotFoundError):
    """A name that needs PyTorch was used where PyTorch isn't installed."""


def __getattr__(name: str) -> Any:
    try:
        with without_cycle_collection():
            return _load(name)
    except ModuleNotFoundError as missing:
        # SymPy comes with PyTorch, so it may be the first thing that is missed.
        if (missing.name or "").partition(".")[0] not in ("torch", "sympy") or find_spec("torch"):
            raise
        message = f"nn.{name} needs PyTorch 2.11 or later. Install it with `pip install torch`."
        raise MissingTorchError(message) from missing
