"""Passes over the statements of one kernel. `lower/passes.py` lists them in order."""
