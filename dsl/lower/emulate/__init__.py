"""Type emulation: rebuilds the types that a target lacks from 32-bit ones. The pass is in `kernel.py`."""

from .kernel import emulate_types

__all__ = ["emulate_types"]
