"""Lowering: from an algorithm and a schedule to kernels, and the steps that launch them. Start at `passes.py`."""
