"""Emission: from a KernelDescription to statements, with guards, barriers, accumulators and tiles."""
