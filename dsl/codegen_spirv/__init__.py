"""The back end: a lowered kernel to SPIR-V words."""

from .kernel import emit_kernel

__all__ = ["emit_kernel"]
