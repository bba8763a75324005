"""Types that a target lacks, rebuilt from 32-bit ones."""

from .kernel import emulate_types

__all__ = ["emulate_types"]
