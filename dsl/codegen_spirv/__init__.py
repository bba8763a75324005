"""The SPIR-V back end: translates a fully lowered kernel into the words of a module. Start at `kernel.py`.

It expects the kernel passes to have run, so that no math function, size or type that the target lacks remains.
"""

from .kernel import emit_kernel

__all__ = ["emit_kernel"]
