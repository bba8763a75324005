"""Fusion: which Funcs are stored, and which are computed inside their consumers."""
